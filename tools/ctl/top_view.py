"""One frame of llmuxctl top, in ASCII so that any serial terminal can show it."""

import itertools
import math
from typing import NamedTuple

from llmuxd.daemon.common.escaping import as_ascii
from llmuxd.daemon.observe.console import views
from llmuxd.daemon.observe.console.formatting import clipped, duration, millis, size
from llmuxd.daemon.observe.console.model_views import NAME_COLUMNS, WORK_FIGURES, model_table, sleep_summary
from llmuxd.protocol.status import ModelStatus, SessionInfo, Status
from llmuxd.tools.ctl.output import BLUE, BOLD, DIM, GREEN, MAGENTA, RED, REVERSE, YELLOW, paint

# A row of the screen: pieces of text, each with its style.
Row = list[tuple[str, str]]

MAX_MAP_ROWS = 4
MAX_MODEL_ROWS = 3
BAR_WIDTH = 20
# The busiest first: a cell that stands for several blocks shows the busiest of them.
BLOCK_STYLES = {"S": f"{MAGENTA};{REVERSE}", "A": f"{GREEN};{REVERSE}", "c": f"{BLUE};{REVERSE}", ".": DIM}
HEALTH_STYLES = {"ok": GREEN, "degraded": YELLOW}
RESTING_STATES = ("idle", "completed", "aborted", "error")


class Sample(NamedTuple):
    status: Status
    sessions: list[SessionInfo]
    pool_map: str


def token_rates(before: Status, now: Status) -> dict[str, float]:
    """Tokens a second between two samples, by the daemon's own clock."""
    elapsed_s = max(now["uptime_s"] - before["uptime_s"], 0.001)
    old, new = before["scheduler"], now["scheduler"]
    return {
        "read": (new["prompt_tokens"] - old["prompt_tokens"]) / elapsed_s,
        "from cache": (new["cached_tokens"] - old["cached_tokens"]) / elapsed_s,
        "generated": (new["completion_tokens"] - old["completion_tokens"]) / elapsed_s,
    }


def draw(sample: Sample, rates: dict[str, float], columns: int, max_rows: int | None) -> list[str]:
    rows = [*_summary(sample.status, rates), *_pool(sample, columns), []]
    rows += _models(sample.status["models"], columns)
    room = None if max_rows is None else max(max_rows - len(rows), 2)
    rows += _sessions(sample.sessions, columns, room)
    return [_fit(row, columns) for row in rows[:max_rows]]


def _summary(status: Status, rates: dict[str, float]) -> list[Row]:
    memory, kv, work = status["memory"], status["kv"], status["scheduler"]
    first, gap = status["latency"]["first_token"], status["latency"]["token_gap"]
    health = views.health_summary(status), HEALTH_STYLES.get(status["health"]["state"], RED)
    sleep = sleep_summary(status["sleep"]), YELLOW if status["sleep"]["held"] else ""
    model = clipped(status["model"], NAME_COLUMNS)
    used_share = (kv["total_blocks"] - kv["free_blocks"]) / max(kv["total_blocks"], 1)
    engine = "{running} running, {waiting} waiting; batch {batch_tokens}".format_map(work)
    percentiles = f"first text {millis(first['p50_ms'])}, p95 {millis(first['p95_ms'])}"
    hits = f"{kv['memory_hit_rate'] + kv['disk_hit_rate']:.0%} of prompts found"
    return [
        _row(
            "llmuxd",
            (f"{status['version']}, {model}, up {duration(status['uptime_s'])}", ""),
        ),
        _row("health", health, (f"; heat: {views.heat_summary(status['board'])}", "")),
        _row("sleep", sleep, (f"; {views.reclaimable_summary(memory)}", "")),
        _row("engine", (f"{engine}, {views.threads_summary(work)}", "")),
        _row("tokens/s", (", ".join(f"{rate:.1f} {kind}" for kind, rate in rates.items()), "")),
        _row(
            "latency",
            (f"{percentiles}; between tokens {millis(gap['p50_ms'])}" if first["count"] else "-", ""),
        ),
        _row(
            "memory", *_bar(memory["resident_bytes"] / memory["budget_bytes"], views.memory_summary(memory))
        ),
        _row("kv", *_bar(used_share, f"{hits}; {size(kv['disk_bytes'])} on disk")),
    ]


def _row(label: str, *pieces: tuple[str, str]) -> Row:
    return [(f"{label:10}", BOLD), *pieces]


def _bar(share: float, caption: str) -> Row:
    filled = round(min(share, 1.0) * BAR_WIDTH)
    return [("[", ""), ("|" * filled, GREEN), (f"{' ' * (BAR_WIDTH - filled)}] {caption}", "")]


def _pool(sample: Sample, columns: int) -> list[Row]:
    blocks = sample.pool_map
    if not blocks:
        return [_row("pool", (views.NO_POOL, DIM))]
    per_cell = max(math.ceil(len(blocks) / (columns * MAX_MAP_ROWS)), 1)
    cells = [
        next(kind for kind in BLOCK_STYLES if kind in blocks[start : start + per_cell])
        for start in range(0, len(blocks), per_cell)
    ]
    legend = _row("pool")
    for kind, name in zip("ASc.", ("active", "shared", "cached", "free"), strict=True):
        legend += [(kind, BLOCK_STYLES[kind]), (f" {blocks.count(kind)} {name}  ", "")]
    legend.append((f"cell: {per_cell * sample.status['kv']['block_tokens']} tokens", DIM))
    lines = (cells[start : start + columns] for start in range(0, len(cells), columns))
    return [
        legend,
        *([("".join(run), BLOCK_STYLES[kind]) for kind, run in itertools.groupby(line)] for line in lines),
    ]


def _models(models: list[ModelStatus], columns: int) -> list[Row]:
    ordered = sorted(
        models, key=lambda model: (not model["running"] + model["waiting"], not model["leased_bytes"])
    )
    shown = ordered if len(ordered) <= MAX_MODEL_ROWS + 1 else ordered[:MAX_MODEL_ROWS]
    heading, *lines = model_table(shown, *WORK_FIGURES)
    rows: list[Row] = [[(heading.ljust(columns), REVERSE)]]
    for model, line in zip(shown, lines, strict=True):
        rows.append([(line, GREEN if model["running"] else DIM if model["state"] == "unloaded" else "")])
    return rows + _more(len(ordered) - len(shown))


def _more(count: int) -> list[Row]:
    return [[(f"and {count} more", DIM)]] if count else []


def _sessions(sessions: list[SessionInfo], columns: int, room: int | None) -> list[Row]:
    ordered = sorted(sessions, key=lambda info: (info["state"] in RESTING_STATES, info["idle_ms"]))
    shown = ordered if room is None or len(ordered) < room else ordered[: room - 2]
    heading, *lines = views.session_table(shown)
    rows: list[Row] = [[(heading.ljust(columns), REVERSE)]]
    for info, line in zip(shown, lines, strict=True):
        style = RED if info["state"] == "error" else "" if info["state"] in RESTING_STATES else GREEN
        # Wide characters in a name would push the row past the screen's edge.
        rows.append([(as_ascii(line), style)])
    return rows + _more(len(ordered) - len(shown))


def _fit(row: Row, columns: int) -> str:
    line = ""
    for text, style in row:
        if shown := text[:columns]:
            line += paint(shown, style)
            columns -= len(shown)
    return line

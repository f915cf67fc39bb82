"""The daemon's answers as lines for a person, the same on the serial console and in llmuxctl."""

from collections.abc import Mapping
from typing import Any

from llmuxd.daemon.common.escaping import one_line
from llmuxd.daemon.observe.console.formatting import clipped, duration, millis, size, table
from llmuxd.daemon.observe.console.model_views import (
    NAME_COLUMNS,
    WORK_FIGURES,
    brief_name,
    model_table,
    sleep_row,
)
from llmuxd.protocol.status import (
    Event,
    Kv,
    Memory,
    ModelStatus,
    Percentiles,
    PoolSnapshot,
    Scheduler,
    SessionInfo,
    Sleep,
    Status,
)

NO_POOL = "none in memory"


def health_summary(status: Status) -> str:
    health = status["health"]
    cause = f" ({health['cause']})" if health["cause"] else ""
    return f"{health['state']}, level {status['level']}{cause}, score {health['score']}"


def heat_summary(board: Mapping[str, Any]) -> str:
    temperature = board.get("temperature_c")
    reading = "no sensor" if temperature is None else f"{temperature:.1f} C"
    return reading + (", throttled" if board.get("throttled") else "")


def memory_summary(memory: Memory) -> str:
    resident, budget = size(memory["resident_bytes"]), size(memory["budget_bytes"])
    return f"{resident} of {budget}, peak {size(memory['peak_bytes'])}"


def reclaimable_summary(memory: Memory) -> str:
    return f"{size(memory['reclaimable_bytes'])} reclaimable"


def threads_summary(work: Scheduler) -> str:
    cap = f", CPU cap {work['cpu_percent']}%" if work["cpu_percent"] else ""
    return f"threads {work['threads']} of {work['max_threads']}{cap}"


def blocks_summary(kv: Kv) -> str:
    if not kv["total_blocks"]:
        return NO_POOL
    return (
        f"{kv['active_blocks']} active, {kv['cached_blocks']} cached, {kv['free_blocks']} free "
        f"of {kv['total_blocks']} blocks"
    )


def status_report(status: Status) -> list[str]:
    work, memory = status["scheduler"], status["memory"]
    ended = ", ".join(f"{count} {outcome}" for outcome, count in work["turns"].items() if count)
    sessions = "{open} open, {named} named, {active} active; connections {connections}"
    queue = "{state}; {running} running, {waiting} waiting".format_map(work)
    tokens = "{prompt_tokens} read, {cached_tokens} from cache, {completion_tokens} generated"
    summary = table(
        [
            ("llmuxd", f"{status['version']}, up {duration(status['uptime_s'])}"),
            ("model", clipped(status["model"], 2 * NAME_COLUMNS)),
            ("health", health_summary(status)),
            sleep_row(status["sleep"]),
            ("sessions", sessions.format_map(status["sessions"])),
            ("engine", f"{queue}; {threads_summary(work)}"),
            ("turns", ended or "none yet"),
            ("tokens", tokens.format_map(work)),
            ("memory", f"{memory_summary(memory)}; {reclaimable_summary(memory)}"),
            ("kv", blocks_summary(status["kv"])),
            ("heat", heat_summary(status["board"])),
        ]
    )
    return [*summary, "", *model_table(status["models"], *WORK_FIGURES)]


def sessions_report(sessions: list[SessionInfo]) -> list[str]:
    return session_table(sessions) if sessions else ["no sessions"]


def session_table(sessions: list[SessionInfo]) -> list[str]:
    # The name comes last, where its length and its alphabet cannot disturb the other columns.
    heading = ("ID", "UID", "PRIORITY", "STATE", "TOKENS", "KV", "IDLE", "MODEL", "NAME")
    rows = [
        (
            info["session"],
            info["uid"],
            info["priority"],
            info["state"],
            info["tokens"],
            info["residence"],
            duration(info["idle_ms"] / 1000),
            brief_name(info["model"]),
            info["name"] or "-",
        )
        for info in sessions
    ]
    return table([heading, *rows], "<><<><><<", gap=" ")


def kv_report(kv: Kv, models: list[ModelStatus]) -> list[str]:
    prompt, decode = millis(kv["prompt_allocation_p95_ms"]), millis(kv["decode_allocation_p95_ms"])
    disk = f"{kv['disk_blocks']} blocks, {size(kv['disk_bytes'])}, {kv['disk_errors']} errors"
    summary = table(
        [
            ("pool", blocks_summary(kv)),
            ("block", f"{kv['block_tokens']} tokens, {kv['type']}, aligned to {kv['alignment']} bytes"),
            ("shared", f"{kv['shared_blocks']} blocks"),
            ("reserved", f"{kv['reserved_blocks']} blocks"),
            ("evicted", f"{kv['evicted_blocks']} blocks"),
            ("sequences", f"{kv['sequences']}, {kv['blocks_per_sequence']:.1f} blocks each"),
            ("fragmentation", f"{kv['fragmentation']:.1%}"),
            ("hit rate", f"{kv['memory_hit_rate']:.1%} in memory, {kv['disk_hit_rate']:.1%} on disk"),
            ("allocation", f"p95 {prompt} prompt, {decode} decode; {kv['allocation_failures']} failed"),
            ("release", f"p95 {millis(kv['release_delay_p95_ms'])}"),
            ("disk", f"{kv['disk']}; {disk}"),
            ("written", f"{size(kv['bytes_written'])}; {size(kv['write_allowance_bytes'])} more allowed"),
        ]
    )
    return [*summary, "", *model_table(models, "POOL", "WINDOW")]


def memory_report(memory: Memory, models: list[ModelStatus], sleep: Sleep) -> list[str]:
    buffered = f"{size(memory['buffered_bytes'])} of {size(memory['buffer_limit_bytes'])}"
    plan = [(f"  {purpose}", size(planned)) for purpose, planned in memory["plan"].items()]
    use = [
        ("resident", memory_summary(memory)),
        ("reclaimable", size(memory["reclaimable_bytes"])),
        ("buffered", buffered),
        sleep_row(sleep),
    ]
    return [*table(use), "plan", *table(plan, "<>"), "", *model_table(models, "LEASED", "LOADS", "LAST LOAD")]


def board_report(board: Mapping[str, Any]) -> list[str]:
    return table(_with_unit(name, value) for name, value in board.items())


def _with_unit(name: str, value: Any) -> tuple[str, str]:
    """A field's name ends in its unit, so that whatever a board reports can be shown."""
    stem, _, unit = name.rpartition("_")
    units = {"bytes": size, "c": "{:.1f} C".format, "mhz": "{:.0f} MHz".format}
    label = (stem if unit in units else name).replace("_", " ")
    if value is None or value == []:
        return label, "-"
    if isinstance(value, bool):
        return label, "yes" if value else "no"
    if isinstance(value, list):
        return label, " ".join(map(str, value))
    return label, units[unit](value) if unit in units else str(value)


def latency_report(latency: dict[str, Percentiles]) -> list[str]:
    rows = [
        (name.replace("_", " "), of["count"], *map(millis, (of["p50_ms"], of["p95_ms"], of["p99_ms"])))
        if of["count"]
        else (name.replace("_", " "), 0, "-", "-", "-")
        for name, of in latency.items()
    ]
    return table([("", "COUNT", "P50", "P95", "P99"), *rows], "<>>>>")


def events_report(events: list[Event]) -> list[str]:
    if not events:
        return ["nothing recorded"]
    rows = [
        (
            f"{event['uptime_s']:.3f}",
            f"{'ERROR ' if event['error'] else ''}{event['kind']}",
            " ".join(f"{name}={value}" for name, value in event["fields"].items()),
        )
        for event in events
    ]
    return table([("UPTIME", "EVENT", "DETAILS"), *rows], "><<")


def snapshots_report(snapshots: list[PoolSnapshot]) -> list[str]:
    lines = []
    for snapshot in snapshots:
        kv = snapshot["kv"]
        reason = one_line(snapshot["reason"])
        lines.append(f"at {snapshot['uptime_s']:.3f} s, {snapshot['asked_blocks']} blocks asked: {reason}")
        lines.append(f"  {blocks_summary(kv)}; {kv['reserved_blocks']} reserved")
        columns = ("uid", "blocks", "tokens", "state")
        holders = [[sequence[column] for column in columns] for sequence in snapshot["sequences"]]
        lines += [f"  {line}" for line in table([[column.upper() for column in columns], *holders], ">>><")]
    return lines or ["nothing has been refused for memory"]

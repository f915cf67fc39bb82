"""The results as Markdown and as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.results import Comparison, Entry, Results, Row, percentile

_VERDICTS = {True: "met", False: "**missed**", None: ""}


def as_json(results: Results) -> str:
    document = asdict(results)
    document["comparisons"] = [asdict(each) | {"met": each.met} for each in results.comparisons]
    document["rows"] = {
        group: [asdict(row) | {"met": row.met} for row in rows] for group, rows in results.rows.items()
    }
    return json.dumps(document)


def as_markdown(results: Results) -> str:
    parts = ["\n".join(f"- {key}: {value}" for key, value in results.setup.items())]
    parts.append(
        "A figure is a median unless it says otherwise; brackets hold the least and greatest sample."
    )
    if results.comparisons:
        parts += [
            "## Side by side",
            _comparison_table(results.comparisons),
            _detail_table(results.comparisons),
        ]
    for group, rows in results.rows.items():
        parts += [
            f"## {group.capitalize()}",
            _table(["what", "measured", "target", "", "note"], map(_row, rows)),
        ]
    for heading, lines in (("Notes", results.notes), ("Not measured, because it failed", results.failures)):
        if lines:
            parts += [f"## {heading}", "\n".join(f"- {' '.join(line.split())}" for line in lines)]
    return "\n\n".join(parts)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _figure(value: float, unit: str, samples: Sequence[float] = ()) -> str:
    text = f"{number(value)}{'' if unit in ('', 'x', '%') else ' '}{unit}"
    # A total lies outside its samples, whose range would then mislead.
    if len(samples) > 1 and min(samples) <= value <= max(samples):
        text += f" ({number(min(samples))} to {number(max(samples))})"
    return text


def _row(row: Row) -> list[str]:
    bounds = (("≥", row.at_least), ("≤", row.at_most))
    target = ", ".join(f"{sign} {_figure(bound, row.unit)}" for sign, bound in bounds if bound is not None)
    return [row.title, _figure(row.value, row.unit, row.samples), target, _VERDICTS[row.met], row.note]


def _comparison_table(comparisons: Sequence[Comparison]) -> str:
    def cell(each: Comparison, entry: Entry | None) -> str:
        if entry is None:
            return ""
        return _figure(entry.value, each.unit, entry.samples) + (
            "" if entry.within_memory else ", over budget"
        )

    rows = [
        {
            "workload": each.title,
            "llmuxd": cell(each, each.ours),
            "best llama-server": cell(each, each.peer),
            "Ollama": cell(each, each.ollama),
            "over llama-server": _figure(each.advantage(each.peer), "x")
            if each.peer and each.ours.value
            else "",
            "must, aim": f"{each.must}x, {each.aim or each.must}x" if each.peer and each.must else "",
            "": _VERDICTS[each.met],
        }
        for each in comparisons
    ]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    return _table(columns, ([row[column] for column in columns] for row in rows))


def _detail_table(comparisons: Sequence[Comparison]) -> str:
    rows: list[list[str]] = []
    for each in comparisons:
        title = each.title
        for entry in filter(None, (each.ours, each.peer, each.ollama)):
            cells = [
                entry.contender,
                " / ".join(number(percentile(entry.first_text_ms, rank)) for rank in (50, 90, 99)),
                str(entry.generated_tokens),
                f"{entry.peak_bytes / MIB:.0f}",
                f"`{entry.settings}`" if entry.settings else "",
            ]
            # Two figures of one workload often come from the same run.
            if cells not in (row[1:] for row in rows):
                rows.append([title, *cells])
                title = ""
    header = [
        "workload",
        "server",
        "first text p50 / p90 / p99, ms",
        "tokens generated",
        "peak MiB",
        "settings",
    ]
    return _table(header, rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))

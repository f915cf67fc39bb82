"""A report as text for a person, and as JSON for a program. `files` has each case's file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llmuxd.daemon.common.escaping import one_line
from llmuxd.daemon.observe.console.formatting import millis, table
from llmuxd.tools.evaluation.report import Confusion, Outcome, Report
from llmuxd.tools.evaluation.task import compact

_MAX_LISTED = 10
_MAX_TEXT_CHARS = 300
_NONE = "(none)"


def score_name(report: Report) -> str:
    return "slot F1" if report.is_scored_by_slots else "accuracy"


def as_json(report: Report, files: Sequence[Path]) -> dict[str, Any]:
    right, expecting = report.tally(none_of_these=False)
    left_alone, off_topic = report.tally(none_of_these=True)
    return {
        "method": report.method,
        "cases": len(report.outcomes),
        "score": report.score,
        "accuracy": report.accuracy,
        "slot_f1": report.slot_f1,
        "with_answer": {"cases": expecting, "right": right},
        "none_of_these": {"cases": off_topic, "left_alone": left_alone},
        "failed": report.num_failed,
        "call_ms": report.call_ms,
        "confusions": [each._asdict() for each in report.confusions],
        "threshold": report.own_threshold,
        "thresholds": [each._asdict() for each in report.thresholds],
        "wrong": [
            {
                "file": str(file),
                "line": case.line,
                "text": case.text,
                "expected": case.answer,
                "given": answer.value,
                "confidence": answer.confidence,
                "error": answer.error,
            }
            for file, (case, answer, _) in _wrong(report, files)
        ],
    }


def as_lines(report: Report, files: Sequence[Path], lists_all: bool) -> list[str]:
    """The figures come last, where a terminal leaves them in sight."""
    limit = None if lists_all else _MAX_LISTED
    sections = (_wrong_cases(report, files, limit), _confusions(report, limit), _thresholds(report))
    return [line for section in map(list, sections) if section for line in (*section, "")] + _summary(report)


def _summary(report: Report) -> list[str]:
    total, times = len(report.outcomes), report.call_ms
    rows = [("measured", report.method), ("accuracy", _fraction(total - len(report.wrong), total))]
    if (off_topic := report.tally(none_of_these=True))[1]:
        if (expecting := report.tally(none_of_these=False))[1]:
            rows.append(("  with an answer", f"{_fraction(*expecting)} right"))
        rows.append(("  none of these", f"{_fraction(*off_topic)} left alone"))
    if report.num_failed:
        rows.append(("  failed", f"{report.num_failed} had no answer, and count as wrong"))
    if report.slot_f1 is not None:
        rows.append(("slot F1", f"{report.slot_f1:.3f}"))
    spread = f"p95 {millis(times['p95'])}, the first {millis(times['first'])}"
    return table([*rows, ("time a call", f"median {millis(times['median'])}, {spread}")])


def _fraction(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part} of {whole})"


def _wrong(report: Report, files: Sequence[Path]) -> list[tuple[Path, Outcome]]:
    return [pair for pair in zip(files, report.outcomes, strict=True) if not report.is_right(pair[1])]


def _wrong_cases(report: Report, files: Sequence[Path], limit: int | None) -> Iterator[str]:
    # A confident mistake is the one that no threshold catches, and often a wrong label in the file.
    wrong = sorted(_wrong(report, files), key=lambda pair: -(pair[1].answer.confidence or 0))
    if wrong:
        yield f"Wrong cases, the most confident first{_shortened(len(wrong), limit)}"
    for file, (case, answer, _) in wrong[:limit]:
        given = _clipped(answer.error) if answer.error else _spelled(answer.value)
        if answer.refused is not None:
            given += f", though nearest to {_spelled(answer.refused)}"
        confidence = "" if answer.confidence is None else f"  [{answer.confidence:.2f}]"
        yield f"  {one_line(str(file))}:{case.line}: {_clipped(case.text)}"
        yield f"    expected  {_spelled(case.answer)}"
        yield f"    given     {given}{confidence}"


def _confusions(report: Report, limit: int | None) -> Iterator[str]:
    if confusions := report.confusions:
        yield f"Confusions{_shortened(len(confusions), limit)}"
        rows = [("CASES", "EXPECTED", "GIVEN"), *map(_confusion_row, confusions[:limit])]
        yield from (f"  {line}" for line in table(rows, "><<"))


def _confusion_row(confusion: Confusion) -> tuple[int, str, str]:
    expected, given, count = confusion
    return count, _spelled(expected), "(another value)" if given == expected else _spelled(given)


def _thresholds(report: Report) -> Iterator[str]:
    rows: list[Sequence[object]] = []
    previous = (0, 0)
    for effect in report.thresholds:
        is_own = effect.threshold == report.own_threshold
        # A threshold that refuses nothing more than the one before says nothing new.
        if (refused := (effect.wrong_caught, effect.right_lost)) != previous or is_own:
            num_kept = effect.right_kept + effect.wrong_kept
            rows.append(
                (
                    f"{effect.threshold:.3f}",
                    f"{effect.wrong_caught} of {effect.wrong_caught + effect.wrong_kept}",
                    f"{effect.right_lost} of {effect.right_lost + effect.right_kept}",
                    f"{effect.right_kept / num_kept:.1%}" if num_kept else "-",
                    "in use" * is_own,
                )
            )
        previous = refused
    if rows:
        yield 'If answers below a confidence were taken as "none of these"'
        heading = ("THRESHOLD", "WRONG CAUGHT", "RIGHT LOST", "RIGHT AMONG THE REST", "")
        yield from (f"  {line}" for line in table([heading, *rows], ">>>><"))


def _shortened(total: int, limit: int | None) -> str:
    return "" if limit is None or total <= limit else f" ({limit} of {total}; --all lists them)"


def _spelled(answer: Any) -> str:
    return _NONE if answer is None else _clipped(answer if isinstance(answer, str) else compact(answer))


def _clipped(text: str) -> str:
    return one_line(text if len(text) <= _MAX_TEXT_CHARS else text[:_MAX_TEXT_CHARS] + "...")

"""Reads a file of examples: JSON Lines of text and answer, or CSV with those columns."""

import csv
import io
import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.evaluation.task import NONE_TEXT, Task
from llmuxd.tools.evaluation.text_file import bad_line, json_fault, parse_json, read_text

_SEPARATORS = ",;\t|"
# A spreadsheet may have a title and notes above its header.
_MAX_HEADER_LINE = 20


class Example(NamedTuple):
    text: str
    answer: Any  # None for "none of these"
    line: int


def read_examples(path: Path, task: Task) -> list[Example]:
    """Raises LlmuxdError, with the line and the cause, at the first fault."""
    content = read_text(path)
    is_json = content.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    examples = []
    for text, answer, line in _json_rows(path, content) if is_json else _csv_rows(path, content):
        try:
            if not isinstance(text, str) or not text.strip():
                raise ValueError("the text is empty" if isinstance(text, str) else "the text is not a string")
            checked = task.checked(answer) if is_json else _answer_in_cell(answer, task)
        except ValueError as error:
            raise bad_line(path, line, str(error)) from None
        except RecursionError:
            raise bad_line(path, line, "the answer is nested too deeply") from None
        if task.wants_text and checked and plain(checked) == NONE_TEXT:
            checked = None
        examples.append(Example(text.strip(), checked, line))
    if not examples:
        raise bad_input(f"{path} holds no examples")
    return with_one_spelling(examples) if task.wants_text else examples


def plain(label: str) -> str:
    """Without what typing varies: letter case and width, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".。").split()) or label


def with_one_spelling(examples: list[Example], settled: Iterable[str] = ()) -> list[Example]:
    """Spellings of one label become the one in `settled`, or else the commonest of them."""
    usual = {plain(label): label for label in sorted(settled)}
    for label, _ in Counter(each.answer for each in examples if each.answer).most_common():
        usual.setdefault(plain(label), label)
    return [each._replace(answer=usual[plain(each.answer)]) if each.answer else each for each in examples]


def _positions(names: Iterable[str]) -> tuple[int, int]:
    """Of the text and the answer, among a header's columns or an object's keys."""
    folded = [name.strip().lower() for name in names]
    wanted = "text", "label" if "label" in folded and "answer" not in folded else "answer"
    for name in wanted:
        if folded.count(name) != 1:
            raise ValueError(f'"{name}" is {"given twice" if name in folded else "missing"}')
    return folded.index(wanted[0]), folded.index(wanted[1])


def _json_rows(path: Path, content: str) -> Iterator[Example]:
    for line, source in enumerate(content.split("\n"), 1):
        if not source.strip():
            continue
        try:
            if not source.lstrip().startswith("{") or source.strip() == "{":
                raise ValueError('each line must be one whole object, {"text": ..., "answer": ...}')
            row = parse_json(source.rstrip())
            text, answer = (list(row.values())[position] for position in _positions(row))
        except json.JSONDecodeError as error:
            raise bad_line(path, line, json_fault(error)) from None
        except ValueError as error:
            raise bad_line(path, line, str(error)) from None
        yield Example(text, answer, line)


def _csv_rows(path: Path, content: str) -> Iterator[Example]:
    if not content.strip():
        return
    lines = io.StringIO(content)
    header_line, separator, header = _find_header(path, lines)
    text_at, answer_at = _positions(header)
    width = max(position for position, name in enumerate(header, 1) if name.strip())
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                cause = f"there are more cells than columns; put a cell that holds {separator!r} in quotes"
                raise bad_line(path, line, cause)
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) <= max(text_at, answer_at):
                    cause = (
                        f'a cell is missing; for "none of these", leave it empty but keep the {separator!r}'
                    )
                    raise bad_line(path, line, cause)
                yield Example(cells[text_at], cells[answer_at], line)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise bad_line(path, line, f"not valid CSV, as when a quote is left open: {error}") from None


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    for line, source in enumerate(itertools.islice(lines, _MAX_HEADER_LINE), 1):
        for separator in _SEPARATORS:
            try:
                header = next(csv.reader([source], delimiter=separator, skipinitialspace=True))
                _positions(header)
            except ValueError, csv.Error:
                continue
            return line, separator, header
    raise bad_line(path, 1, 'a CSV file needs a header with one column "text" and one column "answer"')


def _answer_in_cell(cell: str, task: Task) -> Any:
    """A cell has no types: it holds JSON, or else a label, a schema's string or a tool's name."""
    cell = cell.strip()
    if cell.lower() in ("", "null"):
        return task.checked(None)
    if task.wants_text and not cell.startswith('{"'):
        return task.checked(cell)
    try:
        return task.checked(parse_json(cell))
    except json.JSONDecodeError as error:
        if cell.startswith(("{", "[")):
            raise ValueError(f"the answer is {json_fault(error)}") from None
    except ValueError:
        if cell.startswith(("{", "[", '"')):
            raise
    try:
        return task.checked({"name": cell} if task.wants_calls else cell)
    except ValueError:
        if cell.lower() == NONE_TEXT:
            return task.checked(None)
        raise

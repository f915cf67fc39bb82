"""Reads a user's text or JSON file, and says where it is at fault."""

import json
from pathlib import Path
from typing import Any

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input

MAX_FILE_BYTES = 16 * MIB


def bad_line(path: Path, line: int, cause: str) -> LlmuxdError:
    error = bad_input(f"{path}, line {line}: {cause}")
    error.details.update(file=str(path), line=line)
    return error


def read_text(path: Path) -> str:
    """With every line ending as a line feed."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise bad_input(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise bad_input(f"{path} is over the limit of {MAX_FILE_BYTES // MIB} MiB")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise bad_line(path, line, "this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise bad_line(path, error.lineno, json_fault(error)) from None
    except (ValueError, RecursionError) as error:
        raise bad_input(f"{path} is not valid JSON: {error}") from None


def read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := read_json(path), dict):
        raise bad_input(f'the schema {path} must be a JSON object, such as {{"type": "string"}}')
    return schema


def parse_json(text: str) -> Any:
    """Raises ValueError also for what would be lost without a word: a repeated key, or half a character."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("a \\u escape is half of a character") from None
    return value


def json_fault(error: json.JSONDecodeError) -> str:
    return f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice")
        members[key] = value
    return members

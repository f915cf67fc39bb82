"""Results go to standard output and everything else to standard error, with nothing a terminal would obey."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from llmuxd.daemon.common.escaping import harmless, one_line
from llmuxd.protocol.errors import LlmuxdError

BOLD, DIM, REVERSE, RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = (
    "1",
    "2",
    "7",
    "31",
    "32",
    "33",
    "34",
    "35",
    "36",
)


def can_draw(stream: TextIO) -> bool:
    """Whether it is a terminal that understands cursor movement."""
    return stream.isatty() and os.environ.get("TERM", "dumb") != "dumb"


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    if not style or not can_draw(stream or sys.stdout) or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{style}m{text}\x1b[0m"


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_model_text(text: str) -> None:
    """A pipe or a file gets the exact text."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str) -> None:
    print(paint(harmless(text), DIM, sys.stderr), file=sys.stderr)


@contextlib.contextmanager
def progress_line(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that shows how much is done, on a terminal only."""

    def draw(text: str) -> None:
        if can_draw(sys.stderr):
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda done, total: draw(f"{done} of {total} {unit}")
    finally:
        draw("")


def report_error(error: LlmuxdError, as_json: bool) -> None:
    if as_json:
        failure = {"code": error.code, "message": error.message, "details": error.details}
        print(json.dumps({"error": failure}), file=sys.stderr)
    else:
        print(f"llmuxctl: {one_line(str(error))}", file=sys.stderr)

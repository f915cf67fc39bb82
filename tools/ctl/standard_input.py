"""Text from a pipe, a file or the keyboard."""

import sys

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.ctl.output import note


def read_piped(limit: int) -> str:
    if not sys.stdin:
        return ""
    if sys.stdin.isatty():
        note("Type the text, then Ctrl-D.")
    # Logs hold stray bytes, and one of them should not cost the answer.
    with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
        text = stdin.read(limit + 1)
    if len(text) > limit:
        raise LlmuxdError(Code.TOO_LARGE, f"standard input is over the limit of {limit} bytes", limit=limit)
    return text

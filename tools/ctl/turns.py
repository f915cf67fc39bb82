"""What the commands that run a model share: their options, their session, and showing a reply as it comes."""

import argparse
import json
import math
import sys
from typing import Any

from llmuxd.protocol.client import Client, Session, Stream
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.shapes import Hello, Reply
from llmuxd.tools.ctl.connection import LOADING_S, answer_within, seconds
from llmuxd.tools.ctl.output import can_draw, note, print_model_text

SAMPLING_OPTIONS = ("max_tokens", "temperature", "seed", "stop")
MODEL_HELP = "a name or alias from `llmuxctl models` (default: the daemon's own)"


def utf8(word: str) -> str:
    """The type of an argument that is text. Under an ASCII locale, Python leaves other bytes undecoded."""
    return word.encode(errors="surrogateescape").decode()


def count(word: str) -> int:
    """The type of an argument that is a number of things."""
    if (value := int(word)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return value


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=utf8, metavar="MODEL", help=MODEL_HELP)
    add("--adapter", type=utf8, metavar="NAME", help="a tuned adapter, with its own model, prompt and tools")
    add("--system", type=utf8, metavar="TEXT", help="the system prompt")


def add_scheduling_arguments(parser: argparse.ArgumentParser, priority: str) -> None:
    add = parser.add_argument
    add("--priority", choices=("interactive", "normal", "background"), default=priority)
    add("--timeout", type=seconds, metavar="SECONDS", help="give up on a call after this long")


def add_turn_arguments(parser: argparse.ArgumentParser, priority: str) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--session", type=utf8, metavar="NAME", help="keep the conversation under this name, or go on with it"
    )
    add("--max-tokens", type=int, metavar="N", help="the longest reply (default: 256)")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--seed", type=int, metavar="N")
    add(
        "--stop",
        type=utf8,
        action="append",
        metavar="TEXT",
        help="end the reply before this text; may be repeated",
    )
    add_scheduling_arguments(parser, priority)


def scheduling(args: argparse.Namespace) -> dict[str, Any]:
    return {"priority": args.priority, "timeout_ms": args.timeout and math.ceil(args.timeout * 1000)}


def turn_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in SAMPLING_OPTIONS} | scheduling(args)
    return {name: value for name, value in options.items() if value is not None}


def greet(client: Client, args: argparse.Namespace) -> Hello:
    with answer_within(args.timeout or LOADING_S):
        return client.hello()


def warn_of_hold(client: Client) -> None:
    """A person would take the silence for a fault."""
    if sys.stderr.isatty() and client.status()["sleep"]["held"]:
        note("llmuxctl: the daemon is held asleep, so this waits; `llmuxctl wake` ends the hold")


def open_session(client: Client, args: argparse.Namespace, **options: Any) -> Session:
    try:
        with answer_within(args.timeout or LOADING_S):
            return client.open(
                args.system, name=args.session, model=args.model, adapter=args.adapter, **options
            )
    except LlmuxdError as error:
        flag = {"system": "--system", "json_schema": "--schema"}.get(error.details.get("parameter", ""))
        if flag and (stored := error.details.get("session")):
            # The daemon's own advice names a parameter that has no option here.
            error.message = (
                f"{flag} differs from the stored session's: leave it out, "
                f"or erase that session with `llmuxctl close {stored}`"
            )
        raise


class ReplyPrinter:
    """Prints one reply as it streams. However that ends, the cursor is left at the start of a line."""

    def __init__(self) -> None:
        self.num_chars = 0
        self._mid_line = False
        self._showing_progress = False

    def start(self, session: Session, text: str, args: argparse.Namespace) -> Stream:
        return session.stream(text, on_progress=self._show_progress, **turn_options(args))

    def print(self, piece: str) -> None:
        if piece:
            self._clear_progress()
            self.num_chars += len(piece)
            self._mid_line = not piece.endswith("\n")
            print_model_text(piece)

    def print_calls(self, reply: Reply) -> None:
        for call in reply.tool_calls:
            self.print("\n" * self._mid_line + json.dumps(call, ensure_ascii=False) + "\n")

    def __enter__(self) -> ReplyPrinter:
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear_progress()
        if self._mid_line:
            print(flush=True)

    def _show_progress(self, done: int, total: int) -> None:
        # Not in a pipeline, whose later programs may be using the terminal.
        if can_draw(sys.stderr) and sys.stdout.isatty() and not self.num_chars:
            print(f"\r\x1b[Kreading: {done} of {total} tokens", end="", file=sys.stderr, flush=True)
            self._showing_progress = True

    def _clear_progress(self) -> None:
        if self._showing_progress:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._showing_progress = False

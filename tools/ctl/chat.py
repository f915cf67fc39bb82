"""llmuxctl chat: a conversation at the terminal."""

import argparse
import contextlib
import io
import sys

from llmuxd.daemon.common.escaping import one_line
from llmuxd.daemon.observe.console.formatting import millis
from llmuxd.protocol.client import Client, Session
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.shapes import Reply
from llmuxd.tools.ctl.exit_codes import Exit, exit_code
from llmuxd.tools.ctl.output import note, print_json, print_model_text, report_error
from llmuxd.tools.ctl.turns import ReplyPrinter, add_turn_arguments, greet, open_session, warn_of_hold

HELP = "Ctrl-C stops a reply, Ctrl-D leaves. Also /history, /reset, /help, /quit."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_turn_arguments(parser, priority="interactive")
    parser.epilog = HELP


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=None if sys.stdin.isatty() else "utf-8-sig", errors="replace")
    with Client(args.socket) as client:
        greet(client, args)
        with open_session(client, args, priority=args.priority) as session:
            if sys.stdin.isatty():
                # Importing it gives input() editing and recall. Small boards' Pythons may lack it.
                with contextlib.suppress(ImportError):
                    import readline  # noqa: F401
                model = one_line(session.info()["model"])
                note(f"{model}, {'resuming ' if session.resumed else ''}session {session.id}\n{HELP}")
            _converse(client, session, args)
    return Exit.OK


def _converse(client: Client, session: Session, args: argparse.Namespace) -> None:
    """A person carries on after Ctrl-C or a refused turn. A script on standard input stops there."""
    at_terminal = sys.stdin.isatty()
    prompt = "> " if at_terminal and sys.stdout.isatty() else ""
    while True:
        try:
            text = input(prompt).strip()
            if text.lower() in ("/quit", "/exit"):
                return
            if text:
                warn_of_hold(client)
                _obey(session, text, args)
        except EOFError:
            print(end="\n" if prompt else "")
            return
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print(file=sys.stderr)
        except LlmuxdError as error:
            if not at_terminal or exit_code(error) in (Exit.UNREACHABLE, Exit.NOT_FOUND):
                raise
            report_error(error, args.json)


def _obey(session: Session, text: str, args: argparse.Namespace) -> None:
    # Only these exact words: a question may well begin with a path.
    match text.lower():
        case "/help":
            note(HELP)
        case "/reset":
            session.reset()
            note("[the conversation is forgotten]")
        case "/history" if args.json:
            print_json({"messages": session.history()})
        case "/history":
            print_model_text("".join(f"{said['role']}: {said['text']}\n" for said in session.history()))
        case _:
            reply = _take_turn(session, text, args)
            if args.json:
                print_json(reply._asdict())
            elif sys.stdin.isatty():
                note(f"[{_summary(reply)}]")


def _take_turn(session: Session, text: str, args: argparse.Namespace) -> Reply:
    with ReplyPrinter() as printer:
        stream = printer.start(session, text, args)
        try:
            for piece in stream:
                printer.print("" if args.json else piece)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            # If the turn finished first it is in the history, so the person should see all of it.
            if stream.abort().finish != "aborted" and not args.json:
                printer.print(stream.reply.text[printer.num_chars :])
        if not args.json:
            printer.print_calls(stream.reply)
        return stream.reply


def _summary(reply: Reply) -> str:
    if reply.finish == "aborted":
        return "stopped; this turn is not remembered"
    count, timing = reply.usage["completion_tokens"], reply.timing
    parts = [f"{count} tokens", f"first in {millis(timing['first_token_ms'])}"]
    if count > 1 and (writing_ms := timing["total_ms"] - timing["first_token_ms"]) > 0:
        parts.append(f"{(count - 1) * 1000 / writing_ms:.1f} a second")
    if reply.confidence is not None:
        parts.append(f"confidence {reply.confidence:.2f}")
    if reply.finish == "length":
        parts.append("cut off: see --max-tokens")
    if reply.dropped_turns:
        parts.append(f"oldest turns dropped: {reply.dropped_turns}")
    return ", ".join(parts)

"""llmuxctl ask: one turn, made to sit in a pipe."""

import argparse
import json
import select
import sys
from pathlib import Path

from llmuxd.protocol.client import Client, Session
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.shapes import Reply
from llmuxd.tools.ctl.exit_codes import UNFINISHED, Exit, bad_input
from llmuxd.tools.ctl.output import note, print_json, print_model_text
from llmuxd.tools.ctl.standard_input import read_piped
from llmuxd.tools.ctl.turns import (
    SAMPLING_OPTIONS,
    ReplyPrinter,
    add_turn_arguments,
    greet,
    open_session,
    scheduling,
    turn_options,
    utf8,
    warn_of_hold,
)
from llmuxd.tools.evaluation.text_file import read_schema

SILENT_INPUT_S = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "question", nargs="*", type=utf8, help="put after standard input, if that is a pipe or a file"
    )
    add_turn_arguments(parser, priority="normal")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument(
        "--schema", type=Path, metavar="FILE", help="answer with JSON that fits this JSON Schema"
    )
    shape.add_argument("--choose", metavar="A,B,C", type=_options, help="answer with one of these")


def run(args: argparse.Namespace) -> int:
    _refuse_conflicts(args)
    with Client(args.socket) as client:
        limits = greet(client, args)["limits"]
        schema = None if args.schema is None else read_schema(args.schema)
        text = _read_text(" ".join(args.question), limits["history_bytes"])
        # As the session's schema rather than the turn's, so that the model is shown it.
        with open_session(client, args, json_schema=schema) as session:
            warn_of_hold(client)
            if args.choose:
                _choose(session, text, args)
            elif schema is not None or (session.resumed and session.info()["has_schema"]):
                _answer_in_json(session, text, args)
            else:
                _answer(session, text, args)
    return Exit.OK


def _answer(session: Session, text: str, args: argparse.Namespace) -> None:
    if args.json:
        reply = session.chat(text, **turn_options(args))
        print_json(reply._asdict())
    else:
        with ReplyPrinter() as printer:
            stream = printer.start(session, text, args)
            for piece in stream:
                printer.print(piece)
            printer.print_calls(stream.reply)
        reply = stream.reply
    if reply.finish == "aborted":
        raise _unfinished(reply)
    if reply.finish == "length" and not args.json:
        note(f"llmuxctl: {_unfinished(reply).message}")


def _answer_in_json(session: Session, text: str, args: argparse.Namespace) -> None:
    try:
        reply = session.chat(text, **turn_options(args))
    except LlmuxdError as error:
        error.details.pop("text", None)  # a timeout's half-written JSON
        raise
    if reply.finish != "stop":
        raise _unfinished(reply)
    if args.json:
        print_json(reply._asdict())
    else:
        print_model_text(reply.text + "\n")
        if reply.adjusted:
            note(
                f"llmuxctl: moved to the nearest number that the schema allows: {json.dumps(reply.adjusted)}"
            )


def _choose(session: Session, text: str, args: argparse.Namespace) -> None:
    # The options are not added to the prompt: a very small model then tends to repeat the first of them.
    choice = session.choose(text, args.choose, **scheduling(args))
    if choice.choice is None:
        raise LlmuxdError(UNFINISHED, "the turn was aborted")
    if args.json:
        print_json(choice._asdict())
    else:
        print_model_text(choice.choice + "\n")


def _unfinished(reply: Reply) -> LlmuxdError:
    if reply.finish == "aborted":
        return LlmuxdError(UNFINISHED, "the turn was aborted")
    count = reply.usage["completion_tokens"]
    return LlmuxdError(UNFINISHED, f"the reply was cut off after {count} tokens; --max-tokens allows more")


def _options(listing: str) -> list[str]:
    options = [option.strip() for option in utf8(listing).split(",")]
    if len(options) < 2 or not all(options):
        raise argparse.ArgumentTypeError("give two or more options, none of them empty, as in yes,no")
    return options


def _refuse_conflicts(args: argparse.Namespace) -> None:
    if args.schema is not None and args.stop:
        raise bad_input("--stop could cut the JSON short, so it cannot go with --schema")
    for name in SAMPLING_OPTIONS if args.choose else ():
        if getattr(args, name) is not None:
            raise bad_input(f"--choose scores its options, so --{name.replace('_', '-')} has no meaning")


def _read_text(question: str, limit: int) -> str:
    piped = ""
    if sys.stdin and not (question and sys.stdin.isatty()):
        if question and not select.select([sys.stdin], [], [], SILENT_INPUT_S)[0]:
            note("llmuxctl: waiting for standard input; add </dev/null if there is none")
        piped = read_piped(limit)
    text = "\n\n".join(part for part in (piped.rstrip("\n"), question) if part.strip())
    if not text:
        raise bad_input("there is nothing to ask: give a question, or pipe text in")
    return text

"""llmuxctl wake."""

import argparse

from llmuxd.tools.ctl import report
from llmuxd.tools.ctl.connection import LOADING_S, add_timeout, operator
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.turns import MODEL_HELP, utf8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", type=utf8, metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model", type=utf8, metavar="MODEL", help="the same, as `ask` and `chat` take it")
    add_timeout(parser, LOADING_S)


def run(args: argparse.Namespace) -> int:
    if args.name is not None and args.model is not None:
        raise bad_input("name the model once")
    with operator(args.socket, answer_s=args.timeout) as client:
        result = client.call("wake", model=args.model if args.name is None else args.name)
    report.show(args, result)
    return Exit.OK

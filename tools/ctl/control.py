"""llmuxctl abort and llmuxctl close."""

import argparse

from llmuxd.daemon.observe.console.commands import session_id
from llmuxd.tools.ctl import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("session", metavar="ID", help="as `llmuxctl sessions` lists it")


def run(args: argparse.Namespace) -> int:
    return report.run(args, session=session_id(args.session))

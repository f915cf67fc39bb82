"""The reports that llmuxctl shares with the serial console."""

import argparse
from typing import Any

from llmuxd.daemon.observe.console.commands import COMMANDS
from llmuxd.tools.ctl.connection import operator
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """A report takes none."""


def run(args: argparse.Namespace, **params: int) -> int:
    with operator(args.socket) as client:
        result = client.call(COMMANDS[args.command].method, **params)
    show(args, result)
    return Exit.OK


def show(args: argparse.Namespace, result: dict[str, Any]) -> None:
    command = COMMANDS[args.command]
    if args.json:
        # In the wire's own shape, so that one page documents both.
        print_json(command.select(result))
    else:
        print("\n".join(command.report(result)), flush=True)

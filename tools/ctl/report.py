"""The reports that llmuxctl shares with the serial console."""

import argparse

from llmuxd.daemon.observe.console.commands import COMMANDS
from llmuxd.tools.ctl.connection import operator
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """A report takes none."""


def run(args: argparse.Namespace, **params: int) -> int:
    command = COMMANDS[args.command]
    with operator(args.socket) as client:
        result = client.call(command.method, **params)
    if args.json:
        # In the wire's own shape, so that one page documents both.
        print_json({command.section: result[command.section]} if command.section else result)
    else:
        print("\n".join(command.report(command.select(result))))
    return Exit.OK

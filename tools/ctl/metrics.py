"""llmuxctl metrics."""

import argparse

from llmuxd.tools.ctl.connection import operator
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For a Prometheus server to scrape, `llmuxctl gateway` serves the same text at /metrics."


def run(args: argparse.Namespace) -> int:
    with operator(args.socket) as client:
        text = client.metrics()
    if args.json:
        print_json({"text": text})
    else:
        print(text, end="")
    return Exit.OK

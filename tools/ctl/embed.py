"""llmuxctl embed: a vector for each text."""

import argparse
import io

from llmuxd.protocol.client import Client
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.output import print_json
from llmuxd.tools.ctl.standard_input import read_piped
from llmuxd.tools.ctl.turns import add_scheduling_arguments, greet, scheduling, utf8, warn_of_hold

EMBEDDING_MODEL_HELP = "an embedding model, if the daemon has several"
_MAX_INPUT_BYTES = MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("texts", nargs="*", type=utf8, metavar="TEXT", help="left out: each line of standard input")
    add("--model", type=utf8, metavar="MODEL", help=EMBEDDING_MODEL_HELP)
    add_scheduling_arguments(parser, priority="normal")
    parser.epilog = "Each vector is printed as a JSON array, on a line of its own."


def run(args: argparse.Namespace) -> int:
    with Client(args.socket) as client:
        greet(client, args)
        # Blank lines too, so that the output's lines match the input's.
        texts = args.texts or [line.removesuffix("\n") for line in io.StringIO(read_piped(_MAX_INPUT_BYTES))]
        if not texts:
            raise bad_input("there is nothing to embed: give texts, or pipe lines in")
        warn_of_hold(client)
        vectors = client.embed(texts, args.model, **scheduling(args))
    if args.json:
        print_json({"vectors": vectors})
    else:
        for vector in vectors:
            print_json(vector)
    return Exit.OK

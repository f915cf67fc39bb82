"""The options that may come anywhere in a command line."""

import argparse


def add_global_arguments(parser: argparse.ArgumentParser) -> None:
    # No defaults, which would undo what came earlier in the line.
    add, unset = parser.add_argument, argparse.SUPPRESS
    add("--socket", default=unset, metavar="PATH", help="the daemon's socket (or set LLMUXD_SOCKET)")
    add("--json", default=unset, action="store_true", help="print JSON, for a program to read")

"""llmuxctl: finds the command, imports only that one, and turns its outcome into an exit code."""

import argparse
import importlib
import io
import os
import sys

from llmuxd.daemon.observe.console.commands import COMMANDS as SHARED_COMMANDS
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.version import VERSION
from llmuxd.tools.ctl.exit_codes import Exit, exit_code, failure
from llmuxd.tools.ctl.options import add_global_arguments
from llmuxd.tools.ctl.output import report_error

_MODULES = {"abort": "ctl.control", "close": "ctl.control", "sleep": "ctl.sleep", "wake": "ctl.wake"}
# Each module, under llmuxd.tools, has add_arguments(parser) and run(args) -> int.
COMMANDS = {
    "chat": ("ctl.chat", "talk to a model"),
    "ask": ("ctl.ask", "one question, from the arguments and standard input"),
    "collection": ("ctl.collection", "classify by examples, or search documents"),
    "embed": ("ctl.embed", "a vector for each text"),
    **{
        name: (_MODULES.get(name, "ctl.report"), command.summary) for name, command in SHARED_COMMANDS.items()
    },
    "top": ("ctl.top", "a live view of sessions, the KV pool, rates and heat"),
    "metrics": ("ctl.metrics", "the metrics, in Prometheus's format"),
    "wait": ("ctl.wait", "wait until the daemon serves"),
    "doctor": ("ctl.doctor", "check the installation, and say how to fix it"),
    "pull": ("pull.command", "download a model, or convert a fine-tune"),
    "eval": ("evaluation.command", "measure how often a model, adapter or collection is right"),
    "tune": ("tune.command", "train an adapter on a file of examples"),
    "bench": ("bench.command", "measure this machine"),
    "gateway": ("gateway.command", "serve OpenAI's HTTP API"),
}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal keeps Python's encoding. A program gets UTF-8, which is what JSON is written in.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    args = _main_parser().parse_args(argv, argparse.Namespace(socket=None, json=False))
    args.command, *arguments = args.command
    module_name, summary = COMMANDS[args.command]
    try:
        module = importlib.import_module(f"llmuxd.tools.{module_name}")
        parser = _parser(f"llmuxctl {args.command}", summary)
        module.add_arguments(parser)
        code = int(module.run(parser.parse_args(arguments, args)))
        sys.stdout.flush()
    except LlmuxdError as error:
        report_error(error, args.json)
        return exit_code(error)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except OSError as error:
        # Or Python would try the unwritable output again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return Exit.PIPE_CLOSED
        report_error(failure(str(error)), args.json)
        return Exit.FAILED
    return code


def _parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_global_arguments(parser)
    return parser


def _main_parser() -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:12}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = _parser("llmuxctl", f"Use and inspect the llmuxd daemon.\n\ncommands:{listing}")
    parser.add_argument("--version", action="version", version=f"llmuxctl {VERSION}")
    parser.add_argument(
        "command", nargs=argparse.PARSER, choices=COMMANDS, metavar="COMMAND", help="see COMMAND --help"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())

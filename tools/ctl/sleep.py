"""llmuxctl sleep. A hold belongs to a connection, so it lasts only while this process does."""

import argparse
import contextlib
import signal
import subprocess
import sys
import threading
import time

from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.ctl import report
from llmuxd.tools.ctl.connection import LOADING_S, OPERATOR_CONNECT_S, add_timeout, answer_within
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.output import note

CHECK_INTERVAL_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hold", action="store_true", help="keep turns waiting until Ctrl-C, SIGTERM or `llmuxctl wake`"
    )
    add_timeout(parser, LOADING_S)
    parser.add_argument(
        "program", nargs="*", metavar="-- PROGRAM", help="with --hold: run this, and hold until it ends"
    )


def run(args: argparse.Namespace) -> int:
    if args.program and not args.hold:
        raise bad_input("a program needs --hold, or any turn would take the memory back while it runs")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Client(args.socket, OPERATOR_CONNECT_S) as client:
        # No deadline after this: a daemon that is slow to answer must not cost the hold.
        with answer_within(args.timeout):
            client.hello(operator=True)
            result = client.call("sleep", hold=args.hold)
        if args.program:
            return _run_program(client, args.program)
        if not args.hold:
            report.show(args, result)
            return Exit.OK
        with contextlib.suppress(KeyboardInterrupt):
            report.show(args, result)
            if sys.stderr.isatty():
                note("Turns wait while this runs. Ctrl-C or `llmuxctl wake` ends the hold.")
            _wait_for_wake(client)
    return Exit.OK


def _wait_for_wake(client: Client) -> None:
    try:
        while client.status()["sleep"]["held"]:
            time.sleep(CHECK_INTERVAL_S)
    except LlmuxdError as error:
        error.message += ", and the hold with it"
        raise


def _run_program(client: Client, program: list[str]) -> int:
    # The hold must outlast the program, from its first instant. Ctrl-C reaches it from the terminal.
    early: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.signal(signal.SIGTERM, lambda number, frame: early.append(number))
    try:
        child = subprocess.Popen(program)
    except OSError as error:
        raise bad_input(f"cannot run {program[0]}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, lambda number, frame: child.terminate())
    if early:
        child.terminate()

    def watch() -> None:
        with contextlib.suppress(LlmuxdError):
            _wait_for_wake(client)
        if child.returncode is None:
            note(f"llmuxctl: the hold has ended before {program[0]}: llmuxd was woken or stopped")

    threading.Thread(target=watch, daemon=True).start()
    code = child.wait()
    return code if code >= 0 else 128 - code

"""llmuxctl top."""

import argparse
import contextlib
import sys
import time

from llmuxd.daemon.common.escaping import one_line
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.ctl.connection import OPERATOR_CONNECT_S, operator, seconds
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.output import can_draw, print_json
from llmuxd.tools.ctl.screen import Screen, full_screen, terminal_size
from llmuxd.tools.ctl.top_view import Sample, draw, token_rates

MIN_INTERVAL_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interval", type=seconds, default=1.0, metavar="SECONDS", help="default: 1")
    parser.add_argument("--once", action="store_true", help="print one frame, as it does into a pipe")
    parser.epilog = "q or Ctrl-C leaves."


def run(args: argparse.Namespace) -> int:
    interval_s = max(args.interval, MIN_INTERVAL_S)
    first = _sample(args.socket, OPERATOR_CONNECT_S)
    if can_draw(sys.stdout) and not (args.once or args.json):
        with contextlib.suppress(KeyboardInterrupt), full_screen() as screen:
            _follow(screen, args.socket, first, interval_s)
        return Exit.OK
    time.sleep(interval_s)
    sample = _sample(args.socket)
    rates = token_rates(first.status, sample.status)
    if args.json:
        print_json(sample._asdict() | {"tokens_per_s": rates})
    else:
        print("\n".join(line.rstrip() for line in draw(sample, rates, terminal_size()[0], None)))
    return Exit.OK


def _follow(screen: Screen, socket: str | None, first: Sample, interval_s: float) -> None:
    previous: Sample | None = first
    while True:
        try:
            sample = _sample(socket)
        except LlmuxdError as error:
            previous = None
            screen.show([f"waiting for llmuxd ({one_line(error.code)}); q leaves"])
        else:
            # Counters begin again when the daemon does.
            if previous is None or previous.status["uptime_s"] > sample.status["uptime_s"]:
                previous = sample
            screen.show(draw(sample, token_rates(previous.status, sample.status), *terminal_size()))
            previous = sample
        if screen.wants_to_quit(interval_s):
            return


def _sample(socket: str | None, connect_s: float = 0) -> Sample:
    # A connection for each frame: a forgotten top holds none of the few reserved ones, and outlives restarts.
    with operator(socket, connect_s) as client:
        return Sample(client.status(), client.sessions(), client.diagnostics()["pool_map"])

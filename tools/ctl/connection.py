"""Reaching the daemon without ever hanging on one that has stopped answering."""

import argparse
import contextlib
import signal
from collections.abc import Iterator

from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import Code, LlmuxdError

# An operator asks whether the daemon is up, and wants to hear soon that it is not.
OPERATOR_CONNECT_S = 3.0
OPERATOR_ANSWER_S = 15.0
# A board may take this long to load a model or to save its KV, and the socket exists before the first load.
LOADING_S = 180.0
MAX_SECONDS = 1e6


@contextlib.contextmanager
def answer_within(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        message = f"no answer in {seconds:.3g} s: the daemon is still loading or saving, or is stuck"
        raise LlmuxdError(Code.TIMEOUT, message)

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextlib.contextmanager
def operator(
    socket: str | None, connect_s: float = OPERATOR_CONNECT_S, answer_s: float = OPERATOR_ANSWER_S
) -> Iterator[Client]:
    """One of the connections that are kept for llmuxctl, for a few quick calls."""
    with Client(socket, connect_s) as client, answer_within(answer_s):
        client.hello(operator=True)
        yield client


def add_timeout(parser: argparse.ArgumentParser, default_s: float) -> None:
    parser.add_argument(
        "--timeout", type=seconds, default=default_s, metavar="SECONDS", help=f"default: {default_s:g}"
    )


def seconds(word: str) -> float:
    """The type of an option that is a length of time."""
    value = float(word)
    if not 0 < value <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"seconds must be above 0 and at most {MAX_SECONDS:.0f}")
    return value

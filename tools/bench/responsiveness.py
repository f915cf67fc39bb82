"""How quickly the daemon reacts while it is busy, and how still it is when idle."""

import contextlib
import time
from collections.abc import Iterator

from llmuxd.protocol.client import Stream
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.prose import Prose
from llmuxd.tools.bench.results import Row, median, milliseconds, percentile, since_ms, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.side_by_side import LONG_PROMPT_TOKENS
from llmuxd.tools.bench.wire import Wire


@contextlib.contextmanager
def _long_prompt(
    daemon: OwnDaemon, rig: Rig, prose: Prose, priority: Priority = "normal"
) -> Iterator[Stream]:
    """A turn at a random point of reading its prompt. It must still be at it when the block ends."""
    with daemon.client.open(SYSTEM, priority=priority) as session:
        stream = session.stream(prose.passage(LONG_PROMPT_TOKENS), max_tokens=64)
        time.sleep(rig.seconds_to_read(prose.random.uniform(30, 160)))
        yield stream
        if stream.abort().finish != "aborted":
            raise BenchError("the long prompt ended too soon: this model is too small to measure")


def abort(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("abort")
    samples = []
    with rig.daemon() as daemon:
        for _ in range(rig.size(30, 4)):
            with _long_prompt(daemon, rig, prose) as stream:
                samples.append(milliseconds(stream.abort))
    yield timing("abort to response, in the middle of a long prompt", samples, at_most=3.2)
    yield Row("the same: slowest", max(samples), "ms", at_most=100)


def deadline(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("deadline")
    lateness = []
    with rig.daemon() as daemon:
        session = daemon.client.open(SYSTEM)
        for _ in range(rig.size(20, 4)):
            text, timeout_ms = prose.passage(LONG_PROMPT_TOKENS), prose.random.randrange(50, 200)
            started = time.monotonic()
            try:
                session.chat(text, timeout_ms=timeout_ms)
            except LlmuxdError as error:
                if error.code != Code.TIMEOUT:
                    raise
                lateness.append(since_ms(started) - timeout_ms)
            else:
                raise BenchError("a turn beat its deadline: this model is too small to measure")
    yield timing("lateness of a deadline's error", lateness, at_most=5)
    yield Row("the same: earliest", min(lateness), "ms", at_least=0)
    yield Row("the same: latest", max(lateness), "ms", at_most=5)


def first_text(daemon: OwnDaemon, label: str, question: str, priority: Priority = "interactive") -> float:
    """A different one-token `label` makes the same question new to the cache, and no more work."""
    chat = daemon.converse(SYSTEM, priority)
    turn = chat.say(f"{label}: {question}", 1)
    chat.close()
    return turn.first_text_ms


def overtaking(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("overtaking")
    idle, beside, after = [], [], []
    with rig.daemon() as daemon:
        first_text(daemon, "W", prose.question())
        for _ in range(rig.size(12, 3)):
            question = prose.question()
            idle.append(first_text(daemon, "A", question))
            with _long_prompt(daemon, rig, prose, "background"):
                beside.append(first_text(daemon, "B", question) - idle[-1])
            with _long_prompt(daemon, rig, prose) as stream:
                after.append(
                    milliseconds(stream.abort) + first_text(daemon, "C", question, "normal") - idle[-1]
                )
    yield timing("first text of a short turn on an idle daemon", idle)
    yield timing("added to it by a 1,200-token background prompt", beside, at_most=10)
    yield timing("added to it by aborting a long prompt just before", after, at_most=10)


def churn(rig: Rig) -> Iterator[Row]:
    rates = []
    with rig.daemon() as daemon, contextlib.closing(Wire(daemon.socket)) as wire:
        for _ in range(rig.size(60, 5)):
            started = time.monotonic()
            opened = wire.pipeline("session.open", [{}] * 100)
            wire.pipeline("session.close", [{"session": result["session"]} for result in opened])
            rates.append(len(opened) / (time.monotonic() - started))
    yield Row("sessions opened and closed, pipelined", median(rates), "sessions/s", rates, at_least=6400)


def status(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("status")
    samples = []
    with rig.daemon() as daemon:
        for _ in range(rig.size(5, 1)):
            with _long_prompt(daemon, rig, prose):
                for _ in range(100):
                    samples.append(milliseconds(daemon.client.status))
                    time.sleep(rig.seconds_to_read(2))
    yield Row("status during a long prompt: p99", percentile(samples, 99), "ms", samples, at_most=5)


def idle(rig: Rig) -> Iterator[Row]:
    seconds = rig.size(10, 1)
    with rig.daemon() as daemon:
        daemon.converse(SYSTEM).say("Hello.", 4)
        time.sleep(3)  # for read-ahead to end, and the weights to be offered to the kernel
        cpu, wake_ups = daemon.process.cpu_seconds(), daemon.process.wake_ups()
        time.sleep(seconds)
        cpu, wake_ups = daemon.process.cpu_seconds() - cpu, daemon.process.wake_ups() - wake_ups
    yield Row("CPU when idle, with a session open", cpu / seconds * 100, "%", at_most=0.1)
    note = "it checks the board's memory once a second while a model is loaded"
    yield Row(f"wake-ups of all threads in those {seconds} s", wake_ups, "", note=note)

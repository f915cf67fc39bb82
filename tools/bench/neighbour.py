"""The daemon beside one busy process, against every fixed thread count, and under `cpu_percent`."""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from llmuxd.board.cpu import usable_cores
from llmuxd.daemon.config import byte_size
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.prose import Prose
from llmuxd.tools.bench.report import number
from llmuxd.tools.bench.results import median
from llmuxd.tools.bench.rig import SYSTEM, announce

Figures = dict[str, float]

# No option fixes the count, so the daemon is started with a tuner that always takes its maximum.
_FIXED_DAEMON = """
from llmuxd.daemon.main import main
from llmuxd.daemon.runtime.scheduler.thread_tuner import ThreadTuner
ThreadTuner.choose = lambda self, model, tokens, most: most
main()
"""
_ENDLESS_GRAMMAR = r'root ::= [^\x01]* "\x01"'  # ends only with a character that no model picks
_PROMPT_TOKENS = 256
_CPU_SAMPLES = 30  # in each stretch that is averaged


def _count_for_ever(laps: ctypes.c_ulong, own_session: bool) -> None:
    if own_session:
        os.setsid()
    while True:
        sum(range(1000))
        laps.value += 1


@contextlib.contextmanager
def _neighbour(own_session: bool) -> Iterator[Callable[[], float]]:
    """A busy process. Gives what reads its progress."""
    laps = multiprocessing.RawValue(ctypes.c_ulong)
    process = multiprocessing.get_context("fork").Process(target=_count_for_ever, args=(laps, own_session))
    process.start()
    try:
        yield lambda: laps.value
    finally:
        process.kill()
        process.join()


def _rates(seconds: float, *counters: Callable[[], float]) -> list[float]:
    started, before = time.monotonic(), [counter() for counter in counters]
    time.sleep(seconds)
    gains = [counter() - first for counter, first in zip(counters, before, strict=True)]
    return [gain / (time.monotonic() - started) for gain in gains]


@contextlib.contextmanager
def _decoding(daemon: OwnDaemon) -> Iterator[Callable[[], float]]:
    """A reply that goes on throughout. Gives what reads its length."""
    with daemon.client.open(SYSTEM) as session:
        stream = session.stream(
            "Tell a long story.", grammar=_ENDLESS_GRAMMAR, temperature=0, max_tokens=1 << 20
        )
        next(stream)
        yield lambda: daemon.client.status()["scheduler"]["completion_tokens"]
        if stream.abort().finish != "aborted":
            raise BenchError("the reply filled its window: give more --memory or a smaller --scale")


def _read_prompt(daemon: OwnDaemon, prose: Prose) -> float:
    conversation = daemon.converse(SYSTEM)
    turn = conversation.say(prose.passage(_PROMPT_TOKENS), 1)
    conversation.close()
    return turn.prompt_rate


def _others_cpu_seconds(daemon: OwnDaemon) -> float:
    """The machine's, less ours, the daemon's and that of neighbours that have ended."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system - sum(os.times()[:4]) - daemon.process.cpu_seconds())


def _beside_a_neighbour(daemon: OwnDaemon, scale: float, own_session: bool) -> Figures:
    prose = Prose("neighbour", 4.0)
    began, others_seconds = time.monotonic(), _others_cpu_seconds(daemon)
    figures = {"quiet: prompt, tokens/s": _read_prompt(daemon, prose)}
    with _decoding(daemon) as tokens:
        figures["quiet: decode, tokens/s"] = _rates(3 * scale, tokens)[0]
    with _neighbour(own_session) as laps:
        lone_rate = _rates(scale, laps)[0]
        started, before = time.monotonic(), laps()
        figures["beside it: prompt, tokens/s"] = _read_prompt(daemon, prose)
        rate = (laps() - before) / (time.monotonic() - started)
        figures["its progress beside a prompt, % of alone"] = 100 * rate / lone_rate
    with _decoding(daemon) as tokens:
        time.sleep(scale / 2)
        with _neighbour(own_session) as laps:
            figures["as it starts: decode, tokens/s"] = _rates(scale, tokens)[0]
            figures["beside it: decode, tokens/s"], rate = _rates(3 * scale, tokens, laps)
            figures["its progress beside decoding, % of alone"] = 100 * rate / lone_rate
        time.sleep(scale)
        figures["after it has left: decode, tokens/s"] = _rates(2 * scale, tokens)[0]
    noise = (_others_cpu_seconds(daemon) - others_seconds) / (time.monotonic() - began)
    figures["other programs, which spoil the run: CPU, %"] = max(0.0, 100 * noise)
    return figures


def _cpu_use(daemon: OwnDaemon, title: str, scale: float, goes_on: Callable[[], bool]) -> Figures:
    samples = [(time.monotonic(), daemon.process.cpu_seconds())]
    while goes_on() or len(samples) <= _CPU_SAMPLES:
        time.sleep(3 * scale / _CPU_SAMPLES)
        samples.append((time.monotonic(), daemon.process.cpu_seconds()))

    def percent(first: tuple[float, float], last: tuple[float, float]) -> float:
        return 100 * (last[1] - first[1]) / (last[0] - first[0])

    stretches = list(map(percent, samples, samples[_CPU_SAMPLES:], strict=False))
    return {
        f"{title}: CPU, %": percent(samples[0], samples[-1]),
        f"{title}: CPU in the first {3 * scale:g} s after idleness, %": stretches[0],
        f"{title}: least CPU in any {3 * scale:g} s, %": min(stretches),
        f"{title}: most CPU in any {3 * scale:g} s, %": max(stretches),
    }


def _under_the_cap(daemon: OwnDaemon, scale: float) -> Figures:
    prose = Prose("cap", 4.0)
    time.sleep(2 * scale)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(_read_prompt, daemon, prose)
        figures = _cpu_use(daemon, "prompt", scale, lambda: not reading.done())
        figures["prompt, tokens/s"] = reading.result()
    time.sleep(2 * scale)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as reply:
        # From before the request: preparing its grammar is repaid by the pauses after the first tokens.
        ends_at = time.monotonic() + 10 * scale
        use = pool.submit(_cpu_use, daemon, "decode", scale, lambda: time.monotonic() < ends_at)
        tokens = reply.enter_context(_decoding(daemon))
        started, before = time.monotonic(), tokens()
        figures |= use.result()
        figures["decode, tokens/s"] = (tokens() - before) / (time.monotonic() - started)
        turn = daemon.converse(SYSTEM, "interactive").say(prose.question(), 24)
        figures["an interactive turn meanwhile: first text, ms"] = turn.first_text_ms
        figures["an interactive turn meanwhile: decode, tokens/s"] = turn.decode_rate
    return figures


def _print_table(runs: dict[str, list[Figures]], compare: bool) -> None:
    """With `compare`, the last column is divided by the best of the others."""
    headings = ["median", *runs, *(["over the best fixed"] if compare else [])]
    print("\n| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for title in next(iter(runs.values()))[0]:
        values = [median([figures[title] for figures in rounds]) for rounds in runs.values()]
        ratio = [f"{values[-1] / (max(values[:-1]) or 1):.2f}x"] if compare else []
        print("| " + " | ".join([title, *map(number, values), *ratio]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m llmuxd.tools.bench.neighbour", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, metavar="FILE")
    add("--memory", type=byte_size, default="400M", metavar="SIZE")
    add("--threads", type=int, choices=range(1, 257), default=min(8, usable_cores()), metavar="N")
    add("--cpu-percent", type=int, default=25, metavar="N")
    add("--repeat", type=int, choices=range(1, 100), default=3, metavar="N")
    add("--scale", type=float, default=1.0, help="multiplies every wait: 20 suits a board 20 times slower")
    add("--own-session", action="store_true", help="with autogroups, niceness then does not protect it")
    add("--only", choices=["neighbour", "cap"])
    args = parser.parse_args()
    # Guessed tokens would make the speed depend on what the reply happens to say.
    options = {"model": args.model, "memory": args.memory, "threads": args.threads, "speculate": "false"}
    counts = {f"fixed at {count}": count for count in range(1, args.threads + 1)}
    # Not the temporary directory, which is often in memory.
    with tempfile.TemporaryDirectory(dir=".") as directory:
        work = Path(directory)
        if args.only != "cap":
            runs: dict[str, list[Figures]] = {name: [] for name in (*counts, "llmuxd")}
            for name in [*runs] * args.repeat:
                announce(name)
                daemon = (
                    OwnDaemon(work, options | {"threads": counts[name]}, program=("-c", _FIXED_DAEMON))
                    if name in counts
                    else OwnDaemon(work, options)
                )
                with daemon:
                    runs[name].append(_beside_a_neighbour(daemon, args.scale, args.own_session))
            _print_table(runs, compare=True)
        if args.only != "neighbour":
            with OwnDaemon(work, options | {"cpu_percent": args.cpu_percent}) as daemon:
                figures = _under_the_cap(daemon, args.scale)
            _print_table({f"cpu_percent = {args.cpu_percent}": [figures]}, compare=False)


if __name__ == "__main__":
    main()

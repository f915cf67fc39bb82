"""Interactive turns on a crowded daemon, at this machine's speed or at a board's.

python -m llmuxd.tools.bench.backlog --model FILE [--slowdown 20] [--seconds 600] [--priority normal]
"""

import argparse
import contextlib
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from llmuxd.daemon.config import byte_size
from llmuxd.protocol.client import Client, Stream
from llmuxd.protocol.shapes import Priority, Reply
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.results import Row, median
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.engine_source import cache_directory
from llmuxd.tools.soak.slowdown import Slowdown

_BACKLOG_TURNS = 30
_IDLE_TURNS = 10


@contextlib.contextmanager
def _slowed(rig: Rig, slowdown: int) -> Iterator[OwnDaemon]:
    with rig.daemon() as daemon, contextlib.ExitStack() as stack:
        stack.callback(Slowdown(daemon.process.pid, slowdown).end)
        yield daemon


def beside_backlog(rig: Rig, slowdown: int, seconds: float, priority: Priority) -> Iterator[Row]:
    """Each turn of the backlog nearly fills the pool."""
    prose = rig.prose("backlog")
    question = prose.question()
    with _slowed(rig, slowdown) as daemon, Client(daemon.socket) as other:

        def probe() -> Reply:
            time.sleep(prose.random.uniform(0.1, 1) * slowdown**0.5)
            with daemon.client.open(SYSTEM, priority="interactive") as session:
                return session.chat(f"{prose.random.randrange(100, 1000)}: {question}", max_tokens=4)

        def ended() -> int:
            turns = daemon.client.status()["scheduler"]["turns"]
            return sum(turns.values()) - 1 - len(idle) - len(busy)

        probe()
        idle, busy = [probe() for _ in range(_IDLE_TURNS)], list[Reply]()
        before, started = ended(), 0
        backlog: deque[Stream] = deque()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(_BACKLOG_TURNS - (started - (ended() - before))):
                text = f"{started}: {prose.passage(daemon.hello['context'] * 85 // 100)}"
                messages = [{"role": "system", "text": SYSTEM}, {"role": "user", "text": text}]
                backlog.append(other.stream(messages, priority=priority, max_tokens=16))
                started += 1
            busy.append(probe())
        finished = ended() - before
    for load, replies in (("idle", idle), (f"beside a {priority} backlog", busy)):
        figures: dict[tuple[str, str], list[float]] = {
            ("queue time", "ms"): [reply.timing["queue_ms"] for reply in replies],
            ("first text", "ms"): [reply.timing["first_token_ms"] for reply in replies],
            ("prompt read", "tokens"): [
                reply.usage["prompt_tokens"] - reply.usage["cached_tokens"] for reply in replies
            ],
        }
        for (title, unit), samples in figures.items():
            yield Row(f"{title}, {load}: median of {len(samples)}", median(samples), unit, samples)
            yield Row("the same: most", max(samples), unit)
    yield Row("turns of the backlog that ended meanwhile", finished, "")


def rotation(rig: Rig, slowdown: int) -> Iterator[Row]:
    """Four interactive conversations alternate, in a pool that holds two."""
    prose = rig.prose("rotation")
    with _slowed(rig, slowdown) as daemon:
        chats = [daemon.converse(f"{index}: {SYSTEM}", "interactive") for index in range(4)]
        for chat in chats:
            chat.say(prose.passage(daemon.hello["context"] * 40 // 100), 4)
        reread = 0
        for chat in chats * 2:
            chat.say(prose.question(), 4)
            reread += chat.reread_tokens
    yield Row("tokens read again in 8 turns of conversations that do not fit together", reread, "", at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--memory", type=byte_size, default="400M")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--slowdown", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--priority", choices=["background", "normal"], default="background")
    parser.add_argument("--rotation", action="store_true", help="measure paging instead")
    args = parser.parse_args()
    cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=cache_directory()) as work:
        rig = Rig(args.model.absolute(), args.memory, args.threads, 1, False, Path(work))
        rig.calibrate()
        if args.rotation:
            rows = rotation(rig, args.slowdown)
        else:
            rows = beside_backlog(rig, args.slowdown, args.seconds, args.priority)
        for row in rows:
            print(f"{row.title}: {row.value:.1f} {row.unit}")


if __name__ == "__main__":
    main()

"""The threads that keep slow work off the event loop."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from llmuxd.daemon.common.origin import Origin, Rank

# Sizes are bytes of text to work through.
_SHORT_BYTES = 8192
_OVERHEAD_BYTES = 512
_UNKNOWN_BYTES = 65_536
# How many times less of a thread each gets than `normal` work does, while both want it.
_BACKGROUND_DIVISOR = 16
_READ_AHEAD_DIVISOR = 256
# How far a process may get ahead of the others by having `interactive` work waiting without a break.
_INTERACTIVE_LEAD_BYTES = 262_144


class Worker:
    """One thread, so its work is done in the order given."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._loop = asyncio.get_running_loop()
        # Started now, so that the daemon's thread count and memory are settled before it serves.
        self._executor.submit(int)

    def run[T](self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Cancelling the result skips work that has not begun."""
        return self._loop.run_in_executor(self._executor, work, *arguments)

    def then(self, work: Callable[[], Any], callback: Callable[[Any], None]) -> None:
        """Passes the work's result, or its exception, to `callback` on the loop."""

        def report(done: Future[Any]) -> None:
            self._loop.call_soon_threadsafe(functools.partial(callback, done.exception() or done.result()))

        self._executor.submit(work).add_done_callback(report)

    async def drain(self) -> None:
        await self.run(int)


class _Waiting(NamedTuple):
    is_urgent: bool
    finish_tag: int
    cost: int
    work: Callable[[], Any]

    def order(self) -> tuple[bool, int]:
        return not self.is_urgent, self.finish_tag


class FairWorker:
    """One thread that does `interactive` work first, and the rest by weighted fair queueing of processes.

    The queue is kept on the loop, and the thread is handed little at a time. So urgent work waits for little,
    results cannot pile up uncharged, and cancelled work is freed at once.
    """

    def __init__(self, name: str) -> None:
        self._worker = Worker(name)
        self._waiting: dict[asyncio.Future[Any], _Waiting] = {}
        self._last_tags: dict[Origin, int] = {}
        self._virtual_time = 0
        self._handed_over = 0

    async def run[T](self, origin: Origin, size: int, work: Callable[..., T], *arguments: Any) -> T:
        cost = size + _OVERHEAD_BYTES
        start = max(self._virtual_time, self._last_tags.get(origin, 0))
        tag = self._last_tags[origin] = start + cost * _divisor(origin.rank)
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        is_urgent = origin.interactive and start - self._virtual_time <= _INTERACTIVE_LEAD_BYTES
        self._waiting[result] = _Waiting(is_urgent, tag, cost, functools.partial(work, *arguments))
        try:
            self._hand_over()
            return await result
        finally:
            self._waiting.pop(result, None)
            if self._last_tags.get(origin) == tag:
                del self._last_tags[origin]
            del result  # an error's traceback would otherwise keep it, and the work's text, in a cycle

    async def drain(self) -> None:
        """Returns once the thread has done what it was handed, whether or not anyone still waits for that."""
        await self._worker.drain()

    def _hand_over(self) -> None:
        while self._waiting:
            result, first = min(self._waiting.items(), key=lambda entry: entry[1].order())
            if self._handed_over and self._handed_over + first.cost > _SHORT_BYTES:
                return
            del self._waiting[result]
            if not result.cancelled():
                if not first.is_urgent:
                    self._virtual_time = max(self._virtual_time, first.finish_tag)
                self._handed_over += first.cost
                self._worker.then(first.work, functools.partial(self._on_done, result, first.cost))

    def _on_done(self, result: asyncio.Future[Any], cost: int, outcome: Any) -> None:
        self._handed_over -= cost
        if not result.cancelled():
            (result.set_exception if isinstance(outcome, BaseException) else result.set_result)(outcome)
        self._hand_over()


def _divisor(rank: Rank) -> int:
    return (
        1 if rank <= Rank.NORMAL else _BACKGROUND_DIVISOR if rank <= Rank.BACKGROUND else _READ_AHEAD_DIVISOR
    )


class TextWorkers:
    """Templating, tokenizing and compiling. Long work has its own thread, to spare short turns."""

    def __init__(self) -> None:
        self._short = FairWorker("text")
        self._long = FairWorker("long-text")

    def run[T](
        self, origin: Origin, size: int | None, work: Callable[..., T], *arguments: Any
    ) -> Awaitable[T]:
        """`size` is None for work that may be long whatever its input, such as compiling."""
        size = _UNKNOWN_BYTES if size is None else size
        return (self._short if size <= _SHORT_BYTES else self._long).run(origin, size, work, *arguments)

    async def drain(self) -> None:
        await self._short.drain()
        await self._long.drain()

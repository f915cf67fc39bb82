"""The threads that keep slow work off the event loop."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """One thread, so its work is done in the order given."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._loop = asyncio.get_running_loop()
        # Started now, so that the daemon's thread count and memory are settled before it serves.
        self._executor.submit(int)

    def run(self, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """Cancelling the result skips work that has not begun."""
        return self._loop.run_in_executor(self._executor, work, *arguments)

    def then(self, work: Callable[[], Any], callback: Callable[[Any], None]) -> None:
        """Passes the work's result, or its exception, to `callback` on the loop."""

        def report(done: "Future[Any]") -> None:
            self._loop.call_soon_threadsafe(functools.partial(callback, done.exception() or done.result()))

        self._executor.submit(work).add_done_callback(report)

    async def drain(self) -> None:
        await self.run(int)


class TextWorkers:
    """Templating, tokenizing and compiling. Large inputs have their own thread, to spare short turns."""

    _SMALL_BYTES = 8192

    def __init__(self) -> None:
        self._small = Worker("text")
        self._large = Worker("long-text")

    def run(self, size: int | None, work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """`size` is the bytes of new text; None for work that nobody is waiting on."""
        is_small = size is not None and size <= self._SMALL_BYTES
        return (self._small if is_small else self._large).run(work, *arguments)

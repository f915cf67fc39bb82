"""A request that is answered later. However it ends, it ends in `_finish`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from llmuxd.daemon.common.errors import log_fault
from llmuxd.daemon.common.origin import Client
from llmuxd.protocol.errors import Code, LlmuxdError

Result = dict[str, Any]
Answer = Result | LlmuxdError


def as_error(error: BaseException) -> LlmuxdError:
    if isinstance(error, LlmuxdError):
        return error.with_traceback(None)
    log_fault(error)
    code = Code.OUT_OF_MEMORY if isinstance(error, MemoryError) else Code.INTERNAL
    return LlmuxdError(code, f"the daemon failed with {type(error).__name__}; its log has the place")


class Caller:
    """Whoever sent a request: a connection, or the serial console."""

    def __init__(self, uid: int, pid: int, is_operator: bool) -> None:
        self.client = Client(uid, pid)
        self.is_operator = is_operator
        self.congested = False  # it is not reading its output
        self.departed = False
        self.operations: set[Operation] = set()

    @property
    def uid(self) -> int:
        return self.client.uid

    @property
    def pid(self) -> int:
        return self.client.pid

    def notify(self, event: str, fields: dict[str, Any]) -> None: ...


class Operation:
    def __init__(self, caller: Caller, work: Callable[[], Awaitable[Result]]) -> None:
        self.caller = caller
        self._work = work
        self._task: asyncio.Future[Result] | None = None
        self.answer: Answer | None = None
        self.on_finish: list[Callable[[Operation], None]] = [caller.operations.discard]
        caller.operations.add(self)

    def begin(self) -> None:
        self._task = asyncio.ensure_future(self._work())
        self._task.add_done_callback(self._on_done)

    @property
    def begun(self) -> bool:
        return self._task is not None

    async def ended(self) -> Answer:
        if self.answer is None:
            finished = asyncio.Event()
            self.on_finish.append(lambda _: finished.set())
            await finished.wait()
        assert self.answer is not None
        return self.answer

    def refuse(self, error: LlmuxdError) -> None:
        """Ends it if it has not begun. Once begun it is brief, and is left to finish."""
        if not self.begun and self.answer is None:
            self._finish(error)

    def _on_done(self, task: "asyncio.Future[Result]") -> None:
        error = task.exception()
        self._finish(as_error(error) if error else task.result())

    def _finish(self, answer: Answer) -> None:
        self.answer = answer
        # Dropped now, so that a request's text is freed without waiting for the garbage collector.
        del self._work
        callbacks, self.on_finish = self.on_finish, []
        for callback in callbacks:
            callback(self)

"""A request that is answered later. It is one task, and however that ends, its `finally` releases it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from llmuxd.daemon.common.errors import as_error
from llmuxd.daemon.common.origin import Client
from llmuxd.protocol.errors import LlmuxdError

Params = dict[str, Any]
Result = dict[str, Any]
Answer = Result | LlmuxdError


class Caller:
    """Whoever sent a request: a connection, or the serial console."""

    def __init__(self, uid: int, pid: int, is_operator: bool) -> None:
        self.client = Client(uid, pid)
        self.is_operator = is_operator
        self.congested = False  # it is not reading its output
        self.departed = False
        self.operations: set[Operation] = set()  # those not yet answered

    @property
    def uid(self) -> int:
        return self.client.uid

    @property
    def pid(self) -> int:
        return self.client.pid

    def notify(self, event: str, fields: dict[str, Any]) -> None: ...


class OperationQueue(Protocol):
    """Lets operations begin one at a time, in the order in which they joined."""

    def join(self, operation: Operation) -> None: ...

    def ahead_of(self, operation: Operation) -> Operation | None: ...

    def leave(self, operation: Operation, answer: Answer) -> None: ...


class Operation:
    def __init__(self, work: Callable[[], Awaitable[Result]], queue: OperationQueue | None = None) -> None:
        self._queue = queue
        if queue:
            queue.join(self)
        self.begun = queue is None or queue.ahead_of(self) is None
        self.is_interrupted = False
        self._interruption: LlmuxdError | None = None
        self._is_running = False
        self.task = asyncio.ensure_future(self._run(work))

    async def _run(self, work: Callable[[], Awaitable[Result]]) -> Answer:
        self._is_running = True
        answer: Answer = {}
        try:
            while not self.is_interrupted and self._queue and (ahead := self._queue.ahead_of(self)):
                await asyncio.wait([ahead.task])
            if self.is_interrupted:
                raise asyncio.CancelledError
            self.begun = True
            answer = await work()
        except asyncio.CancelledError:
            answer = self._interrupted_answer()
        except Exception as error:
            answer = as_error(error)
        finally:
            self._release(answer)
        return answer

    async def result(self) -> Result:
        """For a request that is served by another operation."""
        await asyncio.wait([self.task])
        if isinstance(answer := self.task.result(), LlmuxdError):
            raise answer
        return answer

    def refuse(self, error: LlmuxdError) -> None:
        """Ends it if it has not begun. Once begun it is brief, and is left to finish."""
        if not (self.begun or self.is_interrupted):
            self._interrupt(error)

    def _interrupt(self, error: LlmuxdError | None) -> None:
        self.is_interrupted, self._interruption = True, error
        # A task that is cancelled before its first step would skip its `finally`.
        if self._is_running:
            self.task.cancel()

    def _interrupted_answer(self) -> Answer:
        assert self._interruption
        return self._interruption

    def _release(self, answer: Answer) -> None:
        if self._queue:
            self._queue.leave(self, answer)

"""A bare connection that checks the protocol's promises on everything it receives."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import msgpack

from llmuxd.protocol.codec import NOTIFICATION, RESPONSE, encode_request
from llmuxd.protocol.errors import Code

# What a turn may end in although nothing is wrong.
_TURN_ERRORS = (Code.BUSY, Code.TIMEOUT, Code.CONTEXT_OVERFLOW)
_TURN_METHODS = ("session.chat", "session.choose", "generate")


class Fault(Exception):
    """The daemon broke a promise."""


def require(condition: object, promise: str, *evidence: object) -> None:
    if not condition:
        raise Fault("\n  ".join([f"expected {promise}", *(ascii(item)[:2000] for item in evidence)]))


@dataclass
class Tally:
    on_fault: Callable[[Exception], None]
    requests: int = 0
    answers: int = 0
    abandoned: int = 0  # their connection was closed first, on purpose
    turns: int = 0
    histories_compared: int = 0
    streams_compared: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    actions: Counter[str] = field(default_factory=Counter)


async def until_fault[T](work: Callable[[Tally], Awaitable[T]]) -> T:
    """Gives `work` a tally, and raises the first fault that is reported to it."""
    faults: list[Exception] = []

    def on_fault(fault: Exception) -> None:
        faults.append(fault)
        if len(faults) == 1:
            task.cancel()

    task = asyncio.ensure_future(work(Tally(on_fault)))
    try:
        return await task
    except asyncio.CancelledError:
        if faults:
            raise faults[0] from None
        raise


class Call:
    """One request. Awaiting it gives the result, or None if it ended in one of the `allowed` errors."""

    def __init__(self, tag: int, method: str, allowed: tuple[str, ...], streams: bool) -> None:
        self.tag = tag
        self.method = method
        self.allowed = allowed
        self.streamed = "" if streams else None
        self.error: str | None = None
        self.ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.began = asyncio.Event()  # its first text, or else its end

    def __await__(self) -> Any:
        return self.ended.__await__()

    def end(self, result: Any, error: str | None) -> None:
        self.error = error
        self.began.set()
        if not self.ended.cancelled():
            self.ended.set_result(result)


class Link(asyncio.Protocol):
    # Unique across connections, because a session remembers its latest turn by its tag.
    _tags = itertools.count(1)

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._unpacker = msgpack.Unpacker()
        self._pending: dict[int, Call] = {}
        self.may_be_lost = False
        self.fatal_errors: list[str] = []
        self.lost = asyncio.Event()

    @classmethod
    async def open(cls, socket: Path, tally: Tally) -> Link:
        return (await asyncio.get_running_loop().create_unix_connection(lambda: cls(tally), str(socket)))[1]

    def call(self, method: str, allowed: tuple[str, ...] = (), /, **params: Any) -> Call:
        """`stream=True` is replaced by the call's tag."""
        tag, streams = next(self._tags), params.get("stream") is True
        if method in _TURN_METHODS:
            allowed += _TURN_ERRORS
        call = Call(tag, method, allowed, streams)
        if self.lost.is_set():
            call.end(None, Code.DISCONNECTED)
            return call
        self._pending[tag] = call
        self._tally.requests += 1
        self.transport.write(encode_request(tag, method, params | {"stream": tag} if streams else params))
        return call

    async def hang_up(self) -> None:
        self.may_be_lost = True
        self.transport.abort()
        await self.lost.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.may_be_lost:
            self._tally.on_fault(Fault(f"the daemon hung up: {exc or self.fatal_errors}"))
        self._tally.abandoned += len(self._pending)
        while self._pending:
            self._pending.popitem()[1].end(None, Code.DISCONNECTED)
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        try:
            self._unpacker.feed(data)
            for message in self._unpacker:
                require(message[0] in (RESPONSE, NOTIFICATION), "a response or a notification", message)
                (self._on_response if message[0] == RESPONSE else self._on_notification)(*message[1:])
        except Exception as error:
            self._tally.on_fault(error)

    def _on_notification(self, event: str, params: list[dict[str, Any]]) -> None:
        (fields,) = params
        if event == "error":
            self.fatal_errors.append(fields["code"])
            return
        call = self._pending.get(fields["stream"])
        if call is None or call.streamed is None:
            raise Fault(f"a notification for no open stream: {fields!a}")
        if event == "token":
            call.streamed += fields["text"]
            call.began.set()

    def _on_response(self, tag: int, error: list[Any] | None, result: Any) -> None:
        require(tag in self._pending, "one response to each request", tag, error, result)
        call, tally = self._pending.pop(tag), self._tally
        require(error is None or error[0] in call.allowed, f"{call.method} to succeed", error)
        if call.streamed is not None and (error is None or error[0] == Code.TIMEOUT):
            whole = (error[2] if error else result)["text"]
            require(call.streamed == whole, "the streamed text to be the reply", call.streamed, error, result)
            tally.streams_compared += 1
        tally.answers += 1
        if call.method in _TURN_METHODS:
            tally.outcomes[error[0] if error else result.get("finish", "stop")] += 1
            tally.turns += not error or error[0] == Code.TIMEOUT
        call.end(result, error[0] if error else None)

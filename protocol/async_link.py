"""The asyncio client's connection."""

import asyncio
from collections import deque
from typing import Any, cast

from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.connect import RETRY_INTERVAL_S, Dialer
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.exchange import SMALL_REQUEST_BYTES, Call, Exchange, Steps, message_limit_call
from llmuxd.protocol.framing import message_too_large


class AsyncLink(asyncio.Protocol):
    """Connects on first use. Requests leave in the order in which they were started."""

    def __init__(self, path: SocketPath | None, connect_timeout: float) -> None:
        self._path = path
        self._connect_timeout = connect_timeout
        self._exchange = Exchange()
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._message_limit = 0
        self._asking_limit = False
        # Requests that wait for the connection, or for the daemon's limit. A cancellation has no call.
        self._held: deque[tuple[bytes, Call[Any] | None]] = deque()

    async def connect(self) -> None:
        await asyncio.wait([self._start_connecting()])
        if self._transport is None and self._exchange.failure:
            raise self._exchange.failure

    async def run[T](self, call: Call[T]) -> T:
        await self.wait(call, self.start(call))
        return call.result()

    async def run_steps[T](self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    result = await self.run(call)
                except LlmuxdError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(result)
        except StopIteration as end:
            return cast(T, end.value)

    def start(self, call: Call[Any]) -> asyncio.Event:
        """Sends the request, and returns an event that is set when the call ends."""
        self._start_connecting()
        finished = asyncio.Event()
        call.on_done = finished.set
        self._send(self._exchange.begin(call), call)
        return finished

    async def wait(self, call: Call[Any], finished: asyncio.Event) -> None:
        try:
            await finished.wait()
        except asyncio.CancelledError:
            self.abandon(call)
            raise

    def abandon(self, call: Call[Any]) -> None:
        if request := self._exchange.cancellation(call):
            self._send(request, None)

    async def close(self) -> None:
        self._exchange.close()
        if self._connecting:
            self._connecting.cancel()
        if self._transport:
            self._transport.abort()
        # The loop closes the socket on its next pass.
        await asyncio.sleep(0)

    def data_received(self, data: bytes) -> None:
        if not self._exchange.receive(data) and self._transport:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchange.receive(b"")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def _start_connecting(self) -> asyncio.Task[None]:
        self._connecting = self._connecting or asyncio.create_task(self._dial())
        return self._connecting

    async def _dial(self) -> None:
        try:
            dialer = Dialer(self._path, self._connect_timeout)
            while not self._exchange.failure:
                if connection := dialer.attempt():
                    await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
                    return
                await asyncio.sleep(RETRY_INTERVAL_S)
        except LlmuxdError as error:
            self._exchange.fail(error)

    def _send(self, request: bytes, call: Call[Any] | None) -> None:
        if not self._exchange.failure:
            self._held.append((request, call))
            self._flush()

    def _flush(self) -> None:
        while self._held and self._transport and not self._transport.is_closing():
            request, call = self._held[0]
            if len(request) > SMALL_REQUEST_BYTES and not self._message_limit:
                self._ask_limit(self._transport)
                return
            self._held.popleft()
            if call and len(request) > max(SMALL_REQUEST_BYTES, self._message_limit):
                self._exchange.refuse(call, message_too_large(len(request), self._message_limit))
            else:
                self._transport.write(request)

    def _ask_limit(self, transport: asyncio.Transport) -> None:
        def learn() -> None:
            try:
                self._message_limit = hello.result()
            except LlmuxdError as error:
                self._exchange.fail(error)
            else:
                self._flush()

        if not self._asking_limit:
            self._asking_limit = True
            hello = message_limit_call()
            hello.on_done = learn
            transport.write(self._exchange.begin(hello))

"""Bounds what HTTP connections hold outside a request's body: descriptors, headers and unread output."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import cast

from aiohttp import StreamReader, web

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.gateway.eviction import EvictingBudget

WRITE_TIMEOUT_S = 30
BODY_READ_BYTES = 16 * KIB
# Small, since what is read before its handler starts counts as a head, even the start of a body.
_HEAD_READ_BYTES = 4 * KIB
_ALL_BUFFERS_BYTES = 4 * MIB
_ACCEPTS_AT_ONCE = 4


def head_bytes(request: web.Request) -> int:
    return len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers)


class Connections:
    def __init__(self, max_idle: int) -> None:
        self.idle = EvictingBudget(max_idle)
        self.buffers = EvictingBudget(_ALL_BUFFERS_BYTES)
        # One for all: it is emptied before the loop reads again.
        self.read_buffer = memoryview(bytearray(BODY_READ_BYTES))

    async def listen(self, http: Callable[[], asyncio.Protocol], host: str, port: int) -> asyncio.Server:
        # asyncio accepts `backlog` connections before any is counted, so only the kernel's queue is long.
        server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self, http()), host, port, backlog=_ACCEPTS_AT_ONCE
        )
        for listener in server.sockets:
            with listener.dup() as same:
                same.listen(socket.SOMAXCONN)
        return server


class Connection(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp's protocol. It counts as idle unless it awaits a turn."""

    _transport: asyncio.Transport

    def __init__(self, connections: Connections, http: asyncio.Protocol) -> None:
        self._connections = connections
        self._http = http
        self._body: StreamReader | None = None
        self._awaits_turn = False
        self._write_deadline: asyncio.TimerHandle | None = None

    @staticmethod
    def of(request: web.Request) -> Connection:
        if request.transport is None:
            raise asyncio.CancelledError  # as aiohttp ends the handler of a caller that has left
        return cast(Connection, request.transport.get_protocol())

    def begin_request(self, body: StreamReader) -> None:
        """From here to the body's end, what arrives is charged by whoever reads it."""
        self._body = body

    def end_request(self, kept_bytes: int) -> None:
        """aiohttp keeps a request's head and its response until the next request."""
        self._connections.buffers.release(self._drop)
        if not self._transport.is_closing():
            self._connections.buffers.charge(self._drop, kept_bytes)

    @contextlib.contextmanager
    def awaiting_turn(self) -> Iterator[None]:
        self._awaits_turn = True
        self._release()
        try:
            yield
        finally:
            self._awaits_turn = False
            self._mark_active()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._mark_active()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.read_buffer[: BODY_READ_BYTES if self._is_in_body() else _HEAD_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._is_in_body():
            self._connections.buffers.charge(self._drop, nbytes)
        self._mark_active()
        self._http.data_received(bytes(self._connections.read_buffer[:nbytes]))

    def pause_writing(self) -> None:
        self._write_deadline = asyncio.get_running_loop().call_later(WRITE_TIMEOUT_S, self._drop)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._cancel_write_deadline()
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_write_deadline()
        self._release()
        self._http.connection_lost(exc)

    def _is_in_body(self) -> bool:
        return self._body is not None and not self._body.is_eof()

    def _mark_active(self) -> None:
        self._connections.idle.release(self._drop)
        if not (self._awaits_turn or self._transport.is_closing()):
            self._connections.idle.charge(self._drop, 1)

    def _release(self) -> None:
        self._connections.idle.release(self._drop)
        self._connections.buffers.release(self._drop)

    def _cancel_write_deadline(self) -> None:
        if self._write_deadline:
            self._write_deadline.cancel()

    def _drop(self) -> None:
        self._transport.abort()

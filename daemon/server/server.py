"""Accepts connections, within their limits."""

import asyncio
import socket
from collections.abc import Callable

from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.observe.events import EventLog
from llmuxd.daemon.server.connection import LARGE_READ_BYTES, Connection
from llmuxd.daemon.server.dispatch import Dispatcher
from llmuxd.daemon.turns.operation import Caller
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

_OPERATOR_PLACES = 4
_PROBATION_SECONDS = 0.5
_INPUT_RETRY_SECONDS = 0.05
_RETRY_MS = 1000


class Server:
    def __init__(
        self,
        limits: Limits,
        budget: BufferBudget,
        dispatcher: Dispatcher,
        events: EventLog,
        on_departure: Callable[[Caller], None],
    ) -> None:
        self.limits = limits
        self.budget = budget
        self.dispatcher = dispatcher
        self.events = events
        self.on_departure = on_departure
        self.connections: set[Connection] = set()
        # One for all: it is emptied before the loop reads again.
        self.read_buffer = memoryview(bytearray(LARGE_READ_BYTES))
        self._awaiting_input_room: dict[Connection, None] = {}
        self._input_retry: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        # Not create_unix_server, which from Python 3.13 would unlink a socket that systemd owns.
        return await self._loop.create_server(
            lambda: Connection(self), sock=listener, backlog=self.limits.connections
        )

    def admit(self, connection: Connection) -> None:
        limits = self.limits
        if sum(other.pid == connection.pid for other in self.connections) >= limits.connections_per_client:
            self._refuse(connection, "this process", limits.connections_per_client)
        elif len(self.connections) >= limits.connections:
            self._refuse(connection, "the daemon", limits.connections)
        else:
            self.connections.add(connection)
            if len(self.connections) > limits.connections - min(_OPERATOR_PLACES, limits.connections // 4):
                connection.on_probation = True
                self._loop.call_later(_PROBATION_SECONDS, self.end_probation, connection, False)

    def end_probation(self, connection: Connection, is_llmuxctl: bool) -> None:
        if connection.on_probation and not is_llmuxctl:
            self._refuse(connection, "the daemon", self.limits.connections)
        connection.on_probation = False

    def _refuse(self, connection: Connection, whose: str, limit: int) -> None:
        message = f"{whose} has as many connections as are allowed"
        connection.fail(LlmuxdError(Code.BUSY, message, limit=limit, retry_after_ms=_RETRY_MS))

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._awaiting_input_room.pop(connection, None)

    def wait_for_input_room(self, connection: Connection) -> None:
        self._awaiting_input_room[connection] = None
        if self._input_retry is None:
            self._input_retry = self._loop.call_later(_INPUT_RETRY_SECONDS, self._retry_input)

    def offer_input_room(self) -> None:
        if self._input_retry:
            self._input_retry.cancel()
            self._input_retry = self._loop.call_later(0, self._retry_input)

    def _retry_input(self) -> None:
        self._input_retry = None
        waiting, self._awaiting_input_room = self._awaiting_input_room, {}
        for connection in waiting:
            connection.serve()

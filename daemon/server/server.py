"""Accepts connections, within their limits."""

import asyncio
import socket
from collections.abc import Callable

from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.conversation.operation import Caller
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.memory.shares import Charge, Scope, Shares
from llmuxd.daemon.server.connection import LARGE_READ_BYTES, Connection
from llmuxd.daemon.server.dispatch import Dispatcher
from llmuxd.daemon.server.input_queue import InputQueue
from llmuxd.protocol.codec import Request
from llmuxd.protocol.limits import Limits

_OPERATOR_PLACES = 4
_PROBATION_SECONDS = 0.5


def app_connections(limits: Limits) -> int:
    """How many connections are not kept for llmuxctl."""
    return limits.connections - min(_OPERATOR_PLACES, limits.connections // 4)


class Server:
    def __init__(
        self,
        limits: Limits,
        places: Shares,
        connections: dict[Connection, Charge],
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
        self._places = places
        # Each with its place among the apps' connections, which is empty while it has one of llmuxctl's.
        self.connections = connections
        # One for all: it is emptied before the loop reads again.
        self.read_buffer = memoryview(bytearray(LARGE_READ_BYTES))
        self.input_queue = InputQueue()
        self._loop = asyncio.get_running_loop()

    async def listen(self, listener: socket.socket) -> asyncio.Server:
        # Not create_unix_server, which would unlink a socket that systemd owns.
        return await self._loop.create_server(
            lambda: Connection(self), sock=listener, backlog=self.limits.connections
        )

    def admit(self, connection: Connection) -> None:
        """One beyond its share may wait in a place of llmuxctl's, to show by its first request what it is."""
        places, client = self._places, connection.client
        place = Charge((places,), client)
        if place.try_resize(1):
            self.connections[connection] = place
        elif (
            places.held(client) < places.per_process
            and len(self.connections) - places.used < self.limits.connections - places.capacity
        ):
            self.connections[connection] = place
            connection.on_probation = True
            self._loop.call_later(_PROBATION_SECONDS, self.end_probation, connection, None)
        else:
            self._refuse(connection)

    def end_probation(self, connection: Connection, request: Request | None) -> None:
        if not connection.on_probation or connection not in self.connections:
            return
        connection.on_probation = False
        if request:
            if request.method == "hello" and request.params.get("operator") is True:
                return
            place = self.connections[connection]
            origin = self.dispatcher.registry.origin(connection, request.params)
            place.transfer(origin.client, origin.interactive)
            if place.try_resize(1):
                return
        self._refuse(connection)

    def _refuse(self, connection: Connection) -> None:
        places, client = self._places, connection.client
        limit = places.per_process if places.held(client) >= places.per_process else self.limits.connections
        scope = places.full_scope(client, 1) or Scope.DAEMON
        connection.fail(scope.refusal("the places for connections", limit=limit))

    def forget(self, connection: Connection) -> None:
        if place := self.connections.pop(connection, None):
            place.resize(0)
        self.input_queue.forget(connection)

"""One client's socket: framing in, answers out, and back-pressure both ways."""

import asyncio
import functools
import os
import select
import socket
import struct
from collections.abc import Callable
from typing import Any, Protocol, cast

from llmuxd.daemon.common.errors import as_error
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.conversation.operation import Answer, Caller
from llmuxd.daemon.conversation.turn import Turn
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.server.dispatch import Dispatcher
from llmuxd.daemon.server.input_queue import InputQueue
from llmuxd.protocol import codec
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import KIB, Limits

READ_BYTES = 4096
LARGE_READ_BYTES = 65_536
_GATHERED_BYTES = 512
_HANG_UP_CHECK_SECONDS = 0.02
_PEER_CREDENTIALS = struct.Struct("iII")
# Their answers can be large and can be asked for again, so they are refused when there is no room for them.
# The value is how far one may overdraw the buffers, since an operator has to look when they are full.
_OVERDRAFTS = dict.fromkeys(("session.history", "tokenize", "embed", "collection.search"), 0) | dict.fromkeys(
    ("session.list", "metrics", "diagnostics"), 512 * KIB
)


class Host(Protocol):
    """What a connection needs of the server that accepted it."""

    limits: Limits
    budget: BufferBudget
    dispatcher: Dispatcher
    events: EventLog
    connections: dict[Connection, Charge]
    read_buffer: memoryview
    input_queue: InputQueue
    on_departure: Callable[[Caller], None]

    def admit(self, connection: Connection) -> None: ...

    def end_probation(self, connection: Connection, request: codec.Request | None) -> None: ...

    def forget(self, connection: Connection) -> None: ...


class Connection(Caller, asyncio.BufferedProtocol):
    def __init__(self, server: Host) -> None:
        super().__init__(uid=-1, pid=0, is_operator=False)
        self._server = server
        self._limits = server.limits
        self._decoder = codec.Decoder(self._limits.message_bytes)
        self._written = 0
        self._gathered: bytes | None = None  # short answers to requests that came together, for one write
        self.is_overdrawn = False
        self._input_timer: asyncio.TimerHandle | None = None
        self._output_timer: asyncio.TimerHandle | None = None
        self._ending_timer: asyncio.TimerHandle | None = None
        self.on_probation = False  # it holds a place that is kept for llmuxctl

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        peer = transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
        )
        pid, uid, _ = _PEER_CREDENTIALS.unpack(peer)
        self.client = Client(uid, pid)
        self.is_operator = self.uid in (0, os.geteuid())
        budget = self._server.budget
        # A message may be urgent for all that is known before it is read, so no backlog keeps it unread.
        self._short_input = budget.charge(Use.SHORT_INPUT, self.client, interactive=True)
        self._input = budget.charge(Use.INPUT, self.client, interactive=True)
        self._output = budget.charge(Use.OUTPUT, self.client)
        self._server.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._input_timer, self._output_timer, self._ending_timer):
            if timer:
                timer.cancel()
        self._decoder = codec.Decoder(0)
        for charge in (self._short_input, self._input, self._output):
            charge.resize(0)
        self._leave()
        self._server.forget(self)

    def eof_received(self) -> bool:
        if self._ending_timer is None:
            self._close_once_answered()
        return True

    def _close_once_answered(self) -> None:
        """A client that has only finished writing, as one in a shell pipe does, is still owed its answers."""
        # The loop has no event for a hang-up that follows the end of input.
        hang_up = select.poll()
        hang_up.register(self._transport.get_extra_info("socket"), select.POLLHUP)
        if self.operations and not hang_up.poll(0):
            loop = asyncio.get_running_loop()
            self._ending_timer = loop.call_later(_HANG_UP_CHECK_SECONDS, self._close_once_answered)
        else:
            self._leave()
            self.close()

    def _leave(self) -> None:
        self.departed = True
        for turn in self._turns():
            turn.abort()
        self._server.on_departure(self)

    def _turns(self) -> list[Turn]:
        return [operation for operation in self.operations if isinstance(operation, Turn)]

    def close(self) -> None:
        """Closes once the output has been read, or has waited too long to be."""
        self._end_gathering()
        self._transport.close()

    def fail(self, error: LlmuxdError) -> None:
        if not self._transport.is_closing():
            self._server.events.add("connection closed", True, code=error.code, uid=self.uid, pid=self.pid)
            self.notify("error", {"code": error.code, "message": error.message, **error.details})
            self.close()
            self._leave()

    # Input

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.read_buffer[: LARGE_READ_BYTES if self._input.size else READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._decoder.feed(self._server.read_buffer[:nbytes])
        self.serve()

    def serve(self) -> None:
        """Handles the buffered requests, then decides whether to read more."""
        self._gathered = b""
        try:
            while not (self.congested or self._transport.is_closing()) and (
                message := self._decoder.next_message()
            ):
                self._handle(message)
                self._stop_input_timer()
                self._server.input_queue.return_spare(self)
        except LlmuxdError as error:
            self.fail(error)
        finally:
            self._end_gathering()
        if self._transport.is_closing():
            return
        if self._make_input_room() and not self.congested:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()

    def _make_input_room(self) -> bool:
        """A long message is read on only once there is room for all of it, so half-read ones cannot jam."""
        if self._decoder.buffered_bytes <= READ_BYTES:
            if self._input.size or self._short_input.size:
                self._input.resize(0)
                self._short_input.resize(0)
                self._server.input_queue.offer_room()
            return True
        if not self._reserve_input():
            self._server.input_queue.wait(self)
            return False
        if self.congested:
            # It is the daemon that has stopped reading, and the client is timed on its output instead.
            self._stop_input_timer()
        elif self._input_timer is None:
            error = LlmuxdError(
                Code.TIMEOUT, "a message was left unfinished", limit=self._limits.unread_output_timeout_ms
            )
            self._input_timer = self._after_timeout(functools.partial(self.fail, error))
        return True

    def _reserve_input(self) -> bool:
        """Messages of ordinary length have room of their own, so stalled huge ones cannot hold them up."""
        if self._server.input_queue.has_spare(self):
            return True
        known = max(self._decoder.pending_bytes, self._decoder.buffered_bytes)
        # The decoder's buffer grows by an eighth at a time.
        is_short = known <= self._limits.message_bytes // 4 and not self._input.size
        if is_short and self._short_input.try_resize((known + READ_BYTES) * 9 // 8):
            return True
        if self._input.try_resize(self._limits.message_bytes * 9 // 8 + LARGE_READ_BYTES):
            self._short_input.resize(0)
            return True
        # A process that has other messages under way can wait for their room.
        held = sum(self._server.budget.held(use, self.client) for use in (Use.SHORT_INPUT, Use.INPUT))
        return held == self._short_input.size and self._server.input_queue.borrow_spare(self)

    def _stop_input_timer(self) -> None:
        if self._input_timer:
            self._input_timer.cancel()
            self._input_timer = None

    def _handle(self, message: codec.Message) -> None:
        if isinstance(message, codec.Request):
            if self.on_probation:
                self._server.end_probation(self, message)
            if not self._transport.is_closing():
                respond = functools.partial(self._respond, message.id, _OVERDRAFTS.get(message.method))
                self._server.dispatcher.dispatch(
                    self, message.method, message.params, self._decoder.last_weight, respond
                )
        elif isinstance(message, codec.BadRequest):
            self._respond(message.id, None, message.error)
        elif isinstance(message, codec.Response):
            raise LlmuxdError(Code.INVALID_REQUEST, "the daemon sends no requests, so it takes no responses")

    # Output

    def _respond(self, request_id: int, overdraft: int | None, answer: Answer) -> None:
        if self._transport.is_closing():
            return
        try:
            if not isinstance(answer, LlmuxdError):
                data = codec.encode_response(request_id, answer)
                if overdraft is not None and len(data) > READ_BYTES + self._output_room(overdraft):
                    size = self._output.size + len(data)
                    answer = self._server.dispatcher.turns.out_of_buffers(self._output, size, Use.OUTPUT)
            if isinstance(answer, LlmuxdError):
                data = codec.encode_error(request_id, answer)
        except (ValueError, OverflowError, TypeError) as error:
            data = codec.encode_error(request_id, as_error(error))
        self._send(data)
        if overdraft and self._output.size and not self._output.room:
            self.is_overdrawn = True

    def _output_room(self, overdraft: int) -> int:
        budget, room = self._server.budget, self._output.room
        if self.congested:
            # Answers that were under way when it stalled leave room for its process's other connections.
            return max(0, min(room, budget.limit // 4 - self._output.size))
        # One overdraft at a time for a process, or it could take the reserves with them.
        if not overdraft or any(
            other.client == self.client and other.is_overdrawn for other in self._server.connections
        ):
            return room
        return max(room, min(overdraft, budget.limit + overdraft - budget.used))

    def notify(self, event: str, fields: dict[str, Any]) -> None:
        self._send(codec.encode_notification(event, fields))

    def _send(self, data: bytes) -> None:
        if self._gathered is None:
            self._write(data)
        elif len(self._gathered) + len(data) <= _GATHERED_BYTES:
            self._gathered += data
        else:
            gathered, self._gathered = self._gathered, b""
            self._write(gathered)
            self._write(data)

    def _end_gathering(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self._write(gathered)

    def _write(self, data: bytes) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(data)
        self._written += len(data)
        if unread := self._transport.get_write_buffer_size():
            # As with input, a little is part of what the plan allows for each connection.
            self._output.resize(max(0, unread - READ_BYTES))
            if unread > self._limits.unread_output_bytes or self._output.room < READ_BYTES:
                self._set_congested(True)
            if self._output_timer is None:
                self._watch_output()

    def _watch_output(self, read_before: int | None = None) -> None:
        unread = self._transport.get_write_buffer_size()
        read = self._written - unread
        if read == read_before and (
            self.congested or self._transport.is_closing() or self._server.budget.is_tight
        ):
            self._server.events.add(
                "stalled reader dropped", True, uid=self.uid, pid=self.pid, unread_bytes=unread
            )
            self._transport.abort()
        else:
            self._output_timer = self._after_timeout(functools.partial(self._watch_output, read))

    def resume_writing(self) -> None:
        self.is_overdrawn = False
        self._output.resize(0)
        if self._output_timer:
            self._output_timer.cancel()
            self._output_timer = None
        if self.congested:
            self._set_congested(False)
            asyncio.get_running_loop().call_soon(self.serve)

    def _set_congested(self, congested: bool) -> None:
        if congested != self.congested:
            self.congested = congested
            for turn in self._turns():
                turn.set_paused(congested)

    def _after_timeout(self, callback: functools.partial[None]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._limits.unread_output_timeout_ms / 1000, callback)

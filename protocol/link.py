"""The blocking client's connection.

One thread reads the socket. Python runs signal handlers only on the main thread, so a KeyboardInterrupt can
never fall between reading bytes and delivering them, and the connection outlives it.
"""

import contextlib
import socket
import threading
import time
from typing import Any, cast

from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.connect import RETRY_INTERVAL_S, Dialer
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.exchange import SMALL_REQUEST_BYTES, Call, Exchange, Steps, message_limit_call
from llmuxd.protocol.framing import message_too_large


class Link:
    def __init__(self, path: SocketPath | None, connect_timeout: float) -> None:
        dialer = Dialer(path, connect_timeout)
        while not (connection := dialer.attempt()):
            time.sleep(RETRY_INTERVAL_S)
        connection.setblocking(True)
        self._socket = connection
        self._exchange = Exchange()
        self._message_limit = 0
        # Re-entrant, since the garbage collector may abandon a stream on a thread that holds it.
        self._sending = threading.RLock()
        self._reader = threading.Thread(target=self._read, name="llmuxd-client", daemon=True)
        self._reader.start()

    def run[T](self, call: Call[T]) -> T:
        try:
            with self.start(call):
                pass
        except BaseException:
            self.abandon(call)
            raise
        return call.result()

    def run_steps[T](self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    result = self.run(call)
                except LlmuxdError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(result)
        except StopIteration as end:
            return cast(T, end.value)

    def start(self, call: Call[Any]) -> threading.Lock:
        """Sends the request, and returns a lock that is held until the call ends."""
        unfinished = threading.Lock()
        unfinished.acquire()
        call.on_done = unfinished.release
        request = self._exchange.begin(call)
        if len(request) <= SMALL_REQUEST_BYTES:
            self._send(request)
            return unfinished
        self._message_limit = self._message_limit or self.run(message_limit_call())
        if len(request) > self._message_limit:
            self._exchange.refuse(call, message_too_large(len(request), self._message_limit))
        else:
            # The kernel takes a small request whole. A large one must not be cut short by a signal.
            sender = threading.Thread(target=self._send, args=(request,), daemon=True)
            sender.start()
            sender.join()
        return unfinished

    def abandon(self, call: Call[Any]) -> None:
        if request := self._exchange.cancellation(call):
            self._send(request)

    def close(self) -> None:
        self._exchange.close()
        self.hang_up()
        self._reader.join()

    def _send(self, request: bytes) -> None:
        # The reader reports a lost connection, after any reason that the daemon gave for it.
        with self._sending, contextlib.suppress(ConnectionError):
            if self._socket.fileno() >= 0:
                self._socket.sendall(request, socket.MSG_NOSIGNAL)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while self._exchange.receive(self._socket.recv(65536)):
                    pass
        finally:
            self._exchange.receive(b"")
            self.hang_up()
            with self._sending:
                self._socket.close()

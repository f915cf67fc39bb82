"""A client's side of one connection: matches what arrives to the requests that wait for it. No I/O."""

import itertools
import os
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from llmuxd.protocol.codec import Decoder, Notification, Response, encode_request
from llmuxd.protocol.errors import Code, LlmuxdError

# A request over the daemon's limit would cost the connection and its sessions, so the limit is asked for
# before the first request above this size is sent.
SMALL_REQUEST_BYTES = 4096

_MAX_RESPONSE_BYTES = 64 * 1024 * 1024
# Ids wrap here and stream tags start here, clear of the small tags that callers of `call` pick.
_NUM_IDS = 2**30
# Each of these is given a stream tag, so that it can be cancelled. A tag also makes the first ones notify.
_NOTIFYING_TURNS = ("generate", "session.chat", "session.choose")
TURNS = (*_NOTIFYING_TURNS, "embed", "collection.put", "collection.classify", "collection.search")


class Progress(NamedTuple):
    done: int
    total: int


# What a stream's reader is handed. None marks the end.
Piece = str | Progress | None


class Call[T]:
    """A request, and how to read its result. A turn is given a stream tag, so that it can be cancelled."""

    def __init__(
        self, method: str, params: dict[str, Any], read: Callable[[Any], T], *, is_turn: bool = False
    ) -> None:
        self.method = method
        self.params = params
        self.read = read
        self.is_turn = is_turn
        self.id = 0
        self.tag: int | None = None
        self.on_piece: Callable[[Piece], None] | None = None
        self.on_done: Callable[[], None] | None = None
        self.response: Response | None = None

    def result(self) -> T:
        if self.response is None:
            raise RuntimeError("the turn has not ended: iterate over the stream, or await its wait()")
        if self.response.error:
            raise self.response.error
        return self.read(self.response.result)


# An operation of several requests. It yields each, and is sent its result or thrown its error.
type Steps[T] = Generator[Call[Any], Any, T]


def message_limit_call() -> Call[int]:
    return Call("hello", {}, lambda hello: int(hello["limits"]["message_bytes"]))


class Exchange:
    """Shared by threads without a lock: each step that matters is one operation on a dict or a counter."""

    def __init__(self) -> None:
        self._decoder = Decoder(_MAX_RESPONSE_BYTES, max_values=_MAX_RESPONSE_BYTES)
        # Clients that share a named session name their turns by tag, so they should not count in step.
        self._ids = itertools.count(int.from_bytes(os.urandom(4), "big"))
        self._waiting: dict[int, Call[Any]] = {}
        self.failure: LlmuxdError | None = None

    def begin(self, call: Call[Any]) -> bytes:
        """Returns the bytes to send. From here on the call is certain to be ended, once."""
        call.id = next(self._ids) % _NUM_IDS
        if call.is_turn:
            call.tag = call.params["stream"] = _NUM_IDS + call.id
            if call.on_piece is None and call.method in _NOTIFYING_TURNS:
                call.params["notify"] = False
        request = encode_request(call.id, call.method, call.params)
        self._waiting[call.id] = call
        if self.failure:
            self.fail(self.failure)
        return request

    def cancellation(self, call: Call[Any]) -> bytes:
        """The bytes that end a turn nobody waits for any more; none if it is over."""
        if call.tag is None or call.response:
            return b""
        return self.begin(Call("cancel", {"stream": call.tag}, dict))

    def receive(self, data: bytes) -> bool:
        """Takes bytes from the socket, or b"" for its end, and says whether the connection lives."""
        self._decoder.feed(data)
        try:
            while message := self._decoder.next_message():
                if isinstance(message, Notification):
                    self._notify(*message)
                elif isinstance(message, Response):
                    self._end(message)
        except (LlmuxdError, KeyError, TypeError) as error:
            self.fail(LlmuxdError(Code.DISCONNECTED, f"the other end does not speak like llmuxd ({error})"))
        if not data:
            self.fail(LlmuxdError(Code.DISCONNECTED, "the connection to llmuxd was lost"))
        return self.failure is None

    def refuse(self, call: Call[Any], error: LlmuxdError) -> None:
        self._end(Response(call.id, error, None))

    def close(self) -> None:
        self.fail(LlmuxdError(Code.DISCONNECTED, "the client is closed"))

    def fail(self, error: LlmuxdError) -> None:
        """Ends every call, now and from now on, with the first reason that was given."""
        first = self.failure = self.failure or error
        for id in list(self._waiting):
            self._end(Response(id, LlmuxdError(first.code, first.message, **first.details), None))

    def _notify(self, event: str, fields: dict[str, Any]) -> None:
        if event == "error":
            details = dict(fields)
            code, message = details.pop("code"), details.pop("message")
            self.fail(LlmuxdError(code, message, **(details.get("details") or details)))
        elif event in ("token", "progress"):
            call = self._waiting.get(fields["stream"] - _NUM_IDS)
            if call and call.on_piece:
                call.on_piece(
                    fields["text"] if event == "token" else Progress(fields["done"], fields["total"])
                )

    def _end(self, response: Response) -> None:
        if call := self._waiting.pop(response.id, None):
            call.response = response
            if call.on_piece:
                call.on_piece(None)
            if call.on_done:
                call.on_done()

"""msgpack-rpc messages to and from bytes, for both ends of the socket. No I/O."""

from typing import Any, NamedTuple

import msgpack

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.framing import MAX_DEPTH, Frame, not_rpc

REQUEST, RESPONSE, NOTIFICATION = range(3)
MAX_ID = 2**32 - 1
# Enough for any schema within the default limit, at two bytes of JSON a value.
MAX_VALUES = 16_384

# One emoji makes Python keep a whole string at four bytes a character.
_WEIGHT_PER_BYTE = 4
# The dearest values are maps of one entry: a dict, and a key's header, for every two values.
_WEIGHT_PER_VALUE = 160


class Request(NamedTuple):
    id: int
    method: str
    params: dict[str, Any]


class Response(NamedTuple):
    id: int
    error: LlmuxdError | None
    result: Any


class Notification(NamedTuple):
    event: str
    fields: dict[str, Any]


class BadRequest(NamedTuple):
    """A request that cannot be served but can be answered. The connection is still in step."""

    id: int
    error: LlmuxdError


Message = Request | Response | Notification | BadRequest


def _pack(message: tuple[Any, ...]) -> bytes:
    # The default buffer is 256 KiB, allocated for every message. This one grows when it must.
    packed: bytes = msgpack.Packer(buf_size=512).pack(message)
    return packed


def encode_request(id: int, method: str, params: dict[str, Any]) -> bytes:
    try:
        return _pack((REQUEST, id, method, (params,)))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise LlmuxdError(Code.INVALID_REQUEST, f"a parameter of {method} cannot be sent: {error}") from None


def encode_response(id: int, result: Any) -> bytes:
    return _pack((RESPONSE, id, None, result))


def encode_error(id: int, error: LlmuxdError) -> bytes:
    return _pack((RESPONSE, id, (error.code, error.message, error.details), None))


def encode_notification(event: str, fields: dict[str, Any]) -> bytes:
    return _pack((NOTIFICATION, event, (fields,)))


class Decoder:
    """Feed it bytes, then pull messages. Once it has raised, the connection must be closed."""

    __slots__ = ("_buffer", "_frame", "_max_bytes", "_max_values", "last_weight")

    def __init__(self, max_message_bytes: int, max_values: int = MAX_VALUES) -> None:
        self._max_bytes = max_message_bytes
        self._max_values = max_values
        self._buffer = bytearray()
        self._frame = Frame()
        # An upper estimate, in bytes, of the memory that the message last returned takes.
        self.last_weight = 0

    @property
    def buffered_bytes(self) -> int:
        """The memory held for input that is not decoded yet."""
        return self._buffer.__alloc__() if self._buffer else 0

    @property
    def pending_bytes(self) -> int:
        """The least size that the unfinished message is known to have, as of the last `next_message`."""
        return self._frame.size

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        self._buffer += data

    def next_message(self) -> Message | None:
        """The next whole message, or None until more bytes are fed."""
        frame, buffer = self._frame, self._buffer
        if not buffer or not frame.scan(buffer, self._max_bytes):
            return None
        self._frame = Frame()
        if frame.size == len(buffer):
            packed, self._buffer = buffer, bytearray()
        else:
            packed = buffer[: frame.size]
            del buffer[: frame.size]
        try:
            items = self._unpack(packed, frame)
        except LlmuxdError as error:
            self.last_weight = 1024
            # Its traceback would keep the message's bytes alive.
            error.__context__ = None
            return _refuse(packed, error.with_traceback(None))
        self.last_weight = _WEIGHT_PER_BYTE * frame.size + _WEIGHT_PER_VALUE * frame.values
        return _interpret(items)

    def _unpack(self, packed: bytearray, frame: Frame) -> Any:
        if frame.values > self._max_values:
            message = f"a message of {frame.values} values is over the limit of {self._max_values}"
            raise LlmuxdError(Code.TOO_LARGE, message, asked=frame.values, limit=self._max_values)
        if frame.too_deep:
            message = f"a message may be nested {MAX_DEPTH} levels deep at most"
            raise LlmuxdError(Code.TOO_LARGE, message, limit=MAX_DEPTH)
        if frame.has_extension:
            raise LlmuxdError(Code.INVALID_REQUEST, "msgpack extension types are not accepted")
        try:
            return msgpack.unpackb(packed)
        except UnicodeDecodeError:
            raise LlmuxdError(Code.INVALID_REQUEST, "a string is not valid UTF-8") from None
        except ValueError:
            raise LlmuxdError(Code.INVALID_REQUEST, "the keys of a map must be strings") from None


def _refuse(packed: bytearray, error: LlmuxdError) -> Message:
    """Reads just enough of an undecodable message to answer it, or to ignore it."""
    head = msgpack.Unpacker(max_buffer_size=32, max_array_len=4, max_map_len=0)
    head.feed(packed[:32])
    try:
        length, kind = head.read_array_header(), head.unpack()
        if (length, kind) == (3, NOTIFICATION):
            return Notification("", {})
        if (length, kind) == (4, REQUEST):
            return BadRequest(_checked_id(head.unpack()), error)
    except ValueError, msgpack.UnpackException:
        pass
    raise error


def _interpret(items: list[Any]) -> Message:
    shape = (items[0], len(items)) if type(items[0]) is int else None
    if shape == (NOTIFICATION, 3):
        return Notification(_name(items[1]) or "", _only_map(items[2]) or {})
    if shape == (REQUEST, 4):
        return _request(_checked_id(items[1]), _name(items[2]), _only_map(items[3]))
    if shape == (RESPONSE, 4):
        return Response(_checked_id(items[1]), _error(items[2]), items[3])
    raise not_rpc("a message is [0, id, method, params], [1, id, error, result] or [2, event, params]")


def _request(id: int, method: str | None, params: dict[str, Any] | None) -> Request | BadRequest:
    if method is None:
        return BadRequest(id, LlmuxdError(Code.INVALID_REQUEST, "method must be a string"))
    if params is None:
        message = "params must be [] or an array of one map with string keys"
        return BadRequest(id, LlmuxdError(Code.INVALID_REQUEST, message))
    return Request(id, method, params)


def _checked_id(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_ID:
        raise not_rpc(f"an id is an integer from 0 to {MAX_ID}")
    return value


def _name(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def _only_map(params: Any) -> dict[str, Any] | None:
    if params == []:
        return {}
    if type(params) is not list or len(params) != 1 or type(params[0]) is not dict:
        return None
    # msgpack has already refused every key that is neither str nor bin.
    return None if bytes in map(type, params[0]) else params[0]


def _error(value: Any) -> LlmuxdError | None:
    match value:
        case None:
            return None
        case [str(code), str(message), details] if (fields := _only_map([details])) is not None:
            return LlmuxdError(code, message, **fields)
    raise not_rpc("an error is nil or [code, message, details]")

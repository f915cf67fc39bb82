"""Finds where a msgpack message ends, and what it would cost to decode, without building any of it.

msgpack's own limits let a message outgrow its buffer, and let a few header bytes allocate megabytes, so
nothing is handed to it before it has been measured here.
"""

from llmuxd.protocol.errors import Code, LlmuxdError

# Far above any schema that the daemon accepts, and far below what would exhaust a recursive reader.
MAX_DEPTH = 128

_SCALAR, _BYTES, _ARRAY, _MAP, _EXTENSION, _RESERVED = range(6)


def _formats() -> list[tuple[int, int, int]]:
    """By first byte: the kind, the width of the length field, and the length that the byte itself gives."""
    table = [(_SCALAR, 0, 0)] * 256
    table[0x80:0x90] = [(_MAP, 0, length) for length in range(16)]
    table[0x90:0xA0] = [(_ARRAY, 0, length) for length in range(16)]
    table[0xA0:0xC0] = [(_BYTES, 0, length) for length in range(32)]
    table[0xC1] = (_RESERVED, 0, 0)
    table[0xC4:0xC7] = table[0xD9:0xDC] = [(_BYTES, width, 0) for width in (1, 2, 4)]
    table[0xC7:0xCA] = [(_EXTENSION, width, 1) for width in (1, 2, 4)]
    table[0xCA:0xD4] = [(_SCALAR, 0, length) for length in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)]
    table[0xD4:0xD9] = [(_EXTENSION, 0, 1 + length) for length in (1, 2, 4, 8, 16)]
    table[0xDC:0xE0] = [(kind, width, 0) for kind in (_ARRAY, _MAP) for width in (2, 4)]
    return table


_FORMATS = _formats()


def not_rpc(reason: str) -> LlmuxdError:
    return LlmuxdError(Code.INVALID_REQUEST, f"not msgpack-rpc: {reason}")


class Frame:
    """The measurements of the message at the start of a buffer. Each byte is looked at once at most."""

    __slots__ = ("_open", "_unseen", "has_extension", "size", "too_deep", "values")

    def __init__(self) -> None:
        self.size = 0
        self.values = 1
        self.too_deep = False
        self.has_extension = False
        self._unseen = 1  # values that a header has promised and that are still to come
        self._open: list[int] = []  # for each open container, what `_unseen` is when it ends

    def scan(self, buffer: bytearray, max_bytes: int) -> bool:
        """Goes on from where the last call stopped, and says whether the whole message is there."""
        position, unseen, opened = self.size, self._unseen, self._open
        available = len(buffer)
        stop = min(available, max_bytes)
        while unseen and position < stop:
            kind, width, length = _FORMATS[buffer[position]]
            body = position + 1 + width
            if width:
                if body > available:
                    break
                length += int.from_bytes(buffer[position + 1 : body], "big")
            if not position and (kind != _ARRAY or length not in (3, 4)):
                raise not_rpc("a message is an array of 3 or 4 items")
            unseen -= 1
            if kind <= _BYTES:
                position = body + length
            elif kind <= _MAP:
                position = body
                while opened and opened[-1] > unseen:
                    opened.pop()
                if len(opened) < MAX_DEPTH:
                    opened.append(unseen)
                else:
                    self.too_deep = True
                items = length if kind == _ARRAY else 2 * length
                unseen += items
                self.values += items
            elif kind == _EXTENSION:
                position = body + length
                self.has_extension = True
            else:
                raise not_rpc("the byte 0xc1 starts no msgpack value")
        self.size, self._unseen = position, unseen
        # Every promised value takes a byte or more, so a header alone can prove the message too long.
        if position + unseen > max_bytes:
            raise message_too_large(position + unseen, max_bytes)
        return not unseen and position <= available


def message_too_large(asked: int, limit: int) -> LlmuxdError:
    message = f"a message of at least {asked} bytes is over the limit of {limit}"
    return LlmuxdError(Code.TOO_LARGE, message, asked=asked, limit=limit)

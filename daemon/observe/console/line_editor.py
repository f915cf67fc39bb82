"""Turns the bytes that arrive on a serial line, noise included, into lines and their echo. No I/O."""

from dataclasses import dataclass
from enum import Enum

PROMPT = b"llmuxd> "
MAX_LINE_CHARS = 78 - len(PROMPT)  # leaves room to echo ^C

CR, LF, ESCAPE, CTRL_C, CTRL_U = b"\r\n\x1b\x03\x15"
BACKSPACES = b"\x08\x7f"
RUB_OUT = b"\x08 \x08"


@dataclass(frozen=True)
class Line:
    text: str
    too_long: bool = False  # its end was lost, so it must not be run


class _Escape(Enum):
    NONE = 0
    STARTED = 1
    PARAMETERS = 2


class LineEditor:
    def __init__(self) -> None:
        self._typed = bytearray()
        self._too_long = False
        self._after_cr = False
        self._escape = _Escape.NONE

    def feed(self, byte: int) -> tuple[bytes, Line | None]:
        """Gives the echo, and the line if this byte ends one."""
        second_of_crlf = self._after_cr and byte == LF
        self._after_cr = byte == CR
        if second_of_crlf or self._swallows(byte):
            return b"", None
        if byte in (CR, LF):
            return b"\r\n", self._take()
        if byte == CTRL_C:
            self._take()
            return b"^C\r\n", Line("")
        if byte == CTRL_U:
            return RUB_OUT * len(self._take().text), None
        if byte in BACKSPACES and self._typed:
            self._typed.pop()
            # What is on the screen is now what the operator means.
            self._too_long = False
            return RUB_OUT, None
        return self._type(ord(" ") if byte == ord("\t") else byte), None

    def _type(self, byte: int) -> bytes:
        if not _is_printable(byte):
            return b""
        if len(self._typed) == MAX_LINE_CHARS:
            self._too_long = True
            return b""
        self._typed.append(byte)
        return bytes([byte])

    def _swallows(self, byte: int) -> bool:
        """Arrow and function keys arrive as ESC [ ... or ESC O ..., and are ignored whole."""
        state, self._escape = self._escape, _Escape.NONE
        if byte == ESCAPE:
            self._escape = _Escape.STARTED
        elif state is _Escape.STARTED and byte in b"[O":
            self._escape = _Escape.PARAMETERS
        elif state is _Escape.PARAMETERS and _is_printable(byte):
            if byte < ord("@"):
                self._escape = state
        else:
            return False
        return True

    def _take(self) -> Line:
        line = Line(self._typed.decode("ascii"), self._too_long)
        self._typed.clear()
        self._too_long = False
        return line


def _is_printable(byte: int) -> bool:
    return ord(" ") <= byte <= ord("~")

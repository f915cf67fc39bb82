"""Reads JSON as a model writes it, against a grammar that knows only compact text and allowed numbers.

A model's next token depends on the white space before it, and a mask that meets a number halfway makes
another number of it. So the model lays the text out as it likes and writes each number whole. The grammar,
and the client, get the text without the layout, and the nearest number that is allowed.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.matcher import State
from llmuxd.daemon.decoding.structured.nearest import CLOSERS, NUMBER_START, byte_mask, nearest_numeral
from llmuxd.daemon.decoding.structured.tool_calls import OPEN_TAG

_WHITE_SPACE = b" \t\r\n"
NUMBER_BYTES = b"0123456789.eE+-"
QUOTE, BACKSLASH = b'"\\'
# What `Cursor.last` is before any text, and after any number.
NOTHING, NUMBER = b"\x000"

_TAG = OPEN_TAG.encode()
_MOST_SPACE = 34
_MOST_LINE_BREAKS = 2
# These match every beginning of what they stand for.
_OPENING = re.compile(rb"\s{0,2}(`{0,3}|```(j|js|jso)|```(json)?\s{0,2})")
_NUMERAL = re.compile(rb"-?(\d{1,24}(\.\d{0,24})?((?<=\d)[eE][+-]?\d{0,3})?)?")
_LAYOUT_MASK = byte_mask(_WHITE_SPACE + b"`json")
_NUMBER_MASK = byte_mask(NUMBER_BYTES)


class Mode(Enum):
    """The comments say what `Cursor.held` is."""

    PROSE = auto()  # free text before a tool call: as much of the call's tag as it ends with
    OPENING = auto()  # before the value: white space, and a Markdown fence
    BETWEEN = auto()  # between two JSON tokens: white space
    WORD = auto()  # true, false, null or a tag: its letters so far
    STRING = auto()
    ESCAPE = auto()
    NUMBER = auto()  # the numeral, which the grammar has not seen yet


class Cursor(NamedTuple):
    """A position in a reply. It can stand in for a `State` in a search for the allowed tokens."""

    state: State
    mode: Mode
    held: bytes = b""
    last: int = NOTHING  # the last byte of the JSON token before this one
    nesting: bytes = b""  # the open brackets

    @property
    def is_at_gap(self) -> bool:
        return self.mode is Mode.BETWEEN or self.mode is Mode.OPENING

    @property
    def is_in_key(self) -> bool:
        return self.mode is Mode.STRING and self.last in b"{," and self.nesting.endswith(b"{")

    @property
    def can_end(self) -> bool:
        if self.mode is Mode.NUMBER:
            return not self.nesting and self.held != b"-"
        return self.state.can_end

    @property
    def must_end(self) -> bool:
        return self.state.must_end or (self.last == NUMBER and not self.nesting)

    @property
    def next_bytes(self) -> int:
        """A mask of at least the bytes that may follow."""
        mask = self.state.next_bytes
        if self.mode is Mode.NUMBER:
            return _NUMBER_MASK | _LAYOUT_MASK | CLOSERS
        if self.is_at_gap:
            return mask | _LAYOUT_MASK | (NUMBER_START if mask & NUMBER_START else 0)
        return mask

    def numeral(self) -> bytes:
        """What the number being read becomes if it ends here."""
        return nearest_numeral(self.state, self.held)

    def past_number(self) -> Cursor:
        return Cursor(self.state.walk(self.numeral())[0], Mode.BETWEEN, b"", NUMBER, self.nesting)

    def walk(self, data: bytes) -> tuple[Cursor, int]:
        """Follows `data` as far as it is allowed: the position reached, and after how many bytes."""
        if self.mode is Mode.STRING and QUOTE not in data and BACKSLASH not in data:
            state, num_matched = self.state.walk(data)
            return Cursor(state, Mode.STRING, b"", self.last, self.nesting), num_matched
        cursor = self
        for position, byte in enumerate(data):
            if (following := cursor.step(byte)) is None:
                return cursor, position
            cursor = following
        return cursor, len(data)

    def is_choice(self, piece: bytes) -> bool:
        """Whether writing an allowed piece, or ending if it is empty, rules out some other compact text."""
        cursor: Cursor | None = self
        for byte in piece:
            assert cursor
            after = cursor.step(byte)
            assert after
            # Layout after a value can be a choice: a line break in place of a comma ends the object.
            is_layout = after.is_at_gap and after.held and cursor.last in b"\0{[,"
            has_rivals = cursor.state.can_end or cursor.state.next_bytes.bit_count() > 1
            if Mode.NUMBER in (cursor.mode, after.mode) or (has_rivals and not is_layout):
                return True
            cursor = after
        return not piece

    def step(self, byte: int) -> Cursor | None:
        state, mode, held, last, nesting = self
        text = bytes((byte,))
        if mode is Mode.NUMBER:
            if _NUMERAL.fullmatch(held + text):
                return Cursor(state, mode, held + text, last, nesting)
            if held == b"-" or byte in NUMBER_BYTES:
                return None
            return self.past_number().step(byte)
        if self.is_at_gap:
            if self._is_layout(held + text):
                return Cursor(state, mode, held + text, last, nesting)
            if last == NUMBER and not CLOSERS >> byte & 1:
                return None
            if NUMBER_START >> byte & 1:
                return (
                    Cursor(state, Mode.NUMBER, text, last, nesting)
                    if state.next_bytes & NUMBER_START
                    else None
                )
        following = state.advance(text)
        return None if following is None else self._past(following, byte, text)

    def _is_layout(self, run: bytes) -> bool:
        if self.mode is Mode.OPENING:
            return bool(_OPENING.fullmatch(run))
        return run[-1] in _WHITE_SPACE and len(run) <= _MOST_SPACE and run.count(b"\n") <= _MOST_LINE_BREAKS

    def _past(self, state: State, byte: int, text: bytes) -> Cursor:
        """The position after a byte that the grammar has accepted."""
        _, mode, held, last, nesting = self
        if mode is Mode.PROSE:
            held = held + text if _TAG.startswith(held + text) else text if byte == _TAG[0] else b""
            return Cursor(state, Mode.BETWEEN, b"", byte) if held == _TAG else Cursor(state, mode, held)
        if mode is Mode.STRING and byte == QUOTE:
            return Cursor(state, Mode.BETWEEN, b"", byte, nesting)
        if mode is Mode.STRING and byte == BACKSLASH:
            return Cursor(state, Mode.ESCAPE, b"", last, nesting)
        if mode is Mode.STRING or mode is Mode.ESCAPE or byte == QUOTE:
            return Cursor(state, Mode.STRING, b"", last, nesting)
        word = held + text if mode is Mode.WORD else text
        if byte in b"{[":
            nesting += text
        elif byte in b"}]":
            nesting = nesting[:-1]
        elif byte not in b",:>" and word not in (b"true", b"false", b"null"):
            return Cursor(state, Mode.WORD, word, last, nesting)
        return Cursor(state, Mode.BETWEEN, b"", byte, nesting)

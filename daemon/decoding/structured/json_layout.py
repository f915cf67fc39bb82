"""Predicts the layout, punctuation and keys that a model will write next, from how it last wrote them.

What earlier replies did is only ever a guess that the model confirms, so it changes a reply's speed and not
its text. Those choices are kept as notes on a grammar's states, within the memo's bound. They hold no values.
"""

from collections.abc import Callable

from llmuxd.daemon.decoding.structured.json_cursor import NOTHING, QUOTE, Cursor, Mode
from llmuxd.daemon.decoding.structured.matcher import State
from llmuxd.daemon.decoding.structured.nearest import NUMBER_START

_LONGEST_PREDICTION = 96
_PUNCTUATION = b'"{}[],'
# With more bytes than this to choose from, a key is free text.
_MOST_CHOICES = 64
_USUAL = "usual byte"
_HAS_LINES = "has lines"

# The token before a stretch of layout, how deep it is, and whether a closing bracket or tag follows.
_Gap = tuple[int, int, bool]


def _gap(cursor: Cursor, following: int | None) -> _Gap:
    last = cursor.last if cursor.last in b"\0{[,:>" else QUOTE
    return last, len(cursor.nesting), following is not None and following in b"}]<"


class LayoutPredictor:
    def __init__(self, start: State) -> None:
        self._start = start
        # A model may change between one line and many from one reply to the next, but seldom within one.
        self._has_lines: bool | None = None
        self._shown: dict[_Gap, bytes] = {}  # in this reply

    def learn(self, cursor: Cursor, byte: int) -> None:
        """Takes note of a byte that the model wrote at `cursor`, other than layout."""
        state = cursor.state
        if cursor.is_at_gap:
            if self._has_lines is None and cursor.nesting:
                self._has_lines = b"\n" in cursor.held
                self._note(self._start, _HAS_LINES, self._has_lines)
            gap = _gap(cursor, byte)
            self._shown[gap] = cursor.held
            self._note(self._start, (gap, self._has_lines), cursor.held)
        if (cursor.is_at_gap or cursor.is_in_key) and 1 < state.next_bytes.bit_count() <= _MOST_CHOICES:
            choice = byte if cursor.is_in_key or byte in _PUNCTUATION else None
            # After a miss, a choice has to be made twice running before it is guessed again.
            self._note(state, _USUAL, (choice, state.notes.get(_USUAL, (choice,))[0] == choice))

    @staticmethod
    def _note(state: State, key: object, value: object) -> None:
        if state.notes.get(key) != value:
            state.grammar.memo.store(state.notes, key, value, 140)

    def settled(self, cursor: Cursor) -> bytes:
        """The text that the grammar forces, for as far as this reply has shown how it is laid out."""
        return _continuation(cursor, _forced_byte, self._shown_layout)

    def steered(self, cursor: Cursor) -> bytes:
        """The same up to the next value, and compact where the reply has shown nothing else."""

        def layout(gap: _Gap) -> bytes | None:
            if gap[0] == ord(":"):
                return None
            return (self._shown_layout(gap) or b"") if gap[1] else _usual_layout(gap)

        return _continuation(cursor, _forced_byte, layout)

    def _shown_layout(self, gap: _Gap) -> bytes | None:
        last, depth, closes = gap
        if gap in self._shown or closes or self._has_lines is None:
            return self._shown.get(gap)
        if last == ord(","):
            return self._shown.get((ord("{" if self._has_lines else ":"), depth, False))
        return b"" if last == QUOTE else None

    def predict(self, cursor: Cursor) -> bytes:
        seen, has_lines = self._start.notes, self._has_lines
        if has_lines is None:
            has_lines = (
                b"\n" in cursor.held if cursor.nesting and cursor.held else seen.get(_HAS_LINES, False)
            )

        def layout(gap: _Gap) -> bytes:
            last_time: bytes | None = seen.get((gap, has_lines if gap[1] else self._has_lines))
            return _usual_layout(gap, has_lines) if last_time is None else last_time

        return _continuation(cursor, _likely_byte, layout)


def _continuation(
    cursor: Cursor, next_byte: Callable[[State], int | None], layout_of: Callable[[_Gap], bytes | None]
) -> bytes:
    text = b""
    while len(text) < _LONGEST_PREDICTION and cursor.mode not in (Mode.PROSE, Mode.NUMBER):
        byte = next_byte(cursor.state)
        if cursor.is_at_gap and not cursor.state.can_end:
            if (layout := layout_of(_gap(cursor, byte))) is None:
                break
            # A last space joins the next token, unless that is a number.
            joins = byte is None and cursor.state.next_bytes & ~NUMBER_START
            layout = layout.removesuffix(b" ") if joins else layout
            text += layout[len(cursor.held) :] if layout.startswith(cursor.held) else b""
        # Even a number that the grammar forces is the model's to write, so that a different one is noticed.
        if byte is None or (following := cursor.step(byte)) is None or following.mode is Mode.NUMBER:
            break
        text += bytes((byte,))
        cursor = following
    return text


def _usual_layout(gap: _Gap, has_lines: bool = False) -> bytes:
    """As `json.dumps` writes it, on one line or with an indent of two."""
    last, depth, closes = gap
    if last == ord(":"):
        return b" "
    if not depth:
        return b"\n" if last == ord(">") or (closes and last != NOTHING) else b""
    if has_lines and (closes or last != QUOTE):
        return b"\n" + b"  " * (depth - closes)
    return b" " if last == ord(",") else b""


def _forced_byte(state: State) -> int | None:
    return None if state.can_end or state.next_bytes.bit_count() != 1 else state.next_bytes.bit_length() - 1


def _likely_byte(state: State) -> int | None:
    usual: tuple[int | None, bool] = state.notes.get(_USUAL, (None, False))
    return usual[0] if usual[1] and not state.can_end else _forced_byte(state)

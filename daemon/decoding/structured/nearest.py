"""Finds the number that a grammar allows that is nearest to the one that a model wrote.

It searches the grammar itself, so bounds, multiples, enums and their unions need no cases of their own.
"""

import heapq
from collections.abc import Iterator
from fractions import Fraction

from llmuxd.daemon.decoding.structured.matcher import State, too_ambiguous


def byte_mask(data: bytes) -> int:
    return sum(1 << byte for byte in set(data))


_DIGITS = [bytes((byte,)) for byte in b"0123456789"]
NUMBER_START = byte_mask(b"-0123456789")
CLOSERS = byte_mask(b",]}")

_MOST_WHOLE_DIGITS = 20
# Numbers are counted in units of this many decimal places.
_SCALE = 10**30
_MOST_BEGINNINGS = 4000


def nearest_numeral(state: State, written: bytes) -> bytes:
    """`written` itself, if the grammar allows it at `state`."""
    if _allows(state, written):
        return written
    # The search does not reach a number so large or small that it needs an exponent.
    if b"e" in (short := repr(float(_digits_of(written))).encode()) and _allows(state, short):
        return short
    numeral: bytes | None = state.notes.get(written)
    if numeral is None:
        numeral = _Search(round(_value_of(written) * _SCALE)).run(state)
        state.grammar.memo.store(state.notes, written, numeral, 160)
    return numeral


def is_same_number(written: bytes, numeral: bytes) -> bool:
    """Whether a client would read the same value from both."""
    first, second = _value_of(written), _value_of(numeral)
    return first == second or (b"." in numeral and abs(first) < _SCALE and float(first) == float(second))


def _digits_of(numeral: bytes) -> str:
    # A model may end on a full stop, or go on with a word that begins with "e".
    return numeral.rstrip(b".eE+-").decode()


def _value_of(numeral: bytes) -> Fraction:
    return Fraction(_digits_of(numeral))


def _allows(state: State, numeral: bytes) -> bool:
    after = state.advance(numeral)
    return after is not None and _ends_number(after)


def _ends_number(state: State) -> bool:
    return state.can_end or bool(state.next_bytes & CLOSERS)


class _Search:
    """Extends the beginning that could come nearest, until that is a whole numeral."""

    def __init__(self, target: int) -> None:
        self._target = target
        # Distance, then whole numerals before beginnings, then the shorter. A beginning also has its state,
        # and stands for the magnitudes from `low` to `low + width`.
        self._queue: list[tuple[int, bool, int, bytes, int, int, State]] = []

    def run(self, start: State) -> bytes:
        for sign in (b"", b"-"):
            if state := start.advance(sign):
                for num_digits in range(1, _MOST_WHOLE_DIGITS + 1):
                    self._begin(sign, state, 0, 10**num_digits * _SCALE)
        for _ in range(_MOST_BEGINNINGS):
            if not self._queue:
                break
            _, is_beginning, _, text, low, width, state = heapq.heappop(self._queue)
            if not is_beginning:
                return text
            self._extend(text, state, low, width)
        raise too_ambiguous()

    def _begin(self, text: bytes, state: State, low: int, width: int) -> None:
        if self._has_whole_part(state, width):
            target = -self._target if text.startswith(b"-") else self._target
            distance = max(low - target, target - low - width, 0)
            heapq.heappush(self._queue, (distance, True, len(text), text, low, width, state))

    def _has_whole_part(self, state: State, width: int) -> bool:
        """Whether exactly as many digits as `width` has places can come before the point."""
        return width < _SCALE or bool(state.digit_counts() >> len(str(width // _SCALE)) - 1 & 1)

    def _extend(self, text: bytes, state: State, low: int, width: int) -> None:
        if width <= _SCALE:
            for numeral in _endings(text, state):
                distance = abs(round(_value_of(numeral) * _SCALE) - self._target)
                heapq.heappush(self._queue, (distance, False, len(numeral), numeral, 0, 0, state))
        point = b"." if width == _SCALE else b""
        for value, digit in enumerate(_DIGITS):
            if after := state.advance(point + digit):
                self._begin(text + point + digit, after, low + value * width // 10, width // 10)


def _endings(text: bytes, state: State) -> Iterator[bytes]:
    """The numeral itself if it is whole, or else those that add an exponent, as listed values may."""
    if _ends_number(state):
        yield text
        return
    for byte in b"+-0123456789" if b"e" in text else b"e":
        if after := state.advance(bytes((byte,))):
            yield from _endings(text + bytes((byte,)), after)

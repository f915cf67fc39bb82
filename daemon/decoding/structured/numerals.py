"""JSON numbers between bounds, in spellings that fit 64 bits and stay in bounds once parsed."""

import math
from fractions import Fraction
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.characters import characters_in, one_byte_of
from llmuxd.daemon.decoding.structured.compilation import shared
from llmuxd.daemon.decoding.structured.nodes import Choice, Node, Series, choice, optional, repeat, series

SMALLEST_INTEGER = -(2**63)
LARGEST_INTEGER = 2**64 - 1
_LARGEST_SIGNED = 2**63 - 1
_FRACTION_DIGITS = 18
# A double holds and prints this many digits exactly.
EXACT_DIGITS = 15
# Below this, a double holds every integer and so every bound exactly.
_LARGEST_DECIMAL = 1e15


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    low_excluded: bool = False
    high_excluded: bool = False

    def holds(self, value: float) -> bool:
        above = value > self.low if self.low_excluded else value >= self.low
        return above and (value < self.high if self.high_excluded else value <= self.high)

    def integers(self) -> tuple[int, int]:
        """The first and the last. Without a maximum they stay within a signed 64-bit integer."""
        low = math.ceil(max(self.low, SMALLEST_INTEGER))
        high = math.floor(min(self.high, LARGEST_INTEGER if self.high < math.inf else _LARGEST_SIGNED))
        return low + (self.low_excluded and low == self.low), high - (
            self.high_excluded and high == self.high
        )

    def in_units(self, places: int, largest: float) -> tuple[int, int]:
        """The first and the last decimal of so many places, in units of the last place, within ±largest."""
        # Parsing rounds to the nearest double, which could be an excluded bound itself.
        low = math.nextafter(self.low, math.inf) if self.low_excluded else self.low
        high = math.nextafter(self.high, -math.inf) if self.high_excluded else self.high
        low, high = max(low, -largest), min(high, largest)
        if low > high:
            return 1, 0
        first, last = (Fraction(repr(bound)) * 10**places for bound in (low, high))
        return math.ceil(first), math.floor(last)


@shared
def integer_node(interval: Interval) -> Node:
    return _signed(*interval.integers(), 0)


@shared
def number_node(interval: Interval) -> Node:
    if interval == Interval():
        exponent = series(_one_of("eE"), optional(_one_of("+-")), _digits(1, 2))
        fraction = optional(b".", _digits(1, _FRACTION_DIGITS))
        whole = choice([b"0", series(_digit(1, 9), _digits(0, 17))])
        return series(optional(b"-"), whole, fraction, optional(exponent))
    decimals = _signed(*interval.in_units(_FRACTION_DIGITS, _LARGEST_DECIMAL), _FRACTION_DIGITS)
    return choice([integer_node(interval), decimals])


def _signed(low: int, high: int, places: int) -> Node:
    """The numbers from low to high, both counted in units of the last of `places` decimal places."""
    options = []
    if max(low, 0) <= high:
        options.append(_unsigned(max(low, 0), high, places))
    if low <= min(high, -1):
        options.append(series(b"-", _unsigned(-min(high, -1), -low, places)))
    return choice(options)


@shared
def _unsigned(low: int, high: int, places: int) -> Node:
    first, last = str(low).zfill(places + 1), str(high).zfill(places + 1)
    if len(first) == len(last):
        return _between(first, last, places)
    options = [
        _between(first, "9" * len(first), places),
        _between("1".ljust(len(last), "0"), last, places),
    ]
    if len(last) - len(first) > 1:
        whole = _digits(len(first) - places, len(last) - places - 2)
        options.append(series(_digit(1, 9), whole, _any_rest(places, places)))
    return choice(options)


@shared
def _between(low: str, high: str, places: int) -> Node:
    """The rest of a number, whose remaining digits lie between two strings of one length."""
    if not low.strip("0") and not high.strip("9"):
        return _any_rest(len(low), places)
    first, last, num_rest = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        digits = series(_digit(first, first), _between(low[1:], high[1:], places))
    else:
        options = [
            series(_digit(first, first), _between(low[1:], "9" * num_rest, places)),
            series(_digit(last, last), _between("0" * num_rest, high[1:], places)),
        ]
        if last - first > 1:
            options.append(series(_digit(first + 1, last - 1), _any_rest(num_rest, places)))
        digits = Choice(*options)
    if len(low) == places:
        return series(b".", digits)
    # Stopping within the fraction is like writing zeros from here on.
    return optional(digits) if len(low) < places and not low.strip("0") else digits


@shared
def _any_rest(num_digits: int, places: int) -> Node:
    if num_digits < places:
        return _digits(0, num_digits)
    fraction = series(b".", _digits(1, places)) if places else Series()
    num_whole = num_digits - places
    return series(_digits(num_whole, num_whole), fraction) if num_whole else fraction


def _digits(least: int, most: int) -> Node:
    return repeat(_digit(0, 9), least, most)


def _digit(low: int, high: int) -> Node:
    return one_byte_of(((0x30 + low, 0x30 + high),))


def _one_of(characters: str) -> Node:
    return one_byte_of(characters_in(characters))

"""JSON numbers that are, or are not, multiples of others."""

import math
from collections.abc import Container, Iterator
from fractions import Fraction
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.nodes import Machine, MachineNode, Node
from llmuxd.daemon.decoding.structured.numerals import EXACT_DIGITS, Interval

_PLACES_WITHOUT_STEP = 6
_TRAILING_ZEROS = 2
_MOST_WHOLE_DIGITS = 20
# Division in floating point spoils some multiples, but seldom this many in a row.
_MULTIPLES_TRIED = 16


class Divisors(NamedTuple):
    """What must divide a number, and what must not."""

    wanted: tuple[float, ...]
    unwanted: tuple[float, ...]

    def allow(self, value: float) -> bool:
        """Some validators divide exactly, and others find that 0.3 / 0.1 is not whole. Both must agree."""
        return all(_verdicts(value, divisor) == {True} for divisor in self.wanted) and all(
            _verdicts(value, divisor) == {False} for divisor in self.unwanted
        )


def _verdicts(value: float, divisor: float) -> set[bool]:
    exact = Fraction(repr(value)) % Fraction(repr(divisor)) == 0
    return {exact, value % divisor == 0 if isinstance(divisor, int) else (value / divisor).is_integer()}


class Multiples(MachineNode):
    __slots__ = ("_machine",)

    def __init__(self, interval: Interval, divisors: Divisors, whole: bool) -> None:
        super().__init__()
        self._machine = _MultiplesMachine(interval, divisors, whole)

    def machine(self, finishing: Container[Node]) -> Machine | None:
        return self._machine if any(self._machine.steps(b"")) else None

    def num_values(self, enough: int) -> int:
        """How many numbers it matches at least, counted no further than `enough`."""
        return self._machine.num_values(enough)


class _MultiplesMachine(Machine):
    """Its register is the numeral so far. Numbers are counted in units of the step's last decimal place."""

    __slots__ = ("_divisors", "_high", "_low", "_most_places", "_places", "_step", "_to_check")
    start = b""
    num_bytes = 480
    work = 60

    def __init__(self, interval: Interval, divisors: Divisors, whole: bool) -> None:
        steps = [Fraction(repr(divisor)) for divisor in divisors.wanted] + [Fraction(1)] * whole
        steps = steps or [Fraction(1, 10**_PLACES_WITHOUT_STEP)]
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
        self._places = next(places for places in range(400) if 10**places % step.denominator == 0)
        self._most_places = 0 if whole else self._places + _TRAILING_ZEROS
        self._step = int(step * 10**self._places)
        self._divisors = divisors
        # Being a multiple of the step settles all but division in floating point.
        self._to_check = [divisor for divisor in divisors.wanted if isinstance(divisor, float)]
        self._low, self._high = interval.integers()
        if not whole or self._to_check or divisors.unwanted:
            low, high = interval.in_units(self._places, 10**EXACT_DIGITS)
            self._low, self._high = max(low, -(10**EXACT_DIGITS)), min(high, 10**EXACT_DIGITS)

    def can_end(self, register: bytes) -> bool:
        if not register[-1:].isdigit():
            return False
        units = self._units(register.lstrip(b"-"))
        return units is not None and self._has_value(units, units, register.startswith(b"-"))

    def steps(self, register: bytes) -> Iterator[tuple[int, bytes]]:
        for byte in b"0123456789." if register else b"0123456789-":
            if self._can_begin(longer := register + bytes([byte])):
                yield byte, longer

    def digit_counts(self, register: bytes) -> int:
        digits, counts, unit = register.lstrip(b"-"), 0, 10**self._places
        if b"." in digits:
            return 0
        for count in range(not digits, 1 if digits == b"0" else _MOST_WHOLE_DIGITS + 1):
            first = int(digits or 0) * 10**count
            least = first if digits or count == 1 else 10 ** (count - 1)
            counts |= (
                self._has_value(least * unit, (first + 10**count) * unit - 1, register != digits) << count
            )
        return counts

    def num_values(self, enough: int) -> int:
        first = -(-max(self._low, min(self._high - 4 * enough * self._step, 0)) // self._step) * self._step
        return sum(map(self._allows, range(first, self._high + 1, self._step)[: min(4 * enough, 256)]))

    def _units(self, digits: bytes) -> int | None:
        whole, _, fraction = digits.partition(b".")
        if fraction[self._places :].strip(b"0"):
            return None
        return int(whole + fraction[: self._places].ljust(self._places, b"0"))

    def _can_begin(self, numeral: bytes) -> bool:
        if numeral == b"-":
            return any(self.steps(numeral))
        is_negative, digits = numeral.startswith(b"-"), numeral.lstrip(b"-")
        whole, point, fraction = digits.partition(b".")
        if not whole or b"." in fraction or (whole.startswith(b"0") and whole != b"0"):
            return False
        if (point and max(len(fraction), 1) > self._most_places) or (first := self._units(digits)) is None:
            return False
        width = 10 ** max(self._places - len(fraction), 0)
        while first <= (-self._low if is_negative else self._high):
            if self._has_value(first, first + width - 1, is_negative):
                return True
            if point or not first:
                break
            first, width = 10 * first, 10 * width
        return False

    def _has_value(self, first: int, last: int, is_negative: bool) -> bool:
        first, last = (-last, -max(first, 1)) if is_negative else (first, last)
        first, last = max(first, self._low), min(last, self._high)
        multiples = range(first + -first % self._step, last + 1, self._step)
        return any(map(self._allows, multiples[:_MULTIPLES_TRIED]))

    def _allows(self, units: int) -> bool:
        value = units / 10**self._places if self._places else units
        if self._divisors.unwanted:
            return self._divisors.allow(value)
        return all((value / divisor).is_integer() for divisor in self._to_check)

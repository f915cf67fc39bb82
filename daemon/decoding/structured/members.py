"""The members of an object or a set: in any order, each at most once, and never into a dead end."""

import bisect
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.compilation import spend
from llmuxd.daemon.decoding.structured.nodes import Machine, MachineNode, Node, Text

_SEPARATOR, _FIRST_VALUE = 0, 1

# Masks with a bit for each key: those written, and those that the next may still be. Then how many bytes of
# that key are written. The bit after the keys' is for extra members, which are counted from there up.
_Register = tuple[int, int, int]


class Presence(NamedTuple):
    """Which members must be there. `needs` gives the keys that each key must come with."""

    least: int = 0
    most: int | None = None
    required: Iterable[bytes] = ()
    needs: Mapping[bytes, Sequence[bytes]] = {}


class Members(MachineNode):
    """Keys that are each followed by their value, and any number of `extra` members."""

    __slots__ = ("_bounds", "_closures", "_keys", "_required")

    def __init__(
        self, values: Mapping[bytes, Node], extra: Node, separator: bytes, presence: Presence
    ) -> None:
        self._keys = tuple(sorted(values))
        super().__init__(Text(separator), *(values[key] for key in self._keys), extra)
        bits = {key: 1 << index for index, key in enumerate(self._keys)}
        self._bounds = presence.least, presence.most
        self._required = _closure(presence.required, presence.needs, bits)
        self._closures = {bits[key]: _closure([key], presence.needs, bits) for key in presence.needs}

    def machine(self, finishing: Container[Node]) -> Machine | None:
        usable = sum(1 << index for index, part in enumerate(self.parts[_FIRST_VALUE:]) if part in finishing)
        usable -= sum(bit for bit, closure in self._closures.items() if closure & ~usable and bit & usable)
        machine = _MembersMachine(self._keys, usable, self._required, self._closures, *self._bounds)
        return machine if machine.is_possible() else None


def _closure(keys: Iterable[bytes], needs: Mapping[bytes, Sequence[bytes]], bits: dict[bytes, int]) -> int:
    mask, pending = 0, list(keys)
    while pending:
        spend(1)
        if not mask & bits[key := pending.pop()]:
            mask |= bits[key]
            pending += needs.get(key, ())
    return mask


class _MembersMachine(Machine):
    __slots__ = ("_closures", "_extra", "_keys", "_least", "_most", "_required", "_usable")
    start = (0, 0, 0)

    def __init__(
        self,
        keys: tuple[bytes, ...],
        usable: int,
        required: int,
        closures: dict[int, int],
        least: int,
        most: int | None,
    ) -> None:
        self._keys, self._usable, self._required, self._closures = keys, usable, required, closures
        self._least, self._most, self._extra = least, most, 1 << len(keys)

    @property
    def num_bytes(self) -> int:
        mask_bytes = 48 + len(self._keys) // 7
        return 128 + sum(41 + len(key) for key in self._keys) + mask_bytes * (3 + 2 * len(self._closures))

    def is_possible(self) -> bool:
        fewest = max(self._least, self._required.bit_count())
        if self._required & ~self._usable or (self._most is not None and fewest > self._most):
            return False
        has_enough = self._usable >= self._extra or self._usable.bit_count() >= fewest
        return has_enough and (fewest == 0 or self._candidates(0) != 0)

    def can_end(self, register: _Register) -> bool:
        used, candidates, _ = register
        return not candidates and self._needed(used) == used and self._count(used) >= self._least

    def calls(self, register: _Register) -> Iterator[tuple[int, _Register]]:
        used, candidates, depth = register
        if used and not candidates:
            if candidates := self._candidates(used):
                yield _SEPARATOR, (used, candidates, 0)
            return
        candidates = candidates or self._candidates(0)
        if candidates >= self._extra:
            # Once more of them change nothing, the same state comes round.
            is_counted = self._most is not None or used < self._extra * max(self._least, 1)
            yield _FIRST_VALUE + len(self._keys), (used + self._extra * is_counted, 0, 0)
        index = _lowest(candidates)
        if 0 <= index < len(self._keys) and len(self._keys[index]) == depth:
            yield _FIRST_VALUE + index, (used | 1 << index, 0, 0)

    def steps(self, register: _Register) -> Iterator[tuple[int, _Register]]:
        used, candidates, depth = register
        candidates = (candidates if used or candidates else self._candidates(0)) & ~self._extra
        while candidates:
            index = _lowest(candidates)
            key = self._keys[index]
            if len(key) == depth:
                candidates ^= 1 << index
                continue
            # The keys are sorted, so those that go on with the same byte are neighbours. UTF-8 has no 0xFF.
            end = bisect.bisect_left(self._keys, key[: depth + 1] + b"\xff", index)
            alike = candidates & (1 << end) - 1
            yield key[depth], (used, alike, depth + 1)
            candidates ^= alike

    def _count(self, mask: int) -> int:
        num_extra, keys = divmod(mask, self._extra)
        return num_extra + keys.bit_count()

    def _needed(self, used: int) -> int:
        needed = used | self._required
        for bit, closure in self._closures.items():
            if used & bit:
                needed |= closure
        return needed

    def _candidates(self, used: int) -> int:
        """The members that may come next and still leave room for all that are needed."""
        unused = self._usable & ~(used % self._extra)
        if self._most is None:
            return unused
        needed = self._needed(used)
        if self._count(needed) >= self._most:
            return unused & needed % self._extra
        too_many = (bit for bit, more in self._closures.items() if self._count(needed | more) > self._most)
        return unused & ~sum(too_many)


def _lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1

"""Turns patterns into one deterministic automaton, which can intersect, negate, look ahead and count."""

import bisect
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.characters import ANY, Ranges, json_character, union
from llmuxd.daemon.decoding.structured.compilation import current, shared, spend
from llmuxd.daemon.decoding.structured.nodes import Choice, Machine, MachineNode, Node, Repeat
from llmuxd.daemon.decoding.structured.pattern import Characters, LookAhead, LookBehind

_NEVER = 2**32 - 1

# What is left of a pattern, next item first: each node, and how often it has already been repeated.
_Rest = tuple[tuple[Node, int], ...]


class _Thread(NamedTuple):
    rest: _Rest
    # The look-aheads that are still open: whether each must match, and how far it has got.
    guards: frozenset[tuple[bool, _Place]] = frozenset()


_Place = frozenset[_Thread]
_MATCHED: _Place = frozenset([_Thread(())])


class Walker:
    """Follows a tree from the start of a text. Once the tree has matched, any text may follow.

    The characters are cut into spans that no class divides, and a set of characters is a mask of spans.
    """

    def __init__(self, tree: Node) -> None:
        classes = _classes_in(tree)
        edges = {edge for ranges in (ANY, *classes.values()) for span in ranges for edge in _edges(span)}
        self._cuts = sorted(edges)
        self._masks = {node: self._mask(ranges) for node, ranges in classes.items()}
        self._behind = {mask for node, mask in self._masks.items() if isinstance(node, LookBehind)}
        self._steps: dict[tuple[_Place, int], _Place] = {}
        self.start = self._closed([_Thread(((tree, 0),))], 0)

    def matches(self, text: str) -> bool:
        spend(1 + len(text) // 2)
        place = self.start
        for character in text:
            place = self._step(place, 1 << bisect.bisect_right(self._cuts, ord(character)) >> 1)
        return can_end(place)

    def moves(self, place: _Place) -> dict[_Place, int]:
        """Each place that can follow, with the characters that lead there."""
        groups = [self._mask(ANY)]
        for mask in {*self._masks_awaited(place), *self._behind}:
            spend(1 + len(groups) // 4)
            groups = [half for group in groups for half in (group & mask, group & ~mask) if half]
        moves: dict[_Place, int] = {}
        for group in groups:
            if target := self._find_step(place, group & -group):
                moves[target] = moves.get(target, 0) | group
        return moves

    def ranges(self, mask: int) -> Ranges:
        spend(len(self._cuts) // 8)
        spans = enumerate(itertools.pairwise(self._cuts))
        return union((low, end - 1) for index, (low, end) in spans if mask >> index & 1)

    def _mask(self, ranges: Ranges) -> int:
        spend(len(ranges))
        bits = ([1 << bisect.bisect_left(self._cuts, edge) for edge in _edges(span)] for span in ranges)
        return sum(end - first for first, end in bits)

    def _masks_awaited(self, place: _Place) -> Iterator[int]:
        spend(1 + len(place) // 2)
        for rest, guards in place:
            if rest:
                yield self._masks[rest[0][0]]
            for _, guard in guards:
                yield from self._masks_awaited(guard)

    def _step(self, place: _Place, character: int) -> _Place:
        if (place, character) not in self._steps:
            self._steps[place, character] = self._find_step(place, character)
        return self._steps[place, character]

    def _find_step(self, place: _Place, character: int) -> _Place:
        spend(2 + len(place) // 2)
        threads = []
        for rest, guards in place:
            if not rest or self._masks[rest[0][0]] & character:
                moved = [(wanted, self._step(guard, character)) for wanted, guard in guards]
                threads += _guarded(rest[1:], moved)
        return self._closed(threads, character)

    def _closed(self, pending: list[_Thread], previous: int) -> _Place:
        """Runs each thread until it needs a character. `previous` is the last one, or 0 at the start."""
        waiting: set[_Thread] = set()
        seen: set[_Thread] = set()
        while pending:
            rest, guards = thread = pending.pop()
            spend(1 + len(rest) // 4 + len(seen) // 512)
            if not rest and not guards:
                return _MATCHED
            if not rest or isinstance(rest[0][0], Characters):
                waiting.add(thread)
            elif thread not in seen:
                seen.add(thread)
                pending += self._opened(thread, previous)
        # Places are held until the end, and crowded ones are what can fill the memory.
        spend(len(waiting) * min(len(waiting), 16) // 5)
        return frozenset(waiting)

    def _opened(self, thread: _Thread, previous: int) -> list[_Thread]:
        (node, count), after = thread.rest[0], thread.rest[1:]
        rests: list[_Rest] = []
        if isinstance(node, LookAhead):
            guard = self._closed([_Thread(((node.parts[0], 0),))], previous)
            return _guarded(after, [*thread.guards, (node.wanted, guard)])
        if isinstance(node, LookBehind):
            rests = [after] if bool(self._masks[node] & previous) == node.wanted else []
        elif isinstance(node, Repeat):
            rests = [after] if count >= node.least else []
            if node.most is None or count < node.most:
                count = min(count + 1, node.least) if node.most is None else count + 1
                rests.append(((node.parts[0], 0), (node, count), *after))
        elif isinstance(node, Choice):
            spend(len(node.parts) * len(after) // 4)
            rests = [((part, 0), *after) for part in node.parts]
        else:
            rests = [(*((part, 0) for part in node.parts), *after)]
        return [_Thread(rest, thread.guards) for rest in rests]


def can_end(place: _Place) -> bool:
    spend(len(place) // 4)
    return any(
        not rest and all(can_end(guard) == wanted for wanted, guard in guards) for rest, guards in place
    )


def _guarded(rest: _Rest, guards: Sequence[tuple[bool, _Place]]) -> list[_Thread]:
    """The thread without the look-aheads that have come true, or nothing if one has failed."""
    spend(len(guards))
    if any(guard == _MATCHED if not wanted else not guard for wanted, guard in guards):
        return []
    still_open = [each for each in guards if each[1] and each[1] != _MATCHED]
    return [_Thread(rest, frozenset(still_open)) if still_open else _Thread(rest)]


def _edges(span: tuple[int, int]) -> tuple[int, int]:
    return span[0], span[1] + 1


def _classes_in(tree: Node) -> dict[Node, Ranges]:
    classes: dict[Node, Ranges] = {}
    pending = [tree]
    for node in pending:
        spend(1)
        pending += node.parts
        if isinstance(node, Characters | LookBehind):
            classes[node] = node.ranges
    return classes


class Automaton:
    """State 0 is the start. Each edge is the index of its characters, and the state that it leads to.

    Raises OverflowError if building it takes more than `max_work`.
    """

    def __init__(self, tree: Node, max_work: float = math.inf) -> None:
        walker, work_limit = Walker(tree), current().work + max_work
        numbers, places = {walker.start: 0}, [walker.start]
        labels: dict[int, int] = {}
        self.edges: list[list[tuple[int, int]]] = []
        for place in places:
            if current().work > work_limit:
                raise OverflowError
            moves = walker.moves(place)
            for target in moves:
                if target not in numbers:
                    numbers[target] = len(places)
                    places.append(target)
            self.edges.append([(labels.setdefault(moves[to], len(labels)), numbers[to]) for to in moves])
        self.characters = list(map(walker.ranges, labels))
        self.shortest = self._distances([can_end(place) for place in places])

    def _distances(self, is_final: list[bool]) -> list[int]:
        sources: list[list[int]] = [[] for _ in self.edges]
        for state, edges in enumerate(self.edges):
            for _, target in edges:
                sources[target].append(state)
        distances = [0 if final else _NEVER for final in is_final]
        reached = [state for state, final in enumerate(is_final) if final]
        for state in reached:
            for source in sources[state]:
                if distances[source] == _NEVER:
                    distances[source] = distances[state] + 1
                    reached.append(source)
        return distances


class AutomatonText(MachineNode):
    """The inside of a JSON string that an automaton accepts and that has `least` to `most` characters."""

    __slots__ = ("_machine", "_sizes")

    def __init__(self, automaton: Automaton, least: int, most: int | None) -> None:
        super().__init__(*map(json_character, automaton.characters))
        self._sizes = [sum(high - low + 1 for low, high in ranges) for ranges in automaton.characters]
        self._machine = _CountingMachine(automaton, least if least > automaton.shortest[0] else 0, most)

    def machine(self, finishing: Container[Node]) -> Machine | None:
        return self._machine if self._machine.leads_to_end(0, 0) else None

    def num_texts(self, enough: int) -> int:
        """How many texts it matches, counted no further than `enough`."""
        num_ended, open_texts = 0, Counter({self._machine.start: 1} if self.machine(()) else {})
        while open_texts and num_ended + open_texts.total() < enough:
            longer: Counter[tuple[int, int]] = Counter()
            for register, count in open_texts.items():
                spend(8)
                num_ended += count * self._machine.can_end(register)
                for label, following in self._machine.calls(register):
                    longer[following] += count * self._sizes[label]
            open_texts = longer
        return num_ended + open_texts.total()


class _CountingMachine(Machine):
    """Its register is the automaton's state and the number of characters so far."""

    __slots__ = ("_excess", "_labels", "_least", "_most", "_offsets", "_targets")
    start: tuple[int, int] = (0, 0)

    def __init__(self, automaton: Automaton, least: int, most: int | None) -> None:
        self._least, self._most = least, most
        self._offsets = array("I", itertools.accumulate(map(len, automaton.edges), initial=0))
        self._labels = array("H", (label for edges in automaton.edges for label, _ in edges))
        self._targets = array("H", (target for edges in automaton.edges for _, target in edges))
        # _excess[n][state] is by how much the shortest ending of at least n characters exceeds n.
        self._excess = [array("I", automaton.shortest)]
        while len(self._excess) <= least:
            spend(4 + (len(self._offsets) + len(self._targets)) // 3)
            last = self._excess[-1]
            row = array("I", (min((last[to] for _, to in out), default=_NEVER) for out in automaton.edges))
            if row == last:
                break
            self._excess.append(row)

    @property
    def num_bytes(self) -> int:
        return 320 + 4 * len(self._targets) + (len(self._excess) + 1) * (72 + 4 * len(self._offsets))

    def leads_to_end(self, state: int, count: int) -> bool:
        missing = max(self._least - count, 0)
        excess = self._excess[min(missing, len(self._excess) - 1)][state]
        return excess != _NEVER and (self._most is None or count + missing + excess <= self._most)

    def can_end(self, register: tuple[int, int]) -> bool:
        return register[1] >= self._least and self._excess[0][register[0]] == 0

    def calls(self, register: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
        state, count = register
        count = min(count + 1, self._least) if self._most is None else count + 1
        for edge in range(self._offsets[state], self._offsets[state + 1]):
            if self.leads_to_end(self._targets[edge], count):
                yield self._labels[edge], (self._targets[edge], count)


walker_of = shared(Walker)

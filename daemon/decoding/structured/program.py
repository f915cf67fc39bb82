"""Checks a node graph and packs it into 16-bit instructions, some fifty times smaller than the graph.

    0..255                  match that byte
    SET index               match a byte of masks[index]
    RETURN                  go back to the caller
    ENTER                   push a counter of zero, for the LOOP that follows
    LOOP index address      call the address between counts[index] and counts[index + 1] times
    PEEK index              go on only with a byte of masks[index], which the code that follows matches
    START index             push the first register of machines[index], for the RUN that follows
    RUN index n address * n let machines[index] match bytes and call these addresses until it ends
    CALL+n address * n      call any one of n addresses

Branches that can never finish are left out, so the matcher cannot walk into a dead end.
"""

import functools
import graphlib
import operator
import sys
from array import array
from collections.abc import Callable, Iterable

from llmuxd.daemon.decoding.structured.compilation import invalid, quoted, too_large
from llmuxd.daemon.decoding.structured.nodes import (
    ByteSet,
    Choice,
    Dispatch,
    Machine,
    MachineNode,
    Node,
    Repeat,
    Rule,
    Series,
    Text,
)

SET, PEEK, RETURN, ENTER, LOOP, START, RUN, CALL = range(256, 264)
UNBOUNDED = 2**32 - 1
# Sixteen turns, each with a program of its own at this size, fit the default cache.
MAX_PROGRAM_BYTES = 80 * 1024
_MASK_BYTES = 72

_Users = dict[Node, list[Node]]


class Program:
    __slots__ = ("code", "counts", "machines", "masks")

    def __init__(
        self, code: Iterable[int], counts: Iterable[int], masks: Iterable[int], machines: Iterable[Machine]
    ) -> None:
        self.code = array("H", code)
        self.counts = array("I", counts)
        self.masks = tuple(masks)
        self.machines = tuple(machines)

    @property
    def num_bytes(self) -> int:
        tables = _MASK_BYTES * len(self.masks) + sum(machine.num_bytes for machine in self.machines)
        return sys.getsizeof(self.code) + sys.getsizeof(self.counts) + tables


def assemble(root: Node) -> Program | None:
    """Gives None when no text matches."""
    users = _find_users(root)
    finishing = _nodes_matching(users, lambda leaf: True)
    _refuse_left_recursion(users)
    return _Assembler(users, finishing).run(root) if root in finishing else None


def finishing_nodes(root: Node) -> set[Node]:
    """The nodes under `root` that match some text."""
    return _nodes_matching(_find_users(root), lambda leaf: True)


def _find_users(root: Node) -> _Users:
    users: _Users = {root: []}
    pending = [root]
    while pending:
        node = pending.pop()
        for part in node.parts:
            if part not in users:
                users[part] = []
                pending.append(part)
            users[part].append(node)
    return users


def _nodes_matching(users: _Users, leaf_counts: Callable[[Node], bool]) -> set[Node]:
    """The nodes that can match using only the leaves that count."""

    def num_needed(node: Node) -> int:
        if isinstance(node, Series):
            return len(node.parts)
        if isinstance(node, Repeat):
            return min(node.least, 1)
        if isinstance(node, MachineNode):
            return -1
        return 1 if isinstance(node, Choice) or not leaf_counts(node) else 0

    needed = {node: num_needed(node) for node in users}
    pending = [node for node, count in needed.items() if count == 0]
    # A machine is asked when all else has settled, and again whenever more of its parts are found.
    unsettled = {node for node in users if isinstance(node, MachineNode)}
    found: set[Node] = set()
    while pending or unsettled:
        if not pending:
            pending = [node for node in unsettled if node not in found and node.machine(found)]
            unsettled.clear()
            continue
        found.add(node := pending.pop())
        for user in users[node]:
            needed[user] -= 1
            if needed[user] == 0:
                pending.append(user)
            elif isinstance(user, MachineNode):
                unsettled.add(user)
    return found


def _first_bytes(node: Node) -> int:
    if isinstance(node, Text):
        return 1 << node.data[0]
    if isinstance(node, ByteSet):
        return node.mask
    parts = node.parts if isinstance(node, Choice) else node.parts[:1]
    return functools.reduce(operator.or_, map(_first_bytes, parts), 0)


def _refuse_left_recursion(users: _Users) -> None:
    # Only GBNF names its rules. The other compilers put a byte before each recursion.
    if not any(isinstance(node, Rule) and node.name for node in users):
        return
    nullable = _nodes_matching(users, lambda leaf: isinstance(leaf, Text) and not leaf.data)
    sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
    for node in users:
        for part in node.parts:
            if part.parts:
                sorter.add(node, part)
            if isinstance(node, Series) and part not in nullable:
                break
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name = next(node.name for node in error.args[1] if isinstance(node, Rule))
        raise invalid(f"the grammar's rule {quoted(name)} is left-recursive") from None


class _Assembler:
    def __init__(self, users: _Users, finishing: set[Node]) -> None:
        self._users = users
        self._finishing = finishing
        self._code = array("H")
        self._counts: list[int] = []
        self._masks: dict[int, int] = {}
        self._machines: list[Machine] = []
        self._machine_bytes = 0
        self._calls: list[tuple[int, Node]] = []

    def run(self, root: Node) -> Program:
        addresses = {root: self._routine(root)}
        while self._calls:
            position, node = self._calls.pop()
            if node not in addresses:
                addresses[node] = self._routine(node)
            self._code[position] = addresses[node]
        return Program(self._code, self._counts, self._masks, self._machines)

    def _routine(self, node: Node) -> int:
        address = len(self._code)
        for part in node.parts if isinstance(node, Series) else (node,):
            self._instruction(part, inline=part is node or len(self._users[part]) == 1)
            tables = 4 * len(self._counts) + _MASK_BYTES * len(self._masks) + self._machine_bytes
            if 2 * len(self._code) + tables > MAX_PROGRAM_BYTES:
                raise too_large("the schema or grammar is too large once compiled", MAX_PROGRAM_BYTES)
        self._code.append(RETURN)
        return address

    def _instruction(self, node: Node, inline: bool) -> None:
        if isinstance(node, Text):
            self._code.extend(iter(node.data))
        elif isinstance(node, ByteSet):
            self._with_mask(SET, node.mask)
        elif isinstance(node, Repeat):
            self._loop(node)
        elif isinstance(node, MachineNode) and inline:
            self._machine(node)
        else:
            if inline and isinstance(node, Dispatch):
                self._with_mask(PEEK, _first_bytes(node))
            targets = node.parts if inline and isinstance(node, Choice) else (node,)
            live = [target for target in targets if target in self._finishing]
            self._code.append(CALL + len(live))
            for target in live:
                self._address_of(target)

    def _with_mask(self, operation: int, mask: int) -> None:
        self._code.extend((operation, self._masks.setdefault(mask, len(self._masks))))

    def _machine(self, node: MachineNode) -> None:
        machine = node.machine(self._finishing)
        assert machine is not None
        self._code.extend((START, len(self._machines), RUN, len(self._machines), len(node.parts)))
        self._machines.append(machine)
        self._machine_bytes += machine.num_bytes
        for part in node.parts:
            if part in self._finishing:
                self._address_of(part)
            else:
                self._code.append(0)

    def _loop(self, node: Repeat) -> None:
        if node.parts[0] not in self._finishing:
            return
        if node.least >= UNBOUNDED:
            raise too_large("a minimum length or repeat count is too large", UNBOUNDED - 1)
        self._code.extend((ENTER, LOOP, len(self._counts)))
        self._counts += node.least, UNBOUNDED if node.most is None else min(node.most, UNBOUNDED)
        self._address_of(node.parts[0])

    def _address_of(self, node: Node) -> None:
        self._calls.append((len(self._code), node))
        self._code.append(0)

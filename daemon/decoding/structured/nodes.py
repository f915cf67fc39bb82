"""The graph of byte expressions that schemas, patterns and GBNF are all compiled to."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import current, spend

_NODE_WORK = 5
_MIN_OPTIONS_TO_FACTOR = 8
_MAX_FACTORING_DEPTH = 12


class Node:
    """Nodes compare by identity, and one that is used twice is assembled once."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Node) -> None:
        spend(_NODE_WORK + len(parts) // 2)
        self.parts = parts


class Text(Node):
    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        super().__init__()
        spend(len(data) // 32)
        self.data = data


class ByteSet(Node):
    """One byte whose bit is set in the mask."""

    __slots__ = ("mask",)

    def __init__(self, mask: int) -> None:
        super().__init__()
        self.mask = mask


class Series(Node):
    """Each part in turn. With no parts it matches the empty text."""

    __slots__ = ()


class Choice(Node):
    """Any one part. With no parts it matches nothing."""

    __slots__ = ()


class Rule(Choice):
    """A choice that can be referred to before its parts are known, which allows recursion."""

    __slots__ = ("name",)

    def __init__(self, name: str = "") -> None:
        super().__init__()
        self.name = name
        # Breaking the cycles frees the graph at once, without waiting for the collector.
        current().cleanup.callback(self.define)
        spend(_NODE_WORK)

    def define(self, *options: Node) -> None:
        self.parts = options


class Repeat(Node):
    __slots__ = ("least", "most")

    def __init__(self, body: Node, least: int, most: int | None) -> None:
        super().__init__(body)
        self.least = least
        self.most = most


class Machine(ABC):
    """Follows what would take too many rules, by keeping a register on the matcher's stack.

    Every register that it gives must lead to an end.
    """

    __slots__ = ()
    start: Hashable
    # What listing its steps costs the matcher.
    work = 4

    @property
    @abstractmethod
    def num_bytes(self) -> int: ...

    @abstractmethod
    def can_end(self, register: Any) -> bool: ...

    def steps(self, register: Any) -> Iterable[tuple[int, Hashable]]:
        """Each byte that may come next, with the register after it."""
        return ()

    def calls(self, register: Any) -> Iterable[tuple[int, Hashable]]:
        """The index of each part of its node that may come next, with the register after it."""
        return ()

    def digit_counts(self, register: Any) -> int | None:
        """See State.digit_counts. Only a machine with a register for each numeral needs to say."""
        return None


class MachineNode(Node):
    __slots__ = ()

    def machine(self, finishing: Container[Node]) -> Machine | None:
        """One that calls only the parts that can finish, or None if those are not enough."""
        raise NotImplementedError


class Dispatch(Choice):
    """A choice between texts that are not empty. The matcher opens it only once it has the first byte."""

    __slots__ = ()


def series(*items: Node | bytes) -> Node:
    parts: list[Node] = []
    plain = (item.data if isinstance(item, Text) else item for item in items)
    for is_text, run in itertools.groupby(plain, lambda item: isinstance(item, bytes)):
        if not is_text:
            parts.extend(item for item in run if isinstance(item, Node))
        elif data := b"".join(item for item in run if isinstance(item, bytes)):
            parts.append(Text(data))
    return parts[0] if len(parts) == 1 else Series(*parts)


def choice(items: Iterable[Node | bytes]) -> Node:
    options = list(items)
    if len(options) >= _MIN_OPTIONS_TO_FACTOR:
        return _factored([_split_head(option) for option in options], 0)
    return _any_of([Text(option) if isinstance(option, bytes) else option for option in options])


def repeat(body: Node, least: int = 0, most: int | None = None) -> Node:
    if most is not None and most < least:
        return Choice()
    if most == 0:
        return Series()
    if most == 1:
        return body if least else Choice(body, Series())
    return Repeat(body, least, most)


def optional(*items: Node | bytes) -> Node:
    return repeat(series(*items), 0, 1)


def _any_of(options: list[Node]) -> Node:
    return options[0] if len(options) == 1 else Choice(*options)


_Headed = tuple[bytes, tuple[Node, ...]]


def _split_head(option: Node | bytes) -> _Headed:
    if isinstance(option, bytes):
        return option, ()
    parts = option.parts if isinstance(option, Series) else (option,)
    return (parts[0].data, parts[1:]) if parts and isinstance(parts[0], Text) else (b"", (option,))


def _factored(options: list[_Headed], depth: int) -> Node:
    """Merges common prefixes, so that the matcher follows one stack through a long list of words."""
    spend(len(options) // 2)
    groups: dict[bytes, list[_Headed]] = {}
    for option in dict.fromkeys(options):
        groups.setdefault(option[0][:1], []).append(option)
    branches: list[Node] = []
    for first, group in groups.items():
        if first and len(group) > 2 and depth < _MAX_FACTORING_DEPTH:
            prefix = _common_prefix([head for head, _ in group])
            rest = _factored([(head[len(prefix) :], tail) for head, tail in group], depth + 1)
            branches.append(series(prefix, rest))
        else:
            branches.extend(series(head, *tail) for head, tail in group)
    return _any_of(branches)


def _common_prefix(texts: list[bytes]) -> bytes:
    pairs = zip(min(texts), max(texts), strict=False)
    return bytes(byte for byte, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

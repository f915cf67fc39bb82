"""The graph of byte expressions that schemas, patterns and GBNF are all compiled to."""

import itertools
from collections.abc import Iterable

from llmuxd.daemon.structured.compilation import current, spend

_NODE_WORK = 5
_MIN_OPTIONS_TO_FACTOR = 8
_MAX_FACTORING_DEPTH = 12
_MAX_CHAINED_OPTIONS = 32


class Node:
    """Nodes compare by identity, and one that is used twice is assembled once."""

    __slots__ = ("parts",)

    def __init__(self, *parts: "Node") -> None:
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


class GrowingChoice:
    """A choice that gains its options one at a time, each starting with one of `heads`.

    Every version stays usable, and shares its nodes with the one before. Many heads are split into a trie, so
    that the matcher follows a few stacks and not one for each option.
    """

    def __init__(self, heads: list[bytes], depth: int = 0) -> None:
        spend(len(heads) // 2)
        must_split = len(heads) > _MAX_CHAINED_OPTIONS and depth < _MAX_FACTORING_DEPTH
        self._prefix = _common_prefix(heads) if must_split or (depth and len(heads) > 1) else b""
        groups: dict[bytes, list[bytes]] = {}
        for head in heads if must_split else ():
            rest = head[len(self._prefix) :]
            groups.setdefault(rest[:1], []).append(rest)
        self._branches = {first: GrowingChoice(group, depth + 1) for first, group in groups.items()}
        self._latest: dict[bytes, Node] = {}

    def add(self, head: bytes, *tail: Node) -> Node:
        """Gives the choice between this option and all earlier ones."""
        rest = head[len(self._prefix) :]
        if self._branches:
            self._latest[rest[:1]] = self._branches[rest[:1]].add(rest, *tail)
        else:
            self._latest[b""] = _any_of([series(rest, *tail), *self._latest.values()])
        return series(self._prefix, _any_of(list(self._latest.values())))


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

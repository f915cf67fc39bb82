"""Reads the regular expressions of a schema's `pattern` into a tree of characters.

Validators disagree on whether \\d, \\w and \\s reach beyond ASCII, so a class admits only what all accept.
"""

import functools
import re
from typing import ClassVar

from llmuxd.daemon.structured.characters import ANY, NON_ASCII, Ranges, characters_in, complement, union
from llmuxd.daemon.structured.compilation import shared, unenforceable
from llmuxd.daemon.structured.nodes import Choice, Node, Repeat, Series
from llmuxd.daemon.structured.notation import NotationReader
from llmuxd.protocol.errors import LlmuxdError

_CLASS_ESCAPE = re.compile(r"\\([dwsDWS])")
_GROUP_KIND = re.compile(r"\?:|\?P?<\w+>")
_LINE_ENDS = "\n\r\u2028\u2029"
_DIGITS: Ranges = ((0x30, 0x39),)
_WORD: Ranges = (*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACES: Ranges = ((0x09, 0x0D), (0x20, 0x20))
_DISPUTED_SPACES = "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
# Some Pydantic releases give every Decimal this pattern.
_WITHOUT_LOOKAHEAD = {r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$"}


class Characters(Node):
    __slots__ = ("ranges",)

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges


class _Anchor(Node):
    """`edge` is the index of the part that it must be: 0 for ^ and -1 for $."""

    __slots__ = ("edge",)

    def __init__(self, edge: int) -> None:
        super().__init__()
        self.edge = edge


@shared
def read_pattern(text: str) -> Node:
    """A tree that matches whole strings: where the pattern has no anchor, any text may stand."""
    reader = _PatternReader(_WITHOUT_LOOKAHEAD.get(text, text))
    tree = reader.alternatives(0)
    if not reader.at_end():
        raise reader.error("unexpected ')'")
    tree = _settle_edge(_settle_edge(tree, 0), -1)
    if _has_anchor(tree):
        raise unenforceable("pattern", "with ^ or $ away from its ends")
    return tree


@shared
def any_text() -> Node:
    return Repeat(Characters(ANY), 0, None)


def _settle_edge(node: Node, edge: int) -> Node:
    if isinstance(node, _Anchor) and node.edge == edge:
        return Series()
    if not _has_anchor(node) or isinstance(node, Repeat | _Anchor):
        return Series(node, any_text()) if edge else Series(any_text(), node)
    if isinstance(node, Choice):
        return Choice(*(_settle_edge(part, edge) for part in node.parts))
    parts = list(node.parts)
    parts[edge] = _settle_edge(parts[edge], edge)
    return Series(*parts)


@shared
def _has_anchor(node: Node) -> bool:
    return isinstance(node, _Anchor) or any(map(_has_anchor, node.parts))


@functools.cache
def _unicode_digits() -> Ranges:
    return characters_in(filter(str.isdecimal, map(chr, range(0x20000))))


@shared
def _class_escape(letter: str, widest: bool) -> Ranges:
    """What every validator takes the escape to mean or, if `widest`, what any might."""
    if letter.isupper():
        return complement(_class_escape(letter.lower(), not widest))
    if letter == "d":
        return _unicode_digits() if widest else _DIGITS
    if letter == "w":
        return _WORD + NON_ASCII if widest else _WORD
    return union((*_SPACES, (0x2000, 0x200A), *characters_in(_DISPUTED_SPACES))) if widest else _SPACES


class _PatternReader(NotationReader):
    letter_escapes: ClassVar[dict[str, str]] = {**NotationReader.letter_escapes, "f": "\f", "v": "\v"}

    def error(self, problem: str) -> LlmuxdError:
        return unenforceable("pattern", f"(at character {self.position}, {problem})")

    def alternatives(self, depth: int) -> Node:
        options = [self._series(depth)]
        while self.take("|"):
            options.append(self._series(depth))
        return options[0] if len(options) == 1 else Choice(*options)

    def _series(self, depth: int) -> Node:
        parts = []
        while not self.at_end() and not self.at("|", ")"):
            part = self._item(depth)
            if counts := self.quantifier():
                part = Repeat(part, *counts)
                # A lazy repeat matches the same strings.
                self.take("?")
            parts.append(part)
        return parts[0] if len(parts) == 1 else Series(*parts)

    def _item(self, depth: int) -> Node:
        if self.take("^") or self.take("\\A"):
            return _Anchor(0)
        if self.take("$") or self.take("\\Z") or self.take("\\z"):
            return _Anchor(-1)
        if self.take("("):
            if not self.take_match(_GROUP_KIND) and self.at("?"):
                raise self.error("look-around and flags are not supported")
            group = self.alternatives(self.deeper(depth))
            self.expect(")")
            return group
        if self.quantifier():
            raise self.error("there is nothing to repeat")
        return Characters(self._ranges())

    def _ranges(self) -> Ranges:
        if self.take("."):
            return complement(characters_in(_LINE_ENDS))
        if escape := self.take_match(_CLASS_ESCAPE):
            return _class_escape(escape[1], False)
        if not self.take("["):
            return characters_in(self.character())
        negated = self.take("^")
        if self.at("]", "[:"):
            raise self.error("validators read this class in different ways")
        spans: set[tuple[int, int]] = set()
        while not self.take("]"):
            escape = self.take_match(_CLASS_ESCAPE)
            spans.update(_class_escape(escape[1], negated) if escape else [self.span()])
        return complement(union(spans)) if negated else union(spans)

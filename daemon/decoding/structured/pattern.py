"""Reads the regular expressions of a schema's `pattern` into a tree of characters.

Validators disagree on what \\d, \\w, \\s, `.` and `$` match. A tree takes only what all accept or, if it
is the `widest`, what any might: that is the one to stay out of when a pattern must not match.
"""

import functools
import itertools
import re
import unicodedata
from typing import ClassVar

from llmuxd.daemon.decoding.structured.characters import (
    ANY,
    LAST_CODE_POINT,
    NON_ASCII,
    Ranges,
    characters_in,
    complement,
    intersection,
    union,
)
from llmuxd.daemon.decoding.structured.compilation import shared, unenforceable
from llmuxd.daemon.decoding.structured.nodes import Choice, Node, Repeat, Series
from llmuxd.daemon.decoding.structured.notation import NotationReader
from llmuxd.protocol.errors import LlmuxdError

_CLASS_ESCAPE = re.compile(r"\\([dwsDWS]|[pP]\{(?:L[ulo]?|N[dlo]?|[MPSZ]|Zs|Sc)\})")
_GROUP_KIND = re.compile(r"\?:|\?P?<\w+>")
_LOOK = re.compile(r"\?(<?)([=!])")
_LINE_ENDS = "\n\r\u2028\u2029"
_DIGITS: Ranges = ((0x30, 0x39),)
_WORD: Ranges = (*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACES: Ranges = ((0x09, 0x0D), (0x20, 0x20))
_DISPUTED_SPACES = "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_FIRST_SURROGATE = 0xD800


class Characters(Node):
    __slots__ = ("ranges",)

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges


class LookAhead(Node):
    """Matches no text, where its part matches what follows or, unless that is `wanted`, where it does not."""

    __slots__ = ("wanted",)

    def __init__(self, body: Node, wanted: bool) -> None:
        super().__init__(body)
        self.wanted = wanted


class LookBehind(Node):
    """The like for the one character before."""

    __slots__ = ("ranges", "wanted")

    def __init__(self, ranges: Ranges, wanted: bool) -> None:
        super().__init__()
        self.ranges = ranges
        self.wanted = wanted


@shared
def text_start() -> Node:
    return LookBehind(ANY, wanted=False)


@shared
def text_end() -> Node:
    return LookAhead(Characters(ANY), wanted=False)


@shared
def any_text() -> Node:
    return Repeat(Characters(ANY), 0, None)


@shared
def read_pattern(text: str, widest: bool) -> Node:
    """A tree that matches from the start of a string: unless the pattern is anchored, any text may lead."""
    reader = _PatternReader(text, widest)
    tree = reader.alternatives(0)
    if not reader.at_end():
        raise reader.error("unexpected ')'")
    return settle_edge(tree, 0)


def settle_edge(node: Node, edge: int) -> Node:
    """Removes the anchors at the start (0) or the end (-1), and puts any text where there is none."""
    if node is (text_end() if edge else text_start()):
        return Series()
    if not looks_around(node) or not isinstance(node, Choice | Series):
        return Series(node, any_text()) if edge else Series(any_text(), node)
    if isinstance(node, Choice):
        return Choice(*(settle_edge(part, edge) for part in node.parts))
    parts = list(node.parts)
    parts[edge] = settle_edge(parts[edge], edge)
    return Series(*parts)


@shared
def looks_around(node: Node) -> bool:
    return isinstance(node, LookAhead | LookBehind) or any(map(looks_around, node.parts))


@functools.cache
def _category(name: str) -> Ranges:
    """The characters of a Unicode category, up to the surrogates."""
    runs = itertools.groupby(range(_FIRST_SURROGATE), lambda n: unicodedata.category(chr(n)).startswith(name))
    members = (list(run) for is_member, run in runs if is_member)
    return tuple((run[0], run[-1]) for run in members)


@functools.cache
def _unicode_digits() -> Ranges:
    return characters_in(filter(str.isdecimal, map(chr, range(0x20000))))


@shared
def _class_escape(name: str, widest: bool) -> Ranges:
    if name[0].isupper():
        return complement(_class_escape(name[0].lower() + name[1:], not widest))
    if name == "d":
        return _unicode_digits() if widest else _DIGITS
    if name == "w":
        return _WORD + NON_ASCII if widest else _WORD
    if name == "s":
        return union((*_SPACES, (0x2000, 0x200A), *characters_in(_DISPUTED_SPACES))) if widest else _SPACES
    return _category(name[2:-1]) + (((_FIRST_SURROGATE, LAST_CODE_POINT),) if widest else ())


class _PatternReader(NotationReader):
    letter_escapes: ClassVar[dict[str, str]] = {**NotationReader.letter_escapes, "f": "\f", "v": "\v"}

    def __init__(self, text: str, widest: bool) -> None:
        super().__init__(text)
        self._widest = widest
        self._ignores_case = self.take("(?i)")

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
            return text_start()
        if self._widest and self.take("$"):
            return LookAhead(Series(Repeat(Characters(characters_in("\n")), 0, 1), text_end()), wanted=True)
        if self.take("$") or self.take("\\Z") or self.take("\\z"):
            return text_end()
        if self.take("\\b"):
            word, maybe = _class_escape("w", self._widest), _class_escape("w", not self._widest)
            leaving = Series(LookBehind(word, True), LookAhead(Characters(maybe), False))
            return Choice(leaving, Series(LookBehind(maybe, False), LookAhead(Characters(word), True)))
        if self.take("("):
            group = self._group(self.deeper(depth))
            self.expect(")")
            return group
        if self.quantifier():
            raise self.error("there is nothing to repeat")
        return Characters(self._ranges())

    def _group(self, depth: int) -> Node:
        look = self.take_match(_LOOK)
        if look is None:
            if not self.take_match(_GROUP_KIND) and self.at("?"):
                raise self.error("flags other than a leading (?i) are not supported")
            return self.alternatives(depth)
        wanted = look[2] == "="
        self._widest ^= not wanted
        body = self.alternatives(depth)
        self._widest ^= not wanted
        if not look[1]:
            return LookAhead(body, wanted)
        if not isinstance(body, Characters):
            raise self.error("a look-behind may hold only one character")
        return LookBehind(body.ranges, wanted)

    def _ranges(self) -> Ranges:
        if self.take("."):
            return complement(characters_in("\n" if self._widest else _LINE_ENDS))
        if escape := self.take_match(_CLASS_ESCAPE):
            return _class_escape(escape[1], self._widest)
        if not self.take("["):
            return self._in_either_case(characters_in(self.character()), self._widest)
        negated = self.take("^")
        if self.at("]", "[:"):
            raise self.error("validators read this class in different ways")
        spans: set[tuple[int, int]] = set()
        while not self.take("]"):
            escape = self.take_match(_CLASS_ESCAPE)
            spans.update(_class_escape(escape[1], negated != self._widest) if escape else [self.span()])
        ranges = self._in_either_case(union(spans), negated != self._widest)
        return complement(ranges) if negated else ranges

    def _in_either_case(self, ranges: Ranges, widest: bool) -> Ranges:
        if not self._ignores_case:
            return ranges
        letters = intersection(ranges, ((0x41, 0x5A), (0x61, 0x7A)))
        swapped = ((low ^ 0x20, high ^ 0x20) for low, high in letters)
        return union((*ranges, *swapped, *(NON_ASCII if widest else ())))

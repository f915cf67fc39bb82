"""The syntax that GBNF and regular expressions have in common."""

import re
from abc import ABC, abstractmethod
from typing import ClassVar

from llmuxd.daemon.decoding.structured.characters import ANY
from llmuxd.daemon.decoding.structured.compilation import current, too_large
from llmuxd.protocol.errors import LlmuxdError

_QUANTIFIER = re.compile(r"[*+?]|\{[ \t]*(?=[0-9,])([0-9]*)[ \t]*(?:(,)[ \t]*([0-9]*)[ \t]*)?\}")
_SHORTHANDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_HEX_ESCAPE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_MAX_COUNT_DIGITS = 20


class NotationReader(ABC):
    letter_escapes: ClassVar[dict[str, str]] = {"n": "\n", "r": "\r", "t": "\t"}

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    @abstractmethod
    def error(self, problem: str) -> LlmuxdError:
        """The error for a problem at the current position."""

    def at(self, *starts: str) -> bool:
        return self.text.startswith(starts, self.position)

    def at_end(self) -> bool:
        return self.position == len(self.text)

    def take(self, literal: str) -> bool:
        if found := self.at(literal):
            self.position += len(literal)
        return found

    def take_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise self.error(f"expected {literal!r}")

    def deeper(self, depth: int) -> int:
        if depth >= current().max_depth:
            raise too_large("the grammar or pattern nests its brackets too deeply", current().max_depth)
        return depth + 1

    def quantifier(self) -> tuple[int, int | None] | None:
        match = self.take_match(_QUANTIFIER)
        if match is None:
            return None
        if match[0] in _SHORTHANDS:
            return _SHORTHANDS[match[0]]
        low, high = match[1], match[3] if match[2] else match[1]
        if max(len(low), len(high)) > _MAX_COUNT_DIGITS:
            raise self.error("the repeat count is too large")
        least, most = int(low or 0), int(high) if high else None
        if most is not None and most < least:
            raise self.error("the repeat's maximum is below its minimum")
        return least, most

    def character(self) -> str:
        """One character, plain or escaped."""
        escaped = self.take("\\")
        if escaped and (match := self.take_match(_HEX_ESCAPE)):
            point = int(match[0][1:], 16)
            if not any(low <= point <= high for low, high in ANY):
                raise self.error(f"\\{match[0]} is not a Unicode character")
            return chr(point)
        if self.at_end():
            raise self.error("a quote or bracket is not closed")
        character = self.text[self.position]
        if escaped and character.isalnum() and character not in self.letter_escapes:
            raise self.error(f"the escape \\{character} is not supported")
        self.position += 1
        return self.letter_escapes.get(character, character) if escaped else character

    def span(self) -> tuple[int, int]:
        """One character or range between square brackets."""
        low = self.character()
        high = self.character() if not self.at("-]") and self.take("-") else low
        if high < low:
            raise self.error("a range of characters runs backwards")
        return ord(low), ord(high)

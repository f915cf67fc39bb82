"""Makes more of examples whose answer only quotes their text, by swapping the quoted values between them.

A model that sees the same few hundred sentences again and again learns them by heart. With other values
each time, it has to learn to copy. An answer with any value that is not in its text is left as it is, since
that value may depend on the others.
"""

import collections
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.task import Task

_SWAPPED_SHARE = 0.5
# Chinese and Japanese put no spaces between words, so a value there may touch any character.
_JOINED = r"[^\W\u3040-\u9fff]"


class _Quote(NamedTuple):
    start: int
    end: int
    key: str
    value: str | int | float


class Variations:
    def __init__(self, examples: Sequence[Example], task: Task, chance: random.Random) -> None:
        self._has_calls = task.tools is not None
        self._chance = chance
        self._values: dict[tuple[str, str, type], list[Any]] = collections.defaultdict(list)
        for example in examples:
            for quote in self._quotes(example):
                self._others(example, quote).append(quote.value)

    def vary(self, example: Example, *, swaps: bool) -> tuple[str, Any]:
        """A text and its answer. Quoted values come in the text's order, which is the easiest to learn."""
        if not (quotes := self._quotes(example)):
            return example.text, example.answer
        text, position, slots = "", 0, {}
        for quote in quotes:
            is_swapped = swaps and self._chance.random() < _SWAPPED_SHARE
            slots[quote.key] = (
                self._chance.choice(self._others(example, quote)) if is_swapped else quote.value
            )
            text += f"{example.text[position : quote.start]}{slots[quote.key]}"
            position = quote.end
        answer = example.answer | {"arguments": slots} if self._has_calls else slots
        return text + example.text[position:], answer

    def _others(self, example: Example, quote: _Quote) -> list[Any]:
        return self._values[example.answer["name"] if self._has_calls else "", quote.key, type(quote.value)]

    def _quotes(self, example: Example) -> list[_Quote]:
        """Where the answer's values are in the text: nowhere, unless each has one place of its own."""
        slots = example.answer["arguments"] if self._has_calls and example.answer else example.answer
        quotes = []
        for key, value in slots.items() if isinstance(slots, dict) else ():
            if type(value) not in (str, int, float) or len(places := _places(value, example.text)) != 1:
                return []
            quotes.append(_Quote(*places[0], key, value))
        quotes.sort()
        return (
            quotes if all(first.end <= second.start for first, second in itertools.pairwise(quotes)) else []
        )


def _places(value: str | float, text: str) -> list[tuple[int, int]]:
    if isinstance(value, str):
        pattern = rf"(?<!{_JOINED}){re.escape(value)}(?!{_JOINED})"
    else:  # a unit may follow, as in 3x, but no more of a number
        pattern = rf"(?<!{_JOINED})(?<!\d[.,:/])(?<!-){re.escape(str(value))}(?![.,:/]?\d)"
    return [found.span() for found in re.finditer(pattern, text) if found[0]]

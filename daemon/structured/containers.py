"""The punctuation of JSON objects and arrays, around values that are already compiled."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmuxd.daemon.structured.nodes import (
    Choice,
    GrowingChoice,
    Node,
    Series,
    Text,
    choice,
    optional,
    repeat,
    series,
)


class Member(NamedTuple):
    name: str
    value: Node
    required: bool


class Layout(NamedTuple):
    """Whitespace is fixed, never optional, so that all punctuation is forced text."""

    comma: bytes
    colon: bytes

    def literal(self, value: Any) -> bytes:
        separators = self.comma.decode(), self.colon.decode()
        return json.dumps(value, ensure_ascii=False, separators=separators).encode()

    def listing(self, item: Node, least: int, most: int | None) -> Node:
        if most == 0:
            return Choice() if least else Series()
        more = repeat(series(self.comma, item), max(least - 1, 0), None if most is None else most - 1)
        return series(item, more) if least else optional(item, more)

    def object(self, members: Sequence[Member], extra: Node | None, may_be_empty: bool) -> Node:
        """The members in their order, then any number of `extra` pairs."""
        # Built from the end: `pick` chooses the next member, and `after` is what follows one.
        close = Text(b"}")
        pick = series(self.listing(extra, 1, None), close) if extra else None
        may_close = True
        for required, run in itertools.groupby(reversed(members), lambda member: member.required):
            values = {self.literal(member.name) + self.colon: member.value for member in run}
            skippable, beyond = GrowingChoice([] if required else list(values)), [pick] if pick else []
            for key, value in values.items():
                after = series(self.comma, pick) if pick else close
                if pick and may_close:
                    after = Choice(after, close)
                if required:
                    pick, may_close = series(key, value, after), False
                else:
                    pick = choice([skippable.add(key, value, after), *beyond])
        options = [pick] if pick else []
        return series(b"{", choice([*options, close] if may_close and may_be_empty else options))

    def array(self, leading: Sequence[Node], rest: Node, least: int, most: int | None) -> Node:
        if not leading or most == 0:
            return series(b"[", self.listing(rest, least, most), b"]")
        leading = leading[:most]
        num_more = None if most is None else most - len(leading)
        items = repeat(series(self.comma, rest), max(least - len(leading), 0), num_more)
        for index in reversed(range(len(leading))):
            items = series(self.comma if index else b"", leading[index], items)
            if index >= least:
                items = optional(items)
        return series(b"[", items, b"]")

    def distinct_array(self, values: Sequence[bytes], least: int, most: int | None) -> Node:
        """Any of the values in any order, each at most once. It takes a node for each subset."""
        rests: dict[int, Node] = {}
        texts, close = [Text(value) for value in values], Text(b"]")
        for used in reversed(range(1 << len(values))):
            count = used.bit_count()
            if most is not None and count > most:
                continue
            unused = [index for index in range(len(values)) if not used >> index & 1 and count != most]
            item = Choice(*(Series(texts[index], rests[used | 1 << index]) for index in unused))
            more = series(self.comma if used else b"", item)
            rests[used] = Choice(more, close) if count >= least else more
        return series(b"[", rests[0])


SPACED = Layout(b", ", b": ")
COMPACT = Layout(b",", b":")

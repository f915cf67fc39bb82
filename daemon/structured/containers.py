"""The punctuation of JSON objects and arrays, around values that are already compiled."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmuxd.daemon.structured.members import Members, Presence
from llmuxd.daemon.structured.nodes import Choice, Node, Series, optional, repeat, series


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

    def key(self, name: str) -> bytes:
        return self.literal(name) + self.colon

    def items(self, leading: Sequence[Node], rest: Node, least: int, most: int | None) -> Node:
        if not leading or most == 0:
            return self.listing(rest, least, most)
        leading = leading[:most]
        num_more = None if most is None else most - len(leading)
        items = repeat(series(self.comma, rest), max(least - len(leading), 0), num_more)
        for index in reversed(range(len(leading))):
            items = series(self.comma if index else b"", leading[index], items)
            if index >= least:
                items = optional(items)
        return items

    def items_with(self, wanted: Node, other: Node) -> Node:
        return series(repeat(series(other, self.comma)), wanted, repeat(series(self.comma, other)))

    def distinct_array(self, values: Sequence[bytes], least: int, most: int | None) -> Node:
        """Any of the values in any order, each at most once."""
        members = Members(dict.fromkeys(values, Series()), Choice(), self.comma, Presence(least, most))
        return series(b"[", members, b"]")


SPACED = Layout(b", ", b": ")
COMPACT = Layout(b",", b":")

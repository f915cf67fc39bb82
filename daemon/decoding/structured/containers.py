"""The punctuation of compact JSON objects and arrays, around values that are already compiled."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from llmuxd.daemon.decoding.structured.members import Members, Presence
from llmuxd.daemon.decoding.structured.nodes import Choice, Node, Series, optional, repeat, series


def literal(value: Any) -> bytes:
    # The search for the nearest allowed number goes by digits, so it would overlook 1e-05 beside 0.001.
    if isinstance(value, float) and 1e-13 <= abs(value) < 1e20:
        digits = f"{Decimal(repr(value)):f}"
        return (digits if "." in digits else f"{digits}.0").encode()
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _listing(item: Node, least: int, most: int | None) -> Node:
    if most == 0:
        return Choice() if least else Series()
    more = repeat(series(b",", item), max(least - 1, 0), None if most is None else most - 1)
    return series(item, more) if least else optional(item, more)


def key_literal(name: str) -> bytes:
    return literal(name) + b":"


def array_items(leading: Sequence[Node], rest: Node, least: int, most: int | None) -> Node:
    if not leading or most == 0:
        return _listing(rest, least, most)
    leading = leading[:most]
    num_more = None if most is None else most - len(leading)
    items = repeat(series(b",", rest), max(least - len(leading), 0), num_more)
    for index in reversed(range(len(leading))):
        items = series(b"," if index else b"", leading[index], items)
        if index >= least:
            items = optional(items)
    return items


def items_with(wanted: Node, other: Node) -> Node:
    return series(repeat(series(other, b",")), wanted, repeat(series(b",", other)))


def distinct_array(values: Sequence[bytes], least: int, most: int | None) -> Node:
    """Any of the values in any order, each at most once."""
    members = Members(dict.fromkeys(values, Series()), Choice(), b",", Presence(least, most))
    return series(b"[", members, b"]")

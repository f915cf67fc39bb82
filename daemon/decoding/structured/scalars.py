"""Applies a schema's keywords to strings, numbers and listed values."""

import itertools
from collections.abc import Iterator
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import spend
from llmuxd.daemon.decoding.structured.conjunction import Conjunction, type_of
from llmuxd.daemon.decoding.structured.formats import FORMAT_BITS, FORMAT_LENGTHS, FORMAT_PATTERNS
from llmuxd.daemon.decoding.structured.keywords import Part, is_number
from llmuxd.daemon.decoding.structured.multiples import Divisors, Multiples
from llmuxd.daemon.decoding.structured.nodes import Node, choice
from llmuxd.daemon.decoding.structured.numerals import Interval, integer_node, number_node
from llmuxd.daemon.decoding.structured.strings import StringRules, automaton_text, matches, string_node


def constrained_string(schema: Conjunction) -> Node:
    return string_node(_string_rules(schema))


def num_strings(schema: Conjunction, enough: int) -> int:
    rules = _string_rules(schema)
    if rules.patterns or rules.unwanted or rules.most == 0:
        return automaton_text(rules).num_texts(enough)
    return enough


def constrained_number(schema: Conjunction, whole: bool) -> Node:
    return choice(_number(interval, _divisors(schema), whole) for interval in _intervals(schema))


def num_numbers(schema: Conjunction, whole: bool, enough: int) -> int:
    divisors = _divisors(schema)
    if whole and not any(divisors):
        return sum(max(high - low + 1, 0) for low, high in map(Interval.integers, _intervals(schema)))
    return sum(Multiples(interval, divisors, whole).num_values(enough) for interval in _intervals(schema))


def listed_values(schema: Conjunction) -> list[Any] | None:
    """The values of `enum` or `const`, without the strings and numbers that other keywords rule out."""
    values = schema.values()
    if values is None or all(part.keys() <= {"enum", "type"} for part in schema.parts):
        return values
    rules, interval, divisors = (
        _string_rules(schema)._replace(excluded=()),
        schema.interval(),
        _divisors(schema),
    )

    def allows(value: Any) -> bool:
        spend(2 + 10 * sum(map(len, divisors)))
        if is_number(value):
            return interval.holds(value) and divisors.allow(value)
        return type_of(value) != "string" or _fits(value, rules)

    return list(filter(allows, values))


def _fits(text: str, rules: StringRules) -> bool:
    return (
        rules.least <= len(text) <= (len(text) if rules.most is None else rules.most)
        and all(matches(pattern, text, widest=False) for pattern in rules.patterns)
        and not any(matches(pattern, text, widest=True) for pattern in rules.unwanted)
    )


def _string_rules(schema: Conjunction) -> StringRules:
    formats = [name for name in schema.all("format") if name in FORMAT_PATTERNS]
    patterns = dict.fromkeys([*schema.all("pattern"), *map(FORMAT_PATTERNS.__getitem__, formats)])
    limits = [Part({"maxLength": FORMAT_LENGTHS[name]}, True) for name in formats if name in FORMAT_LENGTHS]
    least, most = Conjunction([*schema.parts, *limits]).counts("Length")
    excluded = tuple(value for value in schema.excluded() if isinstance(value, str))
    return StringRules(tuple(patterns), tuple(schema.all("notPattern")), excluded, least, most)


def _divisors(schema: Conjunction) -> Divisors:
    return Divisors(tuple(schema.all("multipleOf")), tuple(schema.all("notMultipleOf")))


def _intervals(schema: Conjunction) -> Iterator[Interval]:
    """Its range, cut at each number that is ruled out."""
    sizes = [2 ** (FORMAT_BITS[name] - 1) for name in schema.all("format") if name in FORMAT_BITS]
    limits = [Part({"minimum": -size, "maximum": size - 1}, True) for size in sizes]
    whole = Conjunction([*schema.parts, *limits]).interval()
    cuts = sorted({value for value in schema.excluded() if is_number(value) and whole.holds(value)})
    ends = [
        (whole.low, whole.low_excluded),
        *((cut, True) for cut in cuts),
        (whole.high, whole.high_excluded),
    ]
    for (low, low_excluded), (high, high_excluded) in itertools.pairwise(ends):
        yield Interval(low, high, low_excluded, high_excluded)


def _number(interval: Interval, divisors: Divisors, whole: bool) -> Node:
    if not any(divisors) or (whole and divisors == ((1,), ())):
        return integer_node(interval) if whole else number_node(interval)
    return Multiples(interval, divisors, whole)

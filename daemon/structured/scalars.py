"""Applies a schema's keywords to strings, numbers and listed values."""

import math
from fractions import Fraction
from typing import Any

from llmuxd.daemon.structured.compilation import current, quoted, shared, spend, unenforceable
from llmuxd.daemon.structured.conjunction import Conjunction, type_of
from llmuxd.daemon.structured.containers import COMPACT
from llmuxd.daemon.structured.formats import DESCRIPTIVE_FORMATS, FORMAT_PATTERNS
from llmuxd.daemon.structured.keywords import TYPE_KEYWORDS
from llmuxd.daemon.structured.matcher import Grammar
from llmuxd.daemon.structured.memo import Memo
from llmuxd.daemon.structured.nodes import Node, choice
from llmuxd.daemon.structured.numerals import integer_node, number_node
from llmuxd.daemon.structured.program import assemble
from llmuxd.daemon.structured.strings import string_node

_MAX_MULTIPLES = 1024
# Up to here, a double holds and prints eighths exactly.
_LARGEST_WITH_FRACTION = 10**12
_FORMAT_BITS = {"int32": 32, "int64": 64}


def constrained_string(schema: Conjunction) -> Node:
    return string_node(_patterns(schema), *schema.counts("Length"))


def constrained_number(schema: Conjunction, whole: bool) -> Node:
    sizes = [2 ** (_FORMAT_BITS[name] - 1) for name in schema.all("format") if name in _FORMAT_BITS]
    limits = [{"minimum": -size, "maximum": size - 1} for size in sizes]
    interval = Conjunction([*schema.parts, *limits]).interval()
    if not schema.all("multipleOf"):
        return integer_node(interval) if whole else number_node(interval)
    step, (low, high) = _step(schema), interval.integers()
    if whole:
        step = Fraction(step.numerator)
    if step == 1:
        return integer_node(interval)
    if (high - low) // step >= _MAX_MULTIPLES or (step % 1 and max(-low, high) > _LARGEST_WITH_FRACTION):
        raise unenforceable("multipleOf", f"without bounds that leave at most {_MAX_MULTIPLES} values")
    margin = 1 if step % 1 else 0  # the fractions beyond the first and last integer
    factors = range(math.ceil((low - margin) / step), (high + margin) // step + 1)
    values = (float(value) if value % 1 else int(value) for value in (factor * step for factor in factors))
    return choice(COMPACT.literal(value) for value in values if interval.holds(value))


def listed_values(schema: Conjunction) -> list[Any] | None:
    """The values of `enum` or `const` that the other keywords also allow."""
    values = schema.values()
    if values is None or not schema.implied_types():
        return values
    return [value for value in values if _allows(schema, value)]


def _allows(schema: Conjunction, value: Any) -> bool:
    spend(4)
    kind = type_of(value)
    if kind in ("integer", "number"):
        return schema.interval().holds(value) and (not schema.all("multipleOf") or value % _step(schema) == 0)
    if kind == "string":
        least, most = schema.counts("Length")
        fits = least <= len(value) and (most is None or len(value) <= most)
        return fits and all(_matches(pattern, value) for pattern in _patterns(schema))
    for keyword in TYPE_KEYWORDS.get(kind, ()):
        if schema.all(keyword):
            raise unenforceable(keyword, "beside enum or const")
    return True


def _step(schema: Conjunction) -> Fraction:
    eighths = [Fraction(step) * 8 for step in schema.all("multipleOf")]
    if any(count % 1 for count in eighths):
        # Validators divide in floating point, and so disagree on whether 0.3 is a multiple of 0.1.
        raise unenforceable("multipleOf", "unless it is a whole number, or in halves, quarters or eighths")
    return Fraction(math.lcm(*map(int, eighths)), 8)


def _patterns(schema: Conjunction) -> tuple[str, ...]:
    patterns = schema.all("pattern")
    for name in schema.all("format"):
        if name in FORMAT_PATTERNS:
            patterns.append(FORMAT_PATTERNS[name])
        elif name not in DESCRIPTIVE_FORMATS:
            raise unenforceable("format", f"for {quoted(name)}")
    return tuple(dict.fromkeys(patterns))


def _matches(pattern: str, value: str) -> bool:
    """Uses our own matcher, because `re` can take exponential time on a client's pattern."""
    grammar = _pattern_grammar(pattern)
    if grammar is None:
        return False
    work_before = grammar.work
    state = grammar.start.advance(COMPACT.literal(value))
    spend(grammar.work - work_before + len(value) // 4)
    return state is not None


@shared
def _pattern_grammar(pattern: str) -> Grammar | None:
    program = assemble(string_node((pattern,)))
    if program is None:
        return None
    spend(len(program.code))
    return Grammar(program, _scratch_memo())


@shared
def _scratch_memo() -> Memo:
    memo = Memo(128 * 1024)
    current().cleanup.callback(memo.clear)
    return memo

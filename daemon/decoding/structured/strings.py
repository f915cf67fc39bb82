"""JSON strings that match patterns and have a bounded number of characters."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmuxd.daemon.decoding.structured.automaton import Automaton, AutomatonText, walker_of
from llmuxd.daemon.decoding.structured.characters import Ranges, characters_in, complement, json_character
from llmuxd.daemon.decoding.structured.compilation import shared, spend
from llmuxd.daemon.decoding.structured.gbnf import gbnf_node
from llmuxd.daemon.decoding.structured.nodes import (
    Choice,
    Dispatch,
    Node,
    Repeat,
    Series,
    choice,
    repeat,
    series,
)
from llmuxd.daemon.decoding.structured.pattern import (
    Characters,
    LookAhead,
    any_text,
    looks_around,
    read_pattern,
    settle_edge,
    text_end,
)

# Surrogates come only in pairs, so that every string can be encoded again.
_FREE_CHARACTER = r"""
root ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" (
    [0-9a-cA-CefEF] hex hex hex | [dD] [0-7] hex hex | [dD] [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex))
hex ::= [0-9a-fA-F]
"""
# A repeat with a larger maximum is better counted as the string's length than by the automaton's states.
_LONG_REPEAT = 16
# The states of several long repeats multiply. Past this much work, the string is held to a length instead.
_MAX_EXACT_WORK = 45_000


class StringRules(NamedTuple):
    patterns: tuple[str, ...]
    # Patterns that it must not match, and strings that it must not be.
    unwanted: tuple[str, ...]
    excluded: tuple[str, ...]
    least: int
    most: int | None


def matches(pattern: str, text: str, widest: bool) -> bool:
    """Not done with `re`, which can take exponential time on a client's pattern."""
    return walker_of(read_pattern(pattern, widest)).matches(text)


@shared
def string_node(rules: StringRules) -> Node:
    return series(b'"', _inside(rules), b'"')


def _inside(rules: StringRules) -> Node:
    patterns, unwanted, excluded, least, most = rules
    if not (patterns or unwanted or excluded):
        return repeat(_free_character(), least, most)
    if not (patterns or unwanted or least) and most is None:
        return _text_other_than(excluded)
    if len(patterns) == 1 and not unwanted and not _excluded_matches(rules):
        tree = settle_edge(read_pattern(patterns[0], False), -1)
        if not looks_around(tree) and (fitted := _fit(tree, least, math.inf if most is None else most)):
            return _spell(fitted)
    return automaton_text(rules)


def automaton_text(rules: StringRules) -> AutomatonText:
    unwanted = rules.unwanted
    if excluded := _excluded_matches(rules):
        unwanted += ("^(" + "|".join(map(re.escape, excluded)) + r")\Z",)
    automaton, longest = _joined(rules.patterns, unwanted)
    most = min(longest, math.inf if rules.most is None else rules.most)
    return AutomatonText(automaton, rules.least, None if most == math.inf else int(most))


def _excluded_matches(rules: StringRules) -> list[str]:
    return [text for text in rules.excluded if all(matches(each, text, False) for each in rules.patterns)]


@shared
def _joined(patterns: tuple[str, ...], unwanted: tuple[str, ...]) -> tuple[Automaton, float]:
    """One automaton for them all, and a length that its texts must be held to."""
    loosened = [_loosened(read_pattern(pattern, False)) for pattern in patterns]
    looks = [LookAhead(tree, wanted=True) for tree, _ in loosened]
    looks += [LookAhead(read_pattern(pattern, True), wanted=False) for pattern in unwanted]
    tree, longest = Series(*looks), min((longest for _, longest in loosened), default=math.inf)
    opened, safe_length = _with_long_repeats_opened(tree)
    if safe_length < math.inf:
        with contextlib.suppress(OverflowError):
            return Automaton(tree, _MAX_EXACT_WORK), longest
    return Automaton(opened), min(longest, safe_length)


def _with_long_repeats_opened(tree: Node) -> tuple[Node, float]:
    """Also gives the length up to which that makes no difference."""
    if not tree.parts:
        return tree, math.inf
    parts, lengths = zip(*map(_with_long_repeats_opened, tree.parts), strict=True)
    if isinstance(tree, LookAhead):
        return LookAhead(parts[0], tree.wanted), lengths[0]
    if not isinstance(tree, Repeat):
        return type(tree)(*parts), min(lengths)
    if tree.most is not None and tree.most - tree.least > _LONG_REPEAT:
        return Repeat(parts[0], tree.least, None), min(*lengths, tree.most)
    return Repeat(parts[0], tree.least, tree.most), lengths[0]


def _loosened(tree: Node) -> tuple[Node, float]:
    """Trades the maximum of a repeat that spans the string, as in `(?=.{1,253}$)`, for a length."""
    parts, longest = list(_flatten(tree)), math.inf
    for index, part in enumerate(parts):
        if not isinstance(part, LookAhead):
            break
        if part.wanted:
            body, limit = _loosened(part.parts[0])
            parts[index], longest = LookAhead(body, wanted=True), min(longest, limit)
    fewest, most = _lengths(tree)
    for index, run in enumerate(parts if parts and parts[-1] is text_end() else ()):
        if (
            isinstance(run, Repeat)
            and isinstance(run.parts[0], Characters)
            and (run.most or 0) > _LONG_REPEAT
        ):
            limit = fewest - run.least + (run.most or 0)
            if most - limit <= 1:
                parts[index], longest = Repeat(run.parts[0], run.least, None), min(longest, limit)
    return Series(*parts), longest


def _text_other_than(names: Iterable[str]) -> Node:
    followers: dict[str, set[str]] = {"": set()}
    taken = set(names)
    for name in taken:
        spend(len(name) * (1 + len(name) // 64))
        for length in range(len(name)):
            followers[name[:length]].add(name[length])
            followers.setdefault(name[: length + 1], set())
    rests: dict[str, Node] = {}
    for prefix in sorted(followers, reverse=True):
        known = sorted(followers[prefix])
        options = [series(json_character(characters_in(step)), rests[prefix + step]) for step in known]
        options.append(_text_not_starting_with(characters_in(known)))
        rests[prefix] = choice(options if prefix in taken else [*options, b""])
    return rests[""]


@shared
def _text_not_starting_with(ranges: Ranges) -> Node:
    return series(json_character(complement(ranges)), _spell(any_text()))


@shared
def _free_character() -> Node:
    return Dispatch(gbnf_node(_FREE_CHARACTER).parts[0])


@shared
def _spell(tree: Node) -> Node:
    if isinstance(tree, Characters):
        return json_character(tree.ranges)
    parts = list(map(_spell, tree.parts))
    if isinstance(tree, Repeat):
        return repeat(parts[0], tree.least, tree.most)
    return choice(parts) if isinstance(tree, Choice) else series(*parts)


@shared
def _lengths(tree: Node) -> tuple[float, float]:
    """The fewest and the most characters that match."""
    if not tree.parts or isinstance(tree, LookAhead):
        return (1, 1) if isinstance(tree, Characters) else (0, 0)
    shortest, longest = zip(*map(_lengths, tree.parts), strict=True)
    if isinstance(tree, Repeat):
        most = math.inf if tree.most is None else float(tree.most)
        return tree.least and float(tree.least) * shortest[0], most and longest[0] and most * longest[0]
    return (min(shortest), max(longest)) if isinstance(tree, Choice) else (sum(shortest), sum(longest))


def _fit(tree: Node, least: int, most: float) -> Node | None:
    """Meets the length bounds by changing repeat counts alone, if that can be done."""
    shortest, longest = _lengths(tree)
    if least <= shortest and longest <= most:
        return tree
    parts = list(_flatten(tree))
    varying = [part for part in parts if len(set(_lengths(part))) > 1]
    if shortest > most:
        return Choice()
    if len(varying) == 1 and isinstance(run := varying[0], Repeat) and _lengths(run.parts[0]) == (1, 1):
        num_fixed = shortest - run.least
        limit = min(longest, most) - num_fixed
        fewest = int(max(shortest, least) - num_fixed) if shortest < math.inf else run.least
        fitted = Repeat(run.parts[0], fewest, None if limit == math.inf else int(limit))
        return Series(*(fitted if part is run else part for part in parts))
    return None


def _flatten(tree: Node) -> Iterator[Node]:
    if isinstance(tree, Series):
        for part in tree.parts:
            yield from _flatten(part)
    else:
        yield tree

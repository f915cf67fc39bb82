"""JSON strings that match patterns and have a bounded number of characters."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from llmuxd.daemon.structured.characters import (
    ANY,
    Ranges,
    characters_in,
    complement,
    intersection,
    json_character,
)
from llmuxd.daemon.structured.compilation import shared, spend
from llmuxd.daemon.structured.gbnf import gbnf_node
from llmuxd.daemon.structured.nodes import (
    Choice,
    Dispatch,
    Node,
    Repeat,
    Rule,
    Series,
    choice,
    repeat,
    series,
)
from llmuxd.daemon.structured.pattern import Characters, any_text, read_pattern

# Surrogates come only in pairs, so that every string can be encoded again.
_FREE_CHARACTER = r"""
root ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" (
    [0-9a-cA-CefEF] hex hex hex | [dD] [0-7] hex hex | [dD] [89abAB] hex hex "\\u" [dD] [c-fC-F] hex hex))
hex ::= [0-9a-fA-F]
"""
# Counting characters through a whole pattern takes a rule for each count. Under a generous maxLength it is
# far cheaper to give each open repeat a share of it, as long as the shares are not tiny.
_GENEROUS_LENGTH = 256
_MIN_SHARE = 24

# What is left of a pattern, next item first: each node, and how often it has already been repeated.
_Rest = tuple[tuple[Node, int], ...]


@shared
def string_node(patterns: tuple[str, ...] = (), least: int = 0, most: int | None = None) -> Node:
    if not patterns:
        return series(b'"', repeat(_free_character(), least, most), b'"')
    trees = [read_pattern(pattern) for pattern in patterns]
    fitted = _fit(trees[0], least, math.inf if most is None else most) if len(trees) == 1 else None
    return series(b'"', _spell(fitted) if fitted else _intersect(trees, least, most), b'"')


def string_other_than(names: Iterable[str]) -> Node:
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
    return series(b'"', rests[""], b'"')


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
    if not tree.parts:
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
    share = int(most) if least <= shortest and most >= _GENEROUS_LENGTH else 0
    while share >= _MIN_SHARE:
        if _lengths(closed := _close_repeats(tree, share))[1] <= most:
            return closed
        share = share * 3 // 4
    return None


def _flatten(tree: Node) -> Iterator[Node]:
    if isinstance(tree, Series):
        for part in tree.parts:
            yield from _flatten(part)
    else:
        yield tree


def _close_repeats(tree: Node, share: int) -> Node:
    spend(1)
    parts = [_close_repeats(part, share) for part in tree.parts]
    if isinstance(tree, Repeat):
        return Repeat(parts[0], tree.least, max(share, tree.least) if tree.most is None else tree.most)
    return type(tree)(*parts) if parts else tree


def _intersect(trees: list[Node], least: int, most: int | None) -> Node:
    """Walks all the patterns at once, with a rule for each place in them and each count of characters."""
    start: tuple[tuple[_Rest, ...], int] = (tuple(((tree, 0),) for tree in trees), 0)
    rules = {start: Rule()}
    pending = [start]
    while pending:
        rests, count = place = pending.pop()
        moves, can_end = _joint_moves(rests)
        options: list[Node] = [_nothing_more()] if can_end and count >= least else []
        for character, next_rests in moves if most is None or count < most else ():
            target = next_rests, min(count + 1, least) if most is None else count + 1
            if target not in rules:
                rules[target] = Rule()
                pending.append(target)
            options.append(Series(character, rules[target]))
        rules[place].define(*options)
    return rules[start]


@shared
def _nothing_more() -> Node:
    return Series()


@shared
def _joint_moves(rests: tuple[_Rest, ...]) -> tuple[list[tuple[Node, tuple[_Rest, ...]]], bool]:
    each_moves, each_can_end = zip(*map(_moves, rests), strict=True)
    moves = []
    for combination in itertools.product(*each_moves):
        spend(4 * len(combination))
        all_ranges, next_rests = zip(*combination, strict=True)
        if ranges := functools.reduce(intersection, all_ranges, ANY):
            moves.append((json_character(ranges), next_rests))
    return moves, all(each_can_end)


def _moves(start: _Rest) -> tuple[list[tuple[Ranges, _Rest]], bool]:
    """The characters that can come next with what remains after each, and whether the text can end."""
    moves, seen, pending = [], set(), [start]
    while pending:
        rest = pending.pop()
        spend(2 + len(rest) // 2)
        is_new = rest not in seen
        seen.add(rest)
        if not rest or not is_new:
            continue
        (node, count), after = rest[0], rest[1:]
        if isinstance(node, Characters):
            moves.append((node.ranges, after))
        elif isinstance(node, Repeat):
            if count >= node.least:
                pending.append(after)
            if node.most is None or count < node.most:
                count = min(count + 1, node.least) if node.most is None else count + 1
                pending.append(((node.parts[0], 0), (node, count), *after))
        elif isinstance(node, Choice):
            spend(len(node.parts) * len(after) // 2)
            pending.extend(((part, 0), *after) for part in node.parts)
        else:
            pending.append((*((part, 0) for part in node.parts), *after))
    return moves, () in seen

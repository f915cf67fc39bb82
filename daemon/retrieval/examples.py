"""Brings any number of labelled vectors down to the few hundred that a classifier is fitted to. No I/O."""

import itertools
import math
import operator
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.runtime.engine.matrix import Floats, Matrix, pack, packed_size, unpack
from llmuxd.protocol.errors import Code, LlmuxdError

MOST_LABELS = 256
MOST_PROTOTYPES = 384  # fitting takes time in their cube
MOST_EXAMPLES = 2048
_MOST_HELD_OUT = 48
_LEAST_TO_SPARE_ONE = 3

type Label = str | None  # None is "none of these"


class Examples(NamedTuple):
    centre: Floats
    by_label: dict[Label, list[bytes]]  # packed vectors


class Prototype(NamedTuple):
    label: Label
    vector: bytes  # centred, of unit length, and packed
    members: int


def centred(vector: Floats, centre: Floats) -> Floats:
    return _unit(list(map(operator.sub, vector, centre, strict=True)))


def _unit(values: list[float] | Floats) -> Floats:
    length = math.hypot(*values) or 1.0
    return array("f", [value / length for value in values])


def gather(centre: bytes, rows: Iterable[tuple[Label, bytes]], dimensions: int) -> Examples:
    """Beyond `MOST_EXAMPLES`, the label that has most gives one up."""
    by_label: dict[Label, list[bytes]] = {}
    for seen, (label, vector) in enumerate(rows):
        if len(vector) != packed_size(dimensions):
            raise ValueError("not a vector of this size")
        by_label.setdefault(label, []).append(vector)
        if len(by_label) - (None in by_label) > MOST_LABELS:
            message = f"the collection has more than {MOST_LABELS} labels, the most that can be told apart"
            raise LlmuxdError(Code.TOO_LARGE, message, limit=MOST_LABELS)
        if seen >= MOST_EXAMPLES:
            max(by_label.values(), key=len).pop()
    if not by_label.keys() - {None}:
        raise invalid(
            "name", "must be a collection with labels; this one has none, so put items with a `label`"
        )
    return Examples(unpack(centre, dimensions), by_label)


def condense(examples: Examples) -> tuple[list[Prototype], list[bytes]]:
    """Also gives the examples that were held out, if there were too many for each to be a prototype."""
    by_label, held_out = examples.by_label, []
    if sum(map(len, by_label.values())) > MOST_PROTOTYPES:
        spare: dict[Label, int] = {
            label: len(each) // _LEAST_TO_SPARE_ONE for label, each in by_label.items() if label
        }
        for label, count in _share_out(_MOST_HELD_OUT, spare).items():
            held_out += [by_label[label].pop() for _ in range(count)]
    places = _share_out(MOST_PROTOTYPES, {label: len(each) for label, each in by_label.items()})
    centre = examples.centre
    prototypes: list[Prototype] = []
    for label, packed in by_label.items():
        vectors = (centred(unpack(each, len(centre)), centre) for each in packed)
        prototypes += _merge(label, vectors, places[label], len(centre))
    return prototypes, held_out


def _share_out(total: int, wanted: dict[Label, int]) -> Counter[Label]:
    """One to each in turn."""
    turns = (label for round in range(total) for label, count in wanted.items() if count > round)
    return Counter(itertools.islice(turns, total))


def _merge(label: Label, vectors: Iterator[Floats], places: int, dimensions: int) -> Iterator[Prototype]:
    """Once the places are taken, each vector joins the nearest of the first ones."""
    sums = [next(vectors) for _ in range(places)]
    members = [1] * places
    firsts = Matrix(places, dimensions, is_packed=True)
    firsts.set_rows(0, b"".join(map(pack, sums)))
    for vector in vectors:
        cosines = firsts.times(vector)
        nearest = max(range(places), key=cosines.__getitem__)
        sums[nearest] = array("f", map(operator.add, sums[nearest], vector, strict=True))
        members[nearest] += 1
    return (Prototype(label, pack(_unit(each)), count) for each, count in zip(sums, members, strict=True))

"""Kernel ridge regression on a collection's examples. No I/O.

Each label's score is fitted to be 1 at its own examples and 0 at all others. It fades to 0 away from them.
"""

import math
from array import array
from collections.abc import Sequence

from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.retrieval.examples import (
    MOST_EXAMPLES,
    MOST_PROTOTYPES,
    Examples,
    Prototype,
    centred,
    condense,
)
from llmuxd.daemon.runtime.engine.matrix import Floats, Matrix, packed_size, unpack, zeros

_SHARPNESS = 2.0
_KERNEL_SCALE = 1 / math.expm1(_SHARPNESS)
_RIDGE = 0.1
# The threshold is a floor, which holds when no label has two examples, and a part of a typical unseen score.
_LEAST_THRESHOLD, _THRESHOLD_PART = 0.05, 1 / 3
_EXAMPLE_BYTES = 64  # beside its vector


def fitting_bytes(count: int, dimensions: int) -> int:
    """The most memory that gathering and fitting take, for a collection of `count` items."""
    examples, prototypes = min(count, MOST_EXAMPLES), min(count, MOST_PROTOTYPES)
    vectors = (examples + 2 * prototypes) * (packed_size(dimensions) + _EXAMPLE_BYTES)
    return vectors + 4 * prototypes * max(3 * prototypes, 2 * dimensions)


def _kernel(cosines: Floats) -> Floats:
    """1 for the same text, and 0 for an unrelated one."""
    return array("f", [math.expm1(_SHARPNESS * cosine) * _KERNEL_SCALE for cosine in cosines])


class _Inverse:
    """Of the kernel matrix with its ridge, as the inverse of its Cholesky factor, built a row at a time."""

    def __init__(self, prototypes: Sequence[Prototype], vectors: Matrix, dimensions: int) -> None:
        size = len(prototypes)
        self._factor, self._transposed = Matrix(size, size), Matrix(size, size)
        self.diagonal = [0.0] * size
        for index, prototype in enumerate(prototypes):
            likeness = _kernel(vectors.times(unpack(prototype.vector, dimensions)))
            known = self._factor.times(likeness)
            ridge = _RIDGE / prototype.members
            # What earlier prototypes leave unexplained is never below 0, but for rounding.
            scale = (max(0.0, likeness[index] - math.sumprod(known, known)) + ridge) ** -0.5
            row = array("f", [-scale * value for value in self._transposed.times(known)])
            row[index] = scale
            self._factor.set_rows(index, row)
            self._transposed.set_column(index, row)
            self.diagonal = [total + value * value for total, value in zip(self.diagonal, row, strict=True)]

    def times(self, vector: Floats) -> Floats:
        return self._transposed.times(self._factor.times(vector))


class Classifier:
    """Making one blocks. One thread may use it at a time."""

    def __init__(self, examples: Examples) -> None:
        prototypes, held_out = condense(examples)
        self._centre = examples.centre
        self._labels = sorted(label for label in examples.by_label if label is not None)
        size, dimensions = len(prototypes), len(self._centre)
        self._vectors = Matrix(size, dimensions, is_packed=True)
        self._vectors.set_rows(0, b"".join(each.vector for each in prototypes))
        inverse = _Inverse(prototypes, self._vectors, dimensions)
        self._weights = Matrix(len(self._labels) + 1, size)
        # Each prototype's best score had it been left out, which ridge regression gives without refitting.
        best = zeros(size)
        for index, label in enumerate([*self._labels, None]):
            targets = array("f", (each.label == label for each in prototypes))
            weights = inverse.times(targets)
            self._weights.set_rows(index, weights)
            left_out = (t - w / d for t, w, d in zip(targets, weights, inverse.diagonal, strict=True))
            best = array("f", map(_less_none if label is None else max, best, left_out, strict=True))
        unseen = [self.rank(unpack(each, dimensions))[0][1] for each in held_out] or [
            score for score, each in zip(best, prototypes, strict=True) if each.label is not None
        ]
        self.threshold = _LEAST_THRESHOLD + _THRESHOLD_PART * _within_bounds(sorted(unseen)[len(unseen) // 2])
        self.weight = self._vectors.weight + self._weights.weight + weigh((self._labels, self._centre))

    def rank(self, vector: Floats) -> list[tuple[str, float]]:
        """Every label with its score from 0 to 1, best first."""
        *scores, none = self._weights.times(_kernel(self._vectors.times(centred(vector, self._centre))))
        ranking = sorted(zip(self._labels, scores, strict=True), key=lambda entry: -entry[1])
        return [(label, _within_bounds(_less_none(score, none))) for label, score in ranking]


def _less_none(score: float, none: float) -> float:
    return score - max(0.0, none)


def _within_bounds(score: float) -> float:
    return min(1.0, max(0.0, score))

"""Finds the items nearest to a vector, by comparing it with them all. It runs on the store's thread."""

import heapq
import itertools
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llmuxd.daemon.runtime.engine.matrix import Floats, Matrix, packed_size
from llmuxd.daemon.storage.collection_store import Collection, CollectionStore

_SLAB_BYTES = 262_144  # a collection that is not kept in memory is read this much at a time
_SLAB_OVERHEAD_BYTES = 16_384
_DIGEST_BYTES = 8


class Slab(NamedTuple):
    digests: array[int]
    vectors: Matrix


def index_bytes(collection: Collection) -> int:
    """The most that its slabs take."""
    size = collection.count * (packed_size(collection.dimensions) + _DIGEST_BYTES + 4)
    return size + (size // _SLAB_BYTES + 1) * _SLAB_OVERHEAD_BYTES


def read_index(store: CollectionStore, collection: Collection) -> list[Slab]:
    with store.vectors(collection) as rows:
        return list(_slabs(rows, collection.dimensions))


def _slabs(rows: Iterator[tuple[int, bytes]], dimensions: int) -> Iterator[Slab]:
    size = packed_size(dimensions)
    for batch in itertools.batched(rows, _SLAB_BYTES // size, strict=False):
        digests, vectors = zip(*batch, strict=True)
        if set(map(len, vectors)) != {size}:
            raise ValueError("not vectors of this size")
        matrix = Matrix(len(batch), dimensions, is_packed=True)
        matrix.set_rows(0, b"".join(vectors))
        yield Slab(array("q", digests), matrix)


def _nearest(slabs: Iterable[Slab], query: Floats, limit: int) -> list[tuple[float, int]]:
    best: list[tuple[float, int]] = []
    for digests, vectors in slabs:
        scores = vectors.times(query).tolist()
        # Bare floats are several times faster to go through than pairs.
        least = best[-1][0] if len(best) == limit else heapq.nlargest(limit, scores)[-1]
        index = -1
        for score in [score for score in scores if score >= least]:
            index = scores.index(score, index + 1)
            best.append((score, digests[index]))
        best = sorted(best, reverse=True)[:limit]
    return best


def search(
    store: CollectionStore, collection: Collection, index: list[Slab] | None, query: Floats, limit: int
) -> list[dict[str, Any]]:
    if index is None:
        with store.vectors(collection) as rows:
            nearest = _nearest(_slabs(rows, collection.dimensions), query, limit)
    else:
        nearest = _nearest(index, query, limit)
    hits: list[dict[str, Any]] = []
    for score, digest in nearest:
        for item in store.items(collection, digest, limit - len(hits)):
            hits.append({"id": item.id, "text": item.text, "label": item.label, "score": min(1.0, score)})
    return hits

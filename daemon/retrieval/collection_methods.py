"""The methods `collection.*`."""

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.conversation.operation import Params, Result
from llmuxd.daemon.conversation.turn import Turn
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.retrieval.cache import Cache
from llmuxd.daemon.retrieval.classifier import Classifier, fitting_bytes
from llmuxd.daemon.retrieval.examples import Examples, gather
from llmuxd.daemon.retrieval.library import Library
from llmuxd.daemon.retrieval.search import Slab, index_bytes, read_index, search
from llmuxd.daemon.runtime.engine.matrix import Floats
from llmuxd.daemon.storage.collection_store import Collection

_DEFAULT_HITS = 5
_INDEXED_ROWS = 16  # that can be searched in memory in the time of reading one


class CollectionMethods:
    def __init__(self, library: Library, cache: Cache, turns: TurnQueue, workers: TextWorkers) -> None:
        self._library = library
        self._store = library.store
        self._cache = cache
        self._turns = turns
        self._workers = workers

    async def put(self, turn: Turn, params: Params) -> Result:
        count, embedded = await self._library.put(
            turn, params["name"], params["items"], params.get("model"), params.get("replace", False)
        )
        return {"count": count, "embedded": embedded}

    async def remove(self, origin: Origin, params: Params) -> Result:
        count, removed = await self._library.remove(origin, params["name"], params.get("ids"))
        return {"count": count, "removed": removed}

    async def describe(self, origin: Origin, params: Params) -> Result:
        await self._library.open(origin)
        own = self._library.of_user(origin.client.uid)
        return {
            "collections": [{"name": each.name, "model": each.model, "count": each.count} for each in own]
        }

    async def classify(self, turn: Turn, params: Params) -> Result:
        classifier = None
        while classifier is None:
            collection, vector = await self._embed_query(turn, params)
            classifier = self._cache.get((collection, "classifier")) or await self._fit(turn, collection)
        ranking = classifier.rank(vector)
        (label, confidence), threshold = ranking[0], params.get("threshold", classifier.threshold)
        return {
            "label": label if confidence >= threshold else None,
            "confidence": confidence,
            "ranking": [{"label": label, "score": score} for label, score in ranking],
            "threshold": threshold,
        }

    async def search(self, turn: Turn, params: Params) -> Result:
        hits = None
        while hits is None:
            collection, vector = await self._embed_query(turn, params)
            hits = await self._search(turn, collection, vector, params.get("limit", _DEFAULT_HITS))
        return {"hits": hits}

    async def _embed_query(self, turn: Turn, params: Params) -> tuple[Collection, Floats]:
        collection, model, _ = await self._library.ready(turn, params["name"])
        return collection, (await model.embed(turn, [params["text"]])).vectors[0]

    def _latest(self, seen: Collection) -> Collection | None:
        """None if it is gone or has another model, so that the request must begin again."""
        latest = self._store.collections.get((seen.uid, seen.name))
        return latest if latest and latest.fingerprint == seen.fingerprint else None

    def _keep(self, turn: Turn, collection: Collection, kind: str, value: object, size: int) -> None:
        turn.charge.resize(0)
        if self._store.is_current(collection):
            self._cache.add((collection, kind), value, size)

    async def _fit(self, turn: Turn, seen: Collection) -> Classifier | None:
        def read() -> tuple[Collection, Examples] | None:
            if not (latest := self._latest(seen)):
                return None
            with self._store.examples(latest) as (centre, rows):
                return latest, gather(centre, rows, latest.dimensions)

        async with self._library.lock(turn.origin, seen.name, "fit"):
            fitted: Classifier | None = self._cache.get((self._latest(seen) or seen, "classifier"))
            if fitted:
                return fitted
            self._turns.hold(turn.charge, fitting_bytes(seen.count, seen.dimensions))
            if not (found := await self._library.run(turn.origin, seen.count, read)):
                return None
            classifier = await self._workers.run(turn.origin, None, Classifier, found[1])
            self._keep(turn, found[0], "classifier", classifier, classifier.weight)
            return classifier

    async def _search(self, turn: Turn, seen: Collection, query: Floats, limit: int) -> list[Result] | None:
        cached: list[Slab] | None = self._cache.get((seen, "index"))
        size = index_bytes(seen)
        should_read = cached is None and self._cache.could_hold(size) and turn.charge.try_resize(size)

        def work() -> tuple[list[Result] | None, list[Slab] | None]:
            if (latest := self._latest(seen)) is not seen:
                return search(self._store, latest, None, query, limit) if latest else None, None
            index = read_index(self._store, seen) if should_read else cached
            return search(self._store, seen, index, query, limit), index

        rows = seen.count if cached is None else seen.count // _INDEXED_ROWS
        hits, index = await self._library.run(turn.origin, rows, work)
        if should_read and index is not None:
            self._keep(turn, seen, "index", index, size)
        return hits

"""The stored collections as requests see them: found by name, and changed by one request at a time."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import FairWorker
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.conversation.turn import Turn
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.retrieval import centre
from llmuxd.daemon.retrieval.cache import Cache
from llmuxd.daemon.retrieval.embedder import Embedder, EmbeddingModel
from llmuxd.daemon.retrieval.quota import require_room
from llmuxd.daemon.runtime.engine.matrix import pack, packed_size
from llmuxd.daemon.storage.collection_change import Change
from llmuxd.daemon.storage.collection_store import Collection, CollectionStore
from llmuxd.daemon.storage.opening import Storage
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

_BATCH_TEXTS = 32  # embedded at a time, and so the most work that an interrupted change of model loses
_ROW_BYTES = 256  # what reading or writing an item costs, in a fair worker's bytes of text
_ADDED_ITEM_BYTES = 160  # beside the request's own copy of it


class Library:
    def __init__(
        self, storage: Storage, embedder: Embedder, turns: TurnQueue, cache: Cache, limits: Limits
    ) -> None:
        self._storage = storage
        self._embedder = embedder
        self._turns = turns
        self._cache = cache
        self._limits = limits
        self.store = CollectionStore(storage.directory)
        self._worker = FairWorker("collections")
        self._locks = weakref.WeakValueDictionary[tuple[int, str, str], asyncio.Lock]()

    async def run[T](self, origin: Origin, rows: int, work: Callable[..., T], *arguments: Any) -> T:
        """On the store's thread."""
        return await self._worker.run(origin, rows * _ROW_BYTES, work, *arguments)

    def lock(self, origin: Origin, name: str, purpose: str = "write") -> asyncio.Lock:
        return self._locks.setdefault((origin.client.uid, name, purpose), asyncio.Lock())

    async def open(self, origin: Origin) -> None:
        if not self._storage.is_ours:
            raise LlmuxdError(
                Code.STORAGE, f"collections are unavailable: {self._storage.transcripts.problem}"
            )
        if not self.store.is_open:
            await self.run(origin, 0, self.store.open)

    def of_user(self, uid: int) -> list[Collection]:
        own = (each for each in self.store.collections.values() if each.uid == uid)
        return sorted(own, key=lambda each: each.name)

    async def find(self, origin: Origin, name: str) -> Collection:
        await self.open(origin)
        if collection := self.store.collections.get((origin.client.uid, name)):
            return collection
        known = [each.name for each in self.of_user(origin.client.uid)]
        message = f"there is no collection {name!r}; this user has {', '.join(map(repr, known)) or 'none'}"
        raise LlmuxdError(Code.NOT_FOUND, message, parameter="name", known=known)

    async def ready(self, turn: Turn, name: str) -> tuple[Collection, EmbeddingModel, int]:
        """The collection and its model, once that has embedded all of it; and how many texts that took."""
        embedded = 0
        while True:
            old = await self.find(turn.origin, name)
            model = await self._model_of(old, turn.origin)
            if model.fingerprint == old.fingerprint:
                return old, model, embedded
            # A batch at a time, so that an urgent request takes the work over from a background one.
            async with self.lock(turn.origin, name):
                if self.store.is_current(old):
                    new = _with_model(old, model)
                    embedded += (count := await self._embed_stale(turn, model, old, new, Change()))
                    if not count:
                        save = functools.partial(self.store.save, centre=await _centre(turn, model))
                        await self._write(turn.origin, old, old.count, save, new, Change())

    async def put(
        self, turn: Turn, name: str, items: list[dict[str, str]], model_name: str | None, drop_others: bool
    ) -> tuple[int, int]:
        """Gives the collection's count, and how many texts were embedded. Only the last step changes it."""
        origin, store = turn.origin, self.store
        if not (items or model_name or drop_others) and (counts := await self._refresh(turn, name)):
            return counts
        async with self.lock(origin, name):
            await self.open(origin)
            old = store.collections.get((origin.client.uid, name)) or Collection(
                None, origin.client.uid, name
            )
            if model_name is None:
                model = await self._model_of(old, origin)
                new = _with_model(old, model)
            else:
                model = await self._embedder.get(model_name, origin)
                new = replace(_with_model(old, model), is_model_chosen=True)
            change = await self.run(origin, len(items), store.plan_put, old, items, drop_others)
            new = new.after(change)
            if not change and astuple(new) == astuple(old):
                return new.count, 0
            self._require_room(old, new)
            embedded, new_centre = 0, None
            if new.fingerprint != old.fingerprint:
                while old.count and (count := await self._embed_stale(turn, model, old, new, change)):
                    embedded += count
                new_centre = await _centre(turn, model)
            texts = await self.run(origin, len(change.added), store.without_vectors, new, change.added)
            held = _ADDED_ITEM_BYTES * len(change.added) + weigh(change.deleted_rows)
            self._turns.hold(turn.charge, held + len(texts) * packed_size(model.dimensions))
            vectors = await _embed(turn, model, texts, lambda index: _given(items, texts[index]))

            def save() -> None:
                self._require_room(old, new)  # others may have grown meanwhile
                store.save(new, change, texts, vectors, new_centre)

            turn.move(TurnState.COMPLETING)
            await self._write(origin, old, len(change.added) + len(change.deleted_rows), save)
            return new.count, embedded + len(texts)

    async def _refresh(self, turn: Turn, name: str) -> tuple[int, int] | None:
        """An empty put. It does not keep the lock, so that no urgent request waits at its priority."""
        async with self.lock(turn.origin, name):
            await self.open(turn.origin)
            if (turn.origin.client.uid, name) not in self.store.collections:
                return None
        collection, _, embedded = await self.ready(turn, name)
        return collection.count, embedded

    async def remove(self, origin: Origin, name: str, ids: list[str] | None) -> tuple[int, int]:
        """Gives how many items are left, and how many went. It needs no model."""
        async with self.lock(origin, name):
            old = await self.find(origin, name)
            if ids is None:
                await self._write(origin, old, old.count, self.store.erase, old)
                return 0, old.count
            await self._write(origin, old, len(ids), self.store.remove, old, ids)
            left = (await self.find(origin, name)).count
            return left, old.count - left

    async def _write(
        self, origin: Origin, old: Collection, rows: int, work: Callable[..., None], *arguments: Any
    ) -> None:
        write = asyncio.ensure_future(self.run(origin, rows, work, *arguments))
        try:
            await asyncio.wait([write])
        finally:
            # The lock is held until the write has ended, even if its turn has been aborted.
            await asyncio.wait([write])
            error = write.exception()
            if not self.store.is_current(old):
                self._cache.forget(old)
        if error:
            raise error

    def _require_room(self, old: Collection, new: Collection) -> None:
        others = (each for each in self.store.collections.values() if each is not old)
        require_room(self._limits, others, old, new)

    async def _model_of(self, collection: Collection, origin: Origin) -> EmbeddingModel:
        if not collection.is_model_chosen:
            try:
                return await self._embedder.get(None, origin)
            except LlmuxdError as error:
                # With several to choose from, it keeps the one that it has.
                if collection.id is None or error.code != Code.INVALID_REQUEST:
                    raise
        try:
            return await self._embedder.get(collection.model, origin)
        except LlmuxdError as error:
            if error.code != Code.NOT_FOUND:
                raise
            message = f"the collection's model is gone, so put it with another `model`: {error.message}"
            raise LlmuxdError(error.code, message, **error.details) from None

    async def _embed_stale(
        self, turn: Turn, model: EmbeddingModel, old: Collection, new: Collection, change: Change
    ) -> int:
        """Stores a batch of the new model's vectors beside the old ones. 0 once there are none left to do."""
        origin = turn.origin
        items = await self.run(origin, _BATCH_TEXTS, self.store.next_stale, new, change, _BATCH_TEXTS)
        if items:
            self._turns.hold(turn.charge, weigh(items) + weigh(change.deleted_rows))
            texts = [item.text for item in items]
            vectors = await _embed(
                turn,
                model,
                texts,
                lambda index: (f"the stored item {items[index].id!r}", {"id": items[index].id}),
            )
            await self._write(origin, old, len(texts), self.store.add_vectors, old, new, texts, vectors)
        return len(items)


def _with_model(collection: Collection, model: EmbeddingModel) -> Collection:
    return replace(collection, model=model.name, fingerprint=model.fingerprint, dimensions=model.dimensions)


def _given(items: list[dict[str, str]], text: str) -> tuple[str, dict[str, Any]]:
    index = [item["text"] for item in items].index(text)
    return f"items[{index}].text", {"index": index}


async def _centre(turn: Turn, model: EmbeddingModel) -> bytes:
    return pack(centre.mean((await model.embed(turn, centre.SENTENCES)).vectors))


async def _embed(
    turn: Turn,
    model: EmbeddingModel,
    texts: Sequence[str],
    describe: Callable[[int], tuple[str, dict[str, Any]]],
) -> bytearray:
    """Packed vectors, end to end. `describe` names a text that is too long, and gives the error's details."""
    packed = bytearray()
    for start in range(0, len(texts), _BATCH_TEXTS):
        try:
            embedded = await model.embed(turn, texts[start : start + _BATCH_TEXTS])
        except LlmuxdError as error:
            if error.code != Code.TOO_LARGE or "index" not in error.details:
                raise
            which, details = describe(start + error.details["index"])
            asked, limit = error.details["asked"], error.details["limit"]
            message = f"{which} is {asked} tokens, and {model.name} takes at most {limit}; split it"
            raise LlmuxdError(Code.TOO_LARGE, message, asked=asked, limit=limit, **details) from None
        packed += b"".join(map(pack, embedded.vectors))
    return packed

"""`embed` and `collection.*`: their parameters and their handlers."""

import functools
import struct
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from llmuxd.daemon.common.origin import PRIORITIES, Origin, Rank
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.conversation.operation import Caller, Operation, Params, Result
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.conversation.turn import Delivery, Turn
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.retrieval.embedder import Embedder
from llmuxd.daemon.server import params as p
from llmuxd.daemon.server.methods import Handler
from llmuxd.daemon.server.signatures import Signature
from llmuxd.daemon.storage.opening import Storage
from llmuxd.protocol.codec import MAX_VALUES
from llmuxd.protocol.limits import Limits

if TYPE_CHECKING:
    from llmuxd.daemon.retrieval.collection_methods import CollectionMethods

_MOST_TEXTS = 256
_MOST_HITS = 100
# Of one value of a vector: as computed, as Python holds it in the answer, and twice as sent.
_VALUE_BYTES = {"float": 4 + 32 + 2 * 9, "float32": 4 + 4 + 2 * 4}


def retrieval_signatures(limits: Limits, generate: Signature) -> dict[str, Signature]:
    turn = {key: generate.checks[key] for key in ("priority", "timeout_ms", "stream")}
    name, model = p.label(256), {"model": generate.checks["model"]}
    text = p.text(limits.history_bytes)
    stored_text = p.text(limits.collection_text_bytes, may_be_empty=False)
    item = p.record({"text": stored_text, "label": name, "id": name}, ("text",))
    query = {"name": name, "text": text}
    return {
        "embed": Signature(
            {"texts": p.list_of(text, 0, _MOST_TEXTS), "encoding": p.one_of(*_VALUE_BYTES)} | model | turn,
            ("texts",),
        ),
        "collection.put": Signature(
            {"name": name, "items": p.list_of(item, 0, MAX_VALUES), "replace": p.boolean} | model | turn,
            ("name", "items"),
        ),
        "collection.classify": Signature(query | {"threshold": p.number(0, 1)} | turn, ("name", "text")),
        "collection.search": Signature(query | {"limit": p.integer(1, _MOST_HITS)} | turn, ("name", "text")),
        "collection.remove": Signature({"name": name, "ids": p.list_of(name, 0, MAX_VALUES)}, ("name",)),
        "collection.list": Signature({}),
    }


class RetrievalMethods:
    def __init__(
        self, services: Services, storage: Storage, budget: BufferBudget, workers: TextWorkers
    ) -> None:
        self._services = services
        self._storage = storage
        self._budget = budget
        self._workers = workers
        self._embedder = Embedder(services.models)

    def handlers(self) -> dict[str, Handler]:
        return {
            "embed": self._as_turn(self._embed),
            "collection.put": self._as_turn(lambda turn, params: self._collections.put(turn, params)),
            "collection.classify": self._as_turn(
                lambda turn, params: self._collections.classify(turn, params)
            ),
            "collection.search": self._as_turn(lambda turn, params: self._collections.search(turn, params)),
            "collection.remove": _as_operation(
                lambda origin, params: self._collections.remove(origin, params)
            ),
            "collection.list": _as_operation(
                lambda origin, params: self._collections.describe(origin, params)
            ),
        }

    @functools.cached_property
    def _collections(self) -> CollectionMethods:
        # Imported here, so that a daemon that has no collections holds neither their code nor their thread.
        from llmuxd.daemon.retrieval.cache import Cache
        from llmuxd.daemon.retrieval.collection_methods import CollectionMethods
        from llmuxd.daemon.retrieval.library import Library

        cache, turns = Cache(self._budget), self._services.turns
        library = Library(self._storage, self._embedder, turns, cache, self._services.limits)
        return CollectionMethods(library, cache, turns, self._workers)

    def _as_turn(self, work: Callable[[Turn, Params], Awaitable[Result]]) -> Handler:
        async def complete(turn: Turn, params: Params) -> Result:
            result = await work(turn, params)
            if turn.state is not TurnState.COMPLETING:
                turn.move(TurnState.COMPLETING)
            return result

        def start(caller: Caller, params: Params) -> Turn:
            rank = PRIORITIES[params.get("priority", "normal")]
            delivery = Delivery(rank, params.get("timeout_ms"), params.get("stream"), notify=False)
            return self._services.turns.start(caller, delivery, lambda turn: complete(turn, params))

        return start

    async def _embed(self, turn: Turn, params: Params) -> Result:
        texts, encoding = params["texts"], params.get("encoding", "float")
        model = await self._embedder.get(params.get("model"), turn.origin)
        self._services.turns.hold(turn.charge, len(texts) * model.dimensions * _VALUE_BYTES[encoding])
        vectors, tokens = await model.embed(turn, texts)
        layout = struct.Struct(f"<{model.dimensions}f")
        return {
            "vectors": [layout.pack(*each) if encoding == "float32" else each.tolist() for each in vectors],
            "usage": {"prompt_tokens": tokens},
        }


def _as_operation(work: Callable[[Origin, Params], Awaitable[Result]]) -> Handler:
    return lambda caller, params: Operation(lambda: work(Origin(caller.client, Rank.NORMAL), params))

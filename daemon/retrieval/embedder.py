"""Turns texts into vectors, as jobs of the one scheduler."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.conversation.turn import JobListener, Turn
from llmuxd.daemon.runtime.engine.context import BATCH_TOKENS
from llmuxd.daemon.runtime.engine.encoder import Pooler, Vector
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.protocol.errors import Code, LlmuxdError

_CHOICE_SECONDS = 1.0  # for which the only embedding model is taken to be still the only one


class Embedded(NamedTuple):
    vectors: list[Vector]  # of unit length
    tokens: int


@dataclass(frozen=True)
class EmbeddingModel:
    _runtime: ModelRuntime
    _models: Models

    @property
    def name(self) -> str:
        return self._runtime.name

    @property
    def fingerprint(self) -> bytes:
        return self._runtime.blueprint.fingerprint

    @property
    def dimensions(self) -> int:
        return self._runtime.blueprint.model.vector_size

    @property
    def max_tokens(self) -> int:
        return self._runtime.blueprint.window

    async def embed(self, turn: Turn, texts: Sequence[str]) -> Embedded:
        """A text that is too long is refused before any is computed."""
        runtime, size = self._runtime, sum(map(len, texts))
        encoded = await self._models.run_text(runtime, Need.TURN, turn.origin, size, self._tokenize, texts)
        vectors: list[Vector] = []
        for group in _steps(encoded):
            pooler, tokens = Pooler(group), make_tokens(itertools.chain(*group))
            key, client = runtime.cache_key(turn.caller.uid), turn.caller.pid
            job = Job(key, client, turn.delivery.rank, tokens, len(tokens), pooler, scratch=True)
            await turn.compute(runtime, job, JobListener(turn))
            vectors += pooler.vectors
            turn.progress.prompt_tokens += len(tokens)
        return Embedded(vectors, sum(map(len, encoded)))

    def _tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = []
        for index, text in enumerate(texts):
            tokens, limit = self._runtime.blueprint.vocabulary.encode_framed(text), self.max_tokens
            if len(tokens) > limit:
                which = f"text {index}" if len(texts) > 1 else "the text"
                message = f"{which} is {len(tokens)} tokens, and {self.name} takes at most {limit}; split it"
                raise LlmuxdError(Code.TOO_LARGE, message, index=index, asked=len(tokens), limit=limit)
            if not tokens:
                raise invalid("texts", f"has an empty text, which {self.name} cannot embed", index=index)
            encoded.append(tokens)
        return encoded


def _steps(texts: list[Tokens]) -> Iterator[list[Tokens]]:
    """Short texts share a step. A fuller one gains nothing, since attention is computed across texts."""
    group: list[Tokens] = []
    for text in texts:
        if group and sum(map(len, group)) + len(text) > BATCH_TOKENS:
            yield group
            group = []
        group.append(text)
    if group:
        yield group


class Embedder:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._only: tuple[float, str] | None = None

    async def get(self, name: str | None, origin: Origin) -> EmbeddingModel:
        models = self._models
        if name is None and models.default.blueprint.kind != "embedding":
            name = await self._only_name(origin)
        await models.require_kind(name, "embedding", origin)
        return EmbeddingModel(await models.get(name, Need.TURN, origin.rank), models)

    async def _only_name(self, origin: Origin) -> str:
        if self._only and time.monotonic() < self._only[0]:
            return self._only[1]
        known = [file.name for file in await self._models.kinds.files("embedding", origin)]
        if not known:
            message = "there is no embedding model; `llmuxctl pull minilm` fetches one"
            raise LlmuxdError(Code.NOT_FOUND, message, parameter="model", known=known)
        if len(known) > 1:
            raise invalid("model", f"must name one of the embedding models: {', '.join(known)}", known=known)
        self._only = time.monotonic() + _CHOICE_SECONDS, known[0]
        return known[0]

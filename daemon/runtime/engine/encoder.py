"""The context of an embedding model. It keeps nothing between steps, and reads each text whole."""

import ctypes
import itertools
import math
import time
from array import array
from collections.abc import Sequence
from typing import Any

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.engine.context import ABORTED, BATCH_TOKENS, Batch, Context, ContextShape
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.step import Feed, Outcome, Pick, StepResult

type Vector = array[float]

# Its memory grows with the square of this, since every token attends to every other.
MOST_TEXT_TOKENS = 512
_SEQUENCES = 16  # the engine keeps a row of logits for each, though it computes none
_POOLINGS = (llama.LLAMA_POOLING_TYPE_MEAN, llama.LLAMA_POOLING_TYPE_CLS, llama.LLAMA_POOLING_TYPE_LAST)


def longest_text(model: Model) -> int:
    return min(model.trained_context or MOST_TEXT_TOKENS, MOST_TEXT_TOKENS)


class Pooler:
    """Asks for a vector for each of the texts that lie end to end in its feed."""

    def __init__(self, texts: Sequence[Tokens]) -> None:
        self.texts = texts
        self.vectors: list[Vector] = []

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        return Pick([], done=True)


class Encoder(Context):
    """A step holds one text, or several of at most `BATCH_TOKENS` together."""

    def __init__(self, model: Model, shape: ContextShape) -> None:
        # The engine ends the process unless its sequences divide this.
        self._step_tokens = math.ceil(longest_text(model) / BATCH_TOKENS) * BATCH_TOKENS
        super().__init__(model, shape)
        if self._memory or llama.llama_pooling_type(self.handle) not in _POOLINGS:
            self.close()
            raise StartupError("it must be an encoder, such as BERT, that pools a text into one vector")
        self._vector_bytes = 4 * model.vector_size

    def _configure(self, params: Any, shape: ContextShape) -> Batch:
        params.embeddings = True
        params.n_ctx = params.n_batch = params.n_ubatch = self._step_tokens
        params.n_seq_max = _SEQUENCES
        return Batch(_SEQUENCES, self._step_tokens)

    def _compute(self, feeds: list[Feed]) -> StepResult:
        poolers = [
            feed.picker if isinstance(feed.picker, Pooler) else Pooler([feed.tokens]) for feed in feeds
        ]
        all_texts = (text for pooler in poolers for text in pooler.texts)
        vectors: list[Vector] = []
        started = time.monotonic()
        for texts in itertools.batched(all_texts, _SEQUENCES, strict=False):
            self._batch.fill([Feed(index, 0, text, make_tokens(), None) for index, text in enumerate(texts)])
            self._batch.want_every_row()
            if (status := llama.llama_encode(self.handle, self._batch.struct)) == ABORTED:
                return StepResult(Outcome.INTERRUPTED)
            if status:
                return StepResult(Outcome.FAILED, reason=f"llama_encode returned {status}")
            vectors += map(self._vector, range(len(texts)))
        for pooler in poolers:
            pooler.vectors, vectors = vectors[: len(pooler.texts)], vectors[len(pooler.texts) :]
        return StepResult(Outcome.COMPUTED, [Pick([], done=True) for _ in feeds], time.monotonic() - started)

    def _vector(self, sequence: int) -> Vector:
        address = llama.llama_get_embeddings_seq(self.handle, sequence)
        values = array("f", ctypes.string_at(address, self._vector_bytes))
        if not 0 < (length := math.hypot(*values)) < math.inf:
            raise ArithmeticError("the model gave no usable vector, so its file may be damaged")
        return array("f", [value / length for value in values])


def open_context(model: Model, shape: ContextShape) -> Context:
    return Encoder(model, shape) if model.is_encoder else Context(model, shape)

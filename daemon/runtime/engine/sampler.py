"""Draws tokens from rows of logits. Runs on the engine thread."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llmuxd.daemon.runtime.engine.binding import ggml_function, llama
from llmuxd.daemon.runtime.engine.context import Context

_RANDOM_SEED = 0xFFFFFFFF
# Below this, dividing logits by the temperature overflows, and the result is greedy anyway.
_COLDEST = 1e-3
# (count, out, logits, offset): the sum of exp(logit - offset), in the CPU's vector instructions.
_sum_of_exponentials = ggml_function(
    "ggml_vec_soft_max_f32", ctypes.c_double, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float
)
_SUM_CHUNK = 8192  # it also writes each term out, so this bounds the scratch space


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = -1


def _new_chain() -> Any:
    params = llama.llama_sampler_chain_default_params()
    params.no_perf = True
    return llama.llama_sampler_chain_init(params)


class Chain:
    """One turn's samplers, with its random state."""

    def __init__(self, sampling: Sampling) -> None:
        self.handle = _new_chain()
        weakref.finalize(self, llama.llama_sampler_free, self.handle)
        if sampling.temperature < _COLDEST:
            stages = [llama.llama_sampler_init_greedy()]
        else:
            stages = [
                llama.llama_sampler_init_top_k(sampling.top_k),
                llama.llama_sampler_init_top_p(sampling.top_p, 1),
                llama.llama_sampler_init_min_p(sampling.min_p, 1),
                llama.llama_sampler_init_temp(sampling.temperature),
                llama.llama_sampler_init_dist(
                    _RANDOM_SEED if sampling.seed in (-1, _RANDOM_SEED) else sampling.seed % _RANDOM_SEED
                ),
            ]
        for stage in stages:
            llama.llama_sampler_chain_add(self.handle, stage)


class Sampler:
    """It outlives its model's contexts, so that a suspended turn goes on in the next one."""

    @contextlib.contextmanager
    def reading(self, context: Context) -> Iterator[None]:
        self._context = context
        self.logits = context.logits
        # A chain keeps 12 bytes for every token of the vocabulary once it has sampled. Turns borrow this
        # one chain's array instead of each growing its own.
        self._host = _new_chain()
        self._terms = (ctypes.c_float * _SUM_CHUNK)()
        try:
            yield
        finally:
            llama.llama_sampler_free(self._host)
            del self._context, self.logits, self._host, self._terms

    def draw(self, chain: Chain, row: int) -> int:
        llama.llama_sampler_chain_add(self._host, chain.handle)
        token: int = llama.llama_sampler_sample(self._host, self._context.handle, row)
        llama.llama_sampler_chain_remove(self._host, 0)
        return token

    def probability(self, row: int, token: int, vocabulary_size: int) -> float:
        """The token's share of the whole row, at a temperature of 1."""
        logits = self.logits(row)
        address, own, width = ctypes.addressof(logits.contents), logits[token], ctypes.sizeof(ctypes.c_float)
        # The sum overflows only if the share is nothing anyway, so the row's maximum need not be found.
        total: float = sum(
            _sum_of_exponentials(
                min(_SUM_CHUNK, vocabulary_size - start), self._terms, address + width * start, own
            )
            for start in range(0, vocabulary_size, _SUM_CHUNK)
        )
        return 1 / max(1.0, total) if total > 0 else 0.0

    def draw_among(self, chain: Chain, row: int, tokens: Sequence[int]) -> int:
        logits = self.logits(row)
        candidates = (llama.llama_token_data * len(tokens))()
        words = memoryview(candidates).cast("B")
        ids, scores = words.cast("i"), words.cast("f")
        for index, token in enumerate(tokens):
            ids[3 * index] = token
            scores[3 * index + 1] = logits[token]
        pool = llama.llama_token_data_array(candidates, len(tokens), -1, False)
        llama.llama_sampler_apply(chain.handle, ctypes.byref(pool))
        return int(pool.data[pool.selected].id)

"""The engine with nothing around it: python -m llmuxd.tools.bench.bare_loop MODEL THREADS.

Each line of input is [prompt tokens, reply length] in JSON, and is answered with [prompt rate, decode rate].
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.engine.model import Model

_CHUNK_TOKENS = 128


def _new_context(model: Model, threads: int) -> Any:
    params = llama.llama_context_default_params()
    params.n_ctx = 1024
    params.n_batch = params.n_ubatch = _CHUNK_TOKENS
    params.n_outputs_max = 1
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return llama.llama_init_from_model(model.handle, params)


def _rates(context: Any, sampler: Any, prompt: list[int], reply_tokens: int) -> tuple[float, float]:
    def decode(tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
            sys.exit("llama_decode failed")

    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    started = time.monotonic()
    for start in range(0, len(prompt), _CHUNK_TOKENS):
        decode(prompt[start : start + _CHUNK_TOKENS])
    token = llama.llama_sampler_sample(sampler, context, -1)
    first = time.monotonic()
    for _ in range(reply_tokens - 1):
        decode([token])
        token = llama.llama_sampler_sample(sampler, context, -1)
    return len(prompt) / (first - started), (reply_tokens - 1) / (time.monotonic() - first)


def main() -> None:
    context = _new_context(Model(Path(sys.argv[1])), int(sys.argv[2]))
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_greedy())
    for line in sys.stdin:
        print(json.dumps(_rates(context, sampler, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main()

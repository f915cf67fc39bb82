"""Loads the model in the way that makes the most of the memory budget."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from llmuxd.board.cpu import usable_cores
from llmuxd.board.memory import default_budget, process_memory
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config, least_buffer_bytes
from llmuxd.daemon.memory import plan as memory_plan
from llmuxd.daemon.memory.allocator import on_huge_pages, return_free_pages
from llmuxd.daemon.memory.plan import DEFAULT_POOL_TOKENS, POOL_STEP, ROOMY_POOL_TOKENS, MemoryPlan, Needs
from llmuxd.daemon.runtime.engine import probe
from llmuxd.daemon.runtime.engine.context import Context, ContextShape
from llmuxd.daemon.runtime.engine.model import Model, fingerprint
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.storage.model_store import default_model
from llmuxd.protocol.limits import MIB

_MAX_DEFAULT_THREADS = 8
_MAX_POOL_TOKENS = 32_768  # beyond this, the engine's scans of its cells begin to cost
_SEQUENCE_SHARE = 0.02  # of the budget, for the two logit rows that each engine sequence takes
_CRAMPED_POOL_TOKENS = 1024
_Q8_0_SHARE = 17 / 32  # of the size of F16


@dataclass(frozen=True)
class Loaded:
    name: str
    model: Model
    context: Context
    shape: ContextShape
    vocabulary: Vocabulary
    template: ChatTemplate
    plan: MemoryPlan
    window: int
    fingerprint: bytes
    kv_alignment: int


def load(config: Config) -> Loaded:
    path = config.model or default_model()
    if path is None:
        raise StartupError("there is no model: run `llmuxctl pull` to fetch one, or give --model FILE")
    budget = config.memory or default_budget()
    shape, needs, repack = _rehearse(path, config, budget)
    with ThreadPoolExecutor(1) as hasher, on_huge_pages():
        identity = hasher.submit(fingerprint, path)
        model = Model(path, repack=repack)
    vocabulary = Vocabulary(model)
    template = ChatTemplate(_template_source(config, model), vocabulary.bos_text, vocabulary.eos_text)
    alignment = math.gcd(4096, *probe.kv_addresses(model, shape).values())
    gc.collect()
    return_free_pages()
    # The rehearsal's estimates of the program and the weights can now be replaced by what they took.
    needs = replace(needs, weights=model.weight_bytes, program=process_memory()[0] - model.weight_bytes)
    plan = _require_fit(config, _plan(config, budget, needs))
    if config.memory is None:
        plan = replace(plan, budget=plan.total)
    shape = replace(shape, cells=plan.pool_tokens)
    window = config.context or min(
        model.trained_context or DEFAULT_POOL_TOKENS, plan.pool_tokens, DEFAULT_POOL_TOKENS
    )
    with on_huge_pages():
        context = Context(model, shape)
    return Loaded(
        path.stem, model, context, shape, vocabulary, template, plan, window, identity.result(), alignment
    )


def _rehearse(path: Path, config: Config, budget: int) -> tuple[ContextShape, Needs, bool]:
    """Chooses the context's shape and whether to repack, without allocating weights or KV."""
    model = probe.dry_run_model(path)
    if config.context and model.trained_context and config.context > model.trained_context:
        raise StartupError(
            f"context is {config.context}, but the model was trained for {model.trained_context} tokens"
        )
    sequences = min(64, max(10, int(min(budget, 512 * MIB) * _SEQUENCE_SHARE) // (8 * model.vocab_size)))
    threads = config.threads or min(usable_cores(), _MAX_DEFAULT_THREADS)
    kv_type = "f16" if config.kv_type == "auto" else config.kv_type
    shape = ContextShape(POOL_STEP, sequences if model.can_cut else min(sequences, 12), kv_type, threads)
    footprint = probe.measure_footprint(model, shape)
    return_free_pages()
    program = process_memory()[0]
    needs = Needs(
        program=program,
        weights=footprint.weight_bytes,
        compute=footprint.compute_bytes + footprint.output_bytes,
        compute_per_token=footprint.compute_token_bytes,
        recurrent_state=footprint.state_bytes,
        token=footprint.token_bytes,
        vocab_size=model.vocab_size,
        block_tokens=config.block_tokens,
        uses_disk=model.can_cut and config.limits.kv_disk_bytes > 0,
    )
    model.close()
    return_free_pages()
    # Q8_0 KV reads prompts a third slower, so it is only for when F16 leaves a cramped pool.
    plan = _plan(config, budget, needs)
    is_cramped = not plan.fits or plan.pool_tokens < min(_CRAMPED_POOL_TOKENS, _pool_bounds(config)[1])
    if config.kv_type == "auto" and is_cramped:
        shape, needs = (
            replace(shape, kv_type="q8_0"),
            replace(needs, token=math.ceil(needs.token * _Q8_0_SHARE)),
        )
    plan = _require_fit(config, _plan(config, budget, needs))
    # While a tensor is repacked it is held twice, in memory that the pool and buffers will later take.
    repacked = _plan(config, budget, replace(needs, weights=needs.weights + footprint.repack_bytes))
    loading_peak = program + needs.weights + 2 * footprint.repack_bytes
    repack = (
        repacked.fits
        and repacked.pool_tokens >= min(plan.pool_tokens, ROOMY_POOL_TOKENS)
        and loading_peak < budget
    )
    return shape, needs, repack


def _pool_bounds(config: Config) -> tuple[int, int]:
    most = config.kv_tokens or (_MAX_POOL_TOKENS if config.memory else DEFAULT_POOL_TOKENS)
    most -= most % POOL_STEP
    least = config.context or min(memory_plan.MIN_POOL_TOKENS, most)
    least += -least % POOL_STEP
    return least, max(least, most)


def _plan(config: Config, budget: int, needs: Needs) -> MemoryPlan:
    """On a tight budget the default allowance for buffers gives way, down to its least, for a usable pool."""
    least, most = _pool_bounds(config)
    limits = config.limits
    while True:
        plan = memory_plan.largest_plan(budget, needs, limits, least, most)
        smaller = limits.buffer_bytes - 2 * MIB
        is_enough = plan.fits and plan.pool_tokens >= min(most, ROOMY_POOL_TOKENS)
        if is_enough or "buffer_bytes" in config.given or smaller < least_buffer_bytes(limits):
            return plan
        limits = replace(limits, buffer_bytes=smaller)


def _require_fit(config: Config, plan: MemoryPlan) -> MemoryPlan:
    if plan.fits:
        return plan
    room = plan.budget - plan.total + plan.needs.weights
    other = (
        f"so would a model file of up to {room // MIB} MiB" if room > MIB else "no model fits in this budget"
    )
    raise plan.refusal(other + (", or a smaller --context" if config.context else ""))


def _template_source(config: Config, model: Model) -> str | None:
    if config.chat_template is None:
        return model.chat_template()
    try:
        return config.chat_template.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read the chat template {config.chat_template}: {error}") from None

"""Rehearses a model's load, to find the way of holding it that makes the most of the memory budget."""

import contextlib
import gc
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from llmuxd.board.cpu import usable_cores
from llmuxd.board.memory import process_memory
from llmuxd.daemon.common.errors import StartupError, wrong_kind
from llmuxd.daemon.config import Config, least_buffer_bytes
from llmuxd.daemon.memory.allocator import has_huge_pages, return_free_pages
from llmuxd.daemon.memory.lending import kernel_can_borrow
from llmuxd.daemon.memory.plan import (
    CRAMPED_POOL_TOKENS,
    DEFAULT_POOL_TOKENS,
    MIN_POOL_TOKENS,
    POOL_STEP,
    ROOMY_POOL_TOKENS,
    Lease,
    MemoryPlan,
    Needs,
)
from llmuxd.daemon.runtime.engine import probe
from llmuxd.daemon.runtime.engine.binding import engine_version
from llmuxd.daemon.runtime.engine.context import ContextShape
from llmuxd.daemon.runtime.engine.encoder import longest_text
from llmuxd.daemon.runtime.engine.model import Model, fingerprint
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.runtime.engine.weights import Locations, Weights, locate_tensors
from llmuxd.daemon.runtime.kv.spans import digest
from llmuxd.daemon.storage.model_file import ModelFile, shards
from llmuxd.protocol.limits import KIB, MIB, Limits

_MAX_DEFAULT_THREADS = 8
_MAX_POOL_TOKENS = 32_768  # beyond this, the engine's scans of its cells begin to cost
_SEQUENCE_SHARE = 0.02  # of the budget, for the two logit rows that each engine sequence takes
_Q8_0_SHARE = 17 / 32  # of the size of F16
# A vocabulary takes between these for each token. The most is also its peak while it is being read.
_LEAST_TOKEN_BYTES, _MOST_TOKEN_BYTES = 240, 480
_SMALL_LIMITS = {"message_bytes": 256 * KIB, "connections": 64}
_ENGINE_CODE_BYTES = MIB  # the kernels, which a rehearsal does not run


def most_threads(config: Config) -> int:
    return config.threads or min(usable_cores(), _MAX_DEFAULT_THREADS)


def rehearsal_lease(vocab_size: int) -> Lease:
    return Lease(Needs(vocabulary=vocab_size * _MOST_TOKEN_BYTES + 4 * MIB), has_weights=False)


@dataclass(frozen=True)
class Blueprint:
    """All that is known of a model once it has been rehearsed. It holds while it is unloaded too."""

    file: ModelFile
    model: Model
    vocabulary: Vocabulary
    chat_template: ChatTemplate | None
    plan: MemoryPlan  # with this model alone
    shape: ContextShape
    window: int
    least_pool_tokens: int
    repack: bool
    has_fixed_pool: bool
    locations: Locations = field(default_factory=dict)
    fingerprint: bytes = b""  # of its files
    kv_fingerprint: bytes = b""

    @property
    def lease(self) -> Lease:
        return self.plan.leases[0]

    @property
    def kind(self) -> str:
        return "chat" if self.chat_template else "embedding"

    @property
    def template(self) -> ChatTemplate:
        if not self.chat_template:
            raise wrong_kind(self.file.name, self.kind, "chat")
        return self.chat_template

    def most_pool_tokens(self, adapter_bytes: int) -> int:
        """The largest pool that the budget allows beside adapters of this size."""
        if not adapter_bytes:
            return self.lease.pool_tokens
        empty = replace(self.lease, pool_tokens=0, adapter_bytes=adapter_bytes)
        tokens = empty.grown(self.plan.with_leases().room, self.lease.pool_tokens).pool_tokens
        return tokens if tokens >= self.least_pool_tokens or not self.has_fixed_pool else 0

    def window_beside(self, adapter_bytes: int) -> int:
        return min(self.window, self.most_pool_tokens(adapter_bytes))

    @property
    def is_mapped(self) -> bool:
        """Mapped weights are always the kernel's to take, but can be neither repacked nor on huge pages."""
        return not (self.repack or (kernel_can_borrow() and has_huge_pages()))

    def load_weights(self, is_cancelled: Callable[[], bool] | None = None) -> Weights:
        self.model.load(repack=self.repack, mapped=self.is_mapped, is_cancelled=is_cancelled)
        return_free_pages()
        return Weights(self.model, shards(self.file.path), self.locations, self.is_mapped)


def rehearse(
    file: ModelFile, config: Config, base: MemoryPlan, meanwhile: Callable[[Blueprint], None] | None = None
) -> Blueprint:
    """Leaves the model open as a tokenizer. `meanwhile` runs while its files are still being hashed.

    A `base` with no `program` is start-up's: the program is then measured, and the limits may still change.
    """
    with contextlib.ExitStack() as on_failure, ThreadPoolExecutor(1) as hasher:
        locations = locate_tensors(shards(file.path))
        before = _settled_size()
        model = Model(file.path, dry_run=True)
        on_failure.callback(model.close)
        blueprint = replace(_design(file, model, config, base, before), locations=locations)
        identity = hasher.submit(fingerprint, file.path)
        layout = f"{blueprint.shape.kv_type} {config.block_tokens} {engine_version()}"
        layout += model.kv_variant(blueprint.shape.cells)
        if meanwhile:
            meanwhile(blueprint)
        content = identity.result()
        on_failure.pop_all()
    return replace(blueprint, fingerprint=content, kv_fingerprint=digest(content + layout.encode()))


def _settled_size() -> int:
    gc.collect()
    return_free_pages()
    return process_memory()[0]


def _design(file: ModelFile, model: Model, config: Config, base: MemoryPlan, size_before: int) -> Blueprint:
    trained, is_paged = model.trained_context, model.policy.is_paged
    is_first = not base.program
    if is_first and not model.is_encoder and config.context and trained and config.context > trained:
        raise StartupError(f"context is {config.context}, but the model was trained for {trained} tokens")
    sequences = min(64, max(10, int(min(base.budget, 512 * MIB) * _SEQUENCE_SHARE) // (8 * model.vocab_size)))
    kv_type = "f16" if config.kv_type == "auto" else config.kv_type
    shape = ContextShape(
        POOL_STEP, sequences if is_paged else min(sequences, 12), kv_type, most_threads(config)
    )
    footprint = probe.measure_footprint(model, shape)
    vocabulary = Vocabulary(model)
    template = None
    if not model.is_encoder:
        template = ChatTemplate(_template_source(config, model), vocabulary.bos_text, vocabulary.eos_text)
    size = _settled_size()
    # Other work may take or free memory during the measurement.
    vocabulary_bytes = min(
        max(size - size_before, _LEAST_TOKEN_BYTES * model.vocab_size),
        rehearsal_lease(model.vocab_size).total,
    )
    needs = Needs(
        vocabulary=vocabulary_bytes,
        weights=footprint.weight_bytes,
        compute=footprint.compute_bytes + footprint.output_bytes,
        compute_per_token=footprint.compute_token_bytes,
        recurrent_state=footprint.state_bytes,
        token=footprint.token_bytes,
        vocab_size=0 if model.is_encoder else model.vocab_size,
        block_tokens=config.block_tokens,
        uses_disk=is_paged and config.limits.kv_disk_bytes > 0,
    )
    if is_first:
        base = replace(base, program=size - vocabulary_bytes + _ENGINE_CODE_BYTES)
    if model.is_encoder:
        # Its pool holds nothing. It only limits how many texts are under way.
        config = replace(config, context=CRAMPED_POOL_TOKENS, kv_tokens=CRAMPED_POOL_TOKENS, kv_type="f16")
    planner = _Planner(config, base, is_first)
    plan = planner.plan(needs)
    if model.is_encoder and is_first and plan.room < 0:
        planner = _Planner(config, replace(base, limits=_small_limits(config)), is_first)
        plan = planner.plan(needs)
    # Q8_0 KV reads prompts a third slower, so it is only for when F16 leaves a cramped pool.
    if config.kv_type == "auto" and not planner.gives(plan, CRAMPED_POOL_TOKENS):
        shape, needs = (
            replace(shape, kv_type="q8_0"),
            replace(needs, token=math.ceil(needs.token * _Q8_0_SHARE)),
        )
        plan = planner.plan(needs)
    plan.require_fit(", or a smaller --context" if is_first and config.context and template else "")
    repacked = planner.plan(replace(needs, weights=needs.weights + footprint.repack_bytes))
    # While a tensor is repacked it is held twice, in memory that the pool and buffers will later take.
    peak = base.program + needs.vocabulary + needs.weights + 2 * footprint.repack_bytes
    repack = (
        footprint.repack_bytes > 0
        and kernel_can_borrow()
        and planner.gives(repacked, min(plan.leases[0].pool_tokens, ROOMY_POOL_TOKENS))
        and peak < base.budget
    )
    plan = repacked if repack else plan
    cells = plan.leases[0].pool_tokens
    window = min(config.context or DEFAULT_POOL_TOKENS, trained or config.context or cells, cells)
    window = longest_text(model) if model.is_encoder else window
    # LongRoPE's KV depends on the size of the pool, so that pool must stay as it is.
    is_fixed = model.kv_variant(POOL_STEP) != model.kv_variant(cells)
    least = cells if is_fixed else min(CRAMPED_POOL_TOKENS, cells)
    return Blueprint(
        file, model, vocabulary, template, plan, replace(shape, cells=cells), window, least, repack, is_fixed
    )


def _small_limits(config: Config) -> Limits:
    """For a board that is too small to chat. Those that were given stay as they are."""
    return replace(
        config.limits, **{key: value for key, value in _SMALL_LIMITS.items() if key not in config.given}
    )


class _Planner:
    def __init__(self, config: Config, base: MemoryPlan, is_first: bool) -> None:
        self._base = base
        self._may_shrink_buffers = is_first and "buffer_bytes" not in config.given
        most = config.kv_tokens or (_MAX_POOL_TOKENS if config.memory else DEFAULT_POOL_TOKENS)
        most -= most % POOL_STEP
        context = (config.context or 0) + -(config.context or 0) % POOL_STEP
        self._least = context if context and is_first else min(MIN_POOL_TOKENS, most)
        self._most = max(context, most)

    def gives(self, plan: MemoryPlan, pool_tokens: int) -> bool:
        return plan.room >= 0 and plan.leases[0].pool_tokens >= min(pool_tokens, self._most)

    def plan(self, needs: Needs) -> MemoryPlan:
        """On a tight budget the default for buffers gives way, down to its least, for a usable pool."""
        size, least = self._base.limits.buffer_bytes, least_buffer_bytes(self._base.limits)
        plan = self._with_buffers(needs, size)
        while self._may_shrink_buffers and not self.gives(plan, ROOMY_POOL_TOKENS):
            if (size := size - 2 * MIB) < least:
                # The last of them go only if that gains tokens.
                leanest = self._with_buffers(needs, least)
                return leanest if leanest.leases[0].pool_tokens > plan.leases[0].pool_tokens else plan
            plan = self._with_buffers(needs, size)
        return plan

    def _with_buffers(self, needs: Needs, size: int) -> MemoryPlan:
        base = replace(self._base, limits=replace(self._base.limits, buffer_bytes=size))
        return base.with_leases(Lease(needs, self._least).grown(base.room, self._most))


def _template_source(config: Config, model: Model) -> str | None:
    if config.chat_template is None:
        return model.chat_template()
    try:
        return config.chat_template.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read the chat template {config.chat_template}: {error}") from None

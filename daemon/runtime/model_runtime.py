"""One model's weights, context, KV ledger and scheduler.

It is opened and closed in layers: tokenizer, weights, pool. Its jobs outlive them all, so closing only
suspends turns. Only `Residency` opens or closes it, one change at a time.
"""

import asyncio
import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from llmuxd.daemon.common.errors import StartupError, copy_of
from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.memory.allocator import move_to_huge_pages, return_free_pages
from llmuxd.daemon.memory.lending import LendableMemory
from llmuxd.daemon.memory.plan import POOL_STEP, Lease
from llmuxd.daemon.runtime.adapters import Adapter
from llmuxd.daemon.runtime.engine.context import BATCH_TOKENS, Context
from llmuxd.daemon.runtime.engine.encoder import open_context
from llmuxd.daemon.runtime.engine.lora import Lora
from llmuxd.daemon.runtime.engine.model import fingerprint
from llmuxd.daemon.runtime.engine.sampler import Sampler
from llmuxd.daemon.runtime.engine.tensors import buffers_of
from llmuxd.daemon.runtime.engine.weights import Weights
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.kv.owners import Owner
from llmuxd.daemon.runtime.kv.pool import Pool
from llmuxd.daemon.runtime.kv.spans import CacheKey
from llmuxd.daemon.runtime.kv.spill import Spiller
from llmuxd.daemon.runtime.loading import Blueprint
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.pace import Pace
from llmuxd.daemon.runtime.scheduler.scheduler import Mode, Scheduler
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.protocol.errors import Code, LlmuxdError

_MAX_RUNNING = 16
_SPILL_SECONDS = 20.0  # after which the rest is dropped, to be recomputed
_POLL_SECONDS = 0.002
_REPLY_TOKENS = 512  # of room that a pool is given at a time, for a turn that may write more


def adapters_of(jobs: list[Job]) -> dict[bytes, Adapter]:
    return {job.key.adapter: job.adapter for job in jobs if job.adapter}


class ModelRuntime:
    def __init__(
        self, blueprint: Blueprint, shared: Shared, load_seconds: float, weights: Weights | None = None
    ) -> None:
        """The blueprint's model is open, with `weights` or as a tokenizer."""
        self.blueprint = blueprint
        self.name = blueprint.file.name
        self._checked_file = blueprint.file
        self._shared = shared
        self._driver = shared.driver
        config, shape = shared.config, blueprint.shape
        lanes = shape.sequences - 1
        pool = Pool(0, lanes, config.block_tokens, blueprint.model.policy)
        disk = shared.disk if blueprint.lease.needs.uses_disk else None
        self.cache = KvCache(
            pool, Spiller(pool, disk, config.keep_system_prompts) if disk else None, shared.counters
        )
        # One lane is left over, so that a prefix can always be shared from cache.
        pace = Pace(shape.threads, BATCH_TOKENS, min(_MAX_RUNNING, lanes - 1))
        self.scheduler = Scheduler(
            self.cache, pace, time.monotonic, shape.sequences, config.speculate, shared.on_kv_failure
        )
        self.sampler = Sampler()
        self.lease: Lease | None = Lease(blueprint.lease.needs, has_weights=weights is not None)
        self.can_tokenize = True
        self.is_loading = False
        self._weights = weights
        self._context: Context | None = None
        self.adapters: dict[bytes, Adapter] = {}  # of its latest pool, by digest; the last used is last
        self._is_pool_trimmed = False
        self._pool_resources = contextlib.ExitStack()
        self.tokenizing: list[Rank] = []  # one for each piece of text work under way
        self.loads = int(weights is not None)
        self.opened_at = self.closed_at = self.used_at = time.monotonic()
        self.used_by = Rank.READ_AHEAD
        self.needed_at = self.used_at  # its weights, by a turn or by `wake`
        self.load_seconds = load_seconds
        self.take_back_seconds = self.close_seconds = 0.0

    # Work

    def cache_key(self, uid: int, adapter: Adapter | None = None) -> CacheKey:
        return CacheKey(uid, self.blueprint.kv_fingerprint, adapter.digest if adapter else b"")

    def submit(self, job: Job) -> None:
        self._driver.submit(self.scheduler, job)
        if job.adapter and job.adapter.digest in self.adapters:
            self.adapters[job.adapter.digest] = self.adapters.pop(job.adapter.digest)
        if not self.is_serving or self.may_need_new_pool(job):
            self._shared.demand.set()

    def may_need_new_pool(self, job: Job) -> bool:
        return job.max_length > self.pool_tokens or job.key.adapter not in self.scheduler.admission.adapters

    def cancel(self, job: Job, interrupt: bool = True) -> None:
        if job.picker:
            self.mark_needed(job.rank)
        self._driver.cancel(self.scheduler, job, interrupt)

    def set_paused(self, job: Job, paused: bool) -> None:
        job.paused = paused
        self._driver.wake()
        self._shared.demand.set()

    def follow(self, owner: Owner, uid: int, tokens: Tokens, adapter: Adapter | None = None) -> None:
        self.cache.follow(owner, self.cache_key(uid, adapter), tokens)
        self._driver.wake()

    def persist(self, owner: Owner) -> None:
        self.cache.write_back.persist(owner)
        self._driver.wake()

    @contextlib.contextmanager
    def tokenizer(self, rank: Rank) -> Iterator[None]:
        """Keeps the model open. It must be `can_tokenize`."""
        self.tokenizing.append(rank)
        try:
            yield
        finally:
            self.tokenizing.remove(rank)
            if rank is not Rank.READ_AHEAD:
                self.mark_used(rank)

    def mark_used(self, rank: Rank) -> None:
        self.used_at, self.used_by = time.monotonic(), rank

    def mark_needed(self, rank: Rank) -> None:
        self.mark_used(rank)
        self.needed_at = self.used_at

    @property
    def turn_jobs(self) -> list[Job]:
        """The jobs that someone is waiting for."""
        return [job for job in self.scheduler.jobs if job.picker and not job.paused]

    # What it holds

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def loaded_names(self) -> list[str]:
        """Its own, and its adapters'."""
        adapters = self.adapters.values() if self._context else ()
        return [self.name, *(adapter.name for adapter in adapters)] if self.has_weights else []

    @property
    def pool_tokens(self) -> int:
        return self.lease.pool_tokens if self.lease and self._context else 0

    @property
    def is_serving(self) -> bool:
        return self._context is not None and self.scheduler.mode is Mode.SERVING

    @property
    def memories(self) -> list[LendableMemory]:
        return [
            each
            for each in (self._weights and self._weights.memory, self._context and self._context.kv)
            if each
        ]

    @property
    def is_lent(self) -> bool:
        return self._weights is not None and self._weights.memory.is_lent

    @property
    def mapped_bytes(self) -> int:
        return self.blueprint.lease.needs.weights if self._weights and self._weights.is_mapped else 0

    @property
    def swap_seconds(self) -> float:
        """What it last cost to close this model and to have it back."""
        return self.load_seconds + self.close_seconds

    def least_lease(self, jobs: list[Job], reply_tokens: int = _REPLY_TOKENS) -> Lease:
        """For these jobs and their adapters. It is past the budget if the adapters do not fit together."""
        blueprint, adapter_bytes = self.blueprint, sum(each.size for each in adapters_of(jobs).values())
        longest = max((min(job.max_length, len(job.tokens) + reply_tokens) for job in jobs), default=0)
        longest += -longest % POOL_STEP
        tokens = max(longest, min(blueprint.least_pool_tokens, blueprint.most_pool_tokens(adapter_bytes)))
        tokens = min(max(tokens, POOL_STEP), blueprint.lease.pool_tokens)
        return replace(blueprint.lease, pool_tokens=tokens, adapter_bytes=adapter_bytes)

    # Opening

    async def open(
        self,
        lease: Lease,
        is_cancelled: Callable[[], bool] | None = None,
        adapters: dict[bytes, Adapter] | None = None,
    ) -> None:
        """Takes all that `lease` covers. If it raises, it is closed. Without `adapters`, it keeps its own."""
        adapters = self.adapters if adapters is None else adapters
        self.is_loading = lease.has_weights
        try:
            if self._context and (lease.pool_tokens != self.pool_tokens or adapters != self.adapters):
                await self.close_pool()
            if lease.has_weights and not await self._take_back():
                await self.close()
            started, self.lease = time.monotonic(), lease
            if is_cold := not self.can_tokenize:
                self._weights = await self._shared.loader.run(self._load, lease.has_weights, is_cancelled)
                self.loads += lease.has_weights
            if lease.pool_tokens and not self._context:
                self.adapters = adapters
                await self._open_pool(lease)
            self.can_tokenize = True
            self.opened_at = time.monotonic()
            if is_cold and lease.has_weights:
                self.load_seconds = self.opened_at - started
        except Exception:
            await self.close()
            raise
        finally:
            self.is_loading = False

    def require_same_file(self) -> None:
        """Blocks. A file whose owner or times have changed is still the same if its content is."""
        current = self._checked_file.current()
        if current is None:
            raise LlmuxdError(Code.NOT_FOUND, f"the model {self.name} was removed", parameter="model")
        if current != self._checked_file and fingerprint(current.path) != self.blueprint.fingerprint:
            message = f"the model {self.name} was replaced while this request waited for it"
            raise LlmuxdError(Code.BUSY, message, retry_after_ms=0)
        self._checked_file = current

    def _load(self, with_weights: bool, is_cancelled: Callable[[], bool] | None) -> Weights | None:
        self.require_same_file()
        if with_weights:
            return self.blueprint.load_weights(is_cancelled)
        self.blueprint.model.load(dry_run=True)
        return None

    async def _open_pool(self, lease: Lease) -> None:
        shape = replace(self.blueprint.shape, cells=lease.pool_tokens)
        loras = await self._load_adapters()
        context = await self._shared.loader.run(open_context, self.blueprint.model, shape)
        context.loras = {digest: lora.handle for digest, lora in loras.items()}
        self.scheduler.admission.adapters = {b"", *loras}
        self._is_pool_trimmed = False
        self._pool_resources.callback(context.close)
        self._pool_resources.enter_context(self.sampler.reading(context))
        self.cache.reset(lease.pool_tokens, Arena(lease.staging_slots, lease.block_bytes))
        if not self.scheduler.pace.seconds_for(1):
            await self._driver.warm_up(self.scheduler, context)
            if context.kv_tensors or not self._shared.counters.kv_alignment:
                self._shared.counters.kv_alignment = context.kv_alignment
            await self._shared.loader.run(move_to_huge_pages, buffers_of(context.kv_tensors))
        self._context, self.scheduler.mode = context, Mode.SERVING
        self._driver.attach(self.scheduler, context)

    async def _load_adapters(self) -> dict[bytes, Lora]:
        """One that cannot be loaded fails only its own turns."""
        loras = {}
        for digest, adapter in list(self.adapters.items()):
            try:
                loras[digest] = await self._shared.loader.run(adapter.load, self.blueprint)
            except LlmuxdError as error:
                del self.adapters[digest]
                for job in [job for job in self.scheduler.jobs if job.key.adapter == digest]:
                    self.scheduler.admission.dismiss(job, copy_of(error))
            else:
                self._pool_resources.callback(loras[digest].close)
        return loras

    # Idle memory

    async def lend_weights(self, trim_pool: bool = False) -> None:
        """Lets the kernel take them. With `trim_pool`, the part of the pool that was never used is freed."""
        weights, context, loader = self._weights, self._context, self._shared.loader
        trim_pool = trim_pool and context is not None and not self._is_pool_trimmed
        if weights is None or (self.is_lent and not trim_pool):
            return
        self.scheduler.mode = Mode.RESTING
        self._driver.cut_short(self.scheduler)
        async with self._driver.sparing(self.scheduler):
            # Only a step shows where the pool is, and none can run once the weights are lent.
            if context and not (context.has_found_kv or self.is_lent):
                await self._driver.warm_up(self.scheduler, context)
            if context and trim_pool:
                await loader.run(context.kv.drop_zeros)
                self._is_pool_trimmed = True
            if not self.is_lent:
                await loader.run(weights.lend)

    @property
    def pinned_kv_bytes(self) -> int:
        if self._context is None or self._context.kv.is_lent:
            return 0
        return self.cache.pool.peak_blocks * self.cache.pool.block_tokens * self.blueprint.lease.needs.token

    @property
    def trimmed_bytes(self) -> int:
        """The part of its pool that is leased, but that the kernel has yet to provide."""
        kv = self._context.kv if self._context and self._is_pool_trimmed else None
        return kv.size - kv.resident_bytes if kv and not kv.is_lent else 0

    @property
    def unfilled_bytes(self) -> int:
        """The part of its lease that is neither weights nor pool, and is only an upper bound."""
        held = self.mapped_bytes + sum(memory.size for memory in self.memories)
        return self.lease.total - held if self.lease else 0

    async def save_while_idle(self, is_cancelled: Callable[[], bool]) -> bool:
        """Writes KV to disk. False if some is left unsaved."""
        await self.lend_weights()
        is_saved = await self.spill(is_cancelled=is_cancelled)
        self.scheduler.mode = Mode.RESTING
        return is_saved

    async def lend_pool(self, is_cancelled: Callable[[], bool]) -> None:
        """Only if it can be had again from the disk."""
        context = self._context
        if context and await self.save_while_idle(is_cancelled):
            async with self._driver.sparing(self.scheduler):
                await self._shared.loader.run(context.kv.lend)

    async def _take_back(self) -> bool:
        """False if there are no weights, or those that the kernel took cannot be read again."""
        if self._weights and self.is_lent:
            started, read_before = time.monotonic(), self._weights.bytes_read_again
            try:
                await self._shared.loader.run(self._weights.take_back)
            except StartupError, OSError:
                return False
            if self._weights.bytes_read_again == read_before:
                self.take_back_seconds = time.monotonic() - started
            self.scheduler.mode = Mode.SERVING
            self._driver.wake()
        return self.has_weights

    # Closing

    async def spill(self, mode: Mode = Mode.SPILLING, is_cancelled: Callable[[], bool] | None = None) -> bool:
        """Suspends every turn and writes KV to disk. False if some could not be kept."""
        scheduler, disk = self.scheduler, self.cache.disk
        if not self._context:
            return True
        scheduler.mode = mode
        for lane in self.cache.pool.lanes:
            lane.unsaved = None  # the disk may have refused or dropped some since they were listed
        self._driver.cut_short(scheduler)
        self._driver.wake()
        deadline = time.monotonic() + _SPILL_SECONDS
        while scheduler.mode is mode or self._driver.runs(scheduler) or self.cache.write_back.is_writing:
            if time.monotonic() > deadline or self._driver.stalled or (disk and disk.stalled):
                return False
            if is_cancelled and is_cancelled():
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return disk is not None and disk.state == "on"

    async def close_pool(self) -> None:
        started = time.monotonic()
        computed = sum(job.computed for job in self.turn_jobs)
        is_saved = await self.spill()
        async with self._driver.sparing(self.scheduler):
            self._driver.detach(self.scheduler)
        self.scheduler.suspend_all()
        if self._context:
            self.closed_at = time.monotonic()
            for adapter in self.adapters.values():
                adapter.unloaded_at = self.closed_at
            recomputing = 0.0 if is_saved else self.scheduler.pace.seconds_to_read(computed)
            self.close_seconds = self.closed_at - started + recomputing
        self._context = None
        self.cache.reset(0, Arena(0, 0))
        await self._shared.loader.run(self._pool_resources.close)
        return_free_pages()
        self.lease = self.lease and self.lease.with_pool(0)

    async def close(self) -> None:
        if self.lease is None:
            return
        await self.close_pool()
        self.can_tokenize = False
        while self.tokenizing:
            await asyncio.sleep(_POLL_SECONDS)
        # The work of a turn that was aborted may still be on its thread.
        await self._shared.text_workers.drain()
        if self._weights:
            self._weights.close()
        self._weights = None
        self.blueprint.vocabulary.clear_caches()
        await self._shared.loader.run(self._free)
        self.lease = None

    def _free(self) -> None:
        self.blueprint.model.close()
        gc.collect()
        return_free_pages()

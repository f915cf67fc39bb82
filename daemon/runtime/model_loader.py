"""Gives models the memory that requests are waiting for, at the cost of the least needed others."""

import errno
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmuxd.board.headroom import Headroom
from llmuxd.daemon.common.errors import StartupError, as_error, copy_of
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.memory.leases import Division, Holding
from llmuxd.daemon.memory.lending import LendableMemory
from llmuxd.daemon.memory.plan import DoesNotFitError, Lease, MemoryPlan
from llmuxd.daemon.runtime.adapters import Adapter
from llmuxd.daemon.runtime.engine.model import LoadCancelledError
from llmuxd.daemon.runtime.kv.store import KvStore
from llmuxd.daemon.runtime.loading import Blueprint, rehearsal_lease, rehearse
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models, Need, Waiter, too_little_memory
from llmuxd.daemon.runtime.pool_choice import adapters_yield_at, choose_pool
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.daemon.runtime.swapping import LONGEST_STAY, Demand, Resident, yields_at
from llmuxd.daemon.runtime.trial_load import require_survivable
from llmuxd.daemon.storage.model_file import NOT_WHOLE, ModelFile, is_whole, read_header
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import MIB

# A load leaves this much more spare than would make the daemon give memory back.
LOAD_MARGIN = 8 * MIB
_MEMORY_WAIT_SECONDS = 10.0
# After `sleep`, suspended turns leave the app this long to take the memory that it asked for.
_RESUME_SECONDS = 3.0


@dataclass
class Shortfall:
    """The requests that wait for one model, or for its tokenizer alone."""

    file: ModelFile
    runtime: ModelRuntime | None
    waiters: list[Waiter]
    jobs: list[Job]
    demand: Demand

    @property
    def needs_weights(self) -> bool:
        return bool(self.jobs) or any(waiter.need is not Need.TOKENIZER for waiter in self.waiters)


class ModelLoader:
    def __init__(
        self, models: Models, shared: Shared, kv_store: KvStore, headroom: Headroom, events: EventLog
    ) -> None:
        self._models = models
        self._shared = shared
        self._kv_store = kv_store
        self._headroom = headroom
        self._events = events
        self._vocab_sizes: dict[ModelFile, int] = {}  # of those that wait for their rehearsal
        self._short_since: dict[ModelFile, float] = {}
        self._flooded_since: dict[ModelFile, float] = {}

    def spare_bytes(self) -> int:
        """What the board has to spare, beyond all that the models hold."""
        memories = self._memories()
        return self._headroom.spare_bytes(
            lent=sum(memory.size for memory in memories if memory.is_lent),
            taken_back=sum(memory.size for memory in memories if memory.was_lent and not memory.is_lent),
            mapped=sum(runtime.mapped_bytes for runtime in self._models.resident),
        )

    def _room_for_leases(self, shortfall: Shortfall) -> int:
        """What all leases may add up to, within the budget and what the board has."""
        plan, resident = self._models.plan, self._models.resident
        spare = self.spare_bytes() - LOAD_MARGIN - sum(runtime.trimmed_bytes for runtime in resident)
        # Closing a model frees less than its lease. Once that was too little, count only what is certain.
        others = [other for other in resident if other is not shortfall.runtime]
        spare -= sum(other.unfilled_bytes for other in others)
        if shortfall.file not in self._short_since:
            spare += sum(other.blueprint.lease.needs.vocabulary for other in others)
        return sum(lease.total for lease in plan.leases) + min(plan.room, spare)

    def _memories(self) -> list[LendableMemory]:
        return [memory for runtime in self._models.resident for memory in runtime.memories]

    def shortfalls(self) -> list[Shortfall]:
        """Most urgent first. It also releases the waiters that have what they need."""
        models = self._models
        found: list[Shortfall] = []
        waiters = [waiter for waiter in models.waiters if not waiter.met.done()]
        files = {each.file for each in waiters} | {each.blueprint.file for each in models.runtimes}
        for file in files:
            runtime = models.of_file(file)
            unmet = [each for each in waiters if each.file == file and not _release(each, runtime)]
            jobs = _unserved_jobs(runtime) if runtime else []
            turns = [each for each in unmet if each.need is not Need.TOKENIZER]
            # Apart, since a tokenizer can be had where weights cannot.
            found += self._shortfall(file, [each for each in unmet if each not in turns], [])
            if self._may_wake([*(each.since for each in turns), *(job.arrived for job in jobs)]):
                found += self._shortfall(file, turns, jobs)
        wanted = {shortfall.file for shortfall in found}
        self._vocab_sizes = {file: size for file, size in self._vocab_sizes.items() if file in wanted}
        self._short_since = {file: since for file, since in self._short_since.items() if file in wanted}
        self._flooded_since = {file: since for file, since in self._flooded_since.items() if file in files}
        # Weights bring their tokenizer with them.
        return sorted(found, key=lambda shortfall: (not shortfall.needs_weights, shortfall.demand))

    def _shortfall(self, file: ModelFile, waiters: list[Waiter], jobs: list[Job]) -> Iterator[Shortfall]:
        runtime = self._models.of_file(file)
        if demand := self._demand(file, runtime, jobs, [(each.rank, each.since) for each in waiters]):
            since = max(demand.since, runtime.closed_at) if runtime else demand.since
            yield Shortfall(file, runtime, waiters, jobs, Demand(demand.rank, since))

    @property
    def is_short(self) -> bool:
        """Whether a request waits for memory that the board does not have."""
        return bool(self._short_since)

    def _may_wake(self, arrivals: list[float]) -> bool:
        asked_at = self._models.sleep_asked_at
        if self._models.holders:
            return False
        if any(arrived > asked_at for arrived in arrivals):
            return True
        slept_at = max(runtime.closed_at for runtime in self._models.runtimes)
        return time.monotonic() > max(asked_at, slept_at) + _RESUME_SECONDS or any(
            runtime.has_weights for runtime in self._models.runtimes
        )

    def _demand(
        self,
        file: ModelFile,
        runtime: ModelRuntime | None,
        jobs: list[Job],
        others: Sequence[tuple[Rank, float]],
    ) -> Demand | None:
        entries = [*others, *((job.rank, job.arrived) for job in jobs)]
        if not entries:
            return None
        rank, now = min(entries)[0], time.monotonic()
        urgent = Counter(job.client for job in jobs if job.rank is Rank.INTERACTIVE and job.after is None)
        # As within one model, a lasting backlog is not `interactive`, whatever it calls itself.
        if runtime and urgent and min(urgent.values()) > 1:
            if now - self._flooded_since.setdefault(file, now) > LONGEST_STAY * runtime.swap_seconds:
                rank = Rank.NORMAL
        else:
            self._flooded_since.pop(file, None)
        return Demand(rank, min(since for _, since in entries))

    async def serve(self, shortfall: Shortfall) -> bool:
        """False if it must go on waiting."""
        try:
            return await self._serve(shortfall)
        except LoadCancelledError:
            return True
        except Exception as error:
            refusal = _refusal(shortfall.file, error)
        self._events.add("model refused", True, model=shortfall.file.name, code=refusal.code)
        if shortfall.runtime is None:
            self._models.remember_refusal(shortfall.file, refusal)
        _fail(shortfall, refusal)
        return True

    async def _serve(self, shortfall: Shortfall) -> bool:
        runtime = shortfall.runtime
        if runtime and runtime.lease and runtime.pool_tokens and runtime.is_lent and self.spare_bytes() >= 0:
            await runtime.open(runtime.lease)
            return True
        if shortfall.demand.rank in (Rank.READ_AHEAD, Rank.INTERACTIVE_READ_AHEAD):
            return False
        room = self._room_for_leases(shortfall)
        least = await self._least_lease(shortfall, self._models.plan.with_leases())
        adapters: dict[bytes, Adapter] = {}
        if runtime and least.pool_tokens:
            taken = sum(
                other.lease.total for other in self._models.resident if other.lease and other is not runtime
            )
            least, adapters = choose_pool(runtime, shortfall.jobs, room, room - taken)
        if least.total > room:
            self._wait_for_memory(shortfall, least.total, room)
            return False
        if runtime and time.monotonic() < adapters_yield_at(runtime, adapters, shortfall.demand):
            return False
        most_tokens = runtime.blueprint.lease.pool_tokens if runtime and least.pool_tokens else 0
        holdings = self._holdings(but=runtime)
        division = Division(room, least, most_tokens, holdings)
        is_cramped = least.total + sum(holding.least.total for holding in holdings.values()) > room
        if not self._may_displace(shortfall, division, is_cramped):
            return False
        if runtime and not runtime.has_weights:
            await self._shared.loader.run(runtime.require_same_file)  # before anyone makes way for it
        for other in division.unloaded:
            await other.close()
            self._events.add("model unloaded", model=other.name, reason="swap")
        for other in division.shrunk:
            await other.close_pool()
        if division.unloaded or division.shrunk:
            # Making way can take a board seconds, in which others may have asked for the memory or taken it.
            return bool(self._models.sleepers) or await self._serve(shortfall)
        if shortfall.needs_weights:
            self._short_since.pop(shortfall.file, None)
        await self._open(shortfall, division.lease, adapters)
        return True

    async def _least_lease(self, shortfall: Shortfall, base: MemoryPlan) -> Lease:
        file, runtime = shortfall.file, shortfall.runtime
        if runtime and shortfall.needs_weights:
            return runtime.least_lease([])
        if runtime:
            return Lease(runtime.blueprint.lease.needs, has_weights=False)
        if file not in self._vocab_sizes:
            header = await self._shared.loader.run(read_header, file.path)
            if header.kind == "adapter":
                raise StartupError(f"{file.path} is not a model, but an adapter")
            if (size := max(file.size, rehearsal_lease(header.vocab_size).total)) > base.room:
                raise DoesNotFitError(
                    f"the model does not fit in {base.budget // MIB} MiB: it takes at least "
                    f"{size // MIB} MiB, and the daemon {base.total // MIB} MiB"
                )
            # Its rehearsal may cost another model its place, even the one that this file replaces.
            if not await self._shared.loader.run(is_whole, file.path):
                raise StartupError(f"{file.path} {NOT_WHOLE}")
            self._vocab_sizes[file] = header.vocab_size
        return rehearsal_lease(self._vocab_sizes[file])

    def _holdings(self, but: ModelRuntime | None) -> dict[ModelRuntime, Holding]:
        def need(runtime: ModelRuntime) -> tuple[Rank, float]:
            return min((job.rank for job in runtime.turn_jobs), default=Rank.READ_AHEAD), -runtime.used_at

        return {
            other: Holding(
                other.lease, other.least_lease(other.turn_jobs) if other.has_weights else other.lease
            )
            for other in sorted(self._models.runtimes, key=need)
            if other.lease and other is not but
        }

    def _may_displace(self, shortfall: Shortfall, division: Division[ModelRuntime], is_cramped: bool) -> bool:
        now, rival = time.monotonic(), shortfall.runtime
        for other in (*division.unloaded, *division.shrunk):
            texts = [(rank, now) for rank in other.tokenizing if rank is not Rank.READ_AHEAD]
            work = self._demand(other.blueprint.file, other, other.turn_jobs, texts)
            if other in division.unloaded:
                seconds = other.swap_seconds + (rival.swap_seconds if rival else 0.0)
            elif work and (is_cramped or work.rank is Rank.INTERACTIVE < shortfall.demand.rank):
                seconds = other.close_seconds
            else:
                continue  # it will soon be back, with a smaller pool
            resident = Resident(other.opened_at, other.used_at, other.used_by, work)
            if now < yields_at(resident, shortfall.demand, seconds):
                return False
        return True

    async def _open(self, shortfall: Shortfall, lease: Lease, adapters: dict[bytes, Adapter]) -> None:
        runtime = shortfall.runtime or await self._rehearse(shortfall.file)
        loads = runtime.loads
        self._models.keep(runtime)
        if shortfall.runtime:
            await runtime.open(lease, lambda: bool(self._models.sleepers), adapters)
        (runtime.mark_needed if lease.has_weights else runtime.mark_used)(shortfall.demand.rank)
        self._models.note_plan()
        if runtime.loads > loads:
            self._events.add("model loaded", model=runtime.name, ms=round(runtime.load_seconds * 1000))

    async def _rehearse(self, file: ModelFile) -> ModelRuntime:
        config, base = self._shared.config, self._models.plan.with_leases()
        if file.name != self._models.default.name:
            config = replace(config, chat_template=None)

        memories = self._memories()

        def work() -> Blueprint:
            require_survivable(file.path, memories)
            blueprint = rehearse(file, config, base)
            self._kv_store.add_model(file, blueprint.kv_fingerprint)
            return blueprint

        started = time.monotonic()
        return ModelRuntime(await self._shared.loader.run(work), self._shared, time.monotonic() - started)

    def _wait_for_memory(self, shortfall: Shortfall, needed: int, room: int) -> None:
        """A turn that has begun waits for as long as its model is away, but not so for a larger pool."""
        now = time.monotonic()
        if now - self._short_since.setdefault(shortfall.file, now) < _MEMORY_WAIT_SECONDS:
            return
        too_old = now - _MEMORY_WAIT_SECONDS
        waiters = [waiter for waiter in shortfall.waiters if waiter.since < too_old]
        name, runtime = shortfall.file.name, shortfall.runtime
        pool = runtime.pool_tokens if runtime and runtime.is_serving else 0
        jobs = [job for job in shortfall.jobs if job.arrived < too_old and (pool or not job.moved_at)]
        what = f"{name} with more than {pool} tokens of context" if pool else name
        error = too_little_memory(what, needed, room, int(_MEMORY_WAIT_SECONDS * 1000))
        if waiters or jobs:
            self._shared.on_kv_failure("the board has too little memory to load a model", 0)
            _fail(replace(shortfall, waiters=waiters, jobs=jobs), error)


def _release(waiter: Waiter, runtime: ModelRuntime | None) -> bool:
    is_met = runtime is not None and (
        runtime.is_serving if waiter.need is Need.WEIGHTS else runtime.can_tokenize
    )
    if runtime and is_met:
        waiter.met.set_result(runtime)
    return is_met


def _unserved_jobs(runtime: ModelRuntime) -> list[Job]:
    if runtime.is_serving:
        return list(filter(runtime.scheduler.admission.needs_new_pool, runtime.turn_jobs))
    return [job for job in runtime.scheduler.jobs if not job.paused]


def _fail(shortfall: Shortfall, error: LlmuxdError) -> None:
    for waiter in shortfall.waiters:
        if not waiter.met.done():
            waiter.met.set_exception(copy_of(error))
    for job in shortfall.jobs:
        if shortfall.runtime and job.ended_at is None and job.lane is None:
            shortfall.runtime.scheduler.admission.dismiss(job, copy_of(error))


def _refusal(file: ModelFile, error: Exception) -> LlmuxdError:
    if not isinstance(error, StartupError | OSError):
        return copy_of(as_error(error))
    is_memory = isinstance(error, DoesNotFitError) or getattr(error, "errno", None) == errno.ENOMEM
    code = Code.OUT_OF_MEMORY if is_memory else Code.INVALID_REQUEST
    reason = str(error)
    if isinstance(error, PermissionError):
        reason = f"cannot read the model {file.path}: {error.strerror}"
    reason = reason.replace(str(file.path), file.name).encode(errors="replace").decode()
    return LlmuxdError(code, reason if file.name in reason else f"{file.name}: {reason}", parameter="model")

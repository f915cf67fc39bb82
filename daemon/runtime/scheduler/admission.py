"""Which jobs hold a lane. Each is admitted by its cost in blocks, and suspended for its betters."""

import itertools
from collections import Counter
from collections.abc import Callable

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import common_prefix
from llmuxd.daemon.runtime.kv.cache import MAX_FRAGMENTATION, KvCache
from llmuxd.daemon.runtime.kv.owners import REUSED
from llmuxd.daemon.runtime.kv.pool import Block
from llmuxd.daemon.runtime.scheduler.block_allocator import BlockAllocator
from llmuxd.daemon.runtime.scheduler.flood import FloodGuard
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.lookup import MAX_GUESSES
from llmuxd.daemon.runtime.scheduler.pace import Pace, step_cost
from llmuxd.daemon.runtime.scheduler.wait_queue import WaitQueue

# Most replies are short, so a turn is promised this much growth at a time rather than all of `max_tokens`.
_GROWTH_TOKENS = 64
_LONG_TOKENS = 256
# Waiting for another job to compute a common prefix pays only above this many tokens.
_WORTH_SHARING = 16


class Admission:
    def __init__(
        self, cache: KvCache, allocator: BlockAllocator, pace: Pace, clock: Callable[[], float]
    ) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._allocator = allocator
        self._pace = pace
        self._clock = clock
        self.waiting = WaitQueue()
        self.running: list[Job] = []
        self.defer_long_background = False
        self.adapters = {b""}  # the digests of those that are loaded
        self._flood_guard = FloodGuard(pace)
        self._next_promoted: Job | None = None
        self._passed_over = 0.0  # the cost of the steps that have gone before it

    @property
    def urgent(self) -> bool:
        """Whether an interactive turn awaits its first text or a lane. Lower work stands still meanwhile.

        One that awaits a new pool does not count: the board may never have the memory.
        """
        return not all(map(self.needs_new_pool, self.waiting.ready(Rank.INTERACTIVE))) or any(
            job.rank is Rank.INTERACTIVE and not (job.streaming or job.paused) for job in self.running
        )

    def record(self, served: list[Job], cost: float) -> None:
        self._flood_guard.record(served, cost, itertools.chain(self.running, self.waiting))
        if Rank.INTERACTIVE < served[0].rank < Rank.BACKGROUND:
            self._passed_over += cost

    def update(self) -> None:
        promises_grew = False
        for job in self.running:
            assert job.lane
            if self._blocks_for(job, MAX_GUESSES) > job.lane.promised:
                job.lane.promised = self._blocks_for(job, _GROWTH_TOKENS)
                promises_grew = True
        if self.waiting:
            self._flood_guard.demote(self.waiting, self.running)
            self._promote()
            while self._admit_next():
                pass
        elif not promises_grew and len(self.running) <= self._pace.max_running:
            return
        while self._pool.unpromised_blocks < 0 or len(self.running) > self._pace.max_running:
            self.suspend(max(self.running, key=_expendability))

    def _blocks_for(self, job: Job, growth: int) -> int:
        return self._pool.blocks_for(min(job.max_length, len(job.tokens) + growth))

    def needs_new_pool(self, job: Job) -> bool:
        """A larger one, or one with its adapter."""
        is_too_long = self._blocks_for(job, _GROWTH_TOKENS) > self._pool.total_blocks
        return is_too_long or job.key.adapter not in self.adapters

    def dismiss(self, job: Job, outcome: str | Exception) -> None:
        """Ends a waiting job."""
        job.ended_at = self._clock()
        self.leave(job)
        job.listener.on_end(outcome)

    def _admit_next(self) -> bool:
        """Admits or ends the best waiting job that can start. False if there is none."""
        held = Counter(job.client for job in self.running)
        live = [job for job in self.running if not job.paused]
        urgent = self.urgent
        ranks = [Rank.INTERACTIVE] if urgent else Rank
        for job in (job for rank in ranks for job in self.waiting.candidates(rank, held)):
            betters = [other for other in live if other.rank <= job.rank]
            if job.picker is None and betters:
                continue
            if job.picker and self.needs_new_pool(job):
                continue  # until its runtime has one
            source, resident = self._pool.match(job.key, job.tokens, job.reusable)
            if self.needs_new_pool(job) or (
                job.top_up and len(job.tokens) - resident > self._pool.block_tokens
            ):
                self.dismiss(job, "stop")
                return True
            if any(self._leads(other, job, resident) for other in betters):
                continue
            is_long = len(job.tokens) - resident > _LONG_TOKENS
            if is_long and live and self.defer_long_background and job.rank is Rank.BACKGROUND:
                continue
            # From here on the job holds up the rest until it fits, so short turns cannot starve a long one.
            if not urgent:
                self._cache.defragment()
            is_fragmented = self._pool.fragmentation > MAX_FRAGMENTATION
            if is_long and is_fragmented and betters and job.rank is not Rank.INTERACTIVE:
                return False
            shared = source.blocks[: resident // self._pool.block_tokens] if source else []
            return self._make_way(job, shared) and self._admit(job)
        return False

    def _promote(self) -> None:
        """Lets one background turn at a time wait among the normal ones, once it has earned its share.

        Otherwise one that does not fit beside them would never run, or be suspended and recomputed for ever.
        """
        job = self._next_promoted
        if job is None or job.paused:
            self._next_promoted = next(self.waiting.candidates(Rank.BACKGROUND, {}), None)
            self._passed_over = 0.0
        elif job.rank is Rank.BACKGROUND and job.lane is None:
            cost = step_cost(len(job.tokens)) + _GROWTH_TOKENS * step_cost(1)
            if self._passed_over >= cost * self._pace.divisor(job.rank):
                for each in [each for each in self.waiting if job in (each, each.after)]:
                    each.order = -1
                    self.waiting.move(each, Rank.NORMAL, next_up=True)

    def _leads(self, leader: Job, follower: Job, resident: int) -> bool:
        """Whether `leader` is about to compute a stretch that `follower` also needs."""
        if leader.key != follower.key or not self._pool.policy.is_paged:
            return False
        shared = min(common_prefix(leader.tokens, follower.tokens), follower.reusable)
        return shared >= max(resident, leader.computed) + _WORTH_SHARING

    def _make_way(self, job: Job, shared: list[Block]) -> bool:
        def fits() -> bool:
            needed = self._blocks_for(job, _GROWTH_TOKENS) - sum(
                block.active_references > 0 for block in shared
            )
            return len(self.running) < self._pace.max_running and needed <= self._pool.unpromised_blocks

        while not fits():
            held = Counter(other.client for other in self.running if other.rank == job.rank)
            victims = [
                other
                for other in self.running
                if other.paused
                or other.rank > job.rank
                or (other.rank == job.rank and held[other.client] > held[job.client] + 1)
            ]
            if not victims:
                return False
            self.suspend(max(victims, key=_expendability))
        return True

    def _admit(self, job: Job) -> bool:
        # A lower job with the same unread prefix steps back, and shares it once this one has read it.
        for other in self.running[:]:
            if other.rank > job.rank and self._leads(other, job, 0):
                self.suspend(other)
        if not self._allocator.acquire(job):
            return False
        assert job.lane
        job.lane.promised = self._blocks_for(job, _GROWTH_TOKENS)
        if job.stored:
            # Lower jobs' reads would go before its own, and hold the staging slots.
            for other in [other for other in self.running if other.restore and other.rank > job.rank]:
                self.suspend(other)
        if job.owner is None and not job.has_picked:
            size = self._pool.block_tokens
            self._cache.claim(job.lane, REUSED, job.computed // size * size)
        job.moved_at = self._clock()
        self.waiting.remove(job)
        self.waiting.rotate(job)
        self.running.append(job)
        job.listener.on_admitted()
        if not job.stored or job.stored[0].span.start > job.computed:
            job.listener.on_restored()
        return True

    def suspend(self, job: Job) -> None:
        assert job.lane
        self._cache.claim(job.lane, job.owner or REUSED, job.computed)
        self.requeue(job)
        self._cache.counters.suspensions += job.picker is not None

    def requeue(self, job: Job) -> None:
        """Takes a job's lane. It goes on before others begin, who would evict what it has computed."""
        self.leave(job)
        self.waiting.add(job, next_up=True)

    def leave(self, job: Job) -> None:
        """The one way out of the running or the waiting list."""
        if job is self._next_promoted and job.ended_at is not None:
            self._next_promoted = None
        if job.lane is None:
            self.waiting.remove(job)
            return
        if job.restore:
            job.restore.abandon()
        if job.scratch:
            self._cache.discard(job.lane)
        else:
            self._cache.release(job.lane, bonus=4 * (Rank.BACKGROUND - min(job.rank, Rank.BACKGROUND)))
        job.lane = job.restore = job.blocked_since = None
        job.stored = []
        self.running.remove(job)
        self.waiting.rotate(job)


def _expendability(job: Job) -> tuple[bool, Rank, int]:
    return job.paused, job.rank, job.order

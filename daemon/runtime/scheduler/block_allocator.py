"""Gives jobs their blocks, and weighs each wait for the disk against the cost of recomputing."""

import functools
from collections.abc import Callable

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.timings import Timing
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.kv.pool import Lane
from llmuxd.daemon.runtime.kv.restore import Restore
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.pace import Pace

OnFailure = Callable[[str, int], None]  # why KV was lost or refused, and how many blocks

# However fast the engine, a block is worth this wait: less is lost in the jitter of a busy machine.
_LEAST_BLOCK_SECONDS = 0.1
_LEAST_RESTORE_SECONDS = 1.0
# Under a CPU quota the whole daemon is paused, and a read or a write sits out a few such pauses.
_HAND_OVERS = 5
# A job that nobody is watching sits out a pause of this many blocks' worth.
_PAUSE_BLOCKS = 10
# For the sake of less urgent KV, an interactive turn takes at most this much longer over a block.
_COURTESY_SHARE = 0.1


class BlockAllocator:
    def __init__(self, cache: KvCache, pace: Pace, clock: Callable[[], float], on_failure: OnFailure) -> None:
        self._cache = cache
        self._pace = pace
        self._clock = clock
        self._counters = cache.counters
        self.hand_over = Timing()  # to the engine's thread and back
        self._on_failure = on_failure

    def report_failure(self, reason: str, blocks: int) -> None:
        self._counters.allocation_failures += 1
        self._on_failure(reason, blocks)

    @property
    def block_worth(self) -> float:
        """The seconds that it is worth waiting, to avoid computing a block."""
        jitter = max(_LEAST_BLOCK_SECONDS, _HAND_OVERS * self.hand_over.percentiles()["p95_ms"] / 1000)
        return max(jitter, self._pace.seconds_to_read(self._cache.pool.block_tokens))

    def acquire(self, job: Job) -> bool:
        started, dropped = self._clock(), self._cache.dropped_blocks
        found = self._cache.acquire(
            job.key,
            job.payer,
            job.tokens,
            job.reusable,
            job.owner,
            functools.partial(self._may_wait, job),
            shares_only=job.scratch or self._cache.pool.policy.snapshot_at(job.history_length) > 0,
            restores=self._reading_pays(),
        )
        if found:
            job.lane, job.stored = found
        return self._end(job, bool(found), started, dropped)

    def grow(self, job: Job, length: int) -> bool:
        assert job.lane
        if self._cache.pool.blocks_for(length) <= len(job.lane.blocks):
            return True
        started, dropped = self._clock(), self._cache.dropped_blocks
        granted = self._cache.grow(job.lane, length, functools.partial(self._may_wait, job))
        return self._end(job, granted, started, dropped)

    def _may_wait(self, job: Job, victim: Lane) -> bool:
        """Whether to wait for the write under way, rather than drop a block of `victim` unsaved.

        Patience runs from the start of that write, so one that hangs is waited for once, not by each job.
        """
        assert self._cache.disk
        writes = self._cache.disk.writes
        if job.rank is Rank.INTERACTIVE and not victim.payer.interactive:
            courtesy = _COURTESY_SHARE * self._pace.seconds_to_read(self._cache.pool.block_tokens)
            return writes.block_seconds > 0 and max(writes.block_seconds, writes.waited) < courtesy
        blocks = 1 if job.rank is Rank.INTERACTIVE or job.streaming else _PAUSE_BLOCKS
        return writes.block_seconds <= self.block_worth and writes.waited < blocks * self.block_worth

    def _end(self, job: Job, granted: bool, started: float, dropped_before: int) -> bool:
        started = started if job.blocked_since is None else job.blocked_since
        job.blocked_since = None if granted else started
        if granted:
            timing = self._counters.decode_allocation if job.streaming else self._counters.prompt_allocation
            timing.record(self._clock() - started)
        if dropped := self._cache.dropped_blocks - dropped_before:
            self.report_failure("KV was evicted unsaved, rather than wait for the disk", dropped)
        return granted

    def _reading_pays(self) -> bool:
        disk = self._cache.disk
        return disk is not None and not disk.reads.given_up and disk.reads.block_seconds <= self.block_worth

    def keeps_restoring(self, restore: Restore) -> bool:
        """False once the disk has taken as long over one block as the engine would over all that are left."""
        disk, queue = self._cache.disk, restore.awaited
        assert disk
        if queue.waited > max(
            _LEAST_RESTORE_SECONDS, self.block_worth, self._pace.seconds_to_read(restore.tokens_left)
        ):
            queue.given_up = True
            return False
        return not (queue is disk.writes and queue.given_up) and disk.reads.block_seconds <= self.block_worth

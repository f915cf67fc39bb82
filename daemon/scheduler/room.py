"""Gives jobs their blocks, waiting a bounded time for the disk, and times each allocation."""

from collections.abc import Callable

from llmuxd.daemon.kv.cache import KvCache
from llmuxd.daemon.observe.timings import Timing
from llmuxd.daemon.scheduler.job import Job, Rank

# How long eviction may wait for a write before it drops the KV unsaved.
_URGENT_PATIENCE_SECONDS = 0.05
_PATIENCE_SECONDS = 1.0


class Room:
    def __init__(self, cache: KvCache, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._clock = clock
        self.prompt_allocation = Timing()
        self.decode_allocation = Timing()
        self.failures = 0
        self.on_failure: Callable[[str, int], None] = lambda reason, blocks: None

    def acquire(self, job: Job) -> bool:
        patient, started = self._begin(job)
        found = self._cache.acquire(job.uid, job.tokens, job.reusable, job.owner, patient)
        if found:
            job.lane, job.restore = found
        return self._end(job, bool(found), patient, started, 1)

    def grow(self, job: Job, length: int) -> bool:
        assert job.lane
        blocks = self._cache.pool.blocks_for(length) - len(job.lane.blocks)
        if blocks <= 0:
            return True
        patient, started = self._begin(job)
        return self._end(job, self._cache.grow(job.lane, length, patient), patient, started, blocks)

    def excuse(self, jobs: list[Job], seconds: float) -> None:
        for job in jobs:
            if job.blocked_since is not None:
                job.blocked_since += seconds

    def _begin(self, job: Job) -> tuple[bool, float]:
        now = self._clock()
        if job.blocked_since is None:
            return True, now
        urgent = job.rank is Rank.INTERACTIVE or job.streaming
        patience = _URGENT_PATIENCE_SECONDS if urgent else _PATIENCE_SECONDS
        return now - job.blocked_since < patience, job.blocked_since

    def _end(self, job: Job, granted: bool, patient: bool, started: float, blocks: int) -> bool:
        job.blocked_since = None if granted else started
        if granted:
            (self.decode_allocation if job.streaming else self.prompt_allocation).record(
                self._clock() - started
            )
        if not patient:
            self.failures += 1
            self.on_failure("the disk was too slow, so KV was evicted unsaved", blocks)
        return granted

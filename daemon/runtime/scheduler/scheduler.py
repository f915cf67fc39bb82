"""Plans steps and applies their results. It does no I/O and reads only the clock that it is given.

`submit` and `cancel` may be called at any time. Cells change only in `plan` and `apply`, which alternate, so
the ledger never changes under a running step.
"""

import itertools
from collections.abc import Callable
from enum import Enum, auto

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import Tokens, common_prefix
from llmuxd.daemon.runtime.engine.step import Feed, Outcome, Pick, Step, StepResult
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.kv.owners import SYSTEM
from llmuxd.daemon.runtime.scheduler.admission import Admission
from llmuxd.daemon.runtime.scheduler.batcher import Batch, Batcher
from llmuxd.daemon.runtime.scheduler.block_allocator import BlockAllocator, OnFailure
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.pace import Pace, step_cost
from llmuxd.protocol.errors import Code, LlmuxdError

_MIN_CHUNK_CAP = 4
_DURABLE_DELAY_TOKENS = 256  # of replies, for which writing may be put off


class Mode(Enum):
    SERVING = auto()
    RESTING = auto()  # jobs wait for the weights, and only KV is moved
    SPILLING = auto()  # turns are suspended, and all claimed KV goes to disk
    SPILLING_DURABLE = auto()  # the same, for only what outlives the daemon
    SPILLED = auto()


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        pace: Pace,
        clock: Callable[[], float],
        max_rows: int,
        speculate: bool,
        on_failure: OnFailure,
    ) -> None:
        self.cache = cache
        self.pace = pace
        self._pool = cache.pool
        self._policy = cache.pool.policy
        self._clock = clock
        self.mode = Mode.SERVING
        self.allocator = BlockAllocator(cache, pace, clock, on_failure)
        self.admission = Admission(cache, self.allocator, pace, clock)
        self._batcher = Batcher(self.allocator, pace, max_rows, cache.pool.policy, speculate)
        self._orders = itertools.count()
        self._cancelled: list[Job] = []
        self._batch: Batch = []
        self._replying_since: float | None = None
        self._planned_at = 0.0
        self._adapter = b""
        self.counters = cache.counters

    def submit(self, job: Job) -> bool:
        """Queues a job. True if the running step should be interrupted for it."""
        job.order = next(self._orders)
        self.admission.waiting.add(job)
        if job.system_length:
            self.cache.note_system_prompt(job.key, job.tokens[: job.system_length], job.owner)
        self._batcher.tag(job)
        return self.yields_to(job.rank) and not all(self._reads_for(job, *entry) for entry in self._batch)

    def yields_to(self, rank: Rank) -> bool:
        """Whether the running step can be interrupted, and holds only work below this priority."""
        return self._policy.can_undo and all(
            other.rank > rank or other.ended_at is not None for other, _ in self._batch
        )

    @property
    def jobs(self) -> list[Job]:
        jobs = itertools.chain(self.admission.running, self.admission.waiting)
        return [job for job in jobs if job.ended_at is None]

    @staticmethod
    def _reads_for(job: Job, current: Job, feed: Feed) -> bool:
        end = feed.start + len(feed.tokens)
        return current.key == job.key and common_prefix(current.tokens, job.tokens) >= end

    def cancel(self, job: Job) -> bool:
        """Ends a job without a word to its listener. True if the running step is not worth finishing."""
        if job.ended_at is not None:
            return False
        job.ended_at = self._clock()
        if job.lane is None:
            self.admission.leave(job)
            return False
        self._cancelled.append(job)
        useful = sum(len(feed.tokens) for other, feed in self._batch if other.ended_at is None)
        wasted = sum(len(feed.tokens) for other, feed in self._batch if other.ended_at is not None)
        # A step of several recurrent sequences also moves idle ones' states, and half a move corrupts them.
        return wasted > useful and (self._policy.can_undo or len(self._batch) == 1)

    @property
    def waits_for_disk(self) -> bool:
        """Whether a job's patience with the disk is running out, so `plan` must be called again in time."""
        jobs = itertools.chain(self.admission.running, self.admission.waiting)
        return any(job.restore or (job.blocked_since is not None and not job.paused) for job in jobs)

    def seconds_until_room(self) -> float:
        """An estimate of when the first running turn will end."""
        running = [job for job in self.admission.running if job.picker]
        prompts = sum(job.pending for job in running)
        steps = min((job.max_length - len(job.tokens) for job in running), default=0)
        return self.pace.seconds_for(prompts) + steps * self.pace.seconds_for(len(running))

    @property
    def has_interactive(self) -> bool:
        """Whether an interactive turn wants the engine."""
        return any(job.rank is Rank.INTERACTIVE and not job.paused for job in self.jobs)

    @property
    def runs_interactive(self) -> bool:
        """Whether the step that was last planned is for one."""
        return self._batch[0][0].rank is Rank.INTERACTIVE if self._batch else self.has_interactive

    def plan(self, shared: bool = False, interactive_only: bool = False) -> Step | None:
        """While the engine is `shared` with another model's work, steps are kept short."""
        while self._cancelled:
            self._leave(self._cancelled.pop())
        self.cache.tidy()
        reads_urgently = False
        if self.mode is Mode.SERVING:
            reads_urgently = self._fill(shared, interactive_only)
        elif self.mode is Mode.RESTING:
            self._write_ahead()
        elif self.mode is not Mode.SPILLED:
            self._spill()
        if not (self._batch or self._pool.ops):
            return None
        ops, self._pool.ops = self._pool.ops, []
        self._planned_at = self._clock()
        threads = self.pace.full_threads if reads_urgently else self.pace.threads
        adapter = self._batch[0][0].key.adapter if self._batch else b""
        return Step(ops, [feed for _, feed in self._batch], threads, adapter)

    def _fill(self, shared: bool, interactive_only: bool) -> bool:
        """True if the batch reads an interactive prompt."""
        while True:
            self.admission.update()
            if not self._advance_restores():
                break
        urgent = self.admission.urgent
        jobs = self.admission.running
        if interactive_only:
            jobs = [job for job in jobs if job.rank is Rank.INTERACTIVE]
        self._batch = self._batcher.fill(jobs, self._clock(), urgent, shared)
        if not urgent:
            self._write_ahead()
        return urgent and not all(job.streaming for job, _ in self._batch)

    def _spill(self) -> None:
        self.suspend_all()
        if self.cache.write_back.save_all(durable_only=self.mode is Mode.SPILLING_DURABLE):
            self.mode = Mode.SPILLED

    def suspend_all(self) -> None:
        """Between steps. Turns wait to resume, and reading ahead ends."""
        while self._cancelled:
            self._leave(self._cancelled.pop())
        for job in self.admission.running[:]:
            self.admission.suspend(job)
        for job in [job for job in self.admission.waiting if job.picker is None]:
            self.admission.dismiss(job, "stop")

    def _write_ahead(self) -> None:
        """Writing takes cores from the engine, so it waits for first texts, and a while for whole replies."""
        now = self._clock()
        is_replying = any(job.has_picked for job, _ in self._batch)
        self._replying_since = (self._replying_since or now) if is_replying else None
        if all(job.has_picked or job.paused or job.rank > Rank.NORMAL for job in self.admission.running):
            delay = _DURABLE_DELAY_TOKENS * self.pace.seconds_for(1)
            durable_too = self._replying_since is None or now - self._replying_since > delay
            self.cache.write_back.write_ahead(1 if self._batch else 2, durable_too)

    def _advance_restores(self) -> bool:
        """Loads what has been read. True if that finished a job, whose place another can take."""
        finished = False
        for job in sorted(self.admission.running, key=lambda job: job.rank):
            if job.stored:
                self._restore(job)
            if not (job.restore or job.pending):
                self._finish(job, "stop")
                finished = True
        return finished

    def _restore(self, job: Job) -> None:
        """Loads stored blocks up to the next gap, which is then computed like any other part of a prompt."""
        disk = self.cache.disk
        assert job.lane and disk
        while True:
            if restore := job.restore:
                while (read := restore.ready()) and self.allocator.grow(job, read.block.span.end):
                    job.moved_at = self._clock()
                    job.restored_prompt += read.block.span.end - job.computed
                    self.cache.load(job.lane, job.tokens, restore.take())
                restore.read_more()
                if not restore.finished:
                    if restore.ready() or self.allocator.keeps_restoring(restore):
                        return
                    restore.abandon()
                    job.stored = []
                job.restore = None
            job.stored = [block for block in job.stored if block.span.start >= job.computed and block in disk]
            if not job.stored or job.stored[0].span.start > job.computed:
                job.listener.on_restored()
                return
            job.restore = self.cache.restore(job.stored)

    def apply(self, result: StepResult, paused_seconds: float = 0.0) -> None:
        batch, self._batch = self._batch, []
        if result.outcome is Outcome.COMPUTED and not any(job.has_picked for job, _ in batch):
            elapsed = self._clock() - self._planned_at - paused_seconds
            self.allocator.hand_over.record(max(0.0, elapsed - result.seconds))
        self.cache.after_step()
        if result.outcome is Outcome.INTERRUPTED:
            self._roll_back(batch)
        elif result.outcome is not Outcome.COMPUTED:
            self._start_over(batch, result)
        elif batch:
            self.counters.steps += 1
            self.counters.batch_tokens = self._batcher.record(batch)
            # A change of adapter makes the engine plan its graphs again, which says nothing of its pace.
            if batch[0][0].key.adapter == self._adapter:
                self.pace.record(self.counters.batch_tokens, result.seconds)
            self._adapter = batch[0][0].key.adapter
            self.admission.record([job for job, _ in batch], step_cost(self.counters.batch_tokens))
            for (job, feed), pick in zip(batch, result.picks, strict=True):
                self._advance(job, feed, pick)

    def _roll_back(self, batch: Batch) -> None:
        self.counters.interruptions += 1
        for job, feed in batch:
            assert job.lane
            self._pool.cut(job.lane, self._policy.nearest(feed.start + len(feed.tokens), feed.start))
            # Smaller chunks fit between frequent interruptions.
            job.chunk_cap = max(_MIN_CHUNK_CAP, len(feed.tokens) // 2)

    def _start_over(self, batch: Batch, result: StepResult) -> None:
        """The engine's cells are in an unknown state. Every job but those that caused it recomputes."""
        if result.outcome is not Outcome.RECLAIMED:
            self.allocator.report_failure(result.reason, 0)
        for job, _ in batch if result.outcome in (Outcome.FAILED, Outcome.DIVERGED) else ():
            error = LlmuxdError(Code.INTERNAL, f"the engine failed: {result.reason}")
            if result.outcome is Outcome.DIVERGED:
                error = job.adapter.condemn()
            if job.ended_at is None:
                self._finish(job, error)
        self.suspend_all()
        self.cache.clear()

    def _advance(self, job: Job, feed: Feed, pick: Pick | Exception | None) -> None:
        lane = job.lane
        assert lane
        accepted = pick.accepted if isinstance(pick, Pick) else 0
        lane.tokens += feed.tokens
        lane.tokens.extend(pick.tokens[:accepted] if isinstance(pick, Pick) else ())
        if accepted < len(feed.guesses) + feed.run_on:
            self._pool.cut(lane, len(lane.tokens))
        if feed.run_on:
            self.counters.steps += accepted
        elif feed.guesses:
            if not job.likely:
                job.lookup.record(len(feed.guesses), accepted)
            self.counters.guessed_tokens += len(feed.guesses)
            self.counters.accepted_guesses += accepted
        job.chunk_cap = min(2 * job.chunk_cap, self.pace.batch_tokens)
        if not job.has_picked:
            job.computed_prompt += len(feed.tokens)
            self.counters.prompt_tokens += len(feed.tokens)
            self._claim_system(job)
        if job.ended_at is not None:
            return
        if job.owner and job.history_length:
            self.cache.claim(lane, job.owner, min(job.history_length, job.computed))
        if isinstance(pick, Pick) and job.branches:
            self._branch(job, *job.branches.popleft())
        elif isinstance(pick, Pick):
            self._extend(job, pick)
        elif pick is not None:
            self._finish(job, pick)
        elif not job.pending:
            self._finish(job, "stop")
        elif not job.has_picked:
            job.listener.on_progress(job.computed, len(job.tokens))
            if job.computed == self._policy.snapshot_at(job.history_length):
                # This state cannot be had again, so it stays behind and the job goes on in a copy.
                self.admission.requeue(job)

    def _branch(self, job: Job, kept: int, added: Tokens) -> None:
        assert job.lane
        job.tokens[kept:] = added
        if kept == job.computed:
            return
        if self._policy.reaches(job.computed, kept) and not self._pool.splits_shared_block(job.lane, kept):
            self._pool.cut(job.lane, kept)
        else:
            self.admission.requeue(job)

    def _claim_system(self, job: Job) -> None:
        if job.lane and 0 < job.system_length <= job.computed:
            self.cache.claim(job.lane, SYSTEM, job.system_length)

    def _extend(self, job: Job, pick: Pick) -> None:
        tokens = pick.tokens[: job.max_length - len(job.tokens)]
        job.tokens.extend(tokens)
        job.has_picked = True
        job.likely = pick.likely
        self.counters.completion_tokens += len(tokens)
        job.listener.on_tokens(tokens)
        if job.ended_at is None:
            if pick.done and len(tokens) == len(pick.tokens):
                self._finish(job, "stop")
            elif len(job.tokens) >= job.max_length:
                self._finish(job, "length")

    def _finish(self, job: Job, outcome: str | Exception) -> None:
        assert job.lane
        job.ended_at = self._clock()
        self._claim_system(job)
        if job.keeps and job.owner and isinstance(outcome, str):
            self.cache.claim(job.lane, job.owner, job.computed)
        self._leave(job)
        job.listener.on_end(outcome)

    def _leave(self, job: Job) -> None:
        self.admission.leave(job)
        self.counters.release_delay.record(self._clock() - (job.ended_at or 0.0))

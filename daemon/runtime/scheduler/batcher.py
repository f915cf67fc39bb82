"""Fills one step from the running jobs, under one budget of tokens and logit rows."""

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.runtime.engine.state_policy import StatePolicy
from llmuxd.daemon.runtime.engine.step import Feed
from llmuxd.daemon.runtime.scheduler.adapter_turns import AdapterTurns
from llmuxd.daemon.runtime.scheduler.block_allocator import BlockAllocator
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.lookup import MAX_GUESSES
from llmuxd.daemon.runtime.scheduler.pace import Pace, even_out, step_cost
from llmuxd.daemon.runtime.scheduler.shares import Ageing, ClientShares

Batch = list[tuple[Job, Feed]]

_AGED_CHUNK = 32
# In a fuller batch a guessed token costs as much as a real one.
_MOST_GUESSING_STREAMS = 2


class Batcher:
    def __init__(
        self, allocator: BlockAllocator, pace: Pace, max_rows: int, policy: StatePolicy, speculate: bool
    ) -> None:
        self._allocator = allocator
        self._pace = pace
        self._max_rows = max_rows
        self._policy = policy
        self._speculate = speculate
        self._ageing = Ageing(pace)
        self._stream_shares = {rank: ClientShares() for rank in Rank}
        self._prompt_shares = {rank: ClientShares() for rank in Rank}
        self._adapter_turns = {rank: AdapterTurns() for rank in Rank}
        self._ranks: set[Rank] = set()
        self._urgent = self._shared = False
        self._tokens_fed = 0

    def tag(self, job: Job) -> None:
        """Orders prompts by when each would end if read from now: short ones first, none for ever last."""
        job.finish_tag = self._tokens_fed + job.pending

    def fill(self, running: list[Job], now: float, urgent: bool, shared: bool) -> Batch:
        """While `urgent`, an interactive turn awaits its first text, and no lower priority runs.

        While the engine is `shared`, another model has work too.
        """
        live = [job for job in running if not job.paused]
        ready = [job for job in live if not job.restore]
        if not ready:
            return []
        self._ranks, self._urgent = {job.rank for job in ready}, urgent
        self._shared = shared and not urgent
        best = min(self._ranks)
        if urgent and best is not Rank.INTERACTIVE:
            return []
        if len(self._ranks) > 1 and not urgent:
            due = self._ageing.due(self._ranks, any(job.rank == best and not job.has_picked for job in ready))
            if due is not None and due != best and (batch := self._serve(due, ready, _AGED_CHUNK)):
                return batch
        # A chunk would hold up the loads of a better job that is being restored, unless the disk is slower.
        lead = self._pace.seconds_to_read(self._pace.batch_tokens)
        if any(job.rank < best and now - job.moved_at < lead for job in live):
            return self._serve(best, [job for job in ready if job.streaming], 0)
        return self._serve(best, ready, self._pace.batch_tokens, alone=len(running) == 1 and not shared)

    def _serve(self, rank: Rank, ready: list[Job], most: int, alone: bool = False) -> Batch:
        all_peers = [job for job in ready if job.rank == rank]
        peers = self._adapter_turns[rank].select(all_peers, self._urgent)
        streams = self._stream_shares[rank].select_streams([job for job in peers if job.streaming])
        prompts = [job for job in peers if not job.streaming]
        if len(prompts) > 1:
            served = self._prompt_shares[rank].among(prompts)
            prompts.sort(key=lambda job: (served[job.client], job.finish_tag))
        if alone and streams and self._policy.can_undo:
            return self._feeds(streams, [], 0, self._pace.run_on(streams[0].watched))
        # A step that cannot be interrupted must be short if anyone could outrank it.
        is_short = (
            any(job.streaming for job in all_peers)
            or (rank > Rank.INTERACTIVE and not self._policy.can_undo)
            or rank > min(self._ranks)
        )
        return self._feeds(
            streams, prompts, min(most, self._pace.chunk(is_short or self._shared, self._urgent))
        )

    def _before_pause(self, job: Job) -> int:
        """How many tokens a job may compute before it has blocks to load, or a state to leave behind."""
        if job.stored:
            return job.stored[0].span.start - job.computed
        if job.computed < (snapshot := self._policy.snapshot_at(job.history_length)):
            return snapshot - job.computed
        return job.pending

    def _feeds(self, streams: list[Job], prompts: list[Job], chunk: int, run_on: int = 0) -> Batch:
        batch: Batch = []
        tokens_left = self._pace.batch_tokens
        spare_rows = self._max_rows - len(streams) - len(prompts)
        look_up = self._speculate and not prompts and len(streams) <= _MOST_GUESSING_STREAMS
        for job in streams + prompts:
            pending = self._before_pause(job)
            if not self._policy.keeps_state:
                count = 0 if batch and pending > min(tokens_left, chunk) else pending
            elif job.streaming:
                count = min(pending, tokens_left)
            else:
                # Streams come out of the chunk, though never so far that prompts stop.
                count = min(
                    pending, tokens_left, max(chunk, 0 if batch and not batch[-1][0].streaming else 8)
                )
                count = min(count, job.chunk_cap)
                count = even_out(count, pending) if len(prompts) == 1 else count
            if count <= 0:
                break
            whole = count == job.pending
            guesses = self._guesses(job, min(spare_rows, tokens_left - count) if whole else 0, look_up)
            start = job.computed
            run_on = 0 if guesses or not whole else max(0, min(run_on, job.max_length - len(job.tokens) - 1))
            if not self._allocator.grow(job, start + count + len(guesses) + run_on):
                continue
            assert job.lane
            feed = Feed(
                job.lane.sequence,
                start,
                job.tokens[start : start + count],
                guesses,
                job.picker if whole else None,
                run_on,
            )
            batch.append((job, feed))
            tokens_left -= count + len(guesses)
            chunk -= count + len(guesses)
            spare_rows -= len(guesses)
        return batch

    def _guesses(self, job: Job, most: int, look_up: bool) -> Tokens:
        most = min(most, MAX_GUESSES, job.max_length - len(job.tokens) - 1)
        # A wrong guess has to be cut off again.
        if most <= 0 or not self._policy.can_undo:
            return make_tokens()
        if job.likely:
            return make_tokens(job.likely[:most])
        return job.lookup.propose(job.tokens, most) if look_up else make_tokens()

    def record(self, batch: Batch) -> int:
        """Accounts for a batch that was computed, before its jobs are advanced. Returns its size."""
        size = 0
        for job, feed in batch:
            size += len(feed.tokens) + len(feed.guesses)
            if job.streaming:
                self._stream_shares[job.rank].record(job, len(feed.tokens))
                job.finish_tag = self._tokens_fed
            else:
                self._prompt_shares[job.rank].record(job, len(feed.tokens))
        self._tokens_fed += size
        self._adapter_turns[batch[0][0].rank].record(step_cost(size))
        # What was owed for an interactive prompt would be paid in one long gap after its first text.
        if not self._urgent:
            self._ageing.record(batch[0][0].rank, step_cost(size), self._ranks)
        return size

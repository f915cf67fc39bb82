"""Fills one step from the running jobs, under one budget of tokens and logit rows."""

from llmuxd.daemon.engine.step import Feed
from llmuxd.daemon.scheduler.job import Job, Rank
from llmuxd.daemon.scheduler.lookup import MAX_GUESSES
from llmuxd.daemon.scheduler.pace import Pace, even_out, step_cost
from llmuxd.daemon.scheduler.room import Room
from llmuxd.daemon.scheduler.shares import Ageing, ClientShares
from llmuxd.daemon.tokens import Tokens, make_tokens

Batch = list[tuple[Job, Feed]]

_AGED_CHUNK = 32
_RESTORE_LEAD_SECONDS = 0.25
# In a fuller batch a guessed token costs as much as a real one.
_MOST_GUESSING_STREAMS = 2


class Batcher:
    def __init__(self, room: Room, pace: Pace, max_rows: int, can_cut: bool, speculate: bool) -> None:
        self._room = room
        self._pace = pace
        self._max_rows = max_rows
        self._can_cut = can_cut
        self._speculate = speculate
        self._ageing = Ageing(pace)
        self._stream_shares = {rank: ClientShares() for rank in Rank}
        self._prompt_shares = {rank: ClientShares() for rank in Rank}
        self._ranks: set[Rank] = set()
        self._tokens_fed = 0

    def tag(self, job: Job) -> None:
        """Orders prompts by when each would end if read from now: short ones first, none for ever last."""
        job.finish_tag = self._tokens_fed + job.pending

    def fill(self, running: list[Job], now: float) -> Batch:
        live = [job for job in running if not job.paused]
        ready = [job for job in live if not job.restore]
        if not ready:
            return []
        self._ranks = {job.rank for job in ready}
        best = min(self._ranks)
        due = None
        if len(self._ranks) > 1:
            due = self._ageing.due(self._ranks, any(job.rank == best and not job.has_picked for job in ready))
        rank = best if due is None else due
        peers = [job for job in ready if job.rank == rank]
        streams = self._stream_shares[rank].select_streams([job for job in peers if job.streaming])
        prompts = [job for job in peers if not job.streaming]
        # A chunk would hold up the loads of a better job that is being restored, unless the disk is slower.
        if any(job.rank < best and now - job.moved_at < _RESTORE_LEAD_SECONDS for job in live):
            prompts = []
        if len(prompts) > 1:
            served = self._prompt_shares[rank].among(prompts)
            prompts.sort(key=lambda job: (served[job.client], job.finish_tag))
        if len(running) == len(streams) == 1 and self._can_cut:
            return self._feeds(streams, [], 0, self._pace.run_on(streams[0].watched))
        # A step that cannot be interrupted must be short if anyone could outrank it.
        chunk = self._pace.chunk(bool(streams) or (rank > Rank.INTERACTIVE and not self._can_cut))
        return self._feeds(streams, prompts, chunk if rank == best else min(chunk, _AGED_CHUNK))

    def _feeds(self, streams: list[Job], prompts: list[Job], chunk: int, run_on: int = 0) -> Batch:
        batch: Batch = []
        tokens_left = self._pace.batch_tokens
        spare_rows = self._max_rows - len(streams) - len(prompts)
        look_up = self._speculate and not prompts and len(streams) <= _MOST_GUESSING_STREAMS
        for job in streams + prompts:
            if job.streaming:
                count = min(job.pending, tokens_left)
            else:
                # Streams come out of the chunk, though never so far that prompts stop.
                count = min(
                    job.pending, tokens_left, max(chunk, 0 if batch and not batch[-1][0].streaming else 8)
                )
                count = min(count, job.chunk_cap)
                count = even_out(count, job.pending) if len(prompts) == 1 else count
            if count <= 0:
                break
            whole = count == job.pending
            guesses = self._guesses(job, min(spare_rows, tokens_left - count) if whole else 0, look_up)
            start = job.computed
            run_on = 0 if guesses else max(0, min(run_on, job.max_length - len(job.tokens) - 1))
            if not self._room.grow(job, start + count + len(guesses) + run_on):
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
        if most <= 0 or not self._can_cut:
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
        self._ageing.record(batch[0][0].rank, step_cost(size), self._ranks)
        return size

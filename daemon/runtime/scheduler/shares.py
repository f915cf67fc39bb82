"""Divides the engine's time: between priorities by ageing, and between client processes equally."""

from collections import Counter

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.pace import Pace

# A passed-over priority is due once higher ones have run for this many single-token steps.
_DUE = 100.0
# How many reply tokens one client may get ahead of another. Some lead lets batches stay full.
_MAX_LEAD = 32


class Ageing:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._owed: dict[Rank, float] = {}

    def due(self, ranks: set[Rank], first_text_awaited: bool) -> Rank | None:
        """A priority that has waited long enough to run before its betters."""
        threshold = _DUE * (4 if first_text_awaited else 1)
        return next((rank for rank, owed in self._owed.items() if owed >= threshold and rank in ranks), None)

    def record(self, served: Rank, cost: float, ranks: set[Rank]) -> None:
        for rank in (Rank.NORMAL, Rank.BACKGROUND):
            if rank not in ranks or rank == served == min(ranks):
                self._owed.pop(rank, None)
            elif rank == served:
                self._owed[rank] = self._owed.get(rank, 0) - cost * self._pace.divisor(rank)
            elif rank > served:
                self._owed[rank] = self._owed.get(rank, 0) + cost


class ClientShares:
    """Counts tokens served to the clients that are competing now. Time away earns nothing."""

    def __init__(self) -> None:
        self._served: dict[int, int] = {}

    def among(self, jobs: list[Job]) -> dict[int, int]:
        clients = {job.client for job in jobs}
        if clients != self._served.keys():
            least = min((self._served[client] for client in clients & self._served.keys()), default=0)
            self._served = {client: self._served.get(client, least) - least for client in clients}
        return self._served

    def record(self, job: Job, tokens: int) -> None:
        if job.client in self._served:
            self._served[job.client] += tokens

    def select_streams(self, streams: list[Job]) -> list[Job]:
        """The streams for one step: a client too far ahead gets only as many as the one furthest behind."""
        served = self.among(streams)
        if len(served) < 2:
            return streams
        behind = min(served, key=served.__getitem__)
        quota = sum(job.client == behind for job in streams)
        taken: Counter[int] = Counter()
        selected = []
        for job in sorted(streams, key=lambda job: job.finish_tag):
            if taken[job.client] < quota or served[job.client] - served[behind] < _MAX_LEAD:
                taken[job.client] += 1
                selected.append(job)
        return selected

"""Keeps a process from shutting the others out by calling a whole backlog `interactive`.

Nothing goes ahead of an interactive turn. But turns that queue behind their own kind for a long time are more
than a process's share, so while another process waits for the engine, they wait among the normal ones.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.pace import Pace
from llmuxd.daemon.runtime.scheduler.wait_queue import WaitQueue

# The unbroken interactive work that others sit out, in the units of `step_cost`: some 1,200 tokens of prompt.
_PATIENCE = 400.0


def _is_asked_interactive(job: Job) -> bool:
    return job.rank is Rank.INTERACTIVE or job.demoted


def _is_lower_turn(job: Job) -> bool:
    return job.picker is not None and not (job.paused or _is_asked_interactive(job))


class FloodGuard:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._debt = 0.0

    def record(self, served: list[Job], cost: float, jobs: Iterable[Job]) -> None:
        """Lower work repays at the rate of ageing, so no debt builds up while it is getting its share."""
        clients = {job.client for job in served}
        if not all(map(_is_asked_interactive, served)):
            self._debt = max(0.0, self._debt - cost * self._pace.divisor(served[0].rank))
        elif any(job.client not in clients and _is_lower_turn(job) for job in jobs):
            self._debt = min(self._debt + cost, 2 * _PATIENCE)
        else:
            self._debt = 0.0

    def demote(self, waiting: WaitQueue, running: list[Job]) -> None:
        if self._debt < _PATIENCE:
            return
        turns = [job for job in itertools.chain(waiting, running) if job.picker and not job.paused]
        counts = Counter(job.client for job in turns if _is_asked_interactive(job) and job.after is None)
        flooding = {client for client, count in counts.items() if count > 1}
        others = [job for job in turns if job.client not in flooding and _is_lower_turn(job)]
        if not (flooding and others):
            self._debt = 0.0
            return
        # Running turns keep their priority, unless it is their places that are wanted.
        places_wanted = any(job.lane is None for job in others)
        for job in turns:
            if job.client in flooding and job.rank is Rank.INTERACTIVE:
                if job.lane is None:
                    waiting.move(job, Rank.NORMAL)
                elif places_wanted:
                    job.rank = Rank.NORMAL
                job.demoted = job.rank is Rank.NORMAL

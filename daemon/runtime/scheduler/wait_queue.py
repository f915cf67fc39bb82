"""The jobs that hold no lane, in the order in which they are offered one."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.scheduler.job import Job

# How far behind a client's first job to look for one that can start. It keeps a backlog from slowing steps.
_LOOK_AHEAD = 8


class WaitQueue:
    """By priority, then round robin between client processes, then by arrival."""

    def __init__(self) -> None:
        self._ranks: dict[Rank, OrderedDict[int, list[Job]]] = {rank: OrderedDict() for rank in Rank}

    def __bool__(self) -> bool:
        return any(self._ranks.values())

    def __iter__(self) -> Iterator[Job]:
        return (job for clients in self._ranks.values() for jobs in clients.values() for job in jobs)

    def add(self, job: Job, next_up: bool = False) -> None:
        clients = self._ranks[job.rank]
        bisect.insort(clients.setdefault(job.client, []), job, key=lambda job: job.order)
        if next_up:
            clients.move_to_end(job.client, last=False)

    def remove(self, job: Job) -> None:
        clients = self._ranks[job.rank]
        clients[job.client].remove(job)
        if not clients[job.client]:
            del clients[job.client]

    def move(self, job: Job, rank: Rank, next_up: bool = False) -> None:
        self.remove(job)
        job.rank = rank
        self.add(job, next_up)

    def rotate(self, served: Job) -> None:
        """Sends a job's client to the back, unless its next job is a part of the same turn."""
        if served.client in (clients := self._ranks[served.rank]):
            clients.move_to_end(served.client, last=clients[served.client][0].after is None)

    def ready(self, rank: Rank) -> Iterator[Job]:
        """The jobs of this priority that want to run."""
        return (job for jobs in self._ranks[rank].values() for job in jobs if not job.paused)

    def candidates(self, rank: Rank, places_held: Mapping[int, int]) -> Iterator[Job]:
        """The caller must stop iterating once it has changed the queue."""
        clients = self._ranks[rank]
        for client in sorted(clients, key=lambda client: places_held.get(client, 0)):
            eligible = (job for job in clients[client] if not (job.paused or job.is_held))
            yield from itertools.islice(eligible, _LOOK_AHEAD)

"""Whose adapter a step uses. The engine applies one to a whole step, and a change costs a third of one."""

from llmuxd.daemon.runtime.scheduler.job import Job

_STAY = 8.0  # while others wait, in the units of `step_cost`: six tokens of a reply


class AdapterTurns:
    def __init__(self) -> None:
        self._queue: list[bytes] = []  # the adapter in use, then those that wait
        self._spent = 0.0

    def select(self, peers: list[Job], urgent: bool) -> list[Job]:
        """Those of `peers` that may share the next step. While `urgent`, first texts come first."""
        waiting = [job for job in peers if not job.streaming] if urgent else []
        wanted = dict.fromkeys(job.key.adapter for job in waiting or peers)
        if not wanted:
            return []
        queue = [adapter for adapter in self._queue if adapter in wanted]
        queue += [adapter for adapter in wanted if adapter not in queue]
        if self._spent >= _STAY and queue[:1] == self._queue[:1]:
            queue.append(queue.pop(0))
        if queue[:1] != self._queue[:1] or len(queue) == 1:
            self._spent = 0.0
        self._queue = queue
        return [job for job in peers if job.key.adapter == queue[0]]

    def record(self, cost: float) -> None:
        self._spent += cost

"""Divides the engine's time between the models that are loaded, by the priority of their work."""

from collections.abc import Iterable

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.scheduler.scheduler import Mode, Scheduler


def _best_rank(scheduler: Scheduler) -> Rank | None:
    jobs = scheduler.jobs if scheduler.mode is Mode.SERVING else ()
    return min((job.rank for job in jobs if not job.paused), default=None)


class ModelShares:
    def __init__(self) -> None:
        self._spent: dict[Scheduler, float] = {}  # by those that have work now. Time away earns nothing.
        self._ranks: dict[Scheduler, Rank] = {}

    def order(self, schedulers: Iterable[Scheduler]) -> tuple[list[Scheduler], bool]:
        """Those to ask for a step, in turn, and whether several have turns to serve."""
        ranks = {scheduler: _best_rank(scheduler) for scheduler in schedulers}
        self._ranks = {
            each: rank for each, rank in ranks.items() if rank is not None and rank < Rank.READ_AHEAD
        }
        least = min((self._spent[each] for each in self._ranks if each in self._spent), default=0.0)
        self._spent = {each: self._spent.get(each, least) - least for each in self._ranks}
        working = sorted(self._ranks, key=lambda each: (self._spent[each], self._ranks[each]))
        # With no jobs a scheduler only moves KV, which is brief.
        jobless = [each for each, rank in ranks.items() if rank is None]
        if urgent := [each for each in working if each.admission.urgent]:
            return [*(each for each in jobless if each.mode is Mode.SPILLING), *urgent], len(urgent) > 1
        reading_ahead = [each for each, rank in ranks.items() if rank is Rank.READ_AHEAD]
        return [*jobless, *working, *reading_ahead], len(working) > 1

    def record(self, scheduler: Scheduler, seconds: float) -> None:
        if scheduler in self._spent:
            rank, pace = self._ranks[scheduler], scheduler.pace
            weight = 1 if rank is Rank.INTERACTIVE else pace.divisor(Rank.NORMAL)
            self._spent[scheduler] += seconds * weight * (pace.divisor(rank) if rank > Rank.NORMAL else 1)

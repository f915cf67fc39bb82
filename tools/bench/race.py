"""Runs one workload on every contender, and finds llama-server's best setting for each of its figures."""

import contextlib
import http.client
import itertools
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from llmuxd.tools.bench.contender import Contender
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.results import Entry, Statistic, median
from llmuxd.tools.bench.rig import Rig

# Yields one sample for each of the workload's measures at a time.
Play = Callable[[Contender, Rig], Iterator[Sequence[float]]]

# A setting this close to the best in screening is not worth a full run of its own.
_TIE = 0.03
_PEER_FAILURES = (BenchError, OSError, http.client.HTTPException, subprocess.CalledProcessError)


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    must: float | None = None
    aim: float | None = None
    statistic: Statistic = median

    @property
    def higher_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def cost(self, value: float) -> float:
        return 1 / value if self.higher_is_better else value


@dataclass(frozen=True)
class Race:
    play: Play
    measures: Sequence[Measure]
    screening_rounds: int = 1


class Run:
    """One contender's way through a workload. It can be paused after screening and taken up again."""

    def __init__(self, race: Race, contender: Contender, rig: Rig) -> None:
        self.contender = contender
        self._race = race
        self._rig = rig
        self._rounds = race.play(contender, rig)
        self._samples: defaultdict[int, list[float]] = defaultdict(list)
        self.peak_bytes = 0
        self.finished = False

    @property
    def within_memory(self) -> bool:
        return self.peak_bytes <= self._rig.memory_bytes

    def advance(self, rounds: int | None = None) -> None:
        for figures in itertools.islice(self._rounds, rounds):
            for index, figure in enumerate(figures):
                self._samples[index].append(figure)
        self.peak_bytes = self.contender.peak_bytes()
        self.finished = rounds is None

    def cost(self, index: int, rounds: int | None = None) -> float:
        measure = self._race.measures[index]
        return measure.cost(measure.statistic(self._samples[index][:rounds]))

    def entry(self, index: int) -> Entry:
        turns = self.contender.turns
        return Entry(
            self.contender.name,
            self.contender.settings,
            self._race.measures[index].statistic(self._samples[index]),
            self._samples[index],
            [turn.first_text_ms for turn in turns],
            sum(turn.generated_tokens for turn in turns),
            self.peak_bytes,
            self.within_memory,
        )

    def entries(self) -> list[Entry]:
        return [self.entry(index) for index in range(len(self._race.measures))]


def best_entries(
    race: Race, contenders: Sequence[Contender], rig: Rig, note: Callable[[str], None]
) -> list[Entry] | None:
    """Screens every contender briefly and finishes the most promising. None if they all fail."""
    runs: list[Run] = []

    def attempt(run: Run, action: Callable[[Run], None]) -> None:
        try:
            action(run)
        except _PEER_FAILURES as error:
            note(f"{run.contender.name} ({run.contender.settings}) failed: {error}")
            runs.remove(run)

    def screen(run: Run) -> None:
        # Paused servers stay up, idle, so that the chosen ones need not be warmed again.
        servers.callback(_stop, run.contender)
        run.contender.start()
        run.advance(race.screening_rounds)

    with contextlib.ExitStack() as servers:
        for contender in contenders:
            runs.append(run := Run(race, contender, rig))
            attempt(run, screen)
        indexes = range(len(race.measures))
        while runs and (chosen := _next_to_finish(runs, indexes, race.screening_rounds)):
            attempt(chosen, Run.advance)
    if not runs:
        return None
    finished = [run for run in _eligible(runs) if run.finished]
    return [min(finished, key=lambda run: run.cost(index)).entry(index) for index in indexes]


def _stop(contender: Contender) -> None:
    if hasattr(contender, "process"):
        contender.stop(kill=True)


def _eligible(runs: list[Run]) -> list[Run]:
    """Those within the memory; if there are none, the smallest."""
    return [run for run in runs if run.within_memory] or [min(runs, key=lambda run: run.peak_bytes)]


def _next_to_finish(runs: list[Run], indexes: range, rounds: int) -> Run | None:
    eligible = _eligible(runs)
    for index in indexes:
        costs = {run: run.cost(index, rounds) for run in eligible}
        best = min(costs, key=costs.__getitem__)
        if not any(run.finished and cost <= costs[best] * (1 + _TIE) for run, cost in costs.items()):
            return best
    return None

"""Chooses each step's thread count. Engine threads meet at every operation, so one too many slows them all.

The cores that other programs leave free are a ceiling, which costs nothing to learn. Under it, step times
decide: now and then a step runs on a rival count, and is compared with the like step before it.
"""

from collections import deque
from collections.abc import Callable, Hashable

from llmuxd.daemon.runtime.scheduler.free_cores import WINDOW_SECONDS, FreeCores

_WINS_TO_SWITCH = 3
# Fewer threads must be this much faster than threads that have their cores.
_MARGIN = 0.05
# Threads that compute for less of a step than this spend the rest waiting for a core, or for each other.
_STARVED_SHARE = 0.65
_WASTED_THREADS = 0.7
# The share of the engine's time that lost trials may cost.
_BUDGET_AT_CEILING, _BUDGET_BELOW_CEILING, _BUDGET_STARVED = 0.002, 0.01, 0.05
_FIRST_DECODE_DEBT = 0.3  # steps
_MOST_SEARCHES = 64  # kept over a rest: models come and go


class _Search:
    """Hill climbing on the thread count, for one kind of step."""

    def __init__(self, ceiling: int, is_memory_bound: bool) -> None:
        self.threads = self._ceiling = ceiling
        self.is_memory_bound = is_memory_bound
        self._reference: tuple[int, float] | None = None  # tokens and seconds of the latest step on `threads`
        self._cores_used = deque([float(ceiling)], maxlen=2)  # by the latest steps: one may be a hiccup
        self._tries_more = False
        self._wins = 0
        self._debt: float | None = None  # seconds lost in trials, and not yet earned back

    @property
    def _is_starved(self) -> bool:
        return max(self._cores_used) < _STARVED_SHARE * self.threads

    def forget_reference(self) -> None:
        self._reference = None

    def choose(self, tokens: int) -> int:
        if self._debt or not self._reference or self._reference[0] != tokens:
            return self.threads
        # Arithmetic cannot be faster on fewer threads unless it wastes most of one. Reading memory can.
        is_wasteful = max(self._cores_used) < self.threads - _WASTED_THREADS
        may_try_fewer = self.threads > 1 and (self.is_memory_bound or is_wasteful)
        if self.threads < self._ceiling and (self._tries_more or not may_try_fewer):
            return self.threads + 1
        return self.threads - 1 if may_try_fewer else self.threads

    def record(self, threads: int, tokens: int, seconds: float, elapsed: float, cpu_seconds: float) -> None:
        if threads == self.threads:
            self._reference = (tokens, seconds)
            self._cores_used.append(cpu_seconds / elapsed)
            self._earn(elapsed)
        elif self._reference:
            self._judge(threads, seconds / self._reference[1], elapsed)
            self._reference = None

    def _earn(self, elapsed: float) -> None:
        budget = _BUDGET_AT_CEILING if self.threads == self._ceiling else _BUDGET_BELOW_CEILING
        if self._debt is None:
            # It starts as if it had lost a trial, so that a short turn on a quiet board pays for none.
            self._debt = elapsed * (_FIRST_DECODE_DEBT if self.is_memory_bound else _MARGIN)
        self._debt = max(0.0, self._debt - elapsed * (_BUDGET_STARVED if self._is_starved else budget))

    def _judge(self, rival: int, time_ratio: float, elapsed: float) -> None:
        is_more = rival > self.threads
        has_won = time_ratio < (1 if is_more or self._is_starved else 1 - _MARGIN)
        earlier_wins = self._wins if is_more == self._tries_more else 0
        self._wins = earlier_wins + 1 if has_won else 0
        self._tries_more = is_more == has_won
        if not has_won:
            self._debt = elapsed * max(_MARGIN, 1 - 1 / time_ratio)
        elif self._wins == _WINS_TO_SWITCH:
            self.threads, self._wins = rival, 0


class ThreadTuner:
    """`choose` comes before each step that computes, and `record` after every step."""

    def __init__(
        self, free_cores: FreeCores, clock: Callable[[], float], cpu_clock: Callable[[], float]
    ) -> None:
        self._free_cores = free_cores
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._free: int | None = None
        self._searches: dict[tuple[Hashable, int, bool], _Search] = {}
        self._step: tuple[_Search, int, int, float, float] | None = None
        self._ended_at = float("-inf")
        self.threads: int | None = None  # the count in use, trials aside

    def choose(self, model: Hashable, tokens: int, most: int) -> int:
        after_rest = self._clock() - self._ended_at >= WINDOW_SECONDS
        if after_rest:
            self._rest()
        if most > 1 and (free := self._free_cores.count(after_rest)) != self._free:
            self._free = free
            self._searches.clear()
        ceiling = min(most, self._free or most)
        key = (model, ceiling, tokens == 1)
        if not (search := self._searches.get(key)):
            search = self._searches[key] = _Search(ceiling, is_memory_bound=tokens == 1)
        self.threads, threads = search.threads, search.choose(tokens)
        self._step = (search, threads, tokens, self._clock(), self._cpu_clock())
        return threads

    def _rest(self) -> None:
        """Prompts seldom have two like steps, so a low count that outlived its cause would stay."""
        latest = list(self._searches.items())[-_MOST_SEARCHES:]
        self._searches = {key: search for key, search in latest if search.is_memory_bound}
        for search in self._searches.values():
            search.forget_reference()

    def record(self, seconds: float) -> None:
        """`seconds` is for the step's own tokens, and 0 if it was cut short."""
        if not self._step:
            return  # it only moved KV
        (search, threads, tokens, started_at, cpu_before), self._step = self._step, None
        self._ended_at = self._clock()
        if seconds:
            search.record(
                threads, tokens, seconds, self._ended_at - started_at, self._cpu_clock() - cpu_before
            )

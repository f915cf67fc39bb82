"""Holds the process to `cpu_percent`, by a pause after each step that is not for an interactive turn."""

import math
from collections.abc import Callable

# Use swings by a step round its average, so the average is kept a little under the cap.
_AIM = 0.96
# Idle time earns this much at most: enough to make up for a late timer, too little for a burst.
_SLACK_SECONDS = 0.05
# CPU spent between steps is repaid too, but in parts, or a client that floods us with cheap requests would
# stop every turn. One pause repays this many times the step's own CPU, or this many seconds of it.
_MOST_REPAID_STEPS = 5
_MOST_REPAID_SECONDS = 0.05
_LONGEST_DEBT_SECONDS = 10.0


class CpuCap:
    def __init__(self, percent: int, clock: Callable[[], float], cpu_clock: Callable[[], float]) -> None:
        self._cores = percent / 100
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._repaid_at = self._resume_at = float("-inf")
        self._started = self._ended = self._now()

    def _now(self) -> tuple[float, float]:
        return self._clock(), self._cpu_clock()

    @property
    def threads(self) -> int:
        """The fewest that can use the whole allowance. More would spend it on waiting for each other."""
        return math.ceil(self._cores)

    @property
    def pause(self) -> float:
        """Seconds until capped work may take its next step."""
        return max(0.0, self._resume_at - self._clock())

    def end_idleness(self) -> None:
        """Between steps. A turn is about to be prepared, which the idle time before it must not pay for."""
        if self._clock() > self._repaid_at:
            self._ended = self._now()

    def begin_step(self) -> None:
        self._started = self._now()

    def end_step(self, is_exempt: bool) -> None:
        before, self._ended = self._ended, self._now()
        if is_exempt:
            return
        rate, now = _AIM * self._cores, self._ended[0]
        for (start, cpu_before), (_, cpu_after) in ((before, self._started), (self._started, self._ended)):
            self._repaid_at = max(self._repaid_at, start - _SLACK_SECONDS) + (cpu_after - cpu_before) / rate
        longest = max(_MOST_REPAID_SECONDS, _MOST_REPAID_STEPS * (self._ended[1] - self._started[1])) / rate
        self._repaid_at = min(self._repaid_at, now + max(longest, _LONGEST_DEBT_SECONDS))
        self._resume_at = min(self._repaid_at, now + longest)

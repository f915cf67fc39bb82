"""How many cores other programs leave us, from the idle time that every Linux kernel accounts for."""

import time
from collections.abc import Callable

from llmuxd.board.cpu import CpuTimes

# Idle time comes in ticks of 10 ms, however slow the board, so a shorter window would be mostly rounding.
WINDOW_SECONDS = 0.2
# A busy program gets only half of a core that it shares with us, where its cgroup weighs as much as ours.
_TAKEN_SHARE = 0.4
_RETURNED_SHARE = 0.25
# The average over a longer rest hides a program that began late in it.
_LONG_REST_SECONDS = 5.0
# An app that computes and then asks us something runs on for a moment. It gets up to this long to stop.
_SECOND_LOOKS, _LOOK_SECONDS = 8, 0.001


class FreeCores:
    def __init__(
        self,
        read_times: Callable[[], CpuTimes | None],
        count_runnable: Callable[[], int],
        clock: Callable[[], float],
        cpu_clock: Callable[[], float],
    ) -> None:
        self._read_times = read_times
        self._count_runnable = count_runnable
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._read_at, self._own_seconds, self._times = clock(), cpu_clock(), read_times()
        self._taken = 0

    def count(self, after_rest: bool) -> int | None:
        """At least one, or None where the kernel does not tell. `after_rest`: the engine has been idle."""
        if self._clock() - self._read_at >= WINDOW_SECONDS:
            self._update(after_rest)
        return max(1, len(self._times.idle_seconds) - self._taken) if self._times else None

    def _update(self, after_rest: bool) -> None:
        now, own_seconds, times, before = self._clock(), self._cpu_clock(), self._read_times(), self._times
        if after_rest and now - self._read_at > _LONG_REST_SECONDS and times and times.is_whole_machine:
            self._taken = self._count_lasting(after_rest)
        elif (
            times
            and before
            and times.ticks > before.ticks
            and times.idle_seconds.keys() == before.idle_seconds.keys()
        ):
            idle = sum(times.idle_seconds.values()) - sum(before.idle_seconds.values())
            load = len(times.idle_seconds) - (idle + own_seconds - self._own_seconds) / (now - self._read_at)
            taken = max(0, int(load + 1 - _TAKEN_SHARE), min(self._taken, int(load + 1 - _RETURNED_SHARE)))
            known = 0 if after_rest else self._taken
            # A program that has already finished needs no core: often it is the app that now waits for us.
            self._taken = min(taken, max(known, self._count_lasting(after_rest))) if taken > known else taken
        else:
            self._taken = 0
        self._read_at, self._own_seconds, self._times = now, own_seconds, times

    def _count_lasting(self, after_rest: bool) -> int:
        """It waits only where a newcomer would cost a prompt's whole first chunk a thread."""
        count = self._count_runnable()
        for _ in range(_SECOND_LOOKS * after_rest):
            if count <= self._taken:
                break
            time.sleep(_LOOK_SECONDS)
            count = self._count_runnable()
        return count

"""The daemon's memory, descriptors and threads over a run."""

import os
import statistics
from pathlib import Path
from typing import NamedTuple

from llmuxd.board.kernel_files import read_counters
from llmuxd.protocol.limits import KIB, MIB

MOST_GROWTH_BYTES = MIB
_READINGS = 100
# A level is the median of this many readings, since what 100 apps have in flight comes and goes.
_LEVEL_READINGS = 9


class Reading(NamedTuple):
    turns: int
    private_bytes: int  # RssAnon + VmSwap, so that neither the page cache nor swapping can hide a leak
    peak_bytes: int
    descriptors: int
    threads: int

    def __str__(self) -> str:
        return (
            f"{self.turns:9} turns {self.private_bytes // KIB:8} KiB private "
            f"{self.descriptors:4} descriptors {self.threads:3} threads"
        )


class Gauges:
    def __init__(self, pid: int) -> None:
        self._directory = Path(f"/proc/{pid}")
        self.readings: list[Reading] = []

    def read(self, turns: int) -> Reading:
        status = read_counters(self._directory / "status", "RssAnon", "VmSwap", "VmHWM", "Threads")
        private = status["RssAnon"] + status.get("VmSwap", 0)
        descriptors = len(os.listdir(self._directory / "fd"))
        return Reading(turns, private, status["VmHWM"], descriptors, status["Threads"])

    def record(self, progress: float, turns: int) -> None:
        """Keeps one reading for each hundredth of the run."""
        if (due := int(min(1, progress) * _READINGS) + 1 - len(self.readings)) > 0:
            self.readings += [self.read(turns)] * due

    @property
    def warm_up(self) -> list[Reading]:
        """The first quarter."""
        return self.readings[: len(self.readings) // 4 + 1]


def private_level(readings: list[Reading]) -> int:
    # A run that was ended early has few readings, and the one from before any turn must not count.
    latest = readings[-min(_LEVEL_READINGS, len(readings) // 3 + 1) :]
    return statistics.median_low(reading.private_bytes for reading in latest)

"""Durations, kept both as recent percentiles (for people) and as histograms (for Prometheus)."""

import math
from bisect import bisect_left
from collections import deque

from llmuxd.protocol.status import Percentiles

# Wide, because a board is 10 to 20 times slower than a workstation and a long prompt takes it minutes.
BUCKET_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
RECENT_SAMPLES = 256


class Timing:
    def __init__(self) -> None:
        self.count = 0
        self.total_s = 0.0
        # Not cumulative. The last one holds what exceeds every bound.
        self.bucket_counts = [0] * (len(BUCKET_BOUNDS_S) + 1)
        self._recent: deque[float] = deque(maxlen=RECENT_SAMPLES)
        self._percentiles: Percentiles | None = None

    def record(self, seconds: float) -> None:
        self.count += 1
        self.total_s += seconds
        self.bucket_counts[bisect_left(BUCKET_BOUNDS_S, seconds)] += 1
        self._recent.append(seconds)
        self._percentiles = None

    def percentiles(self) -> Percentiles:
        """Over the recent samples, by nearest rank; `count` is of all samples ever."""
        if self._percentiles is None:
            ordered = sorted(self._recent) or [0.0]
            p50, p95, p99 = (
                round(ordered[math.ceil(len(ordered) * percent / 100) - 1] * 1000, 3)
                for percent in (50, 95, 99)
            )
            self._percentiles = {"count": self.count, "p50_ms": p50, "p95_ms": p95, "p99_ms": p99}
        return self._percentiles


class Latencies:
    def __init__(self) -> None:
        self.queue = Timing()
        self.restore = Timing()
        self.prompt = Timing()
        self.first_token = Timing()
        self.token_gap = Timing()

    def summary(self) -> dict[str, Percentiles]:
        return {name: timing.percentiles() for name, timing in vars(self).items()}

"""What the benchmark measures, and how a figure is judged."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Statistic = Callable[[Sequence[float]], float]


def percentile(samples: Sequence[float], rank: float) -> float:
    """By nearest rank, so that it is always a value that was measured."""
    return sorted(samples)[max(0, math.ceil(len(samples) * rank / 100) - 1)]


def median(samples: Sequence[float]) -> float:
    return statistics.median(samples)


def p95(samples: Sequence[float]) -> float:
    return percentile(samples, 95)


def milliseconds(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return since_ms(started)


def since_ms(started: float) -> float:
    return (time.monotonic() - started) * 1000


@dataclass(frozen=True)
class Row:
    """One figure of llmuxd alone."""

    title: str
    value: float
    unit: str
    samples: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def met(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        too_low = self.at_least is not None and self.value < self.at_least
        return not (too_low or (self.at_most is not None and self.value > self.at_most))


def timing(title: str, samples_ms: Sequence[float], at_most: float | None = None, note: str = "") -> Row:
    return Row(title, median(samples_ms), "ms", samples_ms, at_most=at_most, note=note)


@dataclass(frozen=True)
class Entry:
    """One contender's figure in a comparison."""

    contender: str
    settings: str
    value: float
    samples: Sequence[float]
    first_text_ms: Sequence[float]
    generated_tokens: int
    peak_bytes: int
    within_memory: bool


@dataclass(frozen=True)
class Comparison:
    """One figure side by side. `must` and `aim` are ratios over llama-server."""

    title: str
    unit: str
    higher_is_better: bool
    must: float | None
    aim: float | None
    ours: Entry
    peer: Entry | None = None
    ollama: Entry | None = None

    def advantage(self, other: Entry) -> float:
        ratio = self.ours.value / other.value
        return ratio if self.higher_is_better else 1 / ratio

    @property
    def met(self) -> bool | None:
        if self.peer is None or self.must is None:
            return None
        return self.advantage(self.peer) >= self.must and self.ours.within_memory


@dataclass
class Results:
    setup: dict[str, str]
    comparisons: list[Comparison] = field(default_factory=list)
    rows: dict[str, list[Row]] = field(default_factory=dict)  # by group
    notes: list[str] = field(default_factory=list)  # what was skipped, and peer settings that failed
    failures: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by workload

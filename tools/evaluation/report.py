"""Scores answers against the expected ones."""

import dataclasses
import functools
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmuxd.tools.evaluation.example_file import Example, plain
from llmuxd.tools.evaluation.task import NONE_TEXT, Task, compact

# Finer towards 1, where a tuned model's confidence gathers.
THRESHOLDS = (*(step / 20 for step in range(1, 20)), 0.98, 0.99, 0.999)


class Answer(NamedTuple):
    value: Any  # None for "none of these"; a list, for several calls
    confidence: float | None = None
    refused: Any = None  # what a collection would have said, but for its threshold
    threshold: float | None = None
    error: str | None = None  # why there is no usable answer


class Outcome(NamedTuple):
    case: Example
    answer: Answer
    ms: float


class Confusion(NamedTuple):
    expected: str | None
    given: str | None
    cases: int


class ThresholdEffect(NamedTuple):
    """What follows from acting only on the answers whose confidence is at least `threshold`."""

    threshold: float
    wrong_caught: int
    right_lost: int
    wrong_kept: int
    right_kept: int


@dataclasses.dataclass(frozen=True)
class Report:
    task: Task
    outcomes: list[Outcome]
    method: str = ""  # how the answers were got, in words

    @property
    def score(self) -> float:
        return (self.slot_f1 or 0.0) if self.is_scored_by_slots else self.accuracy

    @property
    def is_scored_by_slots(self) -> bool:
        return self.task.schema is not None and self.slot_f1 is not None

    @property
    def accuracy(self) -> float:
        """The share of all cases that were wholly right, "none of these" included."""
        return (len(self.outcomes) - len(self.wrong)) / len(self.outcomes)

    @functools.cached_property
    def slot_f1(self) -> float | None:
        """Over the keys and values of all cases, or a tool's arguments. None if there are no slots."""
        num_shared = num_slots = 0
        for case, answer, _ in self.outcomes:
            wanted, given = self._slots(case.answer), self._slots(answer.value)
            num_shared += len(wanted.items() & given.items())
            # A failed case is wrong even where no slot was wanted.
            num_slots += max(len(wanted) + len(given), answer.error is not None)
        has_slots = any(self._slots(each.case.answer) for each in self.outcomes)
        return 2 * num_shared / num_slots if has_slots else None

    @functools.cached_property
    def wrong(self) -> list[Outcome]:
        return [each for each in self.outcomes if not self.is_right(each)]

    @property
    def num_failed(self) -> int:
        return sum(each.answer.error is not None for each in self.outcomes)

    def is_right(self, outcome: Outcome) -> bool:
        case, answer, _ = outcome
        return answer.error is None and self._meaning(case.answer) == self._meaning(answer.value)

    def tally(self, *, none_of_these: bool) -> tuple[int, int]:
        """How many were right, and of how many, among the cases that expect an answer or those that don't."""
        group = [each for each in self.outcomes if (not self._meaning(each.case.answer)) == none_of_these]
        return sum(map(self.is_right, group)), len(group)

    @property
    def confusions(self) -> list[Confusion]:
        """The commonest first: labels, tools or slots that were taken for one another."""
        counts = Counter(
            pair for each in self.wrong if not each.answer.error for pair in self._confused(each)
        )
        return [Confusion(*pair, count) for pair, count in counts.most_common()]

    @property
    def own_threshold(self) -> float | None:
        return next((each.answer.threshold for each in self.outcomes if each.answer.threshold), None)

    @property
    def thresholds(self) -> list[ThresholdEffect]:
        actions = [
            (answer.confidence, meaning == self._meaning(case.answer))
            for case, answer, _ in self.outcomes
            if answer.confidence is not None
            and (meaning := self._meaning(answer.value if answer.refused is None else answer.refused))
        ]
        effects = []
        for threshold in sorted({*THRESHOLDS, self.own_threshold or THRESHOLDS[0]}) if actions else ():
            counts = Counter((confidence >= threshold, is_right) for confidence, is_right in actions)
            refused, kept = ((counts[is_kept, False], counts[is_kept, True]) for is_kept in (False, True))
            effects.append(ThresholdEffect(threshold, *refused, *kept))
        return effects

    @property
    def call_ms(self) -> dict[str, float]:
        """The first call is set apart, since it may load the model and read the prompt."""
        first, *later = (each.ms for each in self.outcomes)
        times = sorted(later or [first])
        p95 = times[math.ceil(0.95 * len(times)) - 1]
        return {
            "first": first,
            "median": statistics.median(times),
            "mean": statistics.fmean(times),
            "p95": p95,
        }

    def _meaning(self, answer: Any) -> dict[str, str]:
        """Equal for answers that say the same, and empty for "none of these"."""
        if self.task.wants_text and answer is not None:
            return {} if plain(answer) == NONE_TEXT else {"": plain(answer)}
        return dict(_leaves(answer))

    def _slots(self, answer: Any) -> dict[str, str]:
        if self.task.wants_calls:
            calls = answer if isinstance(answer, list) else [answer] if answer else []
            return dict(_leaves({call["name"]: call["arguments"] for call in calls}))
        return dict(_leaves(answer)) if isinstance(answer, dict) else {}

    def _confused(self, outcome: Outcome) -> Iterator[tuple[str | None, str | None]]:
        expected, given = outcome.case.answer, outcome.answer.value
        if (names := (self._name(expected), self._name(given)))[0] != names[1]:
            yield names
            return
        wanted, got = self._slots(expected), self._slots(given)
        extra = {key: value for key, value in got.items() if wanted.get(key) != value}
        for key, value in wanted.items():
            if got.get(key) != value:
                # The value under another key, or else another value under this one.
                rival = next((other for other in extra if extra[other] == value), key)
                yield key, None if extra.pop(rival, None) is None else rival
        yield from ((None, key) for key in extra if key not in wanted)

    def _name(self, answer: Any) -> str | None:
        """Its label or tool. An object has neither, and is told apart by its slots."""
        if not self._meaning(answer):
            return None
        if self.task.wants_calls:
            return " + ".join(call["name"] for call in (answer if isinstance(answer, list) else [answer]))
        return None if isinstance(answer, dict) else answer if isinstance(answer, str) else compact(answer)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is given, by its path. Letter case, spacing, nulls and the keys' order do not count."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        if value:
            yield path, repr([sorted(_leaves(item)) for item in value])
    elif isinstance(value, float) and value.is_integer():
        yield path, compact(int(value))
    elif value is not None:
        yield path, compact(" ".join(value.casefold().split()) if isinstance(value, str) else value)

"""Which examples are held back, and in what order and how often the others are taught."""

import collections
import random
from collections.abc import Iterator, Sequence
from typing import Any

from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.tune.variation import Variations

_HELD_BACK_SHARE = 0.1
_LEAST_HELD_BACK = 4
_MOST_HELD_BACK = 200
# Enough lessons to learn a task, without going through a few examples endlessly or many only once.
_USUAL_LESSONS = 1200
_LEAST_EPOCHS, _MOST_EPOCHS = 2, 20


def hold_back(
    examples: Sequence[Example], task: Task, chance: random.Random
) -> tuple[list[Example], list[Example]]:
    """Those to learn from, and those to score. Copies of a text stay together, or the score would flatter."""
    by_text = collections.defaultdict(list)
    for example in examples:
        by_text[" ".join(example.text.casefold().split())].append(example)
    groups = list(by_text.values())
    chance.shuffle(groups)
    # Each label or tool is spread evenly through the order, but one example of it is always left to learn.
    kinds = [_kind(group[0].answer, task) for group in groups]
    totals, seen, places = collections.Counter(kinds), collections.Counter[str | None](), []
    for kind in kinds:
        seen[kind] += 1
        places.append(1 if seen[kind] == totals[kind] else (seen[kind] - chance.random()) / totals[kind])
    ordered = [group for _, group in sorted(zip(places, groups, strict=True), key=lambda pair: pair[0])]
    wanted = min(max(round(_HELD_BACK_SHARE * len(groups)), _LEAST_HELD_BACK), _MOST_HELD_BACK)
    count = min(wanted, len(groups) // 2)
    return [each for group in ordered[count:] for each in group], [group[0] for group in ordered[:count]]


def _kind(answer: Any, task: Task) -> str | None:
    if answer is None or task.schema is not None:
        return None
    return str(answer if task.tools is None else answer["name"])


def usual_epochs(num_examples: int) -> int:
    return min(max(round(_USUAL_LESSONS / num_examples), _LEAST_EPOCHS), _MOST_EPOCHS)


def teaching_order(
    examples: Sequence[Example], task: Task, epochs: int, chance: random.Random
) -> Iterator[tuple[str, Any]]:
    """Texts and their answers. The last epoch has them as they were written."""
    variations = Variations(examples, task, chance)
    for epoch in range(1, epochs + 1):
        for example in chance.sample(examples, len(examples)):
            yield variations.vary(example, swaps=epoch < epochs)

"""Times rivals turn about on the same inputs, so that a machine's changing load falls on all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from llmuxd.tools.bench.report import number
from llmuxd.tools.bench.results import Row, median, milliseconds

type Rival[T] = Callable[[T], object]

_SETTLING_SECONDS = 0.02  # an engine's threads spin for a while after its last step


def alternate[T](rivals: Sequence[Rival[T]], inputs: Sequence[T]) -> list[list[float]]:
    """Each rival's milliseconds for each input but the first, which warms it up."""
    samples: list[list[float]] = [[] for _ in rivals]
    for turn, given in enumerate(inputs):
        for offset in range(len(rivals)):
            index = (turn + offset) % len(rivals)
            time.sleep(_SETTLING_SECONDS)
            samples[index].append(milliseconds(partial(rivals[index], given)))
    return [times[1:] for times in samples]


def fastest[T](rivals: Mapping[str, Rival[T]], inputs: Sequence[T]) -> str:
    medians = map(median, alternate(list(rivals.values()), inputs))
    return min(zip(medians, rivals, strict=True))[1]


def speed_up(title: str, ours: list[float], theirs: list[float], at_least: float, note: str = "") -> Row:
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    times = f"{number(median(ours))} against {number(median(theirs))} ms"
    return Row(title, median(ratios), "x", ratios, at_least, note=f"{times}; {note}" if note else times)

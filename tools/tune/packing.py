"""Lays several lessons end to end with no padding, and with the tokens that they begin with only once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmuxd.daemon.common.tokens import common_prefix
from llmuxd.tools.tune.lessons import Lesson

# Attention's cost grows with the square of a pack's length, and its memory is about 2 MiB a token.
_MOST_OWN_TOKENS = 512
_SHARED = -1


class Pack(NamedTuple):
    tokens: Tensor
    positions: Tensor
    visible: Tensor
    wanted: Tensor  # the tokens that are followed by one of an answer
    targets: Tensor  # those that follow


def packs(lessons: Sequence[Lesson]) -> Iterator[Pack]:
    first = lessons[0].prompt
    # A prompt's last token stays its own, since it is the one that predicts the answer's first.
    shared = min(min(common_prefix(first, lesson.prompt), len(lesson.prompt) - 1) for lesson in lessons)
    group: list[Lesson] = []
    for lesson in lessons:
        if group and sum(each.length - shared for each in (*group, lesson)) > _MOST_OWN_TOKENS:
            yield _pack(shared, group)
            group = []
        group.append(lesson)
    yield _pack(shared, group)


def _pack(shared: int, lessons: Sequence[Lesson]) -> Pack:
    tokens, positions, owners = list(lessons[0].prompt[:shared]), list(range(shared)), [_SHARED] * shared
    wanted: list[int] = []
    targets: list[int] = []
    for index, lesson in enumerate(lessons):
        own = [*lesson.prompt[shared:], *lesson.answer[:-1]]
        tokens += own
        positions += range(shared, shared + len(own))
        owners += [index] * len(own)
        wanted += range(len(tokens) - len(lesson.answer), len(tokens))
        targets += lesson.answer
    owner = torch.tensor(owners)
    visible = ((owner[:, None] == owner) | (owner == _SHARED)).tril()
    return Pack(
        torch.tensor(tokens), torch.tensor(positions), visible, torch.tensor(wanted), torch.tensor(targets)
    )

"""Weighs the branches of a choice by their logits."""

import math
from collections.abc import Sequence

from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.runtime.engine.sampler import Sampler
from llmuxd.daemon.runtime.engine.step import Pick


class BranchScorer:
    """Scores branch points in order, one for each pick. A point's branches are sets of tokens."""

    def __init__(self, sampler: Sampler, points: Sequence[Sequence[Sequence[int]]]) -> None:
        self._sampler = sampler
        self._points = points
        self.shares: list[list[float]] = []  # for each point so far, how its probability is divided

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        logits, branches = self._sampler.logits(rows[0]), self._points[len(self.shares)]
        top = max(logits[token] for branch in branches for token in branch)
        weights = [sum(math.exp(logits[token] - top) for token in branch) for branch in branches]
        self.shares.append([weight / sum(weights) for weight in weights])
        return Pick([], done=True)

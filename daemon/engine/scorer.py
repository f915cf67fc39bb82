"""Weighs the branches of a choice by their logits."""

import math
from collections.abc import Sequence

from llmuxd.daemon.engine.sampler import Sampler
from llmuxd.daemon.engine.step import Pick
from llmuxd.daemon.tokens import Tokens


class BranchScorer:
    """Reads one row and shares its probability between branches, each a set of tokens."""

    def __init__(self, sampler: Sampler, branches: Sequence[Sequence[int]]) -> None:
        self._sampler = sampler
        self._branches = branches
        self.shares: list[float] = []

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        logits = self._sampler.logits(rows[0])
        top = max(logits[token] for branch in self._branches for token in branch)
        weights = [sum(math.exp(logits[token] - top) for token in branch) for branch in self._branches]
        self.shares = [weight / sum(weights) for weight in weights]
        return Pick([], done=True)

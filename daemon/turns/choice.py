"""Scores a fixed set of options as the start and end of a reply.

The options' tokens form a trie. Probability is shared out only where it branches, so a long option pays
nothing for its length, and the sum is one. An option that is a prefix of another branches off by ending.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from llmuxd.daemon.engine.sampler import Sampler
from llmuxd.daemon.engine.scorer import BranchScorer
from llmuxd.daemon.engine.vocabulary import Vocabulary
from llmuxd.daemon.scheduler.job import Job
from llmuxd.daemon.tokens import Tokens, common_prefix
from llmuxd.daemon.turns.generation import Prompt
from llmuxd.daemon.turns.turn import JobListener, Turn
from llmuxd.protocol.errors import Code, LlmuxdError

# Each branch point takes a lane and a logit row while it is scored.
_AT_ONCE = 4
_END = -1
# A model that has finished an answer usually writes one of these before it ends its turn.
_CLOSING_MARKS = ".,!;\n"


class BranchPoint(NamedTuple):
    path: Tokens
    options_by_token: dict[int, list[int]]


class Chooser:
    def __init__(self, sampler: Sampler, vocabulary: Vocabulary) -> None:
        self._sampler = sampler
        self._vocabulary = vocabulary
        closers = (vocabulary.encode(mark, continues=True) for mark in _CLOSING_MARKS)
        self._endings = vocabulary.end_tokens | {tokens[0] for tokens in closers if len(tokens) == 1}

    def branch_points(self, options: Sequence[str]) -> list[BranchPoint]:
        """Shortest path first. Tokenizes, so it runs on a text worker."""
        spelled = [self._vocabulary.encode(self._vocabulary.escape(option)) for option in options]
        points = []
        groups = [list(range(len(options)))]
        for group in groups:
            depth = min(common_prefix(spelled[group[0]], spelled[index]) for index in group)
            branches: dict[int, list[int]] = {}
            for index in group:
                branches.setdefault(
                    spelled[index][depth] if depth < len(spelled[index]) else _END, []
                ).append(index)
            if len(branches) == 1:
                raise LlmuxdError(Code.INVALID_REQUEST, f"options {group[0]} and {group[1]} are the same")
            points.append(BranchPoint(spelled[group[0]][:depth], branches))
            groups += [branch for branch in branches.values() if len(branch) > 1]
        return points

    async def probabilities(
        self, turn: Turn, prompt: Prompt, points: list[BranchPoint], count: int
    ) -> list[float]:
        probabilities = [1.0] * count
        turn.progress.prompt_tokens = turn.progress.cached_tokens = len(prompt.tokens)

        async def score(point: BranchPoint) -> None:
            branches = [
                tuple(self._endings - point.options_by_token.keys()) if token == _END else (token,)
                for token in point.options_by_token
            ]
            scorer = BranchScorer(self._sampler, branches)
            tokens = prompt.tokens + point.path
            job = Job(turn.caller.uid, turn.caller.pid, turn.delivery.rank, tokens, len(tokens) + 1, scorer)
            job.owner, job.system_length, job.scratch = (
                prompt.owner,
                prompt.system_length,
                point is not points[0],
            )
            await turn.compute(job, JobListener(turn))
            if point is points[0]:
                turn.progress.cached_tokens = max(0, len(tokens) - max(job.computed_prompt, len(point.path)))
            for share, indexes in zip(scorer.shares, point.options_by_token.values(), strict=True):
                for index in indexes:
                    probabilities[index] *= share

        await score(points[0])
        for start in range(1, len(points), _AT_ONCE):
            await asyncio.gather(*map(score, points[start : start + _AT_ONCE]))
        turn.moments.first_token = turn.clock()
        return probabilities

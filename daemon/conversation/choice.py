"""Scores a fixed set of options as the start and end of a reply.

The options' tokens form a trie. Probability is shared out only where it branches, so a long option pays
nothing for its length, and the sum is one. An option that is a prefix of another branches off by ending.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from llmuxd.daemon.common.tokens import Tokens, common_prefix
from llmuxd.daemon.conversation.generation import Prompt
from llmuxd.daemon.conversation.turn import JobListener, Turn
from llmuxd.daemon.decoding.scorer import BranchScorer
from llmuxd.daemon.runtime.engine.sampler import Sampler
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.protocol.errors import Code, LlmuxdError

# Each job that walks the trie takes a lane, which may be some conversation's.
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
        """The root comes first. Tokenizes, so it runs on a text worker."""
        spelled = [
            self._vocabulary.encode(self._vocabulary.escape(option), continues=True) for option in options
        ]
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
        walks = [points[:1], *_walks(points)]
        scorers = [BranchScorer(self._sampler, [self._branches(point) for point in walk]) for walk in walks]
        root = _job(turn, prompt, walks[0], scorers[0], None)
        jobs = [
            root,
            *(_job(turn, prompt, *entry, root) for entry in zip(walks[1:], scorers[1:], strict=True)),
        ]
        progress, root_length = turn.progress, len(root.tokens)
        progress.prompt_tokens = len(prompt.tokens)
        # All are queued at once, so that no other work comes between them and evicts the question.
        tasks = [asyncio.ensure_future(turn.compute(prompt.runtime, job, JobListener(turn))) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        turn.moments.first_token = turn.clock()
        progress.cached_tokens = max(0, root_length - root.computed_prompt)
        progress.restored_tokens = min(root.restored_prompt, progress.cached_tokens)
        progress.prompt_tokens = progress.cached_tokens + sum(job.computed_prompt for job in jobs)

        probabilities = [1.0] * count
        for walk, scorer in zip(walks, scorers, strict=True):
            for point, shares in zip(walk, scorer.shares, strict=True):
                for share, indexes in zip(shares, point.options_by_token.values(), strict=True):
                    for index in indexes:
                        probabilities[index] *= share
        return probabilities

    def _branches(self, point: BranchPoint) -> list[tuple[int, ...]]:
        return [
            tuple(self._endings - point.options_by_token.keys()) if token == _END else (token,)
            for token in point.options_by_token
        ]


def _walks(points: list[BranchPoint]) -> list[list[BranchPoint]]:
    """Deals the root's subtrees out evenly. Each is walked depth first, so no token is computed twice."""
    depth = len(points[0].path)
    in_order = sorted(points[1:], key=lambda point: point.path)
    subtrees = [list(group) for _, group in itertools.groupby(in_order, lambda point: point.path[depth])]
    walks: list[list[BranchPoint]] = [[] for _ in subtrees[:_AT_ONCE]]
    for subtree in sorted(subtrees, key=len, reverse=True):
        min(walks, key=len).extend(subtree)
    return walks


def _job(turn: Turn, prompt: Prompt, walk: list[BranchPoint], scorer: BranchScorer, root: Job | None) -> Job:
    length, paths = len(prompt.tokens), [point.path for point in walk]
    forks = ((common_prefix(last, path), path) for last, path in itertools.pairwise(paths))
    return Job(
        prompt.runtime.cache_key(turn.caller.uid, prompt.adapter),
        turn.caller.pid,
        turn.delivery.rank,
        prompt.tokens + paths[0],
        max_length=length + max(map(len, paths)) + 1,
        picker=scorer,
        owner=prompt.owner,
        system_length=prompt.system_length,
        history_length=prompt.history_length,
        after=root,
        scratch=root is not None,
        branches=deque((length + shared, path[shared:]) for shared, path in forks),
        adapter=prompt.adapter,
    )

"""Picks the tokens of a reply from its logits."""

import collections
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.daemon.runtime.engine.sampler import Chain, Sampler, Sampling
from llmuxd.daemon.runtime.engine.step import Pick
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.protocol.errors import Code, LlmuxdError

_PENALTY_WINDOW = 64
# After a rejected token: list the allowed ones if they are few, else draw again, and only then list them all.
_QUICK_LIST_EFFORT = 1500
_REDRAWS = 48
LONGEST_JUMP = 256


class Spelling(NamedTuple):
    """What a token adds to the reply."""

    text: bytes
    counts: bool = True  # towards `max_tokens`
    adjusted: tuple[str, ...] = ()  # JSON pointers of the numbers in it that are not the model's own


class FreeWriter:
    """Samples an unconstrained reply."""

    def __init__(self, sampler: Sampler, vocabulary: Vocabulary, sampling: Sampling) -> None:
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._chain = Chain(sampling)
        self._sampling = sampling
        self._counts: collections.Counter[int] = collections.Counter()
        self._recent: collections.deque[int] = collections.deque(maxlen=_PENALTY_WINDOW)
        self._own_logits: dict[int, float] = {}  # the model's, where the row in hand has been altered
        self.confidence: float | None = None
        self.opening = Pick([])  # what is known of the reply before anything is computed

    def most_tokens(self, max_tokens: int) -> int:
        """How many tokens it may take to write `max_tokens` that count."""
        return max_tokens

    def spell(self, token: int) -> Spelling:
        """Runs on the loop, once for each of the reply's tokens in turn."""
        return Spelling(self._vocabulary.piece(token))

    def ending(self) -> Spelling:
        """What follows the last token of a reply that is whole."""
        return Spelling(b"")

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        tokens: list[int] = []
        accepted = 0
        for row in rows:
            self._own_logits.clear()
            self._penalise(row)
            token = self._draw(row)
            if token in self._vocabulary.end_tokens:
                return Pick(tokens, accepted, done=True)
            tokens.append(token)
            self._recent.append(token)
            if self._sampling.frequency_penalty or self._sampling.presence_penalty:
                self._counts[token] += 1
            # A guess is kept only when it is the token that was drawn, so guessing never changes a reply.
            if accepted == len(guesses) or token != guesses[accepted]:
                break
            accepted += 1
        return self._complete(tokens, accepted)

    def _penalise(self, row: int) -> None:
        sampling, penalty = self._sampling, self._sampling.repeat_penalty
        if penalty == 1.0 and not self._counts:
            return
        logits = self._sampler.logits(row)
        for token in set(self._recent) if penalty != 1.0 else ():
            self._alter(logits, token, logits[token] * (1 / penalty if logits[token] > 0 else penalty))
        for token, count in self._counts.items():
            cost = count * sampling.frequency_penalty + sampling.presence_penalty
            self._alter(logits, token, logits[token] - cost)

    def _alter(self, logits: Any, token: int, value: float) -> None:
        self._own_logits.setdefault(token, logits[token])
        logits[token] = value

    def _draw(self, row: int) -> int:
        return self._sampler.draw(self._chain, row)

    def _complete(self, tokens: list[int], accepted: int) -> Pick:
        return Pick(tokens, accepted)


class ConstrainedWriter(FreeWriter, ABC):
    """Draws as if there were no constraint, and among the allowed tokens only if that one is refused.

    Its confidence is the product of the model's own probabilities for the tokens that chose between replies.
    Text that every reply would have there says nothing about this one, whether it was drawn or jumped over.
    """

    confidence: float

    def __init__(
        self, sampler: Sampler, vocabulary: Vocabulary, sampling: Sampling, index: TokenIndex
    ) -> None:
        super().__init__(sampler, vocabulary, sampling)
        self._index = index
        self.confidence = 1.0

    @abstractmethod
    def _accept(self, token: int) -> bool:
        """Moves past the token, if it is allowed."""

    @abstractmethod
    def _allowed(self, effort: int | None) -> Sequence[int] | None: ...

    @property
    @abstractmethod
    def _can_end(self) -> bool: ...

    def _may_replace(self, token: int) -> bool:
        """Whether an allowed token is fit to take the place of a refused one."""
        return True

    def _draw(self, row: int) -> int:
        token = super()._draw(row)
        return token if self._accept(token) else self._replace(token, row)

    def _probability(self, row: int, token: int) -> float:
        """As the model saw it. It undoes the row's penalties and masks, so it comes after the draw."""
        logits = self._sampler.logits(row)
        for altered, logit in self._own_logits.items():
            logits[altered] = logit
        return self._sampler.probability(row, token, self._vocabulary.size)

    def _replace(self, token: int, row: int) -> int:
        allowed = self._allowed(_QUICK_LIST_EFFORT)
        if allowed is None:
            logits = self._sampler.logits(row)
            for _ in range(_REDRAWS):
                self._alter(logits, token, -math.inf)
                token = super()._draw(row)
                if self._may_replace(token) and self._accept(token):
                    return token
            allowed = self._allowed(None)
        candidates = [*(allowed or ()), *(self._vocabulary.end_tokens if self._can_end else ())]
        return self._draw_among(row, list(filter(self._may_replace, candidates)) or candidates)

    def _draw_among(self, row: int, tokens: Sequence[int]) -> int:
        if tokens and self._accept(token := self._sampler.draw_among(self._chain, row, tokens)):
            return token
        raise LlmuxdError(
            Code.INVALID_REQUEST, "the model has no token for the text that the grammar requires"
        )

    def _tokens_for(self, text: bytes) -> list[int]:
        tokens = self._vocabulary.encode(text.decode(errors="ignore"), continues=True) if text else ()
        # They differ when the text starts inside a character, or spells a control token.
        return list(tokens) if self._vocabulary.spell(tokens) == text else []

"""Picks the tokens of a reply from its logits."""

import collections
import math

from llmuxd.daemon.engine.sampler import Chain, Sampler, Sampling
from llmuxd.daemon.engine.step import Pick
from llmuxd.daemon.engine.vocabulary import Vocabulary
from llmuxd.daemon.structured.matcher import State
from llmuxd.daemon.structured.token_index import TokenIndex
from llmuxd.daemon.tokens import Tokens
from llmuxd.protocol.errors import Code, LlmuxdError

_PENALTY_WINDOW = 64
# After a rejected token: list the allowed ones if they are few, else draw again, and only then list them all.
_QUICK_LIST_EFFORT = 1500
_REDRAWS = 48
_MOST_HABITS = 256
_LONGEST_JUMP = 256


class FreeWriter:
    """Samples an unconstrained reply."""

    def __init__(self, sampler: Sampler, vocabulary: Vocabulary, sampling: Sampling) -> None:
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._chain = Chain(sampling)
        self._penalty = sampling.repeat_penalty
        self._recent: collections.deque[int] = collections.deque(maxlen=_PENALTY_WINDOW)
        self.opening = Pick([])  # what is known of the reply before anything is computed

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        tokens: list[int] = []
        accepted = 0
        for row in rows:
            if self._penalty != 1.0:
                self._penalise(row)
            token = self._draw(row)
            if token in self._vocabulary.end_tokens:
                return Pick(tokens, accepted, done=True)
            tokens.append(token)
            self._recent.append(token)
            # A guess is kept only when it is the token that was drawn, so guessing never changes a reply.
            if accepted == len(guesses) or token != guesses[accepted]:
                break
            accepted += 1
        return self._complete(tokens, accepted)

    def _penalise(self, row: int) -> None:
        logits = self._sampler.logits(row)
        for token in set(self._recent):
            logits[token] *= 1 / self._penalty if logits[token] > 0 else self._penalty

    def _draw(self, row: int) -> int:
        return self._sampler.draw(self._chain, row)

    def _complete(self, tokens: list[int], accepted: int) -> Pick:
        return Pick(tokens, accepted)


class Habits:
    """How the model last spelled the end of a stretch of forced text. It is often not the tokenizer's way."""

    def __init__(self) -> None:
        self._spellings: dict[int, tuple[int, ...]] = {}

    def likely(self, token: int) -> tuple[int, ...]:
        return self._spellings.get(token, (token,))

    def record(self, token: int, spelling: tuple[int, ...]) -> None:
        if len(self._spellings) >= _MOST_HABITS:
            self._spellings.clear()
        self._spellings[token] = spelling


class GrammarWriter(FreeWriter):
    """Samples a reply that a grammar accepts, writing the text that it forces without asking the model."""

    def __init__(
        self,
        sampler: Sampler,
        vocabulary: Vocabulary,
        sampling: Sampling,
        state: State,
        index: TokenIndex,
        habits: Habits | None,
    ) -> None:
        """Without `habits`, forced text is sampled like any other."""
        super().__init__(sampler, vocabulary, sampling)
        self._state = state
        self._index = index
        self._habits = habits
        self._left_open: int | None = None  # the last forced token, which the model is spelling its own way
        self._spelling: list[int] = []
        self.opening = self._complete([], 0)

    def _accept(self, token: int) -> bool:
        if token in self._vocabulary.end_tokens:
            return self._state.can_end
        piece = self._vocabulary.piece(token)
        state = self._state.advance(piece) if piece else None
        if state is not None:
            self._state = state
            self._note_spelling(token)
        return state is not None

    def _note_spelling(self, token: int) -> None:
        if self._habits is None or self._left_open is None:
            return
        self._spelling.append(token)
        beyond = len(self._vocabulary.spell(self._spelling)) - len(self._vocabulary.piece(self._left_open))
        if beyond >= 0:
            # A token that runs on past the forced text was a choice, which the next reply may not share.
            self._habits.record(self._left_open, tuple(self._spelling[:-1] if beyond else self._spelling))
            self._left_open = None

    def _draw(self, row: int) -> int:
        token = super()._draw(row)
        if self._accept(token):
            return token
        allowed = self._index.allowed(self._state, _QUICK_LIST_EFFORT)
        if allowed is None:
            logits = self._sampler.logits(row)
            for _ in range(_REDRAWS):
                logits[token] = -math.inf
                token = super()._draw(row)
                if self._accept(token):
                    return token
            allowed = self._index.allowed(self._state, None)
        candidates = [*(allowed or ()), *(self._vocabulary.end_tokens if self._state.can_end else ())]
        if candidates and self._accept(token := self._sampler.draw_among(self._chain, row, candidates)):
            return token
        raise LlmuxdError(
            Code.INVALID_REQUEST, "the model has no token for the text that the grammar requires"
        )

    def _complete(self, tokens: list[int], accepted: int) -> Pick:
        likely: tuple[int, ...] = ()
        while self._habits and len(tokens) <= _LONGEST_JUMP and (forced := self._forced_tokens()):
            after = self._state.advance(self._vocabulary.spell(forced))
            # The model may prefer a token that runs on past the forced text, so the last is its own.
            last = None if after is not None and (after.must_end or after.forced()) else forced.pop()
            for token in forced:
                self._accept(token)
            tokens += forced
            if last is not None:
                likely = self._habits.likely(last)
                if self._left_open is None:
                    self._left_open, self._spelling = last, []
                break
        return Pick(tokens, accepted, self._state.must_end, likely)

    def _forced_tokens(self) -> list[int]:
        data = self._state.forced()
        tokens = self._vocabulary.encode(data.decode(errors="ignore"), continues=True) if data else ()
        # They differ when the text starts inside a character, or spells a control token.
        return list(tokens) if self._vocabulary.spell(tokens) == data else []

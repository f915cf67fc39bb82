"""Samples a reply under a GBNF grammar."""

from collections.abc import Sequence

from llmuxd.daemon.decoding.pickers import LONGEST_JUMP, ConstrainedWriter
from llmuxd.daemon.decoding.structured.matcher import State
from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.daemon.runtime.engine.sampler import Sampler, Sampling
from llmuxd.daemon.runtime.engine.step import Pick
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary

_MOST_SPELLINGS = 256


class SpellingCache:
    """How the model last spelled the end of a stretch of forced text. It is often not the tokenizer's way."""

    def __init__(self) -> None:
        self._spellings: dict[int, tuple[int, ...]] = {}

    def likely(self, token: int) -> tuple[int, ...]:
        return self._spellings.get(token, (token,))

    def record(self, token: int, spelling: tuple[int, ...]) -> None:
        if len(self._spellings) >= _MOST_SPELLINGS:
            self._spellings.clear()
        self._spellings[token] = spelling


class GrammarWriter(ConstrainedWriter):
    """Samples a reply that a grammar accepts, writing the text that it forces without asking the model."""

    def __init__(
        self,
        sampler: Sampler,
        vocabulary: Vocabulary,
        sampling: Sampling,
        index: TokenIndex,
        state: State,
        spellings: SpellingCache | None,
    ) -> None:
        """Without `spellings`, forced text is sampled like any other."""
        super().__init__(sampler, vocabulary, sampling, index)
        self._state = state
        self._spellings = spellings
        self._left_open: int | None = None  # the last forced token, which the model is spelling its own way
        self._spelling: list[int] = []
        self.opening = self._complete([], 0)

    def _draw(self, row: int) -> int:
        forced = self._state.forced()
        token = super()._draw(row)
        if not forced or len(self._vocabulary.piece(token)) > len(forced):
            self.confidence *= self._probability(row, token)
        return token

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
        if self._spellings is None or self._left_open is None:
            return
        self._spelling.append(token)
        beyond = len(self._vocabulary.spell(self._spelling)) - len(self._vocabulary.piece(self._left_open))
        if beyond >= 0:
            # A token that runs on past the forced text was a choice, which the next reply may not share.
            self._spellings.record(self._left_open, tuple(self._spelling[:-1] if beyond else self._spelling))
            self._left_open = None

    def _allowed(self, effort: int | None) -> Sequence[int] | None:
        return self._index.allowed(self._state, effort)

    @property
    def _can_end(self) -> bool:
        return self._state.can_end

    def _complete(self, tokens: list[int], accepted: int) -> Pick:
        likely: tuple[int, ...] = ()
        while (
            self._spellings
            and len(tokens) <= LONGEST_JUMP
            and (forced := self._tokens_for(self._state.forced()))
        ):
            after = self._state.advance(self._vocabulary.spell(forced))
            # The model may prefer a token that runs on past the forced text, so the last is its own.
            last = None if after is not None and (after.must_end or after.forced()) else forced.pop()
            for token in forced:
                self._accept(token)
            tokens += forced
            if last is not None:
                likely = self._spellings.likely(last)
                if self._left_open is None:
                    self._left_open, self._spelling = last, []
                break
        return Pick(tokens, accepted, self._state.must_end, likely)

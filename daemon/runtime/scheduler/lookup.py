"""Guesses a reply's next tokens by finding its latest ones earlier in the conversation."""

from llmuxd.daemon.common.tokens import Tokens, common_prefix

MAX_GUESSES = 15
_MIN_MATCH = 4
_FIRST_MATCH = 6  # until a reply has shown that it quotes
_MAX_MATCH = 32


class PromptLookup:
    """A wrong guess costs much of a step, so after misses only longer matches are trusted."""

    __slots__ = ("_needed",)

    def __init__(self) -> None:
        self._needed = _FIRST_MATCH

    def propose(self, tokens: Tokens, most: int) -> Tokens:
        width = tokens.itemsize
        data = tokens.tobytes()
        found = data.rfind(data[-self._needed * width :], 0, len(data) - width)
        if found < 0 or found % width:
            return tokens[:0]
        end = found // width + self._needed
        matched = common_prefix(tokens[max(0, end - _MAX_MATCH) : end][::-1], tokens[-_MAX_MATCH:][::-1])
        # The engine's kernels work on four rows at a time, and the token before the guesses is one of them.
        count = 3 if matched < 8 else 7 if matched < 16 else MAX_GUESSES
        return tokens[end : end + min(count, most)]

    def record(self, guessed: int, accepted: int) -> None:
        if accepted * 2 < guessed:
            self._needed = min(self._needed + 2, _MAX_MATCH)
        elif accepted == guessed:
            self._needed = max(self._needed - 1, _MIN_MATCH)

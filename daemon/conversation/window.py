"""Fits a conversation into its window by letting the oldest turns go. Runs on the text workers."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.storage.history import History, Message
from llmuxd.protocol.errors import Code, LlmuxdError

# Text that was tokenized before is rendered again only in part, and its tokens are cached.
_KNOWN_TEXT_DIVISOR = 8
_TRIM_PASSES = 4  # over the whole history, to find where to cut it
_TEMPLATE_TOKENS = 32  # more than a template puts round a message
_SEAM_TOKENS = 4  # text may be tokenized otherwise where it is cut, and where it meets the template


def extending_work(history: History, added_bytes: int) -> int:
    """For the text workers: what it takes to add to a history that has room."""
    return added_bytes + history.size // _KNOWN_TEXT_DIVISOR


def trimming_work(history: History) -> int:
    return _TRIM_PASSES * history.work_size


class Fit(NamedTuple):
    base: History  # what remains before the new messages
    prompt: Tokens
    dropped_turns: int


@dataclass(frozen=True)
class Window:
    prompter: Prompter
    tokens: int
    history_bytes: int
    may_drop: bool

    def reply_room(self, max_tokens: int) -> int:
        return max(1, min(max_tokens, self.tokens // 4))

    def require(self, prompt_tokens: int, room: int, size: int = 0) -> None:
        if error := self._overflow(prompt_tokens, room, size):
            raise error

    def require_preamble(self, history: History) -> None:
        if error := self._overflow(history.system_length, 1, 0):
            tools = history.tool_length
            message = error.message + (f"; the tools take {tools} of them" if tools else "")
            raise LlmuxdError(error.code, message, **error.details, tool_tokens=tools)

    def _overflow(self, prompt_tokens: int, room: int, size: int) -> LlmuxdError | None:
        if prompt_tokens + room > self.tokens:
            message = (
                f"{prompt_tokens} tokens and {room} for the reply do not fit the window of {self.tokens}"
            )
            return LlmuxdError(Code.CONTEXT_OVERFLOW, message, asked=prompt_tokens + room, limit=self.tokens)
        if size > self.history_bytes:
            message = f"{size} bytes of text do not fit the history limit of {self.history_bytes}"
            return LlmuxdError(Code.CONTEXT_OVERFLOW, message, asked=size, limit=self.history_bytes)
        return None

    def fitting_work(self, history: History, added_bytes: int, room: int) -> int:
        """For the text workers: what `fit` may take. A token is at least a byte."""
        most_tokens = len(history.prefix) + added_bytes + _TEMPLATE_TOKENS
        may_overflow = most_tokens + room > self.tokens or history.size + added_bytes > self.history_bytes
        return extending_work(history, added_bytes) + (trimming_work(history) if may_overflow else 0)

    def fit(self, history: History, added: Sequence[Message], room: int, later_room: int = 0) -> Fit:
        """`later_room` is for a later turn's reply. It is not required, but a refusal's advice leaves it."""
        added_size = sum(message.size for message in added)

        def attempt(base: History, dropped: int) -> tuple[Fit, LlmuxdError | None]:
            prompt = self.prompter.prompt(base, added)
            return Fit(base, prompt, dropped), self._overflow(len(prompt), room, base.size + added_size)

        fit, error = attempt(history, 0)
        if error is None:
            return fit
        # A turn that is being continued, as with a tool's result, cannot lose its own beginning.
        most = len(history.turn_starts()) - (not added or added[0].role != "user")
        if self.may_drop and most > 0:
            fit, error = attempt(self._without(history, most), most)
        if error:
            raise self._advise(error, fit, added, max(room, later_room))
        counts = range(min(self._low_water(history), most), most + 1)
        count = counts[
            bisect.bisect_left(
                counts, True, key=lambda count: not attempt(self._without(history, count), count)[1]
            )
        ]
        return attempt(self._without(history, count), count)[0]

    def _advise(self, error: LlmuxdError, least: Fit, added: Sequence[Message], room: int) -> LlmuxdError:
        """Adds how much would fit beside what cannot leave the window."""
        if not added:
            free = max(0, self.tokens - len(least.prompt))
            message = f"{error.message}; there is room for a reply of {free} tokens"
            return LlmuxdError(error.code, message, **error.details, free=free)
        around = [*added[:-1], replace(added[-1], text="")]
        try:
            taken = len(self.prompter.prompt(least.base, around))
        except LlmuxdError:
            return error  # a template may refuse an empty message
        free = max(0, self.tokens - taken - room - _SEAM_TOKENS)
        most_bytes = max(0, self.history_bytes - least.base.size - sum(message.size for message in around))
        head = self.prompter.leading(added[-1].text, free).encode()[:most_bytes].decode(errors="ignore")
        message = (
            f"{error.message}; with {room} left for a reply, there is room for {free} tokens of this text, "
            f"or its first {len(head)} characters"
        )
        amounts = {"free": free, "free_chars": len(head), "free_bytes": len(head.encode())}
        return LlmuxdError(error.code, message, **error.details, **amounts)

    def trimmed(self, history: History) -> History:
        """What the next turn will build on if it overflows."""
        return self._without(history, self._low_water(history))

    def _low_water(self, history: History) -> int:
        """How many turns to drop so that the rest fill half the room, or only the latest is left.

        What stays has to be recomputed, so dropping many at once makes that rare. The count depends on
        nothing but the history, which lets idle time compute the result beforehand.
        """
        most_tokens = (self.tokens + history.system_length) // 2
        most_bytes = (self.history_bytes + history.preamble.size) // 2

        def is_low(count: int) -> bool:
            rest = self._without(history, count)
            return len(rest.prefix) <= most_tokens and rest.size <= most_bytes

        return 1 + bisect.bisect_left(range(1, len(history.turn_starts()) - 1), True, key=is_low)

    def _without(self, history: History, turns: int) -> History:
        starts = history.turn_starts()
        cut = starts[turns] if turns < len(starts) else len(history.messages)
        return self.prompter.start(history.preamble, history.messages[cut:], history.first + cut)

"""Totals over the turns that have ended."""

from collections import Counter
from collections.abc import Callable

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.timings import Latencies
from llmuxd.daemon.conversation.operation import Answer
from llmuxd.daemon.conversation.turn import Turn
from llmuxd.protocol.errors import Code, LlmuxdError

# Counted from zero, since a monitor cannot see the rise of a series that it first meets at one.
_OUTCOMES = (
    *("stop", "length", "tool_calls", "aborted"),
    *(code.value for code in Code if code not in (Code.UNKNOWN_METHOD, Code.FORBIDDEN, Code.DISCONNECTED)),
)


class TurnStats:
    def __init__(self, on_first_text: Callable[[float], None], is_capped: bool) -> None:
        """Under `cpu_percent`, normal turns are slow on purpose, so `on_first_text` does not hear of it."""
        self._on_first_text = on_first_text
        self._lowest_judged = Rank.INTERACTIVE if is_capped else Rank.NORMAL
        self.latencies = Latencies()
        self.outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self.prompt_tokens = self.cached_tokens = self.restored_tokens = 0

    def record(self, turn: Turn, answer: Answer) -> None:
        self.outcomes[answer.code if isinstance(answer, LlmuxdError) else answer.get("finish", "stop")] += 1
        moments, progress, latencies = turn.moments, turn.progress, self.latencies
        if moments.admitted and moments.restored and moments.first_token:
            self.prompt_tokens += progress.prompt_tokens
            self.cached_tokens += progress.cached_tokens
            self.restored_tokens += progress.restored_tokens
            latencies.queue.record(moments.admitted - moments.arrived)
            if progress.restored_tokens:
                latencies.restore.record(moments.restored - moments.admitted)
            latencies.prompt.record(moments.first_token - moments.restored)
            latencies.first_token.record(moments.first_token - moments.arrived)
            if turn.delivery.rank <= self._lowest_judged:
                self._on_first_text(moments.first_token - moments.arrived)

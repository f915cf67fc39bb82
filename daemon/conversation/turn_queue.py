"""Where every turn is taken in, within the bounds on waiting work, and accounted for when it ends."""

from collections import Counter
from collections.abc import Awaitable, Callable

from llmuxd.daemon.common.origin import Origin, Rank
from llmuxd.daemon.common.timings import Latencies
from llmuxd.daemon.conversation.operation import Caller, Operation, Result
from llmuxd.daemon.conversation.turn import Delivery, Turn
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.shares import Charge, Scope, Shares
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.protocol.errors import Code, LlmuxdError

_MIN_RETRY_MS = 10
# A flood of other work cannot fill these places in the queue.
_INTERACTIVE_PLACES = 8
OPERATION_BYTES = 6144  # its task, callbacks and counters
# Counted from zero, since a monitor cannot see the rise of a series that it first meets at one.
_OUTCOMES = (
    *("stop", "length", "tool_calls", "aborted"),
    *(code.value for code in Code if code not in (Code.UNKNOWN_METHOD, Code.DISCONNECTED)),
)


def outcome_of(operation: Operation) -> str:
    answer = operation.answer
    return answer.code if isinstance(answer, LlmuxdError) else str((answer or {}).get("finish", "stop"))


class TurnQueue:
    def __init__(self, driver: Driver, budget: BufferBudget, latencies: Latencies, most_turns: int) -> None:
        self._driver = driver
        self._budget = budget
        self._latencies = latencies
        self._most_turns = most_turns
        self._places = Shares(most_turns + _INTERACTIVE_PLACES, interactive_reserve=_INTERACTIVE_PLACES)
        self.outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self.prompt_tokens = self.cached_tokens = self.restored_tokens = 0
        self.on_first_text: Callable[[float], None] = lambda seconds: None
        self.on_memory_refusal: Callable[[str, int], None] = lambda reason, blocks: None

    def _retry_ms(self) -> int:
        return max(_MIN_RETRY_MS, round(self._driver.scheduler.seconds_until_room() * 1000))

    def busy(self, message: str, **details: int) -> LlmuxdError:
        return LlmuxdError(Code.BUSY, message, retry_after_ms=self._retry_ms(), **details)

    def out_of_buffers(self, charge: Charge, size: int, use: Use) -> LlmuxdError:
        """The answer to a request for which `charge` could not grow to `size`."""
        self.on_memory_refusal(f"no buffer space for {use.name.lower()}", 0)
        return (charge.full_scope(size) or Scope.PROCESS).refusal(
            "the buffers", self._retry_ms(), asked=size, free=charge.room, limit=self._budget.limit
        )

    def charge(self, origin: Origin) -> Charge:
        return self._budget.charge(Use.REQUEST, origin.client, origin.interactive)

    def hold(self, charge: Charge, size: int) -> None:
        if not charge.try_resize(size):
            raise self.out_of_buffers(charge, size, Use.REQUEST)

    def require_room(self, origin: Origin) -> None:
        """For a request that is served on full buffers, but not any number of times."""
        charge = self.charge(origin)
        self.hold(charge, OPERATION_BYTES)
        charge.resize(0)

    def create(self, caller: Caller, delivery: Delivery, work: Callable[[Turn], Awaitable[Result]]) -> Turn:
        origin = Origin(caller.client, delivery.rank)
        if scope := self._places.full_scope(origin.client, 1, origin.interactive):
            raise scope.refusal("the places in the queue", self._retry_ms(), limit=self._most_turns)
        turn = Turn(caller, self._driver, delivery, self.charge(origin), work)
        self._places.add(origin.client, 1, origin.interactive)
        turn.on_finish.append(self._account)
        return turn

    def _account(self, turn: Operation) -> None:
        assert isinstance(turn, Turn)
        self._places.add(turn.origin.client, -1, turn.origin.interactive)
        self.outcomes[outcome_of(turn)] += 1
        moments, progress = turn.moments, turn.progress
        if moments.admitted and moments.restored and moments.first_token:
            self.prompt_tokens += progress.prompt_tokens
            self.cached_tokens += progress.cached_tokens
            self.restored_tokens += progress.restored_tokens
            self._latencies.queue.record(moments.admitted - moments.arrived)
            if progress.restored_tokens:
                self._latencies.restore.record(moments.restored - moments.admitted)
            self._latencies.prompt.record(moments.first_token - moments.restored)
            self._latencies.first_token.record(moments.first_token - moments.arrived)
            if turn.delivery.rank < Rank.BACKGROUND:
                self.on_first_text(moments.first_token - moments.arrived)

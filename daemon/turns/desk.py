"""Where every turn is taken in, within the bounds on waiting work, and accounted for when it ends."""

from collections import Counter
from collections.abc import Awaitable, Callable

from llmuxd.daemon.memory.buffers import BufferBudget, Charge, Use
from llmuxd.daemon.observe.timings import Latencies
from llmuxd.daemon.scheduler.driver import Driver
from llmuxd.daemon.scheduler.job import Rank
from llmuxd.daemon.turns.operation import Caller, Operation, Result
from llmuxd.daemon.turns.turn import Delivery, Turn
from llmuxd.protocol.errors import Code, LlmuxdError

_MIN_RETRY_MS = 10
# A flood of other work cannot fill these places in the queue.
_INTERACTIVE_PLACES = 8


def outcome_of(operation: Operation) -> str:
    answer = operation.answer
    return answer.code if isinstance(answer, LlmuxdError) else str((answer or {}).get("finish", "stop"))


class TurnDesk:
    def __init__(self, driver: Driver, budget: BufferBudget, latencies: Latencies, most_turns: int) -> None:
        self._driver = driver
        self._budget = budget
        self._latencies = latencies
        self._most_turns = most_turns
        self._open_turns = 0
        self.outcomes: Counter[str] = Counter()
        self.prompt_tokens = self.cached_tokens = self.restored_tokens = 0
        self.on_first_text: Callable[[float], None] = lambda seconds: None
        self.on_memory_refusal: Callable[[str, int], None] = lambda reason, blocks: None

    def busy(self, message: str, **details: int) -> LlmuxdError:
        retry_ms = max(_MIN_RETRY_MS, round(self._driver.scheduler.seconds_until_room() * 1000))
        return LlmuxdError(Code.BUSY, message, retry_after_ms=retry_ms, **details)

    def out_of_buffers(self, asked: int, use: Use) -> LlmuxdError:
        self.on_memory_refusal(f"no buffer space for {use.name.lower()}", 0)
        free = max(0, self._budget.room(use))
        return self.busy("the daemon's buffers are full", asked=asked, free=free, limit=self._budget.limit)

    def hold(self, charge: Charge, size: int) -> None:
        if not charge.try_resize(size):
            raise self.out_of_buffers(size, charge.use)

    def create(self, caller: Caller, delivery: Delivery, work: Callable[[Turn], Awaitable[Result]]) -> Turn:
        limit = self._most_turns
        if self._open_turns >= limit + (_INTERACTIVE_PLACES if delivery.rank is Rank.INTERACTIVE else 0):
            raise self.busy(f"{self._open_turns} turns are already waiting or running", limit=limit)
        turn = Turn(caller, self._driver, delivery, Charge(self._budget, Use.REQUEST), work)
        self._open_turns += 1
        turn.on_finish.append(self._account)
        return turn

    def _account(self, turn: Operation) -> None:
        assert isinstance(turn, Turn)
        self._open_turns -= 1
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

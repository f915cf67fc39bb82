"""Where every turn is taken in, within the bounds on waiting work."""

from collections.abc import Awaitable, Callable

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.operation import Answer, Caller, OperationQueue, Result
from llmuxd.daemon.conversation.turn import Delivery, Exchange, Turn
from llmuxd.daemon.conversation.turn_stats import TurnStats
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.shares import Charge, Scope, Shares
from llmuxd.daemon.runtime.scheduler.block_allocator import OnFailure
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.protocol.errors import Code, LlmuxdError

_MIN_RETRY_MS = 10
# A flood of other work cannot fill these places in the queue.
_INTERACTIVE_PLACES = 8
OPERATION_BYTES = 6144  # its task, callbacks and counters


class TurnQueue:
    def __init__(
        self, driver: Driver, budget: BufferBudget, stats: TurnStats, most_turns: int, on_refusal: OnFailure
    ) -> None:
        self._driver = driver
        self._budget = budget
        self._stats = stats
        self._most_turns = most_turns
        self._on_refusal = on_refusal
        self._places = Shares(most_turns + _INTERACTIVE_PLACES, interactive_reserve=_INTERACTIVE_PLACES)

    def _retry_ms(self) -> int:
        seconds = max((scheduler.seconds_until_room() for scheduler in self._driver.schedulers), default=1.0)
        return max(_MIN_RETRY_MS, round(seconds * 1000))

    def busy(self, message: str, **details: int) -> LlmuxdError:
        return LlmuxdError(Code.BUSY, message, retry_after_ms=self._retry_ms(), **details)

    def out_of_buffers(self, charge: Charge, size: int, use: Use) -> LlmuxdError:
        """The answer to a request for which `charge` could not grow to `size`."""
        self._on_refusal(f"no buffer space for {use.name.lower()}", 0)
        return (charge.full_scope(size) or Scope.PROCESS).refusal(
            "the buffers", self._retry_ms(), asked=size, free=charge.room, limit=self._budget.limit
        )

    def charge(self, origin: Origin) -> Charge:
        return self._budget.charge(Use.REQUEST, origin.client, origin.interactive)

    def hold(self, charge: Charge, size: int) -> None:
        if charge.try_resize(size):
            return
        if size > (most := self._budget.most_for(Use.REQUEST)):
            message = (
                f"the request needs {size} bytes of buffers, and none may have more than {most}; "
                "ask for less at a time, or raise buffer_bytes"
            )
            raise LlmuxdError(Code.TOO_LARGE, message, asked=size, limit=most)
        raise self.out_of_buffers(charge, size, Use.REQUEST)

    def require_room(self, origin: Origin) -> None:
        """For a request that is served on full buffers, but not any number of times."""
        charge = self.charge(origin)
        self.hold(charge, OPERATION_BYTES)
        charge.resize(0)

    def start(
        self,
        caller: Caller,
        delivery: Delivery,
        work: Callable[[Turn], Awaitable[Result]],
        session: OperationQueue | None = None,
        exchange: Exchange | None = None,
    ) -> Turn:
        origin = Origin(caller.client, delivery.rank)
        if scope := self._places.full_scope(origin.client, 1, origin.interactive):
            raise scope.refusal("the places in the queue", self._retry_ms(), limit=self._most_turns)
        self._places.add(origin.client, 1, origin.interactive)
        return Turn(caller, delivery, work, session, exchange, self)

    def announce(self, arriving: bool) -> None:
        self._driver.announce(arriving)

    def leave(self, turn: Turn, answer: Answer) -> None:
        self._places.add(turn.origin.client, -1, turn.origin.interactive)
        self._stats.record(turn, answer)

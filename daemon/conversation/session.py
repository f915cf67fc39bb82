"""One conversation. Only its own methods change it, and its queue keeps its operations in order."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.operation import Answer, Operation
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.conversation.turn import Exchange, Turn
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from llmuxd.daemon.storage.history import History
from llmuxd.daemon.storage.transcripts import Receipt, Settings
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.status import Failure

_ERROR_CHARS = 300  # an error may quote a schema, and is kept for as long as its session
LOADED_BYTES = 4096  # for its read-ahead job, timers and latest turn


def not_found(session_id: int) -> LlmuxdError:
    return LlmuxdError(Code.NOT_FOUND, f"there is no session {session_id}", session=session_id)


class Closing(Operation):
    """A `session.close`, which may yet fail."""


class Session:
    def __init__(
        self,
        id: int,
        name: str | None,
        settings: Settings,
        charge: Charge,
        on_idle_timeout: Callable[[Session], None],
        opener_pid: int | None = None,
        token_count: int = 0,
    ) -> None:
        self.id = id
        self.uid = charge.client.uid
        self.name = name
        self.opener_pid = opener_pid
        self.owner = Owner(OwnerKind.SESSION if name is None else OwnerKind.NAMED, id)
        self.settings = settings
        self.charge = charge
        self.history: History | None = None  # a named session's is loaded when it is needed
        self.token_count = token_count
        self.receipt: Receipt | None = None
        self.latest: Exchange | None = None
        self.counters: Counter[str] = Counter()
        self.last_error: Failure | None = None
        self.operations: deque[Operation] = deque()  # the first is running
        self.used_at = asyncio.get_running_loop().time()
        self.closed = False
        self._last_state = TurnState.IDLE
        self._on_idle_timeout = on_idle_timeout
        self._idle_timer: asyncio.TimerHandle | None = None
        self._start_idle_timer()

    @property
    def turns(self) -> list[Turn]:
        """Those that are running, or still waiting to."""
        return [
            each
            for each in self.operations
            if isinstance(each, Turn) and (each.begun or not each.is_interrupted)
        ]

    @property
    def state(self) -> TurnState:
        return next((turn.state for turn in self.turns if turn.begun), self._last_state)

    @property
    def closing(self) -> Closing | None:
        return next((each for each in reversed(self.operations) if isinstance(each, Closing)), None)

    @property
    def is_being_edited(self) -> bool:
        """Whether anything but turns is under way. Unlike a turn, an edit is brief and cannot be aborted."""
        return not all(isinstance(operation, Turn) for operation in self.operations)

    @property
    def settled_history(self) -> History | None:
        """The history, unless it has to be waited for. A running turn has changed nothing yet."""
        return None if self.is_being_edited else self.history

    # Its content

    def require_open(self) -> None:
        """An edit that is under way can outlive its session, and must then charge nothing to it."""
        if self.closed:
            raise not_found(self.id)

    def try_charge(self, origin: Origin, weight: int) -> bool:
        """Makes room for a history of `weight` bytes, at the cost of whoever is using the session now."""
        self.charge.transfer(origin.client, origin.interactive)
        return self.charge.try_resize(max(weight + LOADED_BYTES, self.charge.size))

    def adopt(
        self, history: History, receipt: Receipt | None, latest: Exchange | None, settings: Settings
    ) -> None:
        """`latest` is the turn that the history ends with, or that was cut short after it."""
        self.require_open()
        self.counters["dropped_turns"] += _dropped_turns(self.history, history)
        self.history, self.receipt, self.latest, self.settings = history, receipt, latest, settings
        self.token_count = len(history.prefix)
        self._settle()

    def remember(self, latest: Exchange) -> None:
        if not self.closed:
            self.latest = latest

    def unload(self) -> None:
        self.history = self.receipt = self.latest = None
        self.charge.resize(0)

    def close(self) -> None:
        self.closed = True
        self._stop_idle_timer()
        for operation in self.operations:
            operation.refuse(not_found(self.id))
        self.unload()

    def _settle(self) -> None:
        """Charges exactly what it holds."""
        held = LOADED_BYTES + self.history.weight + weigh(self.receipt) if self.history else 0
        if not (self.latest and self.charge.try_resize(held + self.latest.weight)):
            self.latest = None
            self.charge.resize(held)

    # Its queue

    def join(self, operation: Operation) -> None:
        self._stop_idle_timer()
        self.operations.append(operation)

    def ahead_of(self, operation: Operation) -> Operation | None:
        index = self.operations.index(operation)
        return self.operations[index - 1] if index else None

    def leave(self, operation: Operation, answer: Answer) -> None:
        self.operations.remove(operation)
        self.used_at = asyncio.get_running_loop().time()
        if isinstance(operation, Turn):
            self._count(operation, answer)
        if not (self.operations or self.closed):
            self._settle()
            self._start_idle_timer()

    def abort_turns(self) -> int:
        return sum(turn.abort() for turn in reversed(self.turns))

    def _count(self, turn: Turn, answer: Answer) -> None:
        progress = turn.progress
        if turn.begun:
            self._last_state = turn.state
            if turn.exchange and turn.is_interrupted:
                self.remember(turn.exchange)
        if isinstance(answer, LlmuxdError):
            self.last_error = {"code": answer.code, "message": answer.message[:_ERROR_CHARS]}
            self.counters["failed_turns"] += 1
        elif answer.get("finish") == "aborted":
            self.counters["aborted_turns"] += 1
        elif progress.prompt_tokens:  # a repeated turn_id has none, and is no new turn
            self.counters["turns"] += 1
        self.counters.update(
            prompt_tokens=progress.prompt_tokens,
            cached_tokens=progress.cached_tokens,
            completion_tokens=len(progress.tokens),
        )

    def _start_idle_timer(self) -> None:
        if self.name is None and (timeout_ms := self.settings.idle_timeout_ms) is not None:
            self._idle_timer = asyncio.get_running_loop().call_later(
                timeout_ms / 1000, self._on_idle_timeout, self
            )

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()


def _dropped_turns(old: History | None, new: History) -> int:
    return sum(start < new.first - old.first for start in old.turn_starts()) if old else 0

"""One conversation, and the queue that keeps its operations in order."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from llmuxd.daemon.conversation.operation import Caller, Operation
from llmuxd.daemon.conversation.states import StateMachine
from llmuxd.daemon.conversation.turn import Progress, Turn
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from llmuxd.daemon.storage.history import History, Message
from llmuxd.daemon.storage.transcripts import Receipt, Settings
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.status import Failure

_ERROR_CHARS = 300  # an error may quote a schema, and is kept for as long as its session


@dataclass(slots=True)
class LatestTurn:
    """What `keep_chars` needs to know of the session's latest turn."""

    stream: int | None
    turn_id: str | int | None
    asked: tuple[Message, ...]
    progress: Progress
    committed: bool = False

    @property
    def weight(self) -> int:
        asked = 0 if self.committed else sum(message.weight for message in self.asked)
        return asked + weigh(self.progress.text) + 4 * len(self.progress.tokens)


class Session:
    def __init__(self, id: int, uid: int, name: str | None, settings: Settings, charge: Charge) -> None:
        self.id = id
        self.uid = uid
        self.name = name
        self.settings = settings
        self.charge = charge
        self.owner = Owner(OwnerKind.SESSION if name is None else OwnerKind.NAMED, id)
        self.opener: Caller | None = None  # while that connection lasts
        self.opener_pid: int | None = None
        self.place: Charge | None = None  # among the sessions, for as long as it has its opener
        self.name_places: tuple[Charge, ...] = ()
        self.history: History | None = None  # a named session's is loaded when it is needed
        self.token_count = 0
        self.receipt: Receipt | None = None
        self.latest: LatestTurn | None = None
        self.states = StateMachine()
        self.counters: Counter[str] = Counter()
        self.last_error: Failure | None = None
        self.operations: deque[Operation] = deque()  # the first is running
        self.used_at = asyncio.get_running_loop().time()
        self.idle_timer: asyncio.TimerHandle | None = None
        self.closing: Operation | None = None  # its latest `session.close`, which may fail
        self.closed = False

    @property
    def turns(self) -> list[Turn]:
        return [operation for operation in self.operations if isinstance(operation, Turn)]

    @property
    def is_being_edited(self) -> bool:
        """Whether anything but turns is under way. Unlike a turn, an edit is brief and cannot be aborted."""
        return len(self.operations) > len(self.turns)

    @property
    def settled_history(self) -> History | None:
        """The history, unless it has to be waited for. A running turn has changed nothing yet."""
        return None if self.is_being_edited else self.history

    def enqueue(self, operation: Operation, on_idle: Callable[["Session"], None]) -> None:
        def on_finish(_: Operation) -> None:
            self.operations.remove(operation)
            self.used_at = asyncio.get_running_loop().time()
            if isinstance(operation, Turn):
                self._count(operation)
            if not self.operations:
                on_idle(self)
            elif not self.operations[0].begun:
                self.operations[0].begin()

        if isinstance(operation, Turn):
            operation.states = self.states
        operation.on_finish.append(on_finish)
        self.operations.append(operation)
        if len(self.operations) == 1:
            operation.begin()

    def abort_turns(self) -> int:
        # Last first, or each one's end would start the next.
        return sum(turn.abort() for turn in reversed(self.turns))

    def _count(self, turn: Turn) -> None:
        answer, progress = turn.answer, turn.progress
        if isinstance(answer, LlmuxdError):
            self.last_error = {"code": answer.code, "message": answer.message[:_ERROR_CHARS]}
            self.counters["failed_turns"] += 1
        elif answer and answer.get("finish") == "aborted":
            self.counters["aborted_turns"] += 1
        elif progress.prompt_tokens:  # a repeated turn_id has none, and is no new turn
            self.counters["turns"] += 1
        self.counters.update(
            prompt_tokens=progress.prompt_tokens,
            cached_tokens=progress.cached_tokens,
            completion_tokens=len(progress.tokens),
        )

"""The life of a turn. A session's state is that of its running turn, or else of its last."""

from enum import Enum


class TurnState(Enum):
    IDLE = "idle"
    QUEUED = "queued"  # being prepared, or waiting for room in the pool
    STARTING = "starting"  # admitted, with its KV being restored
    RUNNING = "running"
    COMPLETING = "completing"  # being written to the history; too late to abort
    COMPLETED = "completed"
    ABORTING = "aborting"
    ABORTED = "aborted"
    ERROR = "error"


MOVES: dict[TurnState, frozenset[TurnState]] = {
    TurnState.IDLE: frozenset({TurnState.QUEUED}),
    # A repeated turn_id, or a reply that its grammar spells out in full, needs no engine.
    TurnState.QUEUED: frozenset(
        {TurnState.STARTING, TurnState.COMPLETING, TurnState.ABORTING, TurnState.ERROR}
    ),
    TurnState.STARTING: frozenset({TurnState.RUNNING, TurnState.ABORTING, TurnState.ERROR}),
    TurnState.RUNNING: frozenset({TurnState.COMPLETING, TurnState.ABORTING, TurnState.ERROR}),
    TurnState.COMPLETING: frozenset({TurnState.COMPLETED, TurnState.ERROR}),
    TurnState.ABORTING: frozenset({TurnState.ABORTED, TurnState.ERROR}),
    TurnState.COMPLETED: frozenset({TurnState.QUEUED}),
    TurnState.ABORTED: frozenset({TurnState.QUEUED}),
    TurnState.ERROR: frozenset({TurnState.QUEUED}),
}


class IllegalMoveError(RuntimeError):
    pass


class StateMachine:
    __slots__ = ("state",)

    def __init__(self, state: TurnState = TurnState.IDLE) -> None:
        self.state = state

    def can_move(self, target: TurnState) -> bool:
        return target in MOVES[self.state]

    def move(self, target: TurnState) -> None:
        if not self.can_move(target):
            raise IllegalMoveError(f"{self.state.value} cannot become {target.value}")
        self.state = target

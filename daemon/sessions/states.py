"""The life of a session's turns."""

from enum import Enum


class State(Enum):
    IDLE = "idle"
    QUEUED = "queued"  # being prepared, or waiting for room in the pool
    STARTING = "starting"  # admitted, with its KV being restored
    RUNNING = "running"
    COMPLETING = "completing"  # being written to the history; too late to abort
    COMPLETED = "completed"
    ABORTING = "aborting"
    ABORTED = "aborted"
    ERROR = "error"


MOVES: dict[State, frozenset[State]] = {
    State.IDLE: frozenset({State.QUEUED}),
    # A repeated turn_id, or a reply that its grammar spells out in full, needs no engine.
    State.QUEUED: frozenset({State.STARTING, State.COMPLETING, State.ABORTING, State.ERROR}),
    State.STARTING: frozenset({State.RUNNING, State.ABORTING, State.ERROR}),
    State.RUNNING: frozenset({State.COMPLETING, State.ABORTING, State.ERROR}),
    State.COMPLETING: frozenset({State.COMPLETED, State.ERROR}),
    State.ABORTING: frozenset({State.ABORTED, State.ERROR}),
    State.COMPLETED: frozenset({State.QUEUED}),
    State.ABORTED: frozenset({State.QUEUED}),
    State.ERROR: frozenset({State.QUEUED}),
}


class IllegalMoveError(RuntimeError):
    pass


class StateMachine:
    __slots__ = ("state",)

    def __init__(self) -> None:
        self.state = State.IDLE

    def can_move(self, target: State) -> bool:
        return target in MOVES[self.state]

    def move(self, target: State) -> None:
        if not self.can_move(target):
            raise IllegalMoveError(f"{self.state.value} cannot become {target.value}")
        self.state = target

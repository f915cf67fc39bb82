"""What the engine thread is handed, and what it hands back. Plain data: nothing here loads the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.common.tokens import Tokens, make_tokens

WARM_UP_TOKENS = 8


class Share(NamedTuple):
    """Tags the first `length` cells of one sequence as also belonging to another."""

    source: int
    target: int
    length: int


class Cut(NamedTuple):
    sequence: int
    length: int


@dataclass(slots=True, eq=False)
class Save:
    """Copies a range of cells out. The engine sets `size`, which stays 0 if it did not get this far."""

    sequence: int
    start: int
    end: int
    buffer: memoryview
    size: int = 0


@dataclass(slots=True, eq=False)
class Load:
    """Appends saved cells to a sequence. The engine sets `refused` if it cannot read them."""

    sequence: int
    buffer: memoryview
    refused: bool = False


class Clear(NamedTuple):
    """Empties every sequence."""


CellOp = Share | Cut | Save | Load | Clear


class Pick(NamedTuple):
    tokens: list[int]  # the reply's next tokens; the first `accepted` are already computed
    accepted: int = 0
    done: bool = False
    likely: tuple[int, ...] = ()  # tokens that very likely come next


class Picker(Protocol):
    """What a feed asks of the step's output, such as a sampled token or the scores of given ones."""

    def pick(self, rows: range, guesses: Tokens) -> Pick:
        """Runs on the engine thread. `rows` are batch positions: the last known token, then each guess."""


class Feed(NamedTuple):
    sequence: int
    start: int
    tokens: Tokens
    guesses: Tokens
    picker: Picker | None  # None while more of the prompt is to come
    run_on: int = 0  # how many of its own picks a lone feed may go on to compute


@dataclass(slots=True)
class Step:
    ops: list[CellOp]
    feeds: list[Feed]
    threads: int
    adapter: bytes = b""  # the digest of the one that all its feeds use
    between_nodes: Callable[[], None] | None = None  # may sleep; such a step does not run on


class Outcome(Enum):
    COMPUTED = auto()
    INTERRUPTED = auto()  # the ops ran, and the feeds left nothing behind
    RECLAIMED = auto()  # the kernel took a pool that had been saved and lent, so nothing ran
    LOST = auto()  # this and FAILED leave the cells in an unknown state, though no job caused this
    FAILED = auto()
    DIVERGED = auto()  # the step's adapter gave NaN, so every cell was wiped


@dataclass(slots=True)
class StepResult:
    outcome: Outcome
    picks: list[Pick | Exception | None] = field(default_factory=list)  # one for each feed
    seconds: float = 0.0  # for the feeds themselves, without running on
    reason: str = ""


def warm_up_step(threads: int) -> Step:
    return Step([], [Feed(0, 0, make_tokens([0] * WARM_UP_TOKENS), make_tokens(), None)], threads)


def require_warm(result: StepResult) -> None:
    if result.outcome is not Outcome.COMPUTED:
        raise StartupError(f"the engine cannot run this model: {result.reason}")

"""What the side-by-side workloads ask of a server, whichever it is. Every turn is greedy."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.process import BenchError, Process
from llmuxd.tools.bench.results import since_ms


@dataclass(frozen=True)
class Turn:
    text: str
    first_text_ms: float
    total_ms: float
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int

    @property
    def prompt_rate(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.first_text_ms * 1000

    @property
    def decode_rate(self) -> float:
        return (self.generated_tokens - 1) / (self.total_ms - self.first_text_ms) * 1000

    def ms_for(self, tokens: int) -> float:
        """The time that a reply of exactly this length takes, so that one which stops early gains nothing."""
        if self.generated_tokens < 2:
            return self.total_ms
        return self.first_text_ms + (tokens - 1) / self.decode_rate * 1000


def read_stream(started: float, pieces: Iterable[str]) -> tuple[str, float, float]:
    """The text, and the milliseconds to its first piece and to its end."""
    text, first_ms = "", None
    for piece in pieces:
        if piece and first_ms is None:
            first_ms = since_ms(started)
        text += piece
    total_ms = since_ms(started)
    return text, first_ms or total_ms, total_ms


class Conversation(ABC):
    @abstractmethod
    def say(self, text: str, max_tokens: int, schema: dict[str, Any] | None = None) -> Turn: ...

    @abstractmethod
    def begin(self, text: str) -> Callable[[], object]:
        """Starts a turn and returns what cancels it."""

    @abstractmethod
    def assume(self, text: str, reply: str = "Noted.") -> None:
        """Puts an exchange in the history without waiting for the server to read it."""

    @abstractmethod
    def close(self) -> None: ...


class Contender(ABC):
    name: str
    settings: str
    process: Process
    # So that no time is spent on reading, before the clock starts, what the server is sure to forget.
    conversations_kept: int
    survives_restart: bool

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._earlier_peak_bytes = 0

    @abstractmethod
    def start(self) -> None:
        """Returns once the server is ready and has answered a first request."""

    @abstractmethod
    def converse(
        self, system: str, priority: Priority = "normal", name: str | None = None
    ) -> Conversation: ...

    def sleep(self) -> None:
        """Returns once the server has freed its model."""
        raise BenchError(f"{self.name} is not set up to sleep")

    def stop(self, kill: bool = False) -> None:
        self.process.stop(kill)

    def restart(self, kill: bool = False) -> None:
        self._earlier_peak_bytes = self.peak_bytes()
        self.stop(kill)
        self.start()

    def peak_bytes(self) -> int:
        return max(self._earlier_peak_bytes, self.process.peak_bytes())

    def ask(self, system: str, text: str, max_tokens: int, schema: dict[str, Any] | None = None) -> float:
        """One turn in a conversation of its own. Returns the milliseconds, opening and closing included."""
        started = time.monotonic()
        conversation = self.converse(system)
        conversation.say(text, max_tokens, schema)
        conversation.close()
        return since_ms(started)

    def _warm_up(self) -> None:
        self.ask("Be brief.", "Hello.", 2)
        self.turns.pop()

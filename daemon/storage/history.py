"""A conversation's content. Immutable, so a turn that fails has changed nothing, and a fork is free."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.memory.weight import weigh

MESSAGE_BYTES = 320  # of memory, beside its text
# Rendering and tokenizing a message costs as much as this many bytes of its text.
_MESSAGE_WORK_BYTES = 64


def _json_size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, default=repr).encode()) if value else 0


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    text: str
    tool_calls: list[dict[str, Any]] | None = None
    tokens: Tokens | None = None  # a reply as the model wrote it; tokenizing its text could give others
    size: int = field(init=False)
    weight: int = field(init=False)

    def __post_init__(self) -> None:
        calls = _json_size(self.tool_calls)
        held = weigh(self.text) + weigh(self.tool_calls) + 4 * len(self.tokens or ())
        object.__setattr__(self, "size", len(self.text.encode()) + calls)
        object.__setattr__(self, "weight", MESSAGE_BYTES + held)

    def to_wire(self) -> dict[str, Any]:
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": self.role, "text": self.text} | calls


@dataclass(frozen=True)
class Preamble:
    """What the model is shown before any turn."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    schema: dict[str, Any] | None = None
    examples: tuple[Message, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.system or self.tools or self.examples or self.schema is not None)

    @cached_property
    def size(self) -> int:
        examples = sum(example.size for example in self.examples)
        return len((self.system or "").encode()) + _json_size(self.tools) + _json_size(self.schema) + examples

    @cached_property
    def weight(self) -> int:
        examples = sum(example.weight for example in self.examples)
        return weigh(self.system) + weigh(self.tools) + weigh(self.schema) + examples

    @property
    def work_size(self) -> int:
        return self.size + _MESSAGE_WORK_BYTES * len(self.examples)


@dataclass(frozen=True)
class History:
    preamble: Preamble = field(default_factory=Preamble)
    messages: tuple[Message, ...] = ()
    first: int = 0  # how many messages have left the window, which numbers the rest in the transcript
    prefix: Tokens = field(default_factory=make_tokens)  # the tokens that the next turn's prompt begins with
    system_length: int = 0  # how many of them belong to the preamble
    model: bytes = b""  # the fingerprint of the model whose tokens they are; empty for text alone
    tool_length: int = 0  # how many of the preamble's tokens describe its tools

    @cached_property
    def size(self) -> int:
        """Bytes of text, as the history limit counts them."""
        return self.preamble.size + sum(message.size for message in self.messages)

    @cached_property
    def weight(self) -> int:
        """Bytes of memory."""
        return self.preamble.weight + sum(message.weight for message in self.messages) + 4 * len(self.prefix)

    @property
    def work_size(self) -> int:
        """For the text workers: what it takes to work out its tokens from scratch."""
        return self.size + _MESSAGE_WORK_BYTES * (len(self.preamble.examples) + len(self.messages))

    def turn_starts(self) -> list[int]:
        """Where each turn begins: a turn is a user's message with all that answers it."""
        return [index for index, message in enumerate(self.messages) if index == 0 or message.role == "user"]

    def to_wire(self) -> list[dict[str, Any]]:
        system = [] if self.preamble.system is None else [Message("system", self.preamble.system)]
        return [message.to_wire() for message in (*system, *self.preamble.examples, *self.messages)]

"""What the clients take and give back."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

Priority = Literal["interactive", "normal", "background"]


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class _MessageText(TypedDict):
    role: str
    text: str


class ChatMessage(_MessageText, total=False):
    tool_calls: list[ToolCall]


class Usage(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Timing(TypedDict):
    queue_ms: float
    restore_ms: float
    prefill_ms: float
    first_token_ms: float
    total_ms: float


class Reply(NamedTuple):
    text: str
    finish: str  # "stop", "length", "aborted" or "tool_calls"
    tool_calls: list[ToolCall]
    dropped_turns: int
    usage: Usage
    timing: Timing
    adjusted: Sequence[str] = ()  # JSON pointers of the numbers that were moved to the nearest allowed one
    confidence: float | None = None  # 0 to 1, under a schema, a grammar or tools


class Appended(int):
    """The session's token count, which also says how many old turns left the window to make room."""

    dropped_turns: int = 0


class Choice(NamedTuple):
    """An aborted `choose` has no choice, no index and no probabilities."""

    choice: str | None
    index: int | None  # type: ignore[assignment]  # the wire's name hides tuple.index
    probabilities: list[float]


class PackedVectors(NamedTuple):
    vectors: list[bytes]  # each as little-endian 32-bit floats
    prompt_tokens: int


def unpack_vector(packed: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(packed) // 4}f", packed))


class Stored(int):
    """A collection's count of items, which also says how many of those that were put had to be embedded."""

    embedded: int = 0


class LabelScore(TypedDict):
    label: str
    score: float


class Classification(NamedTuple):
    label: str | None  # None when the text is like none of the examples
    confidence: float  # the best label's score, comparable with `threshold`
    ranking: list[LabelScore]
    threshold: float


class Hit(NamedTuple):
    id: str
    text: str
    label: str | None
    score: float


class CollectionInfo(TypedDict):
    name: str
    model: str
    count: int


class Hello(TypedDict):
    protocol: int
    version: str
    model: str
    context: int
    limits: dict[str, int]
    tools: bool


class SessionOptions(TypedDict, total=False):
    model: str | None
    adapter: str | None
    name: str | None
    examples: Sequence[Mapping[str, Any]] | None
    tools: Sequence[dict[str, Any]] | None
    json_schema: dict[str, Any] | None
    priority: Priority | None
    window: int | None
    idle_timeout_ms: int | None
    on_overflow: Literal["drop_oldest", "error"] | None
    on_mismatch: Literal["error", "reset", "keep_history"] | None


class Scheduling(TypedDict, total=False):
    priority: Priority | None
    timeout_ms: int | None


class NamedTool(TypedDict):
    name: str


class _ToolNames(TypedDict):
    names: Sequence[str]


class ToolSubset(_ToolNames, total=False):
    required: bool


class TurnOptions(Scheduling, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    stop: Sequence[str] | None
    json_schema: dict[str, Any] | None
    grammar: str | None
    tool_choice: Literal["auto", "required", "none"] | NamedTool | ToolSubset | None
    parallel_tool_calls: bool | None


class ChatOptions(TurnOptions, total=False):
    turn_id: str | int | None


class GenerateOptions(TurnOptions, total=False):
    model: str | None
    adapter: str | None
    prompt: str | None
    tools: Sequence[dict[str, Any]] | None

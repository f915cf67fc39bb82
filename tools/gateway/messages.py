"""A conversation, from either of OpenAI's APIs, as the messages of `generate`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llmuxd.tools.gateway.failures import invalid
from llmuxd.tools.gateway.parameters import json_object, typed

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
# Each kind of content part, and the field that holds its words.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass
class Message:
    role: str
    text: str
    calls: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with its id
    call_id: Any = None  # of the call that a tool's message answers


def read_message(given: dict[str, Any], where: str) -> Message:
    role = _ROLES.get(typed(given.get("role"), str, f"{where}.role"))
    if role is None:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    content = given.get("content")
    if role == "assistant" and content in (None, ""):
        content = given.get("refusal") or ""
    return Message(role, read_text(content, f"{where}.content"), call_id=given.get("tool_call_id"))


def read_text(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return typed(content, str, where)
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    name = _TEXT_FIELDS.get(typed(typed(part, dict, where).get("type"), str, f"{where}.type"))
    if name is None:
        raise invalid(where, f"is of type {part['type'][:64]}, but the model reads only parts of type text")
    return typed(part.get(name), str, f"{where}.{name}")


def read_call(function: dict[str, Any], where: str) -> dict[str, Any]:
    return {
        "name": typed(function.get("name"), str, f"{where}.name"),
        "arguments": json_object(function.get("arguments") or {}, f"{where}.arguments"),
    }


def add_instruction(messages: list[Message], instruction: str) -> None:
    """Puts it at the end of the system prompt."""
    if leading := list(itertools.takewhile(lambda message: message.role == "system", messages)):
        leading[-1].text += f"\n\n{instruction}"
    else:
        messages.insert(0, Message("system", instruction))


def for_daemon(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The model sees no ids, so results are put in the order of their calls."""
    ordered: list[Message] = []
    positions: dict[str, int] = {}
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            ordered += sorted(run, key=lambda result: positions.get(str(result.call_id), 0))
        else:
            ordered += run
            positions = {str(id): index for index, (id, _) in enumerate(ordered[-1].calls)}
    return [
        {"role": message.role, "text": message.text}
        | ({"tool_calls": [call for _, call in message.calls]} if message.calls else {})
        for message in ordered
    ]

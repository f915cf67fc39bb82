"""Reads the messages that a client gives: one to append, a session's examples, or a whole conversation."""

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.conversation.operation import Params
from llmuxd.daemon.storage.history import Message


def message_of(entry: Params, within: str = "") -> Message:
    calls = entry.get("tool_calls") or None
    if "text" not in entry and not calls:
        raise invalid(within + "text", "is required, except beside an assistant's tool_calls")
    if calls and entry["role"] != "assistant":
        raise invalid(within + "tool_calls", "can be only in an assistant's message")
    return Message(entry["role"], entry.get("text", ""), calls)


def messages_of(params: Params, name: str) -> list[Message]:
    return [message_of(entry, f"{name}[{index}].") for index, entry in enumerate(params.get(name, ()))]

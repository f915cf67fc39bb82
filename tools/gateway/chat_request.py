"""A request to `/v1/chat/completions`, as a turn."""

from typing import Any

from llmuxd.tools.gateway.failures import invalid
from llmuxd.tools.gateway.messages import Message, read_call, read_message
from llmuxd.tools.gateway.parameters import read_parameters, typed
from llmuxd.tools.gateway.tool_options import read_function
from llmuxd.tools.gateway.translation import TurnRequest, translate


def read_chat_request(payload: bytes | bytearray) -> TurnRequest:
    given = read_parameters(payload, own=("messages", "response_format"))
    entries = enumerate(typed(given.get("messages"), list, "messages"))
    return translate(given, [_message(entry, f"messages[{at}]") for at, entry in entries], "response_format")


def _message(entry: Any, where: str) -> Message:
    message = read_message(typed(entry, dict, where), where)
    for name in ("function_call", "audio", "images"):
        if entry.get(name):
            raise invalid(f"{where}.{name}", "is not supported")
    for index, call in enumerate(typed(entry.get("tool_calls") or [], list, f"{where}.tool_calls")):
        place = f"{where}.tool_calls[{index}]"
        function = read_function(call, place)
        message.calls.append((call.get("id"), read_call(function, f"{place}.function")))
    return message

"""A request to `/v1/responses`, as a turn. Nothing is stored, so each brings its whole conversation."""

from typing import Any

from llmuxd.tools.gateway.failures import invalid
from llmuxd.tools.gateway.messages import Message, read_call, read_message, read_text
from llmuxd.tools.gateway.parameters import STATELESS, read_parameters, typed
from llmuxd.tools.gateway.translation import TurnRequest, translate

# `max_tool_calls` counts only OpenAI's built-in tools. Whatever `truncation` is, nothing is cut.
_OWN = ("input", "instructions", "text.format", "include", "max_tool_calls", "truncation")


def read_responses_request(payload: bytes | bytearray) -> TurnRequest:
    given = read_parameters(payload, _OWN)
    if "message.output_text.logprobs" in typed(given.get("include", []), list, "include"):
        raise invalid("include", "asks for logprobs, which are not supported")
    instructions = typed(given.get("instructions", ""), str, "instructions")
    messages = [Message("system", instructions)] if instructions else []
    items = given.get("input", [])
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for index, item in enumerate(typed(items, list, "input")):
        _add_item(messages, typed(item, dict, f"input[{index}]"), f"input[{index}]")
    if not messages:
        raise invalid("input", "must hold at least one message")
    request = translate(given, messages, "text.format")
    return request._replace(echo=_echo(given, request.params))


def _add_item(messages: list[Message], item: dict[str, Any], where: str) -> None:
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "message":
        _add_message(messages, read_message(item, where))
    elif kind == "function_call":
        _add_message(messages, Message("assistant", "", [(item.get("call_id"), read_call(item, where))]))
    elif kind == "function_call_output":
        output = read_text(item.get("output"), f"{where}.output")
        messages.append(Message("tool", output, call_id=item.get("call_id")))
    elif kind == "item_reference":
        raise invalid(where, f"is an item_reference, which {STATELESS}, and set store to false")
    elif kind != "reasoning":  # another model's thoughts, which chat templates leave out too
        raise invalid(f"{where}.type", "must be message, function_call or function_call_output")


def _add_message(messages: list[Message], message: Message) -> None:
    """A reply's words and each of its calls are items of their own, but were one message of the model's."""
    last = messages[-1] if messages else None
    if last and last.role == message.role == "assistant" and (last.calls or message.calls):
        last.text += message.text
        last.calls += message.calls
    else:
        messages.append(message)


def _echo(given: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    metadata = typed(given.get("metadata", {}), dict, "metadata")
    return {
        **{name: given.get(name) for name in ("instructions", "temperature", "top_p")},
        "max_output_tokens": params["max_tokens"],
        "metadata": {name: typed(value, str, "metadata's values") for name, value in metadata.items()},
        "text": {"format": given.get("text.format", {"type": "text"})},
        "tools": [{"type": "function", "strict": True, **tool} for tool in params.get("tools", [])],
        "tool_choice": given.get("tool_choice", "auto"),
        "parallel_tool_calls": params.get("parallel_tool_calls", True),
    }

"""An OpenAI chat completion request, as the parameters of `generate`. The daemon checks the values."""

import itertools
import json
from typing import Any, NamedTuple, TypeVar

from llmuxd.daemon.structured.schema import schema_instruction
from llmuxd.tools.gateway.failures import Failure, invalid

T = TypeVar("T")

# OpenAI's clients expect no limit when they give none, and the daemon's own default is a short reply.
DEFAULT_MAX_TOKENS = 1024

_PASSED_ON = {"temperature", "top_p", "seed"}
_PASSED_ON |= {"top_k", "min_p", "repeat_penalty", "grammar", "priority", "timeout_ms"}
_TRANSLATED = {"messages", "max_tokens", "max_completion_tokens", "stop", "response_format"}
_TRANSLATED |= {"tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options"}
# These do not change the answer.
_IGNORED = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# Clients send these unasked, with the value that means "off".
_ONLY_AS = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "modalities": ["text"],
}
_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


class ChatRequest(NamedTuple):
    params: dict[str, Any]
    stream: bool
    include_usage: bool
    parallel_tool_calls: bool


def read_chat_request(payload: bytes) -> ChatRequest:
    body = {name: value for name, value in _json_object(payload, "the body").items() if value is not None}
    _refuse_unsupported(body)
    params = {name: body[name] for name in _PASSED_ON & body.keys()}
    params["messages"] = _messages(_typed(body.get("messages"), list, "messages"))
    params["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens", DEFAULT_MAX_TOKENS))
    stop = body.get("stop")
    params["stop"] = [stop] if isinstance(stop, str) else stop
    _add_format(params, _typed(body.get("response_format", {"type": "text"}), dict, "response_format"))
    _add_tools(params, _typed(body.get("tools", []), list, "tools"), body.get("tool_choice", "auto"))
    return ChatRequest(
        params,
        stream=_typed(body.get("stream", False), bool, "stream"),
        include_usage=bool(
            _typed(body.get("stream_options", {}), dict, "stream_options").get("include_usage")
        ),
        parallel_tool_calls=_typed(body.get("parallel_tool_calls", True), bool, "parallel_tool_calls"),
    )


def _typed(value: Any, kind: type[T], param: str) -> T:
    if not isinstance(value, kind):
        raise invalid(param, f"must be {_TYPE_NAMES[kind]}")
    return value


def _json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return _typed(json.loads(text), dict, what)
    except (ValueError, RecursionError) as error:
        raise Failure(400, "invalid_request", f"{what} is not JSON: {error}") from None


def _refuse_unsupported(body: dict[str, Any]) -> None:
    for name in sorted(body.keys() - _PASSED_ON - _TRANSLATED - _IGNORED):
        if name not in _ONLY_AS:
            raise invalid(name[:64], "is not supported")
        if body[name] != _ONLY_AS[name]:
            raise invalid(name, f"is supported only as {json.dumps(_ONLY_AS[name])}")


def _messages(given: list[Any]) -> list[dict[str, Any]]:
    """The model sees no ids, so results are put in the order of their calls."""
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(given)]
    order: list[int] = []
    positions: dict[str, int] = {}
    for are_results, run in itertools.groupby(range(len(given)), lambda at: given[at]["role"] == "tool"):
        if are_results:
            order += sorted(run, key=lambda at: positions.get(str(given[at].get("tool_call_id")), 0))
        else:
            order += run
            calls = given[order[-1]].get("tool_calls") or ()
            positions = {str(call.get("id")): index for index, call in enumerate(calls)}
    return [messages[at] for at in order]


def _message(value: Any, where: str) -> dict[str, Any]:
    given = _typed(value, dict, where)
    role = _ROLES.get(_typed(given.get("role"), str, f"{where}.role"))
    if role is None:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    content = given.get("content")
    if content is None and role == "assistant":
        content = ""
    message: dict[str, Any] = {"role": role, "text": _text(content, f"{where}.content")}
    if calls := given.get("tool_calls"):
        where += ".tool_calls"
        message["tool_calls"] = [_tool_call(call, where) for call in _typed(calls, list, where)]
    return message


def _text(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return _typed(content, str, where)
    if any(_typed(part, dict, f"{where}[]").get("type") != "text" for part in content):
        raise invalid(where, "may hold only parts of type text")
    return "\n".join(_typed(part.get("text"), str, f"{where}[].text") for part in content)


def _function(holder: Any, where: str) -> dict[str, Any]:
    function = _typed(_typed(holder, dict, where).get("function"), dict, f"{where}.function")
    _typed(function.get("name"), str, f"{where}.function.name")
    return function


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, f"{where}[]")
    where += "[].function.arguments"
    arguments = _json_object(_typed(function.get("arguments") or "{}", str, where), where)
    return {"name": function["name"], "arguments": arguments}


def _add_format(params: dict[str, Any], response_format: dict[str, Any]) -> None:
    kind = response_format.get("type")
    if kind == "json_object":
        params["json_schema"] = {"type": "object"}
    elif kind == "json_schema":
        where = "response_format.json_schema"
        schema = _typed(response_format.get("json_schema"), dict, where).get("schema")
        params["json_schema"] = _typed(schema, dict, f"{where}.schema")
        _show_schema(params["messages"], schema)
    elif kind != "text":
        raise invalid("response_format.type", "must be text, json_object or json_schema")


def _show_schema(messages: list[dict[str, Any]], schema: Any) -> None:
    """OpenAI's callers count on the model seeing the schema. A turn's schema only constrains the reply."""
    try:
        instruction = schema_instruction(schema)
    except (UnicodeError, RecursionError):
        raise invalid("response_format", "holds a lone surrogate, or nests too deeply") from None
    if messages and messages[0]["role"] == "system":
        messages[0]["text"] += f"\n\n{instruction}"
    else:
        messages.insert(0, {"role": "system", "text": instruction})


def _add_tools(params: dict[str, Any], tools: list[Any], choice: Any) -> None:
    if isinstance(choice, dict):
        name = _function(choice, "tool_choice")["name"]
        tools = [tool for tool in tools if _function(tool, "tools[]")["name"] == name]
        choice = "required"
    if tools and choice != "none" and params.keys() & {"json_schema", "grammar"}:
        raise invalid(
            "tools", "cannot be called under response_format or grammar: drop one, or set tool_choice to none"
        )
    if tools:
        params.update(tools=tools, tool_choice=choice)
    elif choice not in ("auto", "none"):
        raise invalid("tool_choice", "asks for a tool that is not in tools")

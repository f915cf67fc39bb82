"""Tool calls as Granite and Qwen write them: the grammar that allows them, and reading them back."""

import json
import re
from typing import Any

from llmuxd.daemon.decoding.structured.characters import characters_in, complement, utf8_character
from llmuxd.daemon.decoding.structured.compilation import invalid, quoted
from llmuxd.daemon.decoding.structured.containers import literal
from llmuxd.daemon.decoding.structured.nodes import Choice, Node, Rule, Series, choice, repeat, series
from llmuxd.daemon.decoding.structured.schema import arguments_node, schema_node
from llmuxd.protocol.errors import LlmuxdError

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"
MAX_CALLS = 8

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_CALL_START = re.compile(re.escape(OPEN_TAG) + r"\s*")
_CALL_END = re.compile(r"\s*" + re.escape(CLOSE_TAG))
_FUNCTION_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool}
# What Anthropic's API and MCP call the parameters.
_ALIASES = dict.fromkeys(("input_schema", "inputSchema"), "parameters")


def normalise_tools(tools: Any) -> list[dict[str, Any]]:
    """Gives each tool as {"type": "function", "function": {...}}, the form that chat templates expect."""
    if not isinstance(tools, list):
        raise invalid("'tools' must be a list")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        if functions.setdefault(function["name"], function) is not function:
            raise invalid(f"'tools' has two tools named {quoted(function['name'])}")
    return [{"type": "function", "function": function} for function in functions.values()]


def _function_of(tool: Any, where: str) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise invalid(f"{where} must be a map whose type is 'function'")
    fields = {key: value for key, value in tool.items() if key != "type"}
    if isinstance(fields.get("function"), dict):
        fields = fields["function"]
    function = {_ALIASES.get(key, key): value for key, value in fields.items() if value is not None}
    # Other fields are notes for other programs, unless one of them could be the parameters, misspelt.
    function = {
        key: value
        for key, value in function.items()
        if key in _FUNCTION_FIELDS or (isinstance(value, dict) and "parameters" not in function)
    }
    for key, value in function.items():
        if key not in _FUNCTION_FIELDS:
            raise invalid(f"{where} has the unknown field {quoted(str(key))}")
        if not isinstance(value, _FUNCTION_FIELDS[key]):
            raise invalid(f"{where}: {quoted(key)} must be a {_FUNCTION_FIELDS[key].__name__}")
    if not _TOOL_NAME.fullmatch(function.get("name", "")):
        raise invalid(f"{where} needs a name of 1 to 128 letters, digits and _ . : / -")
    return function


def tools_node(
    tools: list[dict[str, Any]], required: bool, most_calls: int, answer: dict[str, Any] | None
) -> Node:
    """Calls, in compact text. Unless `required`, an `answer` may stand instead, or free text before."""
    if not most_calls:
        return _text_until_tag(Choice())
    if not tools:
        raise invalid("'tools' is empty, so there is nothing to call")
    named = choice(_call_of(tool["function"]) for tool in tools)
    call = series(b'{"name":', named, f"}}{CLOSE_TAG}".encode())
    calls = series(call, repeat(series(OPEN_TAG.encode(), call), 0, most_calls - 1))
    if required:
        return series(OPEN_TAG.encode(), calls)
    if answer is not None:
        return Choice(series(OPEN_TAG.encode(), calls), schema_node(answer))
    return _text_until_tag(calls)


def _call_of(function: dict[str, Any]) -> Node:
    name = function["name"]
    try:
        arguments = arguments_node(function.get("parameters") or {"properties": {}})
    except LlmuxdError as error:
        message = f"in the tool {quoted(name)}: {error.message}"
        raise LlmuxdError(error.code, message, **error.details, tool=name) from None
    return series(literal(name), b',"arguments":', arguments)


def _text_until_tag(after_tag: Node) -> Node:
    # rules[n] is where the text ends with n characters of the tag. Its "<" occurs nowhere else in it.
    rules = [Rule() for _ in OPEN_TAG]
    for rule, expected, following in zip(rules, OPEN_TAG, [*rules[1:], after_tag], strict=True):
        steps = {"<": rules[1], expected: following}
        other = series(utf8_character(complement(characters_in(steps))), rules[0])
        rule.define(Series(), other, *(series(step.encode(), target) for step, target in steps.items()))
    return rules[0]


def call_text(name: str, arguments: dict[str, Any]) -> str:
    """One call as Granite and Qwen lay it out, which is also the layout that the writer guesses first."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"{OPEN_TAG}\n{call}\n{CLOSE_TAG}"


def parse_calls(text: str) -> list[dict[str, Any]]:
    """The complete calls in a reply, each as {name, arguments}. One that was cut short is left out."""
    calls, position, decoder = [], 0, json.JSONDecoder()
    while start := _CALL_START.search(text, position):
        try:
            call, position = decoder.raw_decode(text, start.end())
        except ValueError, RecursionError:
            break
        is_call = isinstance(call, dict) and isinstance(call.get("name"), str)
        if not (is_call and isinstance(call.get("arguments"), dict) and _CALL_END.match(text, position)):
            break
        calls.append({"name": call["name"], "arguments": call["arguments"]})
    return calls

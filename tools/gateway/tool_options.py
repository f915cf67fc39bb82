"""`tools` and `tool_choice`, for `generate`.

The chat API wraps a thing's fields in an object that is named after its type, and the Responses API does not.
Either form is taken on either path.
"""

from typing import Any

from llmuxd.tools.gateway.failures import invalid
from llmuxd.tools.gateway.parameters import typed, without_nulls

# Arguments always follow their schema, and the rest say nothing about what to call or how.
_IGNORED_FIELDS = {"type", "strict", "cache_control", "defer_loading", "output_schema"}
_MODES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


def tool_options(given: dict[str, Any]) -> dict[str, Any]:
    tools = _functions(given.get("tools", []), "tools")
    choice = _choice(given.get("tool_choice", "auto"), [tool["name"] for tool in tools])
    is_parallel = typed(given.get("parallel_tool_calls", True), bool, "parallel_tool_calls")
    if not tools:
        return {}
    return {"tools": tools, "tool_choice": choice} | ({} if is_parallel else {"parallel_tool_calls": False})


def read_function(holder: Any, where: str) -> dict[str, Any]:
    """The fields of a tool, of a call to one or of a mention of one."""
    kind = typed(typed(holder, dict, where).get("type") or "function", str, f"{where}.type")
    if kind != "function":
        raise invalid(f"{where}.type", f"is {kind[:64]}, but only function tools are supported")
    fields = without_nulls(typed(holder.get("function", holder), dict, f"{where}.function"))
    typed(fields.get("name"), str, f"{where}.function.name" if "function" in holder else f"{where}.name")
    return {name: value for name, value in fields.items() if name not in _IGNORED_FIELDS}


def _functions(tools: Any, where: str) -> list[dict[str, Any]]:
    return [read_function(tool, f"{where}[{index}]") for index, tool in enumerate(typed(tools, list, where))]


def _choice(choice: Any, offered: list[str]) -> str | dict[str, Any]:
    if not isinstance(choice, dict):
        mode = _mode(choice, "tool_choice")
        if mode == "required" and not offered:
            raise invalid("tool_choice", "asks for a call, but there are no tools")
        return mode
    if choice.get("type") != "allowed_tools":
        return {"name": _offered_name(read_function(choice, "tool_choice"), offered)}
    allowed = typed(choice.get("allowed_tools", choice), dict, "tool_choice.allowed_tools")
    mode = _mode(allowed.get("mode", "auto"), "tool_choice.mode")
    names = [_offered_name(tool, offered) for tool in _functions(allowed.get("tools"), "tool_choice.tools")]
    if mode == "required" and not names:
        raise invalid("tool_choice", "asks for a call, but allows no tool")
    if mode == "none" or not names:
        return "none"
    return {"names": list(dict.fromkeys(names)), "required": mode == "required"}


def _mode(mode: Any, where: str) -> str:
    if not (isinstance(mode, str) and mode in _MODES):
        raise invalid(where, "must be auto, required or none")
    return _MODES[mode]


def _offered_name(function: dict[str, Any], offered: list[str]) -> str:
    name: str = function["name"]
    if name not in offered:
        raise invalid("tool_choice", f"names {name[:128]!r}, which is not in tools")
    return name

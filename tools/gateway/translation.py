"""The parameters of `generate`, from what both of OpenAI's APIs have in common."""

from typing import Any, NamedTuple

from llmuxd.daemon.decoding.structured.schema import schema_instruction
from llmuxd.tools.gateway.failures import invalid
from llmuxd.tools.gateway.messages import Message, add_instruction, for_daemon
from llmuxd.tools.gateway.parameters import PASSED_ON, json_object, named_model, typed, without_nulls
from llmuxd.tools.gateway.tool_options import tool_options

# OpenAI's clients expect no limit when they give none, and the daemon's own default is a short reply.
DEFAULT_MAX_TOKENS = 1024
# How llama.cpp, Ollama and OpenAI's realtime API ask for as much as the window holds.
_NO_LIMIT = (-1, -2, "inf")
_BEYOND_ANY_WINDOW = 2**31 - 1
_FORMAT_FIELDS = {"type", "name", "description", "strict", "schema"}


class TurnRequest(NamedTuple):
    params: dict[str, Any]
    model: str | None  # as the caller named it, which may be no model's name
    stream: bool
    include_usage: bool
    echo: dict[str, Any]  # what the answer repeats of the request
    own_messages: list[dict[str, Any]]  # the caller's, with no schema added


def translate(given: dict[str, Any], messages: list[Message], format_param: str) -> TurnRequest:
    params = {name: given[name] for name in PASSED_ON & given.keys()} | tool_options(given)
    max_tokens = given.get("max_tokens", DEFAULT_MAX_TOKENS)
    params["max_tokens"] = _BEYOND_ANY_WINDOW if max_tokens in _NO_LIMIT else max_tokens
    if params.get("top_k") == -1:  # vLLM's "off"
        params["top_k"] = 0
    stop = given.get("stop", [])
    params["stop"] = [text for text in (stop if isinstance(stop, list) else [stop]) if text != ""]
    own_messages = for_daemon(messages)
    _add_constraint(params, messages, given, format_param)
    params["messages"] = for_daemon(messages)
    stream = typed(given.get("stream", False), bool, "stream")
    include_usage = bool(given.get("stream_options.include_usage"))
    return TurnRequest(params, named_model(given), stream, include_usage, {}, own_messages)


def _add_constraint(
    params: dict[str, Any], messages: list[Message], given: dict[str, Any], format_param: str
) -> None:
    wanted = _read_format(given.get(format_param, {}), format_param)
    if "json_schema" in given:
        schema = json_object(given["json_schema"], "json_schema")
        if wanted.setdefault("schema", schema) != schema:
            raise invalid("json_schema", f"differs from the schema in {format_param}")
    if "schema" in wanted:
        params["json_schema"] = typed(wanted["schema"], dict, f"{format_param}.schema")
        _show_schema(messages, params["json_schema"], wanted.get("description"), format_param)
    elif wanted["type"] != "text":
        params["json_schema"] = {"type": "object"}
    if params.get("grammar") == "":  # llama.cpp's "none"
        del params["grammar"]
    if "guided_choice" in given:
        if "grammar" in params:
            raise invalid("guided_choice", "cannot be given together with grammar")
        params["grammar"] = _one_of(typed(given["guided_choice"], list, "guided_choice"))
    if "grammar" in params and params.get("tool_choice", "none") != "none":
        raise invalid("tools", "cannot be called under a grammar: drop one, or set tool_choice to none")


def _read_format(value: Any, where: str) -> dict[str, Any]:
    """A schema counts wherever it is put. Any other field is refused, since it may be a misplaced schema."""
    outer = without_nulls(typed(value, dict, where))
    inner = without_nulls(typed(outer.pop("json_schema", {}), dict, f"{where}.json_schema"))
    wanted = {"type": "text"} | outer | inner
    if outer.get("type", "text") not in ("text", "json_object", "json_schema"):
        raise invalid(f"{where}.type", "must be text, json_object or json_schema")
    for name in (*(outer.keys() - _FORMAT_FIELDS), *(inner.keys() - (_FORMAT_FIELDS - {"type"}))):
        raise invalid(where, f"has the unknown field {name[:64]!r}: a schema goes in its field 'schema'")
    if "schema" in outer and wanted["schema"] != outer["schema"]:
        raise invalid(where, "has two different schemas")
    return wanted


def _show_schema(messages: list[Message], schema: dict[str, Any], description: Any, where: str) -> None:
    """OpenAI's callers count on the model seeing the schema. A turn's schema only constrains the reply."""
    if description:
        schema = {"description": typed(description, str, f"{where}.description")} | schema
    try:
        add_instruction(messages, schema_instruction(schema))
    except UnicodeError, RecursionError:
        raise invalid(where, "holds a lone surrogate, or nests too deeply") from None


def _one_of(texts: list[Any]) -> str:
    if not texts:
        raise invalid("guided_choice", "must not be empty")
    spelled = (
        "".join(f"\\U{ord(char):08x}" for char in typed(text, str, "guided_choice[]")) for text in texts
    )
    return "root ::= " + " | ".join(f'"{text}"' for text in spelled)

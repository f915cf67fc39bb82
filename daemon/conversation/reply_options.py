"""Reads a turn's options: what constrains its reply, and how it is sampled."""

from dataclasses import fields, replace
from typing import Any

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.conversation.generation import ReplyOptions
from llmuxd.daemon.conversation.operation import Params
from llmuxd.daemon.decoding.structured.tool_calls import MAX_CALLS, normalise_tools
from llmuxd.daemon.runtime.engine.sampler import Sampling
from llmuxd.daemon.storage.history import Preamble

_SAMPLING = [option.name for option in fields(Sampling)]


def tools_of(params: Params) -> list[dict[str, Any]] | None:
    return normalise_tools(params["tools"]) if params.get("tools") else None


def reply_options(params: Params, preamble: Preamble, has_adapter: bool = False) -> ReplyOptions:
    options = _constraint(params, preamble)
    if options.gbnf is not None and params.get("stop"):
        raise invalid("stop", "cannot be used under a grammar: it could cut the reply short of being valid")
    is_formal = options.gbnf is not None or options.schema is not None or options.tools
    sampling: Params = {"temperature": 0.0} if is_formal or has_adapter else {}
    sampling |= {name: params[name] for name in _SAMPLING if name in params}
    return replace(
        options,
        max_tokens=params.get("max_tokens", ReplyOptions.max_tokens),
        sampling=Sampling(**sampling),
        # A stop string is for prose. JSON ends by itself, and is no use in part.
        stops=params.get("stop", []) if options.has_prose else [],
    )


def _constraint(params: Params, preamble: Preamble) -> ReplyOptions:
    gbnf, schema = params.get("grammar"), params.get("json_schema", preamble.schema)
    choice = params.get("tool_choice", "auto" if schema is None else "none")
    is_subset = isinstance(choice, dict)
    must_call = choice.get("required", "name" in choice) if is_subset else choice == "required"
    if gbnf is not None and "json_schema" in params:
        raise invalid("grammar", "cannot be given together with json_schema")
    if (must_call or is_subset) and (gbnf is not None or not preamble.tools):
        raise invalid("tool_choice", "can ask for a call only with tools, and with no grammar")
    if gbnf is not None:
        return ReplyOptions(gbnf=gbnf)
    if not preamble.tools or (choice == "none" and schema is not None):
        return ReplyOptions(schema=schema)
    if choice == "none":
        return ReplyOptions(most_calls=0)
    is_single = (is_subset and "name" in choice) or not params.get("parallel_tool_calls", True)
    return ReplyOptions(
        schema=None if must_call else schema,
        tools=_chosen(preamble.tools, choice.get("names") or [choice["name"]])
        if is_subset
        else preamble.tools,
        must_call=must_call,
        most_calls=1 if is_single else MAX_CALLS,
    )


def _chosen(tools: list[dict[str, Any]], names: list[str]) -> list[dict[str, Any]]:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    for name in names:
        if name not in by_name:
            raise invalid("tool_choice", f"names {name[:64]!r}, which is not one of the tools")
    return [tool for name, tool in by_name.items() if name in names]

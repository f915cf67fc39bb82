"""Reads a turn's options: what constrains its reply, and how it is sampled."""

from dataclasses import fields

from llmuxd.daemon.engine.sampler import Sampling
from llmuxd.daemon.server.params import Params, invalid
from llmuxd.daemon.sessions.history import Preamble
from llmuxd.daemon.turns.generation import ReplyOptions

_SAMPLING = [option.name for option in fields(Sampling)]


def reply_options(params: Params, preamble: Preamble) -> ReplyOptions:
    gbnf, schema = params.get("grammar"), params.get("json_schema")
    choice = params.get("tool_choice", "auto")
    if gbnf is not None and schema is not None:
        raise invalid("grammar", "cannot be given together with json_schema")
    if choice == "required" and (not preamble.tools or gbnf is not None or schema is not None):
        raise invalid("tool_choice", "can be required only with tools, and with no json_schema or grammar")
    if gbnf is None and schema is None and choice != "required":
        schema = preamble.schema
    is_formal = gbnf is not None or schema is not None
    if is_formal and params.get("stop"):
        raise invalid(
            "stop", "cannot be used under a schema or grammar: it could cut the reply short of being valid"
        )
    tools = None if is_formal or choice == "none" else preamble.tools
    sampling: Params = {"temperature": 0.0} if is_formal or tools else {}
    sampling |= {name: params[name] for name in _SAMPLING if name in params}
    max_tokens = params.get("max_tokens", ReplyOptions.max_tokens)
    return ReplyOptions(
        max_tokens, Sampling(**sampling), params.get("stop", []), schema, gbnf, tools, choice == "required"
    )

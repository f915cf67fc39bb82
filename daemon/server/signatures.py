"""The parameters that each method takes."""

import json
from typing import Any, NamedTuple

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import PRIORITIES
from llmuxd.daemon.conversation.operation import Params
from llmuxd.daemon.server import params as p
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

_LONGEST_WAIT_MS = 2**40
_MIN_WINDOW = 16
_MAX_MESSAGES = 4096
_MAX_TOOLS = 128


class Signature(NamedTuple):
    checks: dict[str, p.Check]
    required: tuple[str, ...] = ()


def _json_map(most_bytes: int) -> p.Check:
    def check(name: str, value: Any) -> Params:
        try:
            size = len(
                json.dumps(
                    p.mapping(name, value), ensure_ascii=False, allow_nan=False, separators=(",", ":")
                ).encode()
            )
        except TypeError, ValueError:
            raise invalid(name, "must hold only JSON values: no bin, and no NaN or infinity") from None
        if size > most_bytes:
            message = f"{name} is {size} bytes of JSON, over the limit of {most_bytes}"
            raise LlmuxdError(Code.TOO_LARGE, message, parameter=name, asked=size, limit=most_bytes)
        return dict(value)

    return check


def _turn_id(name: str, value: Any) -> Any:
    return p.integer()(name, value) if type(value) in (int, float) else p.label(128)(name, value)


def _tool_choice(name: str, value: Any) -> Any:
    if type(value) is not dict:
        return p.one_of("auto", "required", "none")(name, value)
    tool = p.label(512)
    value = {key: item for key, item in value.items() if item is not None}
    if "name" in value:
        return p.record({"name": tool}, ("name",))(name, value)
    return p.record({"names": p.list_of(tool, 1, _MAX_TOOLS), "required": p.boolean}, ("names",))(name, value)


def signatures(limits: Limits) -> dict[str, Signature]:
    text = p.text(limits.history_bytes)
    prompt = p.text(limits.history_bytes, may_be_empty=False)
    schema = _json_map(limits.schema_bytes)
    tools = p.list_of(schema, 0, _MAX_TOOLS)
    priority = p.one_of(*PRIORITIES)
    name = p.label(256)
    session = {"session": p.integer(1)}
    delivery = {
        "priority": priority,
        "timeout_ms": p.number(1e-3, _LONGEST_WAIT_MS),
        "stream": p.integer(),
        "notify": p.boolean,
    }
    turn = delivery | {
        "max_tokens": p.integer(1),
        "temperature": p.number(0, 100),
        "top_k": p.integer(0, 2**31 - 1),
        "top_p": p.number(0, 1),
        "min_p": p.number(0, 1),
        "repeat_penalty": p.number(0.01, 100),
        "frequency_penalty": p.number(-2, 2),
        "presence_penalty": p.number(-2, 2),
        "seed": p.integer(),
        "stop": p.list_of(p.label(1024), 0, 8),
        "json_schema": schema,
        "grammar": p.text(limits.schema_bytes),
        "tool_choice": _tool_choice,
        "parallel_tool_calls": p.boolean,
    }
    call = p.record({"name": name, "arguments": _json_map(limits.history_bytes)}, ("name", "arguments"))
    content = {"text": text, "tool_calls": p.list_of(call, 0, _MAX_TOOLS)}
    speaker = {"role": p.one_of("user", "assistant", "tool")}
    message = p.record({"role": p.one_of("system", "user", "assistant", "tool")} | content, ("role",))
    model = {"model": name}
    adapted = model | {"adapter": name}
    opening = adapted | {
        "adapter": lambda key, value: value if value == "" else name(key, value),
        "system": text,
        "examples": p.list_of(p.record(speaker | content, ("role",)), 0, _MAX_MESSAGES),
        "name": name,
        "tools": tools,
        "json_schema": schema,
        "priority": priority,
        "window": p.integer(_MIN_WINDOW),
        "idle_timeout_ms": p.integer(1, _LONGEST_WAIT_MS),
        "on_overflow": p.one_of("drop_oldest", "error"),
        "on_mismatch": p.one_of("error", "reset", "keep_history"),
    }
    kept = {"stream": p.integer(), "keep_chars": p.integer(0), "keep_bytes": p.integer(0)}
    options = p.list_of(p.text(limits.schema_bytes, may_be_empty=False), 2, 64)
    of_session = Signature(session, ("session",))
    return {
        "hello": Signature({"operator": p.boolean}),
        "session.open": Signature(opening),
        "session.chat": Signature(session | {"text": text, "turn_id": _turn_id} | turn, ("session",)),
        "session.append": Signature(session | speaker | content, ("session", "role")),
        "session.choose": Signature(
            session | {"text": text, "options": options} | delivery, ("session", "text", "options")
        ),
        "session.abort": Signature(session | kept, ("session",)),
        "session.fork": Signature(session | {"name": name}, ("session",)),
        "session.reset": of_session,
        "session.history": of_session,
        "session.info": of_session,
        "session.list": Signature({}),
        "session.close": of_session,
        "generate": Signature(
            {"messages": p.list_of(message, 1, _MAX_MESSAGES), "prompt": prompt, "tools": tools}
            | adapted
            | turn
        ),
        "cancel": Signature({"stream": p.integer()}, ("stream",)),
        "tokenize": Signature({"text": text} | model, ("text",)),
        "models": Signature({}),
        "sleep": Signature({"hold": p.boolean}),
        "wake": Signature(model),
        "status": Signature({}),
        "metrics": Signature({}),
        "diagnostics": Signature({}),
    }

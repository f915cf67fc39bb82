"""What the answers of both of OpenAI's APIs have in common."""

import json
import secrets
from typing import Any, Protocol

from llmuxd import Reply
from llmuxd.protocol.shapes import ToolCall
from llmuxd.tools.gateway.failures import Failure
from llmuxd.tools.gateway.parameters import without_nulls


class Answer(Protocol):
    """A turn's reply as one body, or as server-sent events: `start`, any `text`, then `end` or `error`."""

    def whole(self, reply: Reply) -> dict[str, Any]: ...
    def start(self) -> str: ...
    def text(self, piece: str) -> str: ...
    def end(self, reply: Reply) -> str: ...
    def error(self, failure: Failure) -> str: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def function_call(call: ToolCall) -> dict[str, str]:
    return {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}


def is_cut_short(reply: Reply) -> bool:
    # OpenAI has no word for aborted, so that is told as the limit that warns of an unfinished reply.
    return reply.finish in ("length", "aborted")


def extra_fields(reply: Reply) -> dict[str, Any]:
    return without_nulls({"adjusted": reply.adjusted or None, "confidence": reply.confidence})

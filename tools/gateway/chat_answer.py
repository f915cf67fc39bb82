"""A reply, as OpenAI's chat completion or as its chunks."""

import time
from typing import Any

from llmuxd import Reply
from llmuxd.tools.gateway.answer import event, extra_fields, function_call, is_cut_short, new_id
from llmuxd.tools.gateway.failures import Failure
from llmuxd.tools.gateway.translation import TurnRequest


class ChatAnswer:
    def __init__(self, request: TurnRequest, model: str) -> None:
        self._include_usage = request.include_usage
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    def whole(self, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message.update(content=reply.text or None, tool_calls=_tool_calls(reply))
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        body = {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return body | extra_fields(reply)

    def start(self) -> str:
        return event(self._chunk({"role": "assistant", "content": ""}))

    def text(self, piece: str) -> str:
        return event(self._chunk({"content": piece}))

    def end(self, reply: Reply) -> str:
        calls = enumerate(_tool_calls(reply))
        chunks = [self._chunk({"tool_calls": [{"index": index, **call}]}) for index, call in calls]
        chunks.append(self._chunk({}, _finish_reason(reply)) | extra_fields(reply))
        if self._include_usage:
            chunks.append({**self._chunk({}), "choices": [], "usage": _usage(reply)})
        return "".join(map(event, chunks)) + "data: [DONE]\n\n"

    def error(self, failure: Failure) -> str:
        return event(failure.body)

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def _tool_calls(reply: Reply) -> list[dict[str, Any]]:
    return [
        {"id": new_id("call_"), "type": "function", "function": function_call(call)}
        for call in reply.tool_calls
    ]


def _finish_reason(reply: Reply) -> str:
    return "length" if is_cut_short(reply) else reply.finish


def _usage(reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    }

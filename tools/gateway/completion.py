"""A reply, as OpenAI's completion or as its chunks."""

import json
import secrets
import time
from typing import Any

from llmuxd import Reply
from llmuxd.tools.gateway.chat_request import ChatRequest


class Completion:
    def __init__(self, request: ChatRequest, model: str) -> None:
        self._request = request
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message.update(content=reply.text or None, tool_calls=self._tool_calls(reply))
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def last_chunks(self, reply: Reply) -> list[dict[str, Any]]:
        calls = enumerate(self._tool_calls(reply))
        chunks = [self.chunk({"tool_calls": [{"index": index, **call}]}) for index, call in calls]
        chunks.append(self.chunk({}, _finish_reason(reply)))
        if self._request.include_usage:
            chunks.append({**self.chunk({}), "choices": [], "usage": _usage(reply)})
        return chunks

    def _tool_calls(self, reply: Reply) -> list[dict[str, Any]]:
        return [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                },
            }
            for call in (reply.tool_calls if self._request.parallel_tool_calls else reply.tool_calls[:1])
        ]


def _finish_reason(reply: Reply) -> str:
    # OpenAI has no word for aborted, and "length" is the one that warns of a reply cut short.
    return "length" if reply.finish == "aborted" else reply.finish


def _usage(reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    }

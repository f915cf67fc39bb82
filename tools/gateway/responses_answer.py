"""A reply, as a response of OpenAI's Responses API or as its events."""

import itertools
import time
from typing import Any

from llmuxd import Reply
from llmuxd.tools.gateway.answer import event, extra_fields, function_call, is_cut_short, new_id
from llmuxd.tools.gateway.failures import Failure
from llmuxd.tools.gateway.translation import TurnRequest


class ResponsesAnswer:
    """Its output is a message, unless the reply is calls alone, and then an item for each call."""

    def __init__(self, request: TurnRequest, model: str) -> None:
        self._begun = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **request.echo,
        }
        self._message_id = new_id("msg_")
        self._text_place = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        self._is_message_open = False
        self._sequence = itertools.count()

    def whole(self, reply: Reply) -> dict[str, Any]:
        status = "incomplete" if is_cut_short(reply) else "completed"
        output = (
            [self._message(status, [_text_part(reply.text)])] if reply.text or not reply.tool_calls else []
        )
        output += [
            {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "status": "completed"}
            | function_call(call)
            for call in reply.tool_calls
        ]
        ending = {"status": status, "output": output, "usage": _usage(reply)} | extra_fields(reply)
        if is_cut_short(reply):
            ending["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._begun | ending

    def start(self) -> str:
        kinds = ("response.created", "response.in_progress")
        return "".join(self._event(kind, response=self._begun) for kind in kinds)

    def text(self, piece: str) -> str:
        return self._open_message() + self._event(
            "response.output_text.delta", **self._text_place, delta=piece, logprobs=[]
        )

    def end(self, reply: Reply) -> str:
        response = self.whole(reply)
        events = ""
        for index, item in enumerate(response["output"]):
            events += self._end_text(reply.text) if item["type"] == "message" else self._call(item, index)
            events += self._event("response.output_item.done", output_index=index, item=item)
        return events + self._event(f"response.{response['status']}", response=response)

    def error(self, failure: Failure) -> str:
        # The API defines the flat fields, but OpenAI's own clients raise only at a nested `error`.
        fields = {name: failure.body["error"][name] for name in ("code", "message", "param")}
        return self._event("error", **fields, **failure.body)

    def _message(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        identity = {"type": "message", "id": self._message_id, "role": "assistant"}
        return {**identity, "status": status, "content": content}

    def _open_message(self) -> str:
        if self._is_message_open:
            return ""
        self._is_message_open = True
        events = self._event(
            "response.output_item.added", output_index=0, item=self._message("in_progress", [])
        )
        return events + self._event("response.content_part.added", **self._text_place, part=_text_part(""))

    def _end_text(self, text: str) -> str:
        return (
            self._open_message()
            + self._event("response.output_text.done", **self._text_place, text=text, logprobs=[])
            + self._event("response.content_part.done", **self._text_place, part=_text_part(text))
        )

    def _call(self, item: dict[str, Any], index: int) -> str:
        begun = item | {"status": "in_progress", "arguments": ""}
        place = {"item_id": item["id"], "output_index": index}
        whole = {"name": item["name"], "arguments": item["arguments"]}
        return (
            self._event("response.output_item.added", output_index=index, item=begun)
            + self._event("response.function_call_arguments.delta", **place, delta=item["arguments"])
            + self._event("response.function_call_arguments.done", **place, **whole)
        )

    def _event(self, kind: str, **fields: Any) -> str:
        return f"event: {kind}\n" + event({"type": kind, "sequence_number": next(self._sequence), **fields})


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
    }

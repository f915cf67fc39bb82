"""Drives any server that speaks OpenAI's chat completions, on a loopback port."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.contender import Contender, Conversation, Turn, read_stream
from llmuxd.tools.bench.process import HANG_SECONDS, BenchError, free_port

MODEL_NAME = "bench"


class HttpContender(Contender):
    survives_restart = False

    def __init__(self) -> None:
        super().__init__()
        self.port = free_port()

    def converse(self, system: str, priority: Priority = "normal", name: str | None = None) -> Conversation:
        return HttpConversation(self.port, system, self.turns)

    def get(self, path: str) -> Any:
        """The JSON at that path, or None while the server is not ready."""
        try:
            with closing(_connect(self.port)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return json.load(response) if response.status == 200 else None
        except ConnectionError:
            return None

    def answers(self, path: str) -> bool:
        return self.get(path) is not None


class HttpConversation(Conversation):
    """The client keeps the history and sends all of it; the server reuses what it has cached."""

    def __init__(self, port: int, system: str, turns: list[Turn]) -> None:
        self._port = port
        self._messages = [{"role": "system", "content": system}]
        self._turns = turns

    def say(self, text: str, max_tokens: int, schema: dict[str, Any] | None = None) -> Turn:
        started = time.monotonic()
        usage: dict[str, Any] = {}
        with closing(self._send(text, max_tokens, schema)) as connection:
            timed = read_stream(started, _pieces(connection.getresponse(), usage))
        if not usage:
            raise BenchError("the reply was cut short")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        turn = Turn(*timed, usage["prompt_tokens"], cached, usage["completion_tokens"])
        self._add_exchange(text, turn.text)
        self._turns.append(turn)
        return turn

    def begin(self, text: str) -> Callable[[], object]:
        # Hanging up is how these servers are told to stop. Left silent, llama-server notices only once a
        # second; reporting its progress, it notices within a batch or two.
        return self._send(text, 64, None, return_progress=True).close

    def assume(self, text: str, reply: str = "Noted.") -> None:
        self._add_exchange(text, reply)

    def close(self) -> None:
        self._messages.clear()

    def _add_exchange(self, text: str, reply: str) -> None:
        self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]

    def _send(
        self, text: str, max_tokens: int, schema: dict[str, Any] | None, **extra: object
    ) -> http.client.HTTPConnection:
        body: dict[str, Any] = {
            "model": MODEL_NAME,
            "messages": [*self._messages, {"role": "user", "content": text}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **extra,
        }
        if schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": schema},
            }
        connection = _connect(self._port)
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection


def _connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=HANG_SECONDS)


def _pieces(response: http.client.HTTPResponse, usage: dict[str, Any]) -> Iterator[str]:
    if response.status != 200:
        raise BenchError(f"HTTP {response.status}: {response.read(300).decode(errors='replace')}")
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchError(str(event["error"]))
        usage.update(event.get("usage") or {})
        for choice in event["choices"]:
            yield choice["delta"].get("content") or ""

"""Apps that take all that they can of one limit, each in a process of its own."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import random
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmuxd.protocol import codec
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.bench.schemas import wide_schema

_RETRY_SECONDS = 0.1
_WORDS = ("door", "light", "camera", "north", "open", "seven", "alarm", "quiet")


class _Link:
    """Unlike the client's, it can leave any number of requests unanswered."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self._decoder = codec.Decoder(64 * MIB, 64 * MIB)
        self._ids = itertools.count()

    def send(self, method: str, /, **params: Any) -> int:
        with contextlib.suppress(BrokenPipeError):  # the reason is there to be read
            self.socket.sendall(codec.encode_request(id := next(self._ids), method, params))
        return id

    def call(self, method: str, /, **params: Any) -> Any:
        """Also raises what has come of any earlier request."""
        id = self.send(method, **params)
        while True:
            match self._decoder.next_message():
                case None:
                    if not (data := self._receive()):
                        raise LlmuxdError(Code.DISCONNECTED, "the daemon closed the connection")
                    self._decoder.feed(data)
                case codec.Notification("error", fields):
                    raise LlmuxdError(fields.pop("code"), fields.pop("message"), **fields)
                case codec.Response(_, LlmuxdError() as error):
                    raise error
                case codec.Response(answered, _, result) if answered == id:
                    return result

    def _receive(self) -> bytes:
        try:
            return self.socket.recv(65_536)
        except ConnectionResetError:  # closed with some of a request unread
            return b""


class _App:
    """Each kind of greed is a method that takes a little more."""

    def __init__(self, path: Path, priority: str, emoji: bool) -> None:
        self._path, self._priority = path, priority
        # One such character makes Python hold every character of a text in four bytes.
        self._mark = "🌡" if emoji else "x"
        self._link = _Link(path)
        self._hello = self._link.call("hello")
        self._others: list[_Link] = []
        self._rng = random.Random(os.getpid())

    def _new(self) -> str:
        return f"{self._rng.getrandbits(40)}{self._mark}"

    def _fitting(self, text: str) -> str:
        sample = text[:2048]
        tokens = len(self._link.call("tokenize", text=sample)["tokens"])
        return text[: self._hello["context"] * 3 // 4 * len(sample) // tokens]

    @functools.cached_property
    def _prose(self) -> str:
        return self._fitting(" ".join(self._rng.choices(_WORDS, k=1000)))

    @functools.cached_property
    def _spaces(self) -> str:
        """The most bytes for the fewest tokens."""
        return self._fitting(" " * (self._hello["limits"]["history_bytes"] * 15 // 16))

    @functools.cached_property
    def _chats(self) -> list[int]:
        return [self._open() for _ in range(5)]

    @functools.cached_property
    def _long_session(self) -> int:
        return self._open(system=self._new() + self._spaces)

    @functools.cached_property
    def _embedder(self) -> str | None:
        models = self._link.call("models")["models"]
        return next((model["name"] for model in models if model["kind"] == "embedding"), None)

    def _open(self, **params: Any) -> int:
        return int(self._link.call("session.open", priority=self._priority, **params)["session"])

    def _generate(self, **params: Any) -> None:
        self._link.send("generate", priority=self._priority, temperature=0, **params)
        self._link.call("hello")

    def _stall(self, data: bytes) -> None:
        self._others.append(link := _Link(self._path))
        link.socket.settimeout(0.02)
        with contextlib.suppress(OSError):  # refused, or no longer read
            link.socket.sendall(data)

    def short_turns(self) -> None:
        self._generate(prompt=f"{self._new()} Count: 1, 2, 3,", max_tokens=200)

    def long_turns(self) -> None:
        self._generate(prompt=self._new() + self._prose, max_tokens=200)

    def huge_turns(self) -> None:
        self._generate(messages=[{"role": "user", "text": self._new() + self._spaces}], max_tokens=200)

    def schemas(self) -> None:
        schema = wide_schema(self._new(), self._hello["limits"]["schema_bytes"] * 3 // 4)
        self._generate(prompt="JSON:", json_schema=schema, max_tokens=200)

    def appends(self) -> None:
        for session in self._chats:
            if self._link.call("session.info", session=session)["state"] in ("idle", "completed", "error"):
                self._link.send(
                    "session.chat", session=session, text="Count.", max_tokens=4000, temperature=0
                )
            self._link.send("session.append", session=session, role="user", text=self._new() + " " * 2000)

    def sessions(self) -> None:
        self._open()

    def names(self) -> None:
        self._open(name=f"greedy-{self._new()}")

    def tools(self) -> None:
        tool = {"name": "report", "description": self._new(), "parameters": wide_schema("field", 3 * KIB)}
        self._open(tools=[{"type": "function", "function": tool}])

    def histories(self, name: str | None = None) -> None:
        text = self._new() + self._spaces
        self._link.call("session.append", session=self._open(name=name), role="user", text=text)

    def named_histories(self) -> None:
        self.histories(f"greedy-{self._new()}")

    def embeddings(self) -> None:
        """As many texts as the smallest buffers take in a call, one of them long."""
        texts = [self._new() for _ in range(31)] + [" ".join(self._rng.choices(_WORDS, k=120))]
        self._link.send("embed", texts=texts, model=self._embedder, priority=self._priority)
        self._link.call("hello")

    def collections(self, texts: int = 1, padding: int = 0, name: str | None = None) -> None:
        """Searched too, which brings its vectors into memory."""
        name = name or f"greedy-{self._rng.getrandbits(40)}"
        items = [{"text": self._new() + " " * padding + "x"} for _ in range(texts)]
        self._link.call(
            "collection.put", name=name, items=items, model=self._embedder, priority=self._priority
        )
        self._link.call("collection.search", name=name, text=self._new(), limit=100, priority=self._priority)

    def items(self) -> None:
        self.collections(texts=250, name=f"greedy-{os.getpid()}")

    def long_items(self) -> None:
        padding = self._hello["limits"]["collection_text_bytes"] - 64
        self.collections(texts=4, padding=padding, name=f"greedy-{os.getpid()}")

    def connections(self) -> None:
        link = _Link(self._path)
        link.call("hello")
        self._others.append(link)

    def unread_output(self) -> None:
        self._stall(codec.encode_request(0, "session.history", {"session": self._long_session}) * 64)

    def unfinished_input(self) -> None:
        size = self._hello["limits"]["message_bytes"] // self._rng.choice((1, 8, 64)) - 64
        self._stall(codec.encode_request(0, "tokenize", {"text": "x" * size})[:-1])

    def tokenizing(self) -> None:
        """Text that no cache has seen, at the most tokens for its length."""
        first, width = (0x21, 1) if self._mark.isascii() else (0x20000, 4)
        letters = [chr(first + offset) for offset in range(94)]
        for _ in range(3):
            text = "".join(self._rng.choices(letters, k=self._hello["limits"]["history_bytes"] // width))
            self._link.send("tokenize", text=text)
        self._link.call("tokenize", text=text)

    def largest_messages(self) -> None:
        """Refused as too large, but decoded first."""
        text = self._mark + "x" * (self._hello["limits"]["message_bytes"] * 15 // 16)
        try:
            self._link.call("tokenize", text=text, more=[{"k": index} for index in range(5000)])
        except LlmuxdError as error:
            if error.code != Code.TOO_LARGE:
                raise


# With the most steps to take, since some are never refused.
KINDS: dict[str, tuple[Callable[[_App], None], int]] = {
    "short turns": (_App.short_turns, 2000),
    "long turns": (_App.long_turns, 2000),
    "huge turns": (_App.huge_turns, 2000),
    "schemas": (_App.schemas, 2000),
    "appends": (_App.appends, 2000),
    "sessions": (_App.sessions, 2000),
    "names": (_App.names, 2000),
    "tools": (_App.tools, 2000),
    "histories": (_App.histories, 2000),
    "named histories": (_App.named_histories, 2000),
    "embeddings": (_App.embeddings, 2000),
    "collections": (_App.collections, 2000),
    "items": (_App.items, 20),
    "long items": (_App.long_items, 400),
    "connections": (_App.connections, 2000),
    "unread output": (_App.unread_output, 40),
    "unfinished input": (_App.unfinished_input, 40),
    "tokenizing": (_App.tokenizing, 3),
    "largest messages": (_App.largest_messages, 4),
}


@contextlib.contextmanager
def greedy_app(
    path: Path, kind: str, priority: str = "normal", emoji: bool = False
) -> Iterator[dict[str, Any]]:
    """Gives its first refusal, or else an empty map. Until the block ends, it takes whatever comes free."""
    command = [sys.executable, "-m", __name__, str(path), kind, priority, *["--emoji"] * emoji]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


def _take(step: Callable[[], None], most_steps: int) -> dict[str, Any]:
    try:
        for _ in range(most_steps):
            step()
    except LlmuxdError as error:
        return {"code": error.code, "message": error.message, **error.details}
    return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("socket", type=Path)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("priority")
    parser.add_argument("--emoji", action="store_true")
    arguments = parser.parse_args()
    method, most_steps = KINDS[arguments.kind]
    step = functools.partial(method, _App(arguments.socket, arguments.priority, arguments.emoji))
    refusal = _take(step, most_steps)
    print(json.dumps(refusal), flush=True)
    with contextlib.suppress(ConnectionError):  # the daemon has been stopped
        while not select.select([sys.stdin], [], [], _RETRY_SECONDS)[0]:
            if refusal:
                _take(step, most_steps)


if __name__ == "__main__":
    main()

"""A bare socket to the daemon, for figures that a client library would blur."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgpack

from llmuxd.protocol.codec import RESPONSE, encode_request
from llmuxd.tools.bench.process import BenchError


class Wire:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))
        self._unpacker = msgpack.Unpacker()

    def call(self, method: str, **params: Any) -> Any:
        return self.pipeline(method, [params])[0]

    def pipeline(self, method: str, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """Sends every request before it reads any answer."""
        self._socket.sendall(b"".join(encode_request(id, method, params) for id, params in enumerate(calls)))
        results: list[Any] = []
        while len(results) < len(calls):
            if not (received := self._socket.recv(65536)):
                raise BenchError("the daemon hung up")
            self._unpacker.feed(received)
            for message in self._unpacker:
                if message[0] != RESPONSE or message[2]:
                    raise BenchError(f"{method} was answered with {message}")
                results.append(message[3])
        return results

    def close(self) -> None:
        self._socket.close()

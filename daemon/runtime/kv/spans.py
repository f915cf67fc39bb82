"""Content addresses for blocks of KV."""

import hashlib
from typing import NamedTuple

from llmuxd.daemon.common.tokens import Tokens

KEY_BYTES = 16


class CacheKey(NamedTuple):
    """KV is shared, in the pool and on disk, only between sequences with the same key."""

    uid: int
    model: bytes  # a digest of its content, and of the settings that decide its KV
    adapter: bytes = b""


class Span(NamedTuple):
    """A block's place in its sequence. The key covers every token up to `end`, and the cache key."""

    key: bytes
    start: int
    end: int
    model: bytes


class SpanChain:
    """The spans of one sequence."""

    def __init__(self, key: CacheKey, tokens: Tokens, block_tokens: int) -> None:
        self._tokens = tokens
        self._block_tokens = block_tokens
        self._model = key.model
        self._parents = [digest(key.model + key.adapter + str(key.uid).encode())]

    def ending_at(self, end: int) -> Span:
        """The block, whole or partial, that holds the token before `end`."""
        size = self._block_tokens
        index = (end - 1) // size
        for known in range(len(self._parents) - 1, index):
            self._parents.append(self._key(known, (known + 1) * size))
        return Span(self._key(index, end), index * size, end, self._model)

    def up_to(self, length: int) -> list[Span]:
        size = self._block_tokens
        return [self.ending_at(min(start + size, length)) for start in range(0, length, size)]

    def holds(self, span: Span) -> bool:
        return span.end <= len(self._tokens) and self.ending_at(span.end) == span

    def _key(self, index: int, end: int) -> bytes:
        return digest(self._parents[index] + self._tokens[index * self._block_tokens : end].tobytes())


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()

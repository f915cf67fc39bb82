"""Sends a long list as several requests, each within the daemon's limits. No I/O."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from llmuxd.protocol.codec import MAX_ID, encode_request
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.exchange import SMALL_REQUEST_BYTES, Call, Steps, message_limit_call

# The vectors of this many fit the buffers of the smallest daemon, with room for other apps.
MAX_BATCH = 64


def in_batches(whole: Call[Any], key: str) -> Steps[list[Any]]:
    """The results of `whole`, asked for each part of its list `key` in turn. They share its `timeout_ms`."""
    values = whole.params.get(key)
    if not isinstance(values, list | tuple) or not values:
        return [(yield whole)]  # the daemon says if anything is wrong with it

    began = time.monotonic()
    small = len(values) <= MAX_BATCH and _size(whole.method, whole.params) <= SMALL_REQUEST_BYTES
    limit = SMALL_REQUEST_BYTES if small else (yield message_limit_call())
    results: list[Any] = []
    for start, batch in _split(whole, key, values, limit):
        params: dict[str, Any] = {**whole.params, key: batch}
        if start and (timeout_ms := params.get("timeout_ms")):
            params["timeout_ms"] = max(1, int(timeout_ms - 1000 * (time.monotonic() - began)))
        try:
            results.append((yield Call(whole.method, params, whole.read, is_turn=whole.is_turn)))
        except LlmuxdError as error:
            if start and "index" in error.details:
                error.details["index"] += start
                error.message += f" (counting from {key}[{start}])"
                error.args = (error.code, error.message)
            raise
    return results


def _size(method: str, params: dict[str, Any]) -> int:
    """With room for the widest id, and for what a turn adds so that it can be cancelled."""
    return len(encode_request(MAX_ID, method, params | {"stream": MAX_ID, "notify": False}))


def _split(
    whole: Call[Any], key: str, values: Sequence[Any], limit: int
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each batch and where it starts. A value that is too large even alone is left to be refused."""
    start, length = 0, MAX_BATCH
    while batch := values[start : start + length]:
        if len(batch) > 1 and _size(whole.method, whole.params | {key: batch}) > limit:
            length = len(batch) // 2
        else:
            yield start, batch
            start, length = start + len(batch), min(2 * length, MAX_BATCH)

"""Receives request bodies, within bounds on the size and time of each and on the memory of all."""

import asyncio

from aiohttp import web

from llmuxd.protocol.limits import MIB, Limits
from llmuxd.tools.gateway.eviction import EvictingBudget
from llmuxd.tools.gateway.failures import Failure, busy

BODY_TIMEOUT_S = 30
_ALL_BODIES_BYTES = 4 * MIB


class Bodies:
    def __init__(self) -> None:
        self._budget = EvictingBudget(_ALL_BODIES_BYTES)

    async def read(self, request: web.Request) -> bytearray:
        _check_size(request.content_length or 0)
        body = bytearray()

        async def receive() -> None:
            async for chunk in request.content.iter_any():
                body.extend(chunk)
                _check_size(len(body))
                self._budget.charge(evict, len(chunk))

        def evict() -> None:
            receiving.cancel()
            body.clear()
            evicted.set()

        evicted = asyncio.Event()
        receiving = asyncio.create_task(receive())
        try:
            await asyncio.wait([receiving], timeout=BODY_TIMEOUT_S)
            if evicted.is_set():
                raise busy("too many request bodies are arriving at once")
            if not receiving.done():
                raise Failure(408, "timeout", f"the body did not arrive within {BODY_TIMEOUT_S} s")
            receiving.result()
            return body.copy()
        except web.RequestPayloadError, ConnectionError:
            raise Failure(400, "invalid_request", "the body does not match its length or encoding") from None
        finally:
            # Cleared here, since a traceback can keep these frames until the next garbage collection.
            evict()
            self._budget.release(evict)
            # aiohttp reads on to discard the rest, and allows one reader at a time.
            await asyncio.gather(receiving, return_exceptions=True)


def _check_size(num_bytes: int) -> None:
    if num_bytes > Limits.message_bytes:
        raise Failure(413, "request_entity_too_large", f"the body is over {Limits.message_bytes} bytes")

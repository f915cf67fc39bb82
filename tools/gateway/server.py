"""The HTTP server.

Each request has a daemon connection of its own. Hanging that up aborts its turn, and a daemon that was
restarted is simply found by the next request.
"""

import asyncio
import contextlib
import json
import signal
import sys
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from llmuxd import AsyncClient, AsyncStream, LlmuxdError
from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.limits import Limits
from llmuxd.tools.gateway.access import check_access
from llmuxd.tools.gateway.chat_request import read_chat_request
from llmuxd.tools.gateway.completion import Completion
from llmuxd.tools.gateway.failures import Failure, from_daemon

MAX_REQUESTS = 64
BODY_TIMEOUT_S = 30
DAEMON_WAIT_S = 5


class Gateway:
    def __init__(self, socket: SocketPath | None, key: str | None) -> None:
        self._socket = socket
        self._key = key
        self._slots = asyncio.Semaphore(MAX_REQUESTS)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._admit], client_max_size=Limits.message_bytes)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name}", self._show_model)
        app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check_access(request.headers, self._key)
            if self._slots.locked():
                raise Failure(429, "busy", f"{MAX_REQUESTS} requests are under way", retry_after_ms=1000)
            async with self._slots:
                return await handler(request)
        except Failure as error:
            failure = error
        except LlmuxdError as error:
            failure = from_daemon(error)
        except web.HTTPException as error:
            failure = Failure(
                error.status, error.reason.lower().replace(" ", "_"), error.text or error.reason
            )
        return web.json_response(failure.body, status=failure.status, headers=failure.headers)

    def _connect(self) -> AsyncClient:
        return AsyncClient(self._socket, DAEMON_WAIT_S)

    async def _model(self) -> dict[str, Any]:
        async with self._connect() as client:
            hello = await client.hello()
        return {"id": hello["model"], "object": "model", "created": 0, "owned_by": "llmuxd"}

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [await self._model()]})

    async def _show_model(self, request: web.Request) -> web.Response:
        model = await self._model()
        if request.match_info["name"] != model["id"]:
            raise Failure(404, "model_not_found", f"the only model is {model['id']}", param="model")
        return web.json_response(model)

    async def _metrics(self, request: web.Request) -> web.Response:
        async with self._connect() as client:
            text = await client.metrics()
        return web.Response(text=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        chat = read_chat_request(await _read_body(request))
        async with self._connect() as client:
            completion = Completion(chat, (await client.hello())["model"])
            if chat.stream:
                return await _send_events(request, client.stream(**chat.params), completion)
            return web.json_response(completion.whole(await client.generate(**chat.params)))


async def _read_body(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.read(), BODY_TIMEOUT_S)
    except asyncio.TimeoutError:
        raise Failure(408, "timeout", f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise Failure(400, "invalid_request", "the body does not match its length or encoding") from None


async def _send_events(
    request: web.Request, stream: AsyncStream, completion: Completion
) -> web.StreamResponse:
    # The headers wait for the first text, so that a refusal still gets its HTTP status.
    piece = await anext(stream, None)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(_events(completion.chunk({"role": "assistant", "content": piece or ""})))
        try:
            async for piece in stream:
                await response.write(_events(completion.chunk({"content": piece})))
            ending = _events(*completion.last_chunks(stream.reply)) + b"data: [DONE]\n\n"
        except LlmuxdError as error:
            ending = _events(from_daemon(error).body)
        await response.write_eof(ending)
    return response


def _events(*bodies: dict[str, Any]) -> bytes:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies).encode()


def serve(socket: SocketPath | None, host: str, port: int, key: str | None) -> None:
    """Runs until SIGINT or SIGTERM."""
    asyncio.run(_serve(Gateway(socket, key), host, port))


async def _serve(gateway: Gateway, host: str, port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # Without handler_cancellation, a dropped request would be noticed only when there was text to write.
    runner = web.AppRunner(
        gateway.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        address, port = runner.addresses[0][:2]
        address = f"[{address}]" if ":" in address else address
        print(f"llmuxctl gateway: serving http://{address}:{port}/v1", file=sys.stderr, flush=True)
        await stopping.wait()
    finally:
        await runner.cleanup()

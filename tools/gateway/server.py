"""The HTTP server.

Each request has a daemon connection of its own. Hanging that up aborts its turn, and a daemon that was
restarted is simply found by the next request.
"""

import asyncio
import contextlib
import logging
import resource
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from llmuxd import AsyncClient, AsyncStream, LlmuxdError
from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.status import ModelInfo
from llmuxd.tools.gateway.access import check_access
from llmuxd.tools.gateway.admission import MAX_TURNS, Admission, weigh, with_vectors
from llmuxd.tools.gateway.answer import Answer
from llmuxd.tools.gateway.bodies import Bodies
from llmuxd.tools.gateway.chat_answer import ChatAnswer
from llmuxd.tools.gateway.chat_request import read_chat_request
from llmuxd.tools.gateway.connections import BODY_READ_BYTES, Connection, Connections, head_bytes
from llmuxd.tools.gateway.embeddings import answer_pieces, embed, read_embedding_request
from llmuxd.tools.gateway.failures import Failure, from_daemon
from llmuxd.tools.gateway.log import QuietHandler
from llmuxd.tools.gateway.models import embedding_model, find_model, in_order, model_object
from llmuxd.tools.gateway.responses_answer import ResponsesAnswer
from llmuxd.tools.gateway.responses_request import read_responses_request
from llmuxd.tools.gateway.translation import TurnRequest

DAEMON_WAIT_S = 5
MAX_IDLE_CONNECTIONS = 512
# Daemon connections that turns leave free, for `/metrics` and `/v1/models`.
_MAX_QUERIES = 2
# For the standard streams, the event loop, listeners, queries, and sockets just accepted or being closed.
_SPARE_DESCRIPTORS = 40


class Gateway:
    def __init__(self, socket: SocketPath | None, key: str | None, max_turns: int) -> None:
        self._socket = socket
        self._key = key
        self._bodies = Bodies()
        self._admission = Admission(max_turns)
        self._queries = asyncio.Semaphore(_MAX_QUERIES)
        self._routes = [
            web.post("/v1/chat/completions", partial(self._run_turn, read_chat_request, ChatAnswer)),
            web.post("/v1/responses", partial(self._run_turn, read_responses_request, ResponsesAnswer)),
            web.post("/v1/embeddings", self._embed),
            web.get("/v1/models", self._list_models),
            # The default pattern leaves out braces, which a file's name may have.
            web.get("/v1/models/{name:[^/]+}", self._show_model),
            web.get("/metrics", self._metrics),
        ]

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._handle])
        app.add_routes(self._routes)
        return app

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = Connection.of(request)
        connection.begin_request(request.content)
        try:
            check_access(request.headers, self._key)
            response = await handler(request)
        except Failure as failure:
            response = _refusal(failure)
        except LlmuxdError as error:
            response = _refusal(from_daemon(error))
            # Its frames hold the call that holds it, and so the request until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            response = _refusal(self._not_served(request, error))
        connection.end_request(head_bytes(request) + (response.content_length or 0))
        return response

    def _not_served(self, request: web.Request, error: web.HTTPException) -> Failure:
        routes = (f"{route.method} {web.DynamicResource(route.path).canonical}" for route in self._routes)
        served = ", ".join(routes)
        message = f"{request.method} {request.path[:128]} is not served; the gateway serves {served}"
        failure = Failure(error.status, error.reason.lower().replace(" ", "_"), message)
        if "Allow" in error.headers:
            failure.headers["Allow"] = error.headers["Allow"]
        return failure

    def _connect(self) -> AsyncClient:
        return AsyncClient(self._socket, DAEMON_WAIT_S)

    @contextlib.asynccontextmanager
    async def _query(self) -> AsyncIterator[AsyncClient]:
        async with self._queries, self._connect() as client:
            yield client

    async def _greet(self, client: AsyncClient) -> str:
        """Gives the default model's name."""
        hello = await client.hello()
        self._admission.follow_daemon(hello["limits"]["connections_per_client"] - _MAX_QUERIES)
        return hello["model"]

    async def _choose_model(self, client: AsyncClient, turn: TurnRequest) -> tuple[str, dict[str, Any]]:
        """Who answers, and the parameters that select it. A name that is not known means the default."""
        default = await self._greet(client)
        known = (
            find_model(await client.models(), turn.model) if turn.model and turn.model != default else None
        )
        name = known["name"] if known else default
        if known and known["kind"] == "adapter":
            # It was tuned without the schema in its prompt.
            return name, turn.params | {"adapter": name, "messages": turn.own_messages}
        return name, turn.params | {"model": name}

    async def _models(self) -> list[ModelInfo]:
        async with self._query() as client:
            await self._greet(client)
            return in_order(await client.models())

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(model_object, await self._models()))})

    async def _show_model(self, request: web.Request) -> web.Response:
        model = find_model(await self._models(), request.match_info["name"])
        if model is None:
            raise Failure(404, "model_not_found", "no model has that name: see /v1/models", param="model")
        return web.json_response(model_object(model))

    async def _metrics(self, request: web.Request) -> web.Response:
        async with self._query() as client:
            text = await client.metrics()
        return web.Response(text=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _run_turn(
        self,
        read_request: Callable[[bytearray], TurnRequest],
        answer_to: Callable[[TurnRequest, str], Answer],
        request: web.Request,
    ) -> web.StreamResponse:
        payload = await self._bodies.read(request)
        weight = weigh(payload, head_bytes(request))
        turn = read_request(payload)
        del payload
        async with self._admitted(request, weight, turn.params) as client:
            name, params = await self._choose_model(client, turn)
            answer = answer_to(turn, name)
            if turn.stream:
                return await _send_events(request, client.stream(**params), answer)
            return web.json_response(answer.whole(await client.generate(**params)))

    async def _embed(self, request: web.Request) -> web.StreamResponse:
        payload = await self._bodies.read(request)
        weight = weigh(payload, head_bytes(request))
        wanted = read_embedding_request(payload)
        del payload
        async with self._admitted(request, with_vectors(weight, len(wanted.texts)), wanted.params) as client:
            default = await self._greet(client)
            model = embedding_model(await client.models(), wanted.model)
            embedded = await embed(client, wanted, model)
            return await _send_json(request, answer_pieces(wanted, model or default, embedded))

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: web.Request, weight: int, params: dict[str, Any]
    ) -> AsyncIterator[AsyncClient]:
        is_interactive = params.get("priority") == "interactive"
        with self._admission.place(weight, is_interactive), Connection.of(request).awaiting_turn():
            async with self._connect() as client:
                yield client


def _refusal(failure: Failure) -> web.Response:
    return web.json_response(failure.body, status=failure.status, headers=failure.headers)


async def _send_json(request: web.Request, pieces: Iterator[str]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece.encode())
            await asyncio.sleep(0)  # a write that need not wait lets nobody else in
    return response


async def _send_events(request: web.Request, stream: AsyncStream, answer: Answer) -> web.StreamResponse:
    # The headers wait for the first text, so that a refusal still gets its HTTP status.
    piece = await anext(stream, None)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write((answer.start() + (answer.text(piece) if piece else "")).encode())
        try:
            async for piece in stream:
                await response.write(answer.text(piece).encode())
            ending = answer.end(stream.reply)
        except LlmuxdError as error:
            ending = answer.error(from_daemon(error))
        await response.write(ending.encode())
    return response


def serve(socket: SocketPath | None, host: str, port: int, key: str | None) -> None:
    """Runs until SIGINT or SIGTERM."""
    logging.basicConfig(handlers=[QuietHandler()])
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
    # A turn takes two: its caller's socket and the daemon's.
    max_turns = max(1, min(MAX_TURNS, descriptors // 3))
    max_idle = max(1, min(MAX_IDLE_CONNECTIONS, descriptors - 2 * max_turns))
    asyncio.run(_serve(Gateway(socket, key, max_turns), Connections(max_idle), host, port))


async def _serve(gateway: Gateway, connections: Connections, host: str, port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # Without handler_cancellation, a dropped request would be noticed only when there was text to write.
    runner = web.AppRunner(
        gateway.application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=1,
        read_bufsize=BODY_READ_BYTES,
    )
    await runner.setup()
    assert runner.server
    try:
        with contextlib.closing(await connections.listen(runner.server, host, port)) as listener:
            address, port = listener.sockets[0].getsockname()[:2]
            address = f"[{address}]" if ":" in address else address
            print(f"llmuxctl gateway: serving http://{address}:{port}/v1", file=sys.stderr, flush=True)
            await stopping.wait()
    finally:
        await runner.cleanup()

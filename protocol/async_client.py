"""The asyncio client. Cancelling a task aborts the turn that it awaits."""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import Any, Unpack

from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.async_link import AsyncLink
from llmuxd.protocol.connect import CONNECT_TIMEOUT_S
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.exchange import Call, Piece, Progress
from llmuxd.protocol.operations import (
    ClientOperations,
    CollectionOperations,
    SessionOperations,
    abort_call,
    generate_call,
    request,
)
from llmuxd.protocol.shapes import ChatOptions, GenerateOptions, Reply, SessionOptions


class AsyncClient(ClientOperations):
    """Connects on `async with` or first use, waiting up to `connect_timeout` seconds for the daemon."""

    def __init__(self, socket: SocketPath | None = None, connect_timeout: float = CONNECT_TIMEOUT_S) -> None:
        self._link = AsyncLink(socket, connect_timeout)

    def open(self, system: str | None = None, **options: Unpack[SessionOptions]) -> Opening:
        """Opens a session, or resumes the one called `name`."""
        return Opening(self._link, request("session.open", system=system, **options))

    def stream(
        self,
        messages: Sequence[Mapping[str, Any]] | None = None,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream:
        """`generate`, piece by piece."""
        return AsyncStream(self._link, generate_call(messages, options), on_progress)

    def collection(self, name: str) -> AsyncCollection:
        """A handle on the collection of that name, which its first `put` creates."""
        return AsyncCollection(self._link, name)

    async def close(self) -> None:
        """Hangs up, which aborts this client's turns and ends its unnamed sessions."""
        await self._link.close()

    async def __aenter__(self) -> AsyncClient:
        try:
            await self._link.connect()
        except asyncio.CancelledError:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncCollection(CollectionOperations):
    """A named, durable set of texts that belongs to this uid."""

    def __init__(self, link: AsyncLink, name: str) -> None:
        self.name = name
        self._link = link


class AsyncSession(SessionOperations):
    """Leaving its `async with` block closes an unnamed session and keeps a named one."""

    def __init__(self, link: AsyncLink, opened: dict[str, Any], name: str | None) -> None:
        super().__init__(opened, name)
        self._link = link

    def stream(
        self,
        text: str | None = None,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        """`chat`, piece by piece."""
        return AsyncStream(self._link, self._chat_call(text, options), on_progress)

    def fork(self, name: str | None = None) -> Opening:
        return Opening(self._link, self._fork_call(name))

    async def __aenter__(self) -> AsyncSession:
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self.name is None:
                await self.close()
        except LlmuxdError as error:
            self._raise_unless_gone(error)


class Opening(Coroutine[Any, Any, AsyncSession]):
    """A coroutine that gives a session, and that can also be the subject of `async with`."""

    def __init__(self, link: AsyncLink, call: Call[dict[str, Any]]) -> None:
        self._coroutine = self._open(link, call)

    async def _open(self, link: AsyncLink, call: Call[dict[str, Any]]) -> AsyncSession:
        self._session = AsyncSession(link, await link.run(call), call.params.get("name"))
        return self._session

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> AsyncSession:
        return await self._coroutine

    async def __aexit__(self, *exception: object) -> None:
        await self._session.__aexit__(*exception)


class AsyncStream:
    """A turn under way. Leaving a loop over it or its `async with` block, or dropping it, aborts the turn."""

    def __init__(
        self, link: AsyncLink, turn: Call[Reply], on_progress: Callable[[int, int], object] | None
    ) -> None:
        self._link = link
        self._turn = turn
        self._on_progress = on_progress
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue()
        turn.on_piece = self._pieces.put_nowait
        self._finished = link.start(turn)

    @property
    def reply(self) -> Reply:
        """The whole reply, once the turn has ended."""
        return self._turn.result()

    async def wait(self) -> Reply:
        await self._link.wait(self._turn, self._finished)
        return self.reply

    async def abort(self, *, keep_chars: int | None = None, keep_bytes: int | None = None) -> Reply:
        """Ends the turn. With `keep_*`, the history keeps that much of the reply, even of a finished one."""
        await self._link.run(abort_call(self._turn, keep_chars, keep_bytes))
        return await self.wait()

    async def __anext__(self) -> str:
        try:
            while isinstance(piece := await self._pieces.get(), Progress):
                if self._on_progress:
                    self._on_progress(*piece)
        except BaseException:
            self._abandon()
            raise
        if piece is not None:
            return piece
        self._pieces.put_nowait(None)
        self._turn.result()
        raise StopAsyncIteration

    def __aiter__(self) -> _Loop:
        return _Loop(self)

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._abandon()

    def _abandon(self) -> None:
        self._link.abandon(self._turn)

    __del__ = _abandon


class _Loop:
    """Aborts the moment its loop is left. An async generator would do so later, behind the next request."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream

    def __aiter__(self) -> _Loop:
        return self

    async def __anext__(self) -> str:
        return await self._stream.__anext__()

    def __del__(self) -> None:
        self._stream._abandon()

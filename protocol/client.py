"""The blocking client. Any number of threads may share one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Unpack

from llmuxd.protocol.address import SocketPath
from llmuxd.protocol.connect import CONNECT_TIMEOUT_S
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.exchange import Call, Piece, Progress
from llmuxd.protocol.link import Link
from llmuxd.protocol.operations import (
    ClientOperations,
    CollectionOperations,
    SessionOperations,
    abort_call,
    generate_call,
    request,
)
from llmuxd.protocol.shapes import ChatOptions, GenerateOptions, Reply, SessionOptions


class Client(ClientOperations):
    """Connects at once, waiting up to `connect_timeout` seconds for a daemon that is starting."""

    def __init__(self, socket: SocketPath | None = None, connect_timeout: float = CONNECT_TIMEOUT_S) -> None:
        self._link = Link(socket, connect_timeout)

    def open(self, system: str | None = None, **options: Unpack[SessionOptions]) -> Session:
        """Opens a session, or resumes the one called `name`."""
        opened: dict[str, Any] = self._link.run(request("session.open", system=system, **options))
        return Session(self, opened, options.get("name"))

    def stream(
        self,
        messages: Sequence[Mapping[str, Any]] | None = None,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """`generate`, piece by piece."""
        return Stream(self, generate_call(messages, options), on_progress)

    def collection(self, name: str) -> Collection:
        """A handle on the collection of that name, which its first `put` creates."""
        return Collection(self, name)

    def close(self) -> None:
        """Hangs up, which aborts this client's turns and ends its unnamed sessions."""
        self._link.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_link"):
            self._link.hang_up()


class Collection(CollectionOperations):
    """A named, durable set of texts that belongs to this uid."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client  # a client that nothing refers to hangs up
        self._link: Link = client._link


class Session(SessionOperations):
    """Leaving its `with` block closes an unnamed session and keeps a named one."""

    def __init__(self, client: Client, opened: dict[str, Any], name: str | None) -> None:
        super().__init__(opened, name)
        self._client = client
        self._link: Link = client._link

    def stream(
        self,
        text: str | None = None,
        *,
        on_progress: Callable[[int, int], object] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """`chat`, piece by piece."""
        return Stream(self._client, self._chat_call(text, options), on_progress)

    def fork(self, name: str | None = None) -> Session:
        return Session(self._client, self._link.run(self._fork_call(name)), name)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self.name is None:
                self.close()
        except LlmuxdError as error:
            self._raise_unless_gone(error)


class Stream:
    """A turn under way. Leaving a loop over it or its `with` block, or dropping it, aborts the turn."""

    def __init__(
        self, client: Client, turn: Call[Reply], on_progress: Callable[[int, int], object] | None
    ) -> None:
        self._client = client
        self._turn = turn
        self._on_progress = on_progress
        self._pieces: SimpleQueue[Piece] = SimpleQueue()
        turn.on_piece = self._pieces.put
        self._unfinished = client._link.start(turn)

    @property
    def reply(self) -> Reply:
        """The whole reply. Waits for the turn to end."""
        with self._unfinished:
            return self._turn.result()

    def abort(self, *, keep_chars: int | None = None, keep_bytes: int | None = None) -> Reply:
        """Ends the turn. With `keep_*`, the history keeps that much of the reply, even of a finished one."""
        self._client._link.run(abort_call(self._turn, keep_chars, keep_bytes))
        return self.reply

    def __next__(self) -> str:
        while isinstance(piece := self._pieces.get(), Progress):
            if self._on_progress:
                self._on_progress(*piece)
        if piece is not None:
            return piece
        self._pieces.put(None)
        self._turn.result()
        raise StopIteration

    def __iter__(self) -> Iterator[str]:
        with self:
            yield from iter(self.__next__, None)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client._link.abandon(self._turn)

    __del__ = __exit__

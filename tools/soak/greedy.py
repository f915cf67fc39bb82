"""Apps that take all that they can of one limit, and take more whenever there is room."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.protocol.errors import Code
from llmuxd.tools.soak.filler import Filler
from llmuxd.tools.soak.link import Call, Link, Tally

BACKLOG_TURNS = 30
_BACKLOG_WORDS = 1300
_APPENDING_SESSIONS = 5  # one lets only so many requests wait
_BEYOND = 8  # how many more requests are sent than were last taken
_RETRY_SECONDS = 1.0
_REFUSALS = (Code.BUSY, Code.CONTEXT_OVERFLOW)
_ENDLESS = {"temperature": 0, "max_tokens": 256}
_STORY = "Write a very long story about these things: "


class GreedyApp:
    """Calls `on_full` with what it holds, each time that it can get no more."""

    def __init__(self, socket: Path, tally: Tally, seed: str, on_full: Callable[[str], None]) -> None:
        self._socket = socket
        self._tally = tally
        self._filler = Filler(seed)
        self._on_full = on_full
        self._names = (f"{os.getpid()}/{number}" for number in itertools.count())

    async def run(self, kind: Kind) -> None:
        """Returns only if it is of a kind that leaves. What the daemon takes away, it asks for again."""
        while True:
            self._link = await self._connect()
            if hello := await self._link.call("hello", _REFUSALS):
                self._limits, self._window, self._has_tools = (
                    hello["limits"],
                    hello["context"],
                    hello["tools"],
                )
                await self._filler.measure(self._link)
                await kind.act(self)
            self._on_full("nothing")
            await self._link.hang_up()
            if kind.leaves:
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> Link:
        link = await Link.open(self._socket, self._tally)
        link.may_be_lost = True
        return link

    async def _keep_queued(self, send: Callable[[], Call], most: int, what: str) -> None:
        pending: list[Call] = []
        wanted = most
        while not self._link.lost.is_set():
            pending += [send() for _ in range(wanted - len(pending))]
            # Requests are read in order, so by its answer most refusals have come.
            await self._link.call("tokenize", _REFUSALS, text="-")
            was_refused = any(call.error for call in pending)
            pending = [call for call in pending if not call.ended.done()]
            wanted = min(most, (len(pending) if was_refused else wanted) + _BEYOND)
            self._on_full(f"{len(pending)} {what}")
            endings = [call.ended for call in pending] or [asyncio.get_running_loop().create_future()]
            await asyncio.wait(endings, timeout=_RETRY_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    async def _keep_taking(self, take: Callable[[], Awaitable[object]], what: str) -> None:
        count = 0
        while not self._link.lost.is_set():
            while await take():
                count += 1
            self._on_full(f"{count} {what}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _queue(self, words: int, most: int, **options: Any) -> None:
        room = self._window - min(options["max_tokens"], self._window // 4) - 32

        def send() -> Call:
            return self._link.call("generate", prompt=self._filler.text(words, room), **options)

        await self._keep_queued(send, most, "turns")

    async def queue_turns(self, words: int = 4, priority: str = "normal") -> None:
        await self._queue(words, self._limits["queued_turns"] + 2 * _BEYOND, priority=priority, **_ENDLESS)

    async def keep_backlog(self) -> None:
        options = _ENDLESS | {"max_tokens": min(192, self._window // 8)}
        await self._queue(_BACKLOG_WORDS, BACKLOG_TURNS, priority="background", **options)

    async def append_behind_chats(self) -> None:
        opened = [await self._open() for _ in range(_APPENDING_SESSIONS)]
        chats_by_session: dict[int, list[Call]] = {result["session"]: [] for result in opened if result}
        if not chats_by_session:
            return
        rotation = itertools.cycle(chats_by_session.items())

        def send() -> Call:
            (session, chats), text = next(rotation), self._filler.text(4, 32)
            chats[:] = [chat for chat in chats if not chat.ended.done()]
            if len(chats) > self._limits["waiting_turns_per_session"]:
                return self._link.call("session.append", _REFUSALS, session=session, role="user", text=text)
            chats.append(self._link.call("session.chat", session=session, text=_STORY + text, **_ENDLESS))
            return chats[-1]

        await self._keep_queued(send, self._limits["buffer_bytes"] // 4096, "requests")

    def _open(self, **options: Any) -> Call:
        return self._link.call("session.open", _REFUSALS, **options)

    async def open_with_tools(self) -> None:
        words = 480  # about 3 KB

        async def take() -> object:
            # Smaller ones take the crumbs. A model without tools is shown a schema, which weighs as much.
            nonlocal words
            while True:
                schema = {"type": "object", "description": self._filler.text(words, self._window // 2)}
                tools = {"tools": [{"name": "report", "parameters": schema}]}
                opened = await self._open(**tools if self._has_tools else {"json_schema": schema})
                if opened or words == 1:
                    return opened
                words //= 2

        await self._keep_taking(take, "sessions")

    async def leave_names(self) -> None:
        count = 0
        while await self._open(name=next(self._names)):
            count += 1
        self._on_full(f"{count} names")

    async def connect(self) -> None:
        async def take() -> object:
            with contextlib.suppress(OSError):
                return await (await self._connect()).call("hello", _REFUSALS)
            return None

        await self._keep_taking(take, "connections")

    async def append_emoji(self) -> None:
        """One emoji makes Python hold a whole text at four bytes a character, and spaces take few tokens."""
        spaces = self._limits["history_bytes"] * 15 // 16

        async def take() -> object:
            nonlocal spaces
            if not (opened := await self._open(name=next(self._names))):
                return None
            while True:
                text = f"{opened['session']} \N{THERMOMETER}{' ' * spaces}."
                call = self._link.call(
                    "session.append", _REFUSALS, session=opened["session"], role="user", text=text
                )
                result = await call
                if call.error != Code.CONTEXT_OVERFLOW or not spaces:
                    return result
                spaces //= 2

        await self._keep_taking(take, "sessions")


class Kind(NamedTuple):
    act: Callable[[GreedyApp], Awaitable[None]]
    processes: int = 1
    leaves: bool = False  # it exits, and what it took stays taken
    is_urgent: bool = False  # it may rightly keep a `normal` turn waiting


BACKLOG = "background backlog"
KINDS = {
    "queued turns": Kind(GreedyApp.queue_turns),
    "interactive turns": Kind(lambda app: app.queue_turns(priority="interactive"), is_urgent=True),
    "turns of 1,000 words": Kind(lambda app: app.queue_turns(words=1000)),
    "appends behind chats": Kind(GreedyApp.append_behind_chats),
    "sessions with tools": Kind(GreedyApp.open_with_tools),
    "emoji appends": Kind(GreedyApp.append_emoji),
    "named sessions left": Kind(GreedyApp.leave_names, processes=2, leaves=True),
    "connections": Kind(GreedyApp.connect, processes=3),
    BACKLOG: Kind(GreedyApp.keep_backlog),
}

"""Keeps a session's history in step in its three places: memory, the transcript store and the KV cache."""

import asyncio
import functools
from collections.abc import Callable, Iterable

from llmuxd.daemon.kv.cache import KvCache
from llmuxd.daemon.memory.buffers import Use
from llmuxd.daemon.scheduler.driver import Driver
from llmuxd.daemon.sessions.history import History
from llmuxd.daemon.sessions.prompter import Prompter
from llmuxd.daemon.sessions.session import Session
from llmuxd.daemon.sessions.transcripts import Receipt, Record, Settings, Transcript, TranscriptStore
from llmuxd.daemon.turns.desk import TurnDesk
from llmuxd.daemon.workers import TextWorkers, Worker
from llmuxd.protocol.errors import Code, LlmuxdError

# A named session's KV is written once it has been left alone this long, not after every turn: flash wears.
_QUIET_SECONDS = 30.0


def not_found(session_id: int) -> LlmuxdError:
    return LlmuxdError(Code.NOT_FOUND, f"there is no session {session_id}", session=session_id)


def _require_open(session: Session) -> None:
    """An edit that is under way can outlive its session, and must then charge nothing to it."""
    if session.closed:
        raise not_found(session.id)


class Keeper:
    def __init__(
        self,
        store: TranscriptStore,
        prompter: Prompter,
        workers: TextWorkers,
        driver: Driver,
        desk: TurnDesk,
        block_writer: Worker,
    ) -> None:
        self._store = store
        self._prompter = prompter
        self._workers = workers
        self._driver = driver
        self._cache: KvCache = driver.scheduler.cache
        self._desk = desk
        self._block_writer = block_writer
        self._storage = Worker("transcripts")
        self._loading = asyncio.Lock()  # one at a time, since a transcript is charged only once it is read
        self._quiet_timers: dict[Session, asyncio.TimerHandle] = {}
        self.all_sessions: Callable[[], Iterable[Session]] = tuple

    async def load(self, session: Session) -> History:
        _require_open(session)
        if session.history is None:
            async with self._loading:
                transcript = await self._storage.run(self._store.load, session.id)
                history = await self._workers.run(None, self._tokenize, transcript)
            self.make_room(session, history.weight)
            self._adopt(session, history, transcript.receipt)
            return history
        return session.history

    def _tokenize(self, transcript: Transcript) -> History:
        try:
            return self._prompter.start(*transcript[:3])
        except LlmuxdError:
            # A new model's template refuses it. It can still be read, reset or closed.
            return History(transcript.preamble, tuple(transcript.messages), transcript.first)

    def make_room(self, session: Session, weight: int) -> None:
        """Charges a history of `weight` bytes to the session, unloading idle named ones if need be."""
        _require_open(session)
        if session.charge.try_resize(max(weight, session.charge.size)):
            return
        for other in sorted(self.all_sessions(), key=lambda other: other.used_at):
            if other.name is not None and other is not session and not other.operations:
                other.history = other.receipt = other.latest = None
                other.charge.resize(0)
                if session.charge.try_resize(weight):
                    return
        raise self._desk.out_of_buffers(weight, Use.HISTORY)

    async def commit(
        self, session: Session, history: History, receipt: Receipt | None, settings: Settings | None = None
    ) -> None:
        """Makes `history` the session's. For a named session it is on disk first, or nothing has changed."""
        settings = settings or session.settings
        if session.name is not None and not session.closed:
            record = Record(session.id, session.uid, session.name, settings, len(history.stem))
            await self._write(functools.partial(self._store.save, record, session.history, history, receipt))
            self._save_kv_when_quiet(session)
        session.settings = settings
        self.set_history(session, history, receipt)

    def set_history(self, session: Session, history: History, receipt: Receipt | None = None) -> None:
        had_turns = bool(session.history and session.history.messages)
        self._adopt(session, history, receipt)
        if history.messages:
            self._cache.follow(session.owner, session.uid, history.stem)
        elif had_turns:
            self._cache.forget(session.owner)
        self._driver.wake()

    def _adopt(self, session: Session, history: History, receipt: Receipt | None) -> None:
        _require_open(session)
        session.history, session.receipt, session.token_count = history, receipt, len(history.stem)
        self.settle(session)

    def settle(self, session: Session) -> None:
        """Charges exactly what the session holds."""
        held = session.history.weight if session.history else 0
        held += 4 * len(session.receipt.reply["text"]) if session.receipt else 0
        if not (session.latest and session.charge.try_resize(held + session.latest.weight)):
            session.latest = None
            session.charge.resize(held)

    async def _write(self, work: Callable[[], None]) -> None:
        try:
            await self._storage.run(work)
        except LlmuxdError as error:
            disk = self._cache.disk
            if not (error.details.get("full") and disk and disk.block_count):
                raise
            # KV can be recomputed and a transcript cannot, so KV makes way.
            disk.erase(keep_durable=False)
            await self._block_writer.drain()
            await self._storage.run(work)

    def _save_kv_when_quiet(self, session: Session) -> None:
        def save() -> None:
            del self._quiet_timers[session]
            self._cache.persist(session.owner)
            self._driver.wake()

        self._cancel_quiet_timer(session)
        self._quiet_timers[session] = asyncio.get_running_loop().call_later(_QUIET_SECONDS, save)

    def _cancel_quiet_timer(self, session: Session) -> None:
        if timer := self._quiet_timers.pop(session, None):
            timer.cancel()

    async def delete_transcript(self, session: Session) -> None:
        await self._write(functools.partial(self._store.delete, session.id))

    def release(self, session: Session) -> None:
        """Frees all that a session holds, apart from its transcript."""
        self._cancel_quiet_timer(session)
        session.history = session.receipt = session.latest = None
        session.charge.resize(0)
        self._cache.forget(session.owner)
        self._driver.wake()

    async def erased(self) -> None:
        """Returns once the KV files of released sessions are gone."""
        await self._block_writer.drain()

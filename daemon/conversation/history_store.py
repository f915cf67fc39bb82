"""Keeps a session's history in step in its three places: memory, the transcript store and the KV cache."""

import asyncio
import functools
from collections.abc import Callable

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import FairWorker, TextWorkers, Worker
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.storage.history import History
from llmuxd.daemon.storage.transcripts import Receipt, Record, Settings, TranscriptStore
from llmuxd.protocol.errors import Code, LlmuxdError

# A named session's KV is written once it has been left alone this long, not after every turn: flash wears.
_QUIET_SECONDS = 30.0
# For about this long after a reply, an app may still be speaking it, and want to keep only a part.
_SPEAKING_SECONDS = 60.0
_TOKEN_BYTES = 4  # of text, as a guess at the size of a transcript that has not been read
_SYNC_BYTES = 8192  # what a write costs beside its text
# A session's read-ahead job, timers and latest turn.
_LOADED_BYTES = 4096


def not_found(session_id: int) -> LlmuxdError:
    return LlmuxdError(Code.NOT_FOUND, f"there is no session {session_id}", session=session_id)


def _require_open(session: Session) -> None:
    """An edit that is under way can outlive its session, and must then charge nothing to it."""
    if session.closed:
        raise not_found(session.id)


class HistoryStore:
    def __init__(
        self,
        store: TranscriptStore,
        prompter: Prompter,
        workers: TextWorkers,
        driver: Driver,
        desk: TurnQueue,
        block_writer: Worker,
        budget: BufferBudget,
        read_ahead: ReadAhead,
    ) -> None:
        self._store = store
        self._prompter = prompter
        self._workers = workers
        self._driver = driver
        self._cache: KvCache = driver.scheduler.cache
        self._desk = desk
        self._block_writer = block_writer
        self._budget = budget
        self._read_ahead = read_ahead
        self._storage = FairWorker("transcripts")
        self._quiet_timers: dict[Session, asyncio.TimerHandle] = {}
        self._unloadable: set[Session] = set()

    async def load(self, session: Session, origin: Origin) -> History:
        _require_open(session)
        if session.history is not None:
            return session.history
        size = _TOKEN_BYTES * session.token_count
        transcript = await self._storage.run(origin, size, self._store.load, session.id)
        text = transcript.history
        self.make_room(session, origin, text.weight + weigh(transcript.receipt))
        history = await self._workers.run(origin, text.work_size, self._tokenize, text)
        self.make_room(session, origin, history.weight)
        self._adopt(session, history, transcript.receipt)
        return history

    def _tokenize(self, text: History) -> History:
        try:
            return self._prompter.start(text.preamble, text.messages, text.first)
        except LlmuxdError:
            # A new model's template refuses it. It can still be read, reset or closed.
            return text

    def try_charge(self, session: Session, origin: Origin, weight: int) -> bool:
        """Charges a history of `weight` bytes to the session, and the session to whoever is using it now."""
        session.charge.transfer(origin.client, origin.interactive)
        return session.charge.try_resize(max(weight + _LOADED_BYTES, session.charge.size))

    def make_room(self, session: Session, origin: Origin, weight: int) -> None:
        """Charges a history, unloading idle named ones if need be: first those of whoever holds most."""
        _require_open(session)
        if self.try_charge(session, origin, weight):
            return

        def held(other: Session) -> int:
            return self._budget.held(Use.HISTORY, other.charge.client)

        own, now = held(session), asyncio.get_running_loop().time()
        for other in sorted(self._unloadable, key=lambda other: (-held(other), other.used_at)):
            is_quieter = other.charge.client != origin.client and held(other) < own
            is_spared = is_quieter and other.latest and now - other.used_at < _SPEAKING_SECONDS
            if not (other is session or other.operations or is_spared):
                self._unload(other)
                if self.try_charge(session, origin, weight):
                    return
        raise self._desk.out_of_buffers(session.charge, weight + _LOADED_BYTES, Use.HISTORY)

    def _unload(self, session: Session) -> None:
        self._read_ahead.cancel(session)
        self._unloadable.discard(session)
        session.history = session.receipt = session.latest = None
        session.charge.resize(0)

    async def commit(
        self,
        session: Session,
        origin: Origin,
        history: History,
        receipt: Receipt | None,
        settings: Settings | None = None,
    ) -> None:
        """Makes `history` the session's. For a named session it is on disk first, or nothing has changed."""
        settings = settings or session.settings
        if session.name is not None and not session.closed:
            record = Record(session.id, session.uid, session.name, settings, len(history.prefix))
            save = functools.partial(self._store.save, record, session.history, history, receipt)
            await self._write(origin, abs(history.size - (session.history or History()).size), save)
            self._save_kv_when_quiet(session)
        session.settings = settings
        self.set_history(session, history, receipt)

    def set_history(self, session: Session, history: History, receipt: Receipt | None = None) -> None:
        had_turns = bool(session.history and session.history.messages)
        self._adopt(session, history, receipt)
        if history.messages:
            self._cache.follow(session.owner, session.uid, history.prefix)
        elif had_turns:
            self._cache.forget(session.owner)
        self._driver.wake()

    def _adopt(self, session: Session, history: History, receipt: Receipt | None) -> None:
        _require_open(session)
        # Reading ahead would keep the old history alive, with nothing charged for it.
        self._read_ahead.cancel(session)
        if session.name is not None:
            self._unloadable.add(session)
        session.history, session.receipt, session.token_count = history, receipt, len(history.prefix)
        self.settle(session)

    def settle(self, session: Session) -> None:
        """Charges exactly what the session holds."""
        held = _LOADED_BYTES + session.history.weight + weigh(session.receipt) if session.history else 0
        if not (session.latest and session.charge.try_resize(held + session.latest.weight)):
            session.latest = None
            session.charge.resize(held)

    async def _write(self, origin: Origin, size: int, work: Callable[[], None]) -> None:
        try:
            await self._storage.run(origin, size + _SYNC_BYTES, work)
        except LlmuxdError as error:
            disk = self._cache.disk
            if not (error.details.get("full") and disk and disk.block_count):
                raise
            # KV can be recomputed and a transcript cannot, so KV makes way.
            disk.erase(keep_durable=False)
            await self._block_writer.drain()
            await self._storage.run(origin, size + _SYNC_BYTES, work)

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

    async def delete_transcript(self, session: Session, origin: Origin) -> None:
        await self._write(origin, 0, functools.partial(self._store.delete, session.id))

    def release(self, session: Session) -> None:
        """Frees all that a session holds, apart from its transcript."""
        self._cancel_quiet_timer(session)
        self._unload(session)
        self._cache.forget(session.owner)
        self._driver.wake()

    async def erased(self) -> None:
        """Returns once the KV files of released sessions are gone."""
        await self._block_writer.drain()

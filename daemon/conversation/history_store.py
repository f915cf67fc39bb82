"""Keeps a session's history in step in its three places: memory, the transcript store and the KV cache."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import replace

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import FairWorker
from llmuxd.daemon.conversation.chat_model import ChatModel
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.session import LOADED_BYTES, Session
from llmuxd.daemon.conversation.turn import Exchange
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.runtime.kv.store import KvStore
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.storage.history import History
from llmuxd.daemon.storage.transcripts import Receipt, Record, Settings, Transcript, TranscriptStore
from llmuxd.protocol.errors import LlmuxdError

# A named session's KV is written once it has been left alone this long, not after every turn: flash wears.
_QUIET_SECONDS = 30.0
# For about this long after a reply, an app may still be speaking it, and want to keep only a part.
_SPEAKING_SECONDS = 60.0
_TOKEN_BYTES = 4  # of text, as a guess at the size of a transcript that has not been read
_SYNC_BYTES = 8192  # what a write costs beside its text


class HistoryStore:
    def __init__(
        self,
        transcripts: TranscriptStore,
        kv_store: KvStore,
        models: Models,
        turns: TurnQueue,
        budget: BufferBudget,
        read_ahead: ReadAhead,
    ) -> None:
        self._transcripts = transcripts
        self._kv_store = kv_store
        self._models = models
        self._turns = turns
        self._budget = budget
        self._read_ahead = read_ahead
        self._storage = FairWorker("transcripts")
        self._quiet_timers: dict[Session, asyncio.TimerHandle] = {}
        self._unloadable: set[Session] = set()

    async def read(self, session: Session, origin: Origin, model: bytes = b"") -> Transcript:
        """The text, which needs no model. A stored reply keeps its tokens only if they are `model`'s."""
        session.require_open()
        if session.history is not None:
            return Transcript(session.history, session.receipt)
        size = _TOKEN_BYTES * session.token_count
        transcript = await self._storage.run(origin, size, self._transcripts.load, session.id, model)
        self.make_room(session, origin, transcript.history.weight + weigh(transcript.receipt))
        return transcript

    async def load(
        self, session: Session, origin: Origin, model: ChatModel, need: Need = Need.TOKENIZER
    ) -> History:
        """The history in `model`'s tokens."""
        fingerprint = model.prompter.fingerprint
        text, receipt = await self.read(session, origin, fingerprint)
        if text.model == fingerprint:
            return text
        is_another_models = bool(text.model)
        if is_another_models:
            text = History(
                text.preamble, tuple(replace(each, tokens=None) for each in text.messages), text.first
            )

        def tokenize() -> History:
            try:
                return model.prompter.start(text.preamble, text.messages, text.first)
            except LlmuxdError:
                # A new model's template refuses it. It can still be read, reset or closed.
                return replace(text, model=fingerprint)

        history = await model.run(origin, text.work_size, tokenize, need=need)
        self.make_room(session, origin, history.weight)
        if is_another_models:
            self._models.forget_kv(session.owner)
        self._adopt(
            session, history, receipt, None if is_another_models else session.latest, session.settings
        )
        return history

    def make_room(self, session: Session, origin: Origin, weight: int) -> None:
        """Charges a history, unloading idle named ones if need be: first those of whoever holds most."""
        session.require_open()
        if session.try_charge(origin, weight):
            return

        def held(other: Session) -> int:
            return self._budget.held(Use.HISTORY, other.charge.client)

        own, now = held(session), asyncio.get_running_loop().time()
        for other in sorted(self._unloadable, key=lambda other: (-held(other), other.used_at)):
            is_quieter = other.charge.client != origin.client and held(other) < own
            is_spared = is_quieter and other.latest and now - other.used_at < _SPEAKING_SECONDS
            if not (other is session or other.operations or is_spared):
                self._let_go(other)
                other.unload()
                if session.try_charge(origin, weight):
                    return
        raise self._turns.out_of_buffers(session.charge, weight + LOADED_BYTES, Use.HISTORY)

    def _let_go(self, session: Session) -> None:
        self._read_ahead.cancel(session)
        self._unloadable.discard(session)

    async def commit(
        self,
        session: Session,
        origin: Origin,
        model: ChatModel,
        history: History,
        receipt: Receipt | None = None,
        latest: Exchange | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Makes `history` the session's. For a named session it is on disk first, or nothing has changed."""
        settings, old = settings or session.settings, session.history
        if session.name is not None and not session.closed:
            record = Record(session.id, session.uid, session.name, settings, len(history.prefix))
            save = functools.partial(self._transcripts.save, record, old, history, receipt)
            await self._write(origin, abs(history.size - (old or History()).size), save)
            self._save_kv_when_quiet(session)
        self._adopt(session, history, receipt, latest, settings)
        if history.messages:
            model.runtime.follow(session.owner, session.uid, history.prefix, model.adapter)
        elif old and old.messages:
            self._models.forget_kv(session.owner)

    def _adopt(
        self,
        session: Session,
        history: History,
        receipt: Receipt | None,
        latest: Exchange | None,
        settings: Settings,
    ) -> None:
        session.adopt(history, receipt, latest, settings)
        # Reading ahead would keep the old history alive, with nothing charged for it.
        self._read_ahead.cancel(session)
        if session.name is not None:
            self._unloadable.add(session)

    async def _write(self, origin: Origin, size: int, work: Callable[[], None]) -> None:
        try:
            await self._storage.run(origin, size + _SYNC_BYTES, work)
        except LlmuxdError as error:
            disk = self._kv_store.disk
            if not (error.details.get("full") and disk and disk.block_count):
                raise
            # KV can be recomputed and a transcript cannot, so KV makes way.
            disk.erase(keep_durable=False)
            await self._kv_store.drain()
            await self._storage.run(origin, size + _SYNC_BYTES, work)

    def _save_kv_when_quiet(self, session: Session) -> None:
        def save() -> None:
            del self._quiet_timers[session]
            if runtime := self._models.named(session.settings.model):
                runtime.persist(session.owner)

        self._cancel_quiet_timer(session)
        self._quiet_timers[session] = asyncio.get_running_loop().call_later(_QUIET_SECONDS, save)

    def _cancel_quiet_timer(self, session: Session) -> None:
        if timer := self._quiet_timers.pop(session, None):
            timer.cancel()

    def has_stored_kv(self, session: Session) -> bool:
        return self._kv_store.disk is not None and self._kv_store.disk.holds_for(session.owner)

    def share_stored_kv(self, source: Session, fork: Session) -> None:
        if self._kv_store.disk is not None:
            self._kv_store.disk.copy_owner(source.owner, fork.owner)

    async def delete_transcript(self, session: Session, origin: Origin) -> None:
        await self._write(origin, 0, functools.partial(self._transcripts.delete, session.id))

    def release(self, session: Session) -> None:
        """Frees what a closed session has outside itself, apart from its transcript."""
        self._cancel_quiet_timer(session)
        self._let_go(session)
        self._models.forget_kv(session.owner)

    async def erased(self) -> None:
        """Returns once the KV files of released sessions are gone."""
        await self._kv_store.drain()

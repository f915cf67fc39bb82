"""All open sessions: who may see them, how many there may be, and their one way out."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from llmuxd.daemon.memory.buffers import BufferBudget, Charge, Use
from llmuxd.daemon.observe.events import EventLog
from llmuxd.daemon.sessions.ids import SessionIds
from llmuxd.daemon.sessions.keeper import Keeper, not_found
from llmuxd.daemon.sessions.read_ahead import ReadAhead
from llmuxd.daemon.sessions.session import Session
from llmuxd.daemon.sessions.transcripts import Record, Settings
from llmuxd.daemon.turns.operation import Caller, Operation
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

# Nothing tells when a session will be closed, so this only keeps a retrying client from spinning.
_RETRY_MS = 1000


class Registry:
    def __init__(
        self,
        ids: SessionIds,
        limits: Limits,
        budget: BufferBudget,
        keeper: Keeper,
        read_ahead: ReadAhead,
        events: EventLog,
    ) -> None:
        self._ids = ids
        self._limits = limits
        self._budget = budget
        self._keeper = keeper
        self._read_ahead = read_ahead
        self._events = events
        self._sessions: dict[int, Session] = {}
        self._named: dict[tuple[int, str], Session] = {}
        self._per_client: Counter[int] = Counter()
        keeper.all_sessions = self.__iter__

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._sessions.values()))

    def restore(self, record: Record) -> None:
        self._add(record.id, record.uid, record.name, record.settings).token_count = record.tokens

    def create(self, caller: Caller, name: str | None, settings: Settings) -> Session:
        if caller.departed and name is None:
            raise LlmuxdError(Code.NOT_FOUND, "the connection that the session would end with is gone")
        for count, limit, whose in (
            (len(self._sessions), self._limits.sessions, "the daemon"),
            (self._per_client[caller.pid], self._limits.sessions_per_client, "this process"),
        ):
            if count >= limit:
                message = f"{whose} has {count} sessions, the most allowed; close one"
                raise LlmuxdError(Code.BUSY, message, limit=limit, retry_after_ms=_RETRY_MS)
        session = self._add(self._ids.take(), caller.uid, name, settings)
        session.opener = caller
        self._per_client[caller.pid] += 1
        self._events.add("session opened", session=session.id, uid=caller.uid, pid=caller.pid)
        self.on_idle(session)
        return session

    def _add(self, session_id: int, uid: int, name: str | None, settings: Settings) -> Session:
        session = self._sessions[session_id] = Session(
            session_id, uid, name, settings, Charge(self._budget, Use.HISTORY)
        )
        if name is not None:
            self._named[uid, name] = session
        return session

    def named(self, uid: int, name: str) -> Session | None:
        return self._named.get((uid, name))

    def get(self, caller: Caller, session_id: int, or_operator: bool = False) -> Session:
        session = self._sessions.get(session_id)
        if session is None or not (session.uid == caller.uid or (or_operator and caller.is_operator)):
            raise not_found(session_id)
        return session

    def enqueue(self, session: Session, operation: Operation) -> Operation:
        if session.idle_timer:
            session.idle_timer.cancel()
        session.enqueue(operation, self.on_idle)
        return operation

    def on_idle(self, session: Session) -> None:
        if session.closed:
            return
        self._keeper.settle(session)
        if session.name is None and (timeout_ms := session.settings.idle_timeout_ms) is not None:
            session.idle_timer = asyncio.get_running_loop().call_later(
                timeout_ms / 1000, self.remove, session, "idle"
            )

    def on_disconnect(self, caller: Caller) -> None:
        for session in self:
            if session.opener is caller and session.name is None:
                session.abort_turns()
                self.remove(session, "disconnect")

    def remove(self, session: Session, reason: str) -> None:
        if session.closed:
            return
        session.closed = True
        del self._sessions[session.id]
        if session.name is not None:
            del self._named[session.uid, session.name]
        if session.opener:
            self._per_client[session.opener.pid] -= 1
            if not self._per_client[session.opener.pid]:
                del self._per_client[session.opener.pid]
        if session.idle_timer:
            session.idle_timer.cancel()
        for operation in reversed(list(session.operations)):
            operation.refuse(not_found(session.id))
        self._read_ahead.cancel(session)
        self._keeper.release(session)
        self._events.add("session closed", session=session.id, uid=session.uid, reason=reason)

"""All open sessions: who may see them, how many there may be, and their one way out."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.origin import PRIORITIES, Client, Origin
from llmuxd.daemon.conversation.history_store import HistoryStore
from llmuxd.daemon.conversation.operation import Caller
from llmuxd.daemon.conversation.places import Places
from llmuxd.daemon.conversation.session import Session, not_found
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.storage.ids import SessionIds
from llmuxd.daemon.storage.transcripts import Record, Settings
from llmuxd.protocol.errors import Code, LlmuxdError

_NO_PID = -1  # the maker of a name that an earlier run stored


class Registry:
    def __init__(
        self,
        ids: SessionIds,
        places: Places,
        budget: BufferBudget,
        histories: HistoryStore,
        events: EventLog,
    ) -> None:
        self._ids = ids
        self._places = places
        self._budget = budget
        self._histories = histories
        self._events = events
        self._sessions: dict[int, Session] = {}
        self._named: dict[tuple[int, str], Session] = {}
        # A session has a place among the sessions for as long as the connection that opened it lasts.
        self._openers: dict[Session, tuple[Caller, Charge]] = {}
        self._name_places: dict[Session, tuple[Charge, ...]] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._sessions.values()))

    def restore(self, record: Record) -> None:
        origin = Origin(Client(record.uid, _NO_PID), PRIORITIES[record.settings.priority])
        self._add(record.id, origin, record.name, record.settings, record.tokens)

    def create(self, caller: Caller, name: str | None, settings: Settings) -> Session:
        if caller.departed and name is None:
            raise LlmuxdError(Code.NOT_FOUND, "the connection that the session would end with is gone")
        origin = Origin(caller.client, PRIORITIES[settings.priority])
        self._places.require(origin, name)
        session = self._add(self._ids.take(), origin, name, settings)
        if not caller.departed:
            self._openers[session] = caller, self._places.take_session(origin)
        self._events.add("session opened", session=session.id, uid=caller.uid, pid=caller.pid)
        return session

    def _add(
        self, session_id: int, origin: Origin, name: str | None, settings: Settings, tokens: int = 0
    ) -> Session:
        charge = self._budget.charge(Use.HISTORY, origin.client, origin.interactive)
        pid = None if origin.client.pid == _NO_PID else origin.client.pid
        session = self._sessions[session_id] = Session(
            session_id, name, settings, charge, self._expire, pid, tokens
        )
        if name is not None:
            self._named[session.uid, name] = session
            self._name_places[session] = self._places.take_name(origin, name)
        return session

    def origin(self, caller: Caller, params: Mapping[str, Any]) -> Origin:
        """A request has the priority that it gives, or else its session's. `params` may be unchecked."""
        priority, session_id, name = params.get("priority"), params.get("session"), params.get("name")
        if not (isinstance(priority, str) and priority in PRIORITIES):
            session = None
            if isinstance(session_id, (int, float)):
                session = self._sessions.get(session_id)  # type: ignore[arg-type]
            elif isinstance(name, str):
                session = self.named(caller.uid, name)
            priority = session.settings.priority if session and session.uid == caller.uid else "normal"
        return Origin(caller.client, PRIORITIES[priority])

    def named(self, uid: int, name: str) -> Session | None:
        return self._named.get((uid, name))

    def get(self, caller: Caller, session_id: int, or_operator: bool = False) -> Session:
        session = self._sessions.get(session_id)
        if session is None or not (session.uid == caller.uid or (or_operator and caller.is_operator)):
            raise not_found(session_id)
        return session

    def _expire(self, session: Session) -> None:
        self.remove(session, "idle")

    def on_disconnect(self, caller: Caller) -> None:
        for session in [session for session, (opener, _) in self._openers.items() if opener is caller]:
            if session.name is None:
                session.abort_turns()
                self.remove(session, "disconnect")
            else:
                self._release_place(session)

    def _release_place(self, session: Session) -> None:
        if session in self._openers:
            self._openers.pop(session)[1].resize(0)

    def remove(self, session: Session, reason: str) -> None:
        if session.closed:
            return
        del self._sessions[session.id]
        if session.name is not None:
            del self._named[session.uid, session.name]
        self._release_place(session)
        for place in self._name_places.pop(session, ()):
            place.resize(0)
        session.close()
        self._histories.release(session)
        self._events.add("session closed", session=session.id, uid=session.uid, reason=reason)

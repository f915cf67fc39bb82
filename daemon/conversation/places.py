"""How many sessions and stored names each client may have."""

import re

from llmuxd.daemon.common.origin import Client, Origin
from llmuxd.daemon.memory.shares import Charge, Scope, Shares

_FAMILY_RESERVE_DIVISOR = 8
_FIRST_WORD = re.compile(r"[^\W\d_]*")
_HEX_LETTERS = str.maketrans("", "", "abcdef")


def _family(uid: int, name: str) -> Client:
    """Stands for all names that are alike but for the counter, time, pid or UUID that makes each new."""
    word = _FIRST_WORD.findall(name)[0]
    return Client(uid, hash(word.lower().translate(_HEX_LETTERS)))


class Places:
    """Stored names outlive their makers and cannot be taken back, so they are a limit apart from sessions.

    An app that crashes in a loop is a new, quiet process each time. What gives it away, also across restarts,
    is that its names begin alike. So names have shares by family as well as by process.
    """

    def __init__(self, sessions: Shares, names: int) -> None:
        self._sessions = sessions
        self._names = Shares(names, per_process=sessions.per_process)
        # A smaller reserve, since several apps may name their sessions alike.
        self._families = Shares(names, reserve=names // _FAMILY_RESERVE_DIVISOR)

    def require(self, origin: Origin, name: str | None) -> None:
        """Raises `busy` unless there is room for one more session."""
        client, interactive = origin.client, origin.interactive
        if scope := self._sessions.full_scope(client, 1, interactive):
            raise scope.refusal("the places for sessions", limit=self._sessions.limit_for(client))
        if name is None:
            return
        if scope := self._names.full_scope(client, 1, interactive):
            raise scope.refusal("the places for stored names", limit=self._names.limit_for(client))
        if scope := self._families.full_scope(_family(client.uid, name), 1, interactive):
            scope = Scope.FAMILY if scope is Scope.PROCESS else scope
            raise scope.refusal("the places for stored names", limit=self._families.capacity)

    def take_session(self, origin: Origin) -> Charge:
        return _taken(self._sessions, origin.client, origin.interactive)

    def take_name(self, origin: Origin, name: str) -> tuple[Charge, ...]:
        return (
            _taken(self._names, origin.client, origin.interactive),
            _taken(self._families, _family(origin.client.uid, name), origin.interactive),
        )


def _taken(shares: Shares, client: Client, interactive: bool) -> Charge:
    place = Charge((shares,), client, interactive)
    place.resize(1)
    return place

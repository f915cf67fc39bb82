"""A bounded record of what happened lately, for an operator to read after a fault."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable

from llmuxd.protocol.status import Event

MAX_EVENTS = 64
MAX_FIELD_CHARS = 160


class EventLog:
    def __init__(self, uptime: Callable[[], float]) -> None:
        self._uptime = uptime
        self._order = itertools.count()
        # Apart, so that ordinary traffic after a fault cannot push the fault out.
        self._errors: deque[tuple[int, Event]] = deque(maxlen=MAX_EVENTS)
        self._ordinary: deque[tuple[int, Event]] = deque(maxlen=MAX_EVENTS)

    def add(self, kind: str, error: bool = False, **fields: int | float | str | None) -> None:
        """`fields` must hold no client's text: they are shown on the serial console. None is left out."""
        kept = {
            name: value[:MAX_FIELD_CHARS] if isinstance(value, str) else value
            for name, value in fields.items()
            if value is not None
        }
        event: Event = {"uptime_s": self._uptime(), "kind": kind, "error": error, "fields": kept}
        (self._errors if error else self._ordinary).append((next(self._order), event))

    def recent(self) -> list[Event]:
        """Oldest first."""
        return [event for _, event in heapq.merge(self._errors, self._ordinary)]

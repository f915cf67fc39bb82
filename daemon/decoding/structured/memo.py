"""One bound on everything that matching remembers."""

import threading
from typing import Any

# What a dict grows by for its first entry and, on average, for each one.
_TABLE_BYTES = 176
_ENTRY_BYTES = 56


class Memo:
    """Fills the tables of many owners, and empties them all when they outgrow `max_bytes`.

    Owners read their tables without the lock. An entry can always be worked out again, so losing one at any
    moment is harmless, and a state that a turn holds then keeps nothing else alive.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._tables: list[dict[Any, Any]] = []
        self._lock = threading.RLock()

    def store[Key, Value](self, table: dict[Key, Value], key: Key, value: Value, num_bytes: int = 0) -> None:
        if num_bytes > self.max_bytes // 4:
            return
        with self._lock:
            if self.num_bytes + num_bytes > self.max_bytes:
                self.clear()
            if not table:
                self._tables.append(table)
                self.num_bytes += _TABLE_BYTES
            table[key] = value
            self.num_bytes += num_bytes + _ENTRY_BYTES

    def clear(self) -> None:
        with self._lock:
            while self._tables:
                self._tables.pop().clear()
            self.num_bytes = 0

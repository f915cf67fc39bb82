"""Classifiers and search indexes that were used lately, in room that the buffers can spare. No I/O."""

import asyncio
from typing import Any

from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.storage.collection_store import Collection

_IDLE_SECONDS = 600.0

type Key = tuple[Collection, str]


class Cache:
    """Any request that needs the room, sleep, or ten minutes without use, empties it."""

    def __init__(self, budget: BufferBudget) -> None:
        self._budget = budget
        self._entries: dict[Key, tuple[Any, int]] = {}  # with their sizes, the least recently used first
        self._timer: asyncio.TimerHandle | None = None

    def get(self, key: Key) -> Any:
        if key not in self._entries:
            return None
        entry = self._entries[key] = self._entries.pop(key)
        self._restart_timer()
        return entry[0]

    def could_hold(self, size: int) -> bool:
        return size <= self._budget.cache_limit

    def add(self, key: Key, value: object, size: int) -> None:
        self._entries[key] = value, size
        self._restart_timer()
        self._charge()

    def forget(self, collection: Collection) -> None:
        for key in [key for key in self._entries if key[0] is collection]:
            del self._entries[key]
        self._charge()

    def _charge(self) -> None:
        while not self._budget.try_cache(
            sum(size for _, size in self._entries.values()), self._entries.clear
        ):
            del self._entries[next(iter(self._entries))]

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._budget.drop_cache)

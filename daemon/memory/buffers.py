"""One bound on all buffered input, output, waiting turns, loaded histories and what is cached beside them."""

from collections.abc import Callable
from enum import Enum

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.memory.shares import Charge, Scope, Shares

_CACHE_PART = 0.4
_DAEMON = Client(-1, -1)


class Use(Enum):
    """The value is the most of the budget that the use may take. None can fill it and shut the others out."""

    SHORT_INPUT = 0.1
    INPUT = 0.25
    HISTORY = 0.55
    REQUEST = 0.85
    OUTPUT = 1.0


class BufferBudget:
    """Clients have shares both of the whole and of each use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._whole = Shares(limit)
        self._by_use = {use: Shares(int(limit * use.value)) for use in Use}
        self.cache_limit = int(limit * _CACHE_PART)
        self._cache = Charge((self._whole,), _DAEMON)
        self._on_drop: Callable[[], None] | None = None

    @property
    def used(self) -> int:
        return self._whole.used

    @property
    def is_tight(self) -> bool:
        return self.used * 4 > self.limit * 3

    def held(self, use: Use, client: Client) -> int:
        return self._by_use[use].held(client)

    def charge(self, use: Use, client: Client, interactive: bool = False) -> Charge:
        charge = _Displacing((self._by_use[use], self._whole), client, interactive)
        charge.budget = self
        return charge

    def most_for(self, use: Use) -> int:
        """What one process could take for this use, if nothing else were held."""
        return min(Shares(each.capacity).room(_DAEMON) for each in (self._by_use[use], self._whole))

    def try_cache(self, size: int, on_drop: Callable[[], None]) -> bool:
        """Borrows unused room, `size` in all, for what can be made again. `on_drop` must free it all."""
        if size > self._cache.size and (
            size > self.cache_limit or (self.used - self._cache.size + size) * 4 > self.limit * 3
        ):
            return False
        self._cache.resize(size)
        self._on_drop = on_drop
        return True

    def drop_cache(self) -> bool:
        """False if nothing was cached."""
        if not (self._cache.size and self._on_drop):
            return False
        self._cache.resize(0)
        self._on_drop()
        return True


class _Displacing(Charge):
    """A client's charge, which is never refused for the sake of the cache."""

    __slots__ = ("budget",)
    budget: BufferBudget

    def full_scope(self, size: int) -> Scope | None:
        scope = super().full_scope(size)
        return super().full_scope(size) if scope and self.budget.drop_cache() else scope

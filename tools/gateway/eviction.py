"""A bound that newcomers always get past."""

from collections.abc import Callable

# A holder is known by the function that makes it let go.
Evict = Callable[[], object]


class EvictingBudget:
    """Makes room by evicting, of those who hold at least the average, the one charged least recently.

    HTTP callers cannot be told apart, so they cannot be given shares. But an ordinary request is small and
    has just been sent, and so is the last to go.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._held: dict[Evict, int] = {}

    def charge(self, holder: Evict, amount: int) -> None:
        self._held[holder] = self._held.pop(holder, 0) + amount
        self._total += amount
        while self._total > self._limit:
            average = self._total // len(self._held)
            evict = next(other for other, held in self._held.items() if held >= average)
            self.release(evict)
            evict()

    def release(self, holder: Evict) -> None:
        self._total -= self._held.pop(holder, 0)

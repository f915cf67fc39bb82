"""One bound on all buffered input, output, waiting turns and loaded histories."""

from enum import Enum


class Use(Enum):
    """The value is the most of the budget that the use may take. None can fill it and shut the others out."""

    SHORT_INPUT = 0.1
    INPUT = 0.25
    HISTORY = 0.55
    REQUEST = 0.85
    OUTPUT = 1.0


class BufferBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._by_use = dict.fromkeys(Use, 0)

    @property
    def is_tight(self) -> bool:
        return self.used * 4 > self.limit * 3

    def room(self, use: Use) -> int:
        return min(self.limit - self.used, int(self.limit * use.value) - self._by_use[use])

    def change(self, use: Use, size: int) -> None:
        self.used += size
        self._by_use[use] += size


class Charge:
    """One holder's part of the budget."""

    __slots__ = ("_budget", "size", "use")

    def __init__(self, budget: BufferBudget, use: Use) -> None:
        self._budget = budget
        self.use = use
        self.size = 0

    def try_resize(self, size: int) -> bool:
        fits = size <= self.size or size - self.size <= self._budget.room(self.use)
        if fits:
            self.resize(size)
        return fits

    def resize(self, size: int) -> None:
        """For memory that is already held."""
        self._budget.change(self.use, size - self.size)
        self.size = size

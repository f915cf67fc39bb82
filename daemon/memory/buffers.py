"""One bound on all buffered input, output, waiting turns and loaded histories."""

from enum import Enum

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.memory.shares import Charge, Shares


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

    @property
    def used(self) -> int:
        return self._whole.used

    @property
    def is_tight(self) -> bool:
        return self.used * 4 > self.limit * 3

    def held(self, use: Use, client: Client) -> int:
        return self._by_use[use].held(client)

    def charge(self, use: Use, client: Client, interactive: bool = False) -> Charge:
        return Charge((self._by_use[use], self._whole), client, interactive)

"""Whose work it is, and how urgent: what its shares and its place in every queue go by."""

from enum import IntEnum
from typing import NamedTuple


class Client(NamedTuple):
    """A process. Its user alone would not do, since on BusyBox every app is root."""

    uid: int
    pid: int


class Rank(IntEnum):
    """Lower runs first."""

    INTERACTIVE = 0
    NORMAL = 1
    INTERACTIVE_READ_AHEAD = 2
    BACKGROUND = 3
    READ_AHEAD = 4


PRIORITIES = {"interactive": Rank.INTERACTIVE, "normal": Rank.NORMAL, "background": Rank.BACKGROUND}


class Origin(NamedTuple):
    client: Client
    rank: Rank

    @property
    def interactive(self) -> bool:
        return self.rank is Rank.INTERACTIVE

"""Who wants a stretch of KV kept, which decides whether it is written and how long it stays."""

from enum import IntEnum
from typing import NamedTuple

from llmuxd.daemon.common.origin import Client


class OwnerKind(IntEnum):
    """In rising order of how much the KV is worth."""

    REUSED = 0  # text of no session that has been used twice, or that a suspended turn will come back to
    SESSION = 1
    NAMED = 2
    SYSTEM = 3


class Owner(NamedTuple):
    kind: OwnerKind
    session: int = 0

    @property
    def durable(self) -> bool:
        """Whether its blocks outlive the daemon."""
        return self.kind >= OwnerKind.NAMED


class Payer(NamedTuple):
    """Whose shares of the disk tier and of the write allowance a stretch of KV counts against."""

    client: Client
    interactive: bool = False


NOBODY = Payer(Client(-1, 0))  # for what earlier runs left
REUSED = Owner(OwnerKind.REUSED)
SYSTEM = Owner(OwnerKind.SYSTEM)

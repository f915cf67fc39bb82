"""Works out who must give up what, for one more model to have its lease. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from llmuxd.daemon.memory.plan import Lease


class Holding(NamedTuple):
    lease: Lease
    least: Lease  # with the smallest pool that serves its work


class Division[Holder]:
    """Models stay together if their smallest pools allow it, and divide what is left equally."""

    def __init__(self, room: int, least: Lease, most_tokens: int, others: Mapping[Holder, Holding]) -> None:
        """`room` is for all leases, and holds `least`. `others` has the most needed first."""
        self.unloaded: list[Holder] = []
        self.shrunk: list[Holder] = []  # they give up their pools, and get smaller ones when they next run
        disturbs = least.total + sum(holding.lease.total for holding in others.values()) > room
        spare = room - least.total
        floors: dict[Holder, int] = {}
        for holder, holding in others.items():
            # No weights leave for the sake of a tokenizer, if a pool can leave instead.
            floor = (holding.least if least.pool_tokens else holding.least.with_pool(0)).total
            if disturbs and floor > spare:
                self.unloaded.append(holder)
            else:
                floors[holder] = floor
                spare -= floor
        sharers = 1 + sum(others[holder].lease.has_weights for holder in floors)
        share = max(0, spare) // sharers
        # What the others do not need of their shares, or cannot be made to give up, is left as it is.
        unused = sum(
            max(0, floor + share - others[holder].lease.total)
            for holder, floor in floors.items()
            if others[holder].lease.pool_tokens
        )
        wanted = least.grown(least.total + share + unused, most_tokens)
        free = room - sum(others[holder].lease.total for holder in floors)
        for holder in sorted(floors, key=lambda holder: floors[holder] - others[holder].lease.total):
            lease = others[holder].lease
            if disturbs and free < wanted.total and lease.total > floors[holder]:
                self.shrunk.append(holder)
                free += lease.total - lease.with_pool(0).total
        self.lease = least.grown(min(free, wanted.total), most_tokens)

"""When a model that is in memory makes way for one that does not fit beside it. No I/O.

Every time here is a multiple of the measured cost of a swap, so swapping takes a like share on any board.
"""

import math
from typing import NamedTuple

from llmuxd.daemon.common.origin import Rank

# An app's next turn often follows its last at once, so an idle model stays a moment.
_LINGER = 0.25
_LINGER_BEFORE_LOWER = 2
_LEAST_STAY = 2
_STAY = 4  # for turns that came after its rival's
LONGEST_STAY = 20  # for those that were there already
_PATIENCE = 40  # of a lower priority
_LEAST_SWAP_SECONDS = 0.05


class Demand(NamedTuple):
    rank: Rank  # of its most urgent work
    since: float  # when its oldest came


class Resident(NamedTuple):
    opened_at: float
    used_at: float
    used_by: Rank
    work: Demand | None


def yields_at(resident: Resident, rival: Demand, swap_seconds: float) -> float:
    """The time from which `resident` is to be closed for `rival`, unless its work changes."""
    work, swap_seconds = resident.work, max(swap_seconds, _LEAST_SWAP_SECONDS)
    rank = work.rank if work else resident.used_by
    if rival.rank is Rank.INTERACTIVE < rank:
        return -math.inf
    least_stay = resident.opened_at + _LEAST_STAY * swap_seconds
    if rival.rank < rank:
        limit = least_stay if work else -math.inf
    elif rival.rank > rank:
        patience = math.inf if work and rank is Rank.INTERACTIVE else _PATIENCE
        limit = max(least_stay, rival.since + patience * swap_seconds)
    elif work and work.since <= (contested := max(resident.opened_at, rival.since)):
        limit = contested + LONGEST_STAY * swap_seconds
    else:
        limit = resident.opened_at + _STAY * swap_seconds
    if work:
        return limit
    linger = _LINGER_BEFORE_LOWER if rival.rank > rank else _LINGER
    return min(limit, max(resident.used_at, resident.opened_at) + linger * swap_seconds)

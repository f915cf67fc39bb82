"""The rules for making way, and for dividing the budget, on their own."""

import math
import random

import pytest

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.memory.leases import Division, Holding
from llmuxd.daemon.memory.plan import Lease, Needs
from llmuxd.daemon.runtime.swapping import Demand, Resident, yields_at
from llmuxd.protocol.limits import KIB, MIB

URGENT, NORMAL, BACKGROUND = Rank.INTERACTIVE, Rank.NORMAL, Rank.BACKGROUND


@pytest.mark.parametrize("swap", [0.5, 10.0], ids=["a PC", "a board"])
@pytest.mark.parametrize(
    ("work", "rival", "swaps"),
    [
        (Demand(NORMAL, 0), URGENT, -math.inf),
        (Demand(BACKGROUND, 0), NORMAL, 2),
        (Demand(NORMAL, 0), NORMAL, 20),
        (Demand(NORMAL, 0.1), NORMAL, 4),
        (Demand(NORMAL, 0.1), BACKGROUND, 40),
        (Demand(URGENT, 0), NORMAL, math.inf),
        (None, NORMAL, 0.25),
        (None, BACKGROUND, 2),
    ],
)
def test_a_model_stays_for_a_multiple_of_what_a_swap_costs(work, rival, swaps, swap):
    assert yields_at(Resident(0, 0, NORMAL, work), Demand(rival, 0), swap) == swaps * swap


def test_leases_never_exceed_the_room_and_nobody_leaves_needlessly():
    rng = random.Random(1)

    def least():
        return Lease(Needs(20 * MIB, rng.randrange(10, 250) * MIB, token=rng.randrange(4, 30) * KIB), 1024)

    for _ in range(500):
        room, others = rng.randrange(330, 900) * MIB, {}
        for name in range(6):
            wanted = least()
            division = Division(room, wanted, 8192, others)
            if wanted.total + sum(holding.least.total for holding in others.values()) <= room:
                assert not division.unloaded
            if wanted.total + sum(holding.lease.total for holding in others.values()) <= room:
                assert not division.shrunk
            for gone in division.unloaded:
                del others[gone]
            for shrunk in division.shrunk:
                others[shrunk] = Holding(others[shrunk].lease.with_pool(0), others[shrunk].least)
            others = {name: Holding(division.lease, wanted)} | others
            assert 1024 <= division.lease.pool_tokens <= 8192
            assert sum(holding.lease.total for holding in others.values()) <= room

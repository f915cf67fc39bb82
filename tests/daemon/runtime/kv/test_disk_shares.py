"""No app takes all of the disk tier or of the write allowance, and one alone may take most."""

import pytest

from llmuxd.daemon.common.origin import Client, Rank
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind, Payer
from llmuxd.daemon.runtime.kv.wear import WriteAllowance
from llmuxd.protocol.limits import MIB, Limits
from support.rig import Rig, converse, push_out, text

# Who is quiet, and who takes the turn with a given number among the greedy.
NEIGHBOURS = {
    "another process": ({"client": 1}, lambda number: {"client": 2}),
    "three processes": ({"client": 1}, lambda number: {"client": 2 + number % 3}),
    "another user's many processes": ({"uid": 1}, lambda number: {"uid": 2, "client": number}),
    "its own backlog": ({"rank": Rank.INTERACTIVE}, lambda number: {}),
}
SMALL_ALLOWANCE = Limits(kv_write_burst_bytes=240 * 4128, kv_write_daily_bytes=0)


def save(rig, number, length, **fields):
    """How many blocks a named session gets written."""
    before = rig.disk.bytes_written
    converse(rig, number, text(number, length), OwnerKind.NAMED, **fields)
    rig.cache.write_back.persist(Owner(OwnerKind.NAMED, number))
    rig.run()
    return (rig.disk.bytes_written - before) // 4096


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_quiet_apps_blocks_outlast_a_flood(neighbour, tmp_path):
    quiet, greedy = NEIGHBOURS[neighbour]
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=50 * 4128))
    save(rig, 1, 96, **quiet)
    for number in range(2, 16):
        save(rig, number, 160, **greedy(number))
    assert (rig.disk.block_count, len(list(tmp_path.glob("*/*.1")))) == (50, 6)


def test_the_blocks_of_many_departed_processes_make_way(tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=50 * 4128))
    for number in range(1, 26):
        save(rig, number, 32, client=number)
    save(rig, 30, 320, client=30)
    assert len(list(tmp_path.glob("*/*.30"))) == 20


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_quiet_app_may_write_after_a_flood(neighbour, tmp_path):
    quiet, greedy = NEIGHBOURS[neighbour]
    rig = Rig(tmp_path, limits=SMALL_ALLOWANCE)
    assert 180 <= sum(save(rig, number, 320, **greedy(number)) for number in range(2, 16)) < 240
    assert rig.disk.state == "write allowance spent"
    assert save(rig, 1, 32, **quiet) == 2


def test_a_system_prompt_earns_the_reserve_by_being_reused(tmp_path):
    rig = Rig(tmp_path, limits=SMALL_ALLOWANCE)
    for number in range(1, 20):
        for turn in range(2):
            converse(rig, number, text(number, 320) + [5] * turn, system_length=320)
        rig.cache.forget(Owner(OwnerKind.SESSION, number))
    push_out(rig)
    assert 120 < rig.disk.block_count <= 180
    assert save(rig, 50, 320) == 20
    before = len(list(tmp_path.glob("*/*.system")))
    for number, written in ((60, 0), (61, 3)):
        converse(rig, number, [*text(60, 48), number], system_length=48)
        assert len(list(tmp_path.glob("*/*.system"))) == before + written


def test_the_refill_restores_a_quiet_apps_share_first_and_the_ledger_is_bounded():
    now = [0.0]
    limits = Limits(kv_write_burst_bytes=1000 * MIB, kv_write_daily_bytes=100 * MIB)
    allowance = WriteAllowance(limits, None, lambda: now[0], lambda balance: None)
    greedy, quiet = Payer(Client(0, 1)), Payer(Client(0, 2))
    for payer in (greedy, quiet):
        while allowance.allows(MIB, payer, privileged=True):
            allowance.spend(MIB, payer)
    now[0] += 43_200
    assert [allowance.allows(30 * MIB, payer, privileged=True) for payer in (greedy, quiet)] == [False, True]
    before = allowance.balance()
    for pid in range(3, 1003):
        allowance.spend(1, Payer(Client(0, pid)))
    assert (allowance.balance(), len(allowance._debts) < 300) == (before - 1000, True)

"""What is written, what is kept and what is erased."""

import pytest

from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.runtime.kv.block_files import BlockFiles
from llmuxd.daemon.runtime.kv.cache import MAX_FRAGMENTATION
from llmuxd.daemon.runtime.kv.owners import NOBODY, Owner, OwnerKind
from llmuxd.daemon.runtime.kv.wear import WriteAllowance
from llmuxd.protocol.limits import GIB, MIB, Limits
from support.rig import Rig, converse, key_of, push_out, text


def stored(directory):
    return sorted(path.suffix for path in directory.glob("*/*"))


def test_nothing_but_system_prompts_is_written_without_pressure(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 40) + text(2, 100), system_length=40)
    converse(rig, 2, text(3, 100), OwnerKind.NAMED)
    assert stored(tmp_path) == [".system"] * 3
    rig.cache.write_back.persist(Owner(OwnerKind.NAMED, 2))
    rig.run()
    assert stored(tmp_path) == [".2"] * 7 + [".system"] * 3


def test_a_block_is_written_once_however_often_it_is_evicted(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 160))
    push_out(rig)
    written = rig.disk.bytes_written
    for _ in range(3):
        job = rig.submit([*text(1, 160), 5], [], owner=Owner(OwnerKind.SESSION, 1))
        rig.run()
        assert job.computed_prompt == 1
        push_out(rig)
    assert rig.disk.bytes_written == written > 0


def test_text_of_no_session_is_written_only_once_it_has_been_reused(tmp_path):
    rig = Rig(tmp_path)
    push_out(rig)
    push_out(rig)
    assert stored(tmp_path) == []
    for ending in (1, 2):
        rig.submit([*text(1, 100), ending])
        rig.run()
    push_out(rig)
    assert stored(tmp_path) == [".temp"] * 6


def test_closing_erases_a_history_but_not_what_a_fork_or_a_system_prompt_needs(tmp_path):
    rig = Rig(tmp_path)
    original, fork = Owner(OwnerKind.NAMED, 1), Owner(OwnerKind.SESSION, 2)
    converse(rig, 1, text(1, 96), OwnerKind.NAMED, system_length=32)
    push_out(rig)
    rig.disk.copy_owner(original, fork)
    rig.cache.forget(original)
    rig.run()
    assert stored(tmp_path) == [".system"] * 2 + [".temp"] * 4
    rig.cache.forget(fork)
    rig.run()
    assert stored(tmp_path) == [".system"] * 2


def test_kv_is_released_in_step_with_a_trimmed_history(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 160), OwnerKind.NAMED)
    rig.cache.write_back.persist(Owner(OwnerKind.NAMED, 1))
    rig.run()
    rig.cache.follow(Owner(OwnerKind.NAMED, 1), key_of(0), make_tokens(text(1, 48) + text(2, 10)))
    rig.run()
    assert (rig.pool.used_blocks, len(stored(tmp_path))) == (3, 3)


def test_a_restart_keeps_durable_blocks_and_deletes_the_rest(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 64), system_length=32)
    converse(rig, 500, text(2, 64), OwnerKind.NAMED)  # the rig's next start knows no such session
    push_out(rig)
    assert len(stored(tmp_path)) == 8
    assert Rig(tmp_path).disk.block_count == 2
    assert stored(tmp_path) == [".system"] * 2


def test_the_tier_stays_within_its_size_and_evicts_system_prompts_last(tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=40_000))
    converse(rig, 1, text(1, 48), system_length=48)
    for number in range(2, 12):
        converse(rig, number, text(number, 200))
        assert rig.disk.size <= 40_000
    assert stored(tmp_path).count(".system") == 3 < len(stored(tmp_path))


def test_endless_new_system_prompts_leave_room_for_sessions(tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=100_000))
    for number in range(1, 12):
        rig.submit(text(number, 64), [], system_length=64)
        rig.run()
    converse(rig, 20, text(20, 96))
    push_out(rig)
    assert stored(tmp_path).count(".temp") == 6


def test_a_conversation_loses_its_tail_first(tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=19 * 4200))
    for number in (1, 2):
        converse(rig, number, text(number, 160), OwnerKind.NAMED)
        rig.cache.write_back.persist(Owner(OwnerKind.NAMED, number))
        rig.run()
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("*/*.1")) == [*range(0, 144, 16)]
    rig = Rig(tmp_path)
    assert [converse(rig, n, [*text(n, 160), 5], OwnerKind.NAMED).computed_prompt for n in (1, 2)] == [17, 1]


def test_a_conversation_longer_than_the_tier_keeps_its_head(tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=5 * 4200))
    converse(rig, 1, text(1, 160), OwnerKind.NAMED)
    rig.cache.write_back.persist(Owner(OwnerKind.NAMED, 1))
    rig.run()
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("*/*")) == [0, 16, 32, 48, 64]


def test_only_the_missing_blocks_of_a_stored_conversation_are_computed(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 200), OwnerKind.NAMED)
    rig.cache.write_back.persist(Owner(OwnerKind.NAMED, 1))
    rig.run()
    rig = Rig(tmp_path)
    next(tmp_path.glob("*/*-64-80.*")).write_bytes(b"damaged")
    for span in ("0-16", "128-144", "144-160"):
        next(tmp_path.glob(f"*/*-{span}.*")).unlink()
    assert converse(rig, 1, [*text(1, 200), 5], OwnerKind.NAMED).computed_prompt == 4 * 16 + 1
    rig.check_ledger()


def test_the_allowance_refills_with_uptime_and_a_power_cut_never_adds_to_it():
    now, records = [0.0], []
    allowance = WriteAllowance(Limits(), None, lambda: now[0], records.append)
    for _ in range(1024):
        allowance.spend(MIB, NOBODY)
        assert records[-1] <= allowance.balance()
    assert (allowance.balance(), len(records) < 100) == (GIB, True)
    now[0] += 43_200
    assert allowance.balance() == GIB + GIB // 2
    now[0] += 10 * 86_400
    allowance.settle()
    assert records[-1] == 2 * GIB


def test_fragmentation_is_reclaimed_before_a_turn_is_admitted():
    rig = Rig(cells=256, lanes=16)
    for number in range(1, 12):
        converse(rig, number, [number, *text(number, 16)])
        assert rig.pool.fragmentation <= MAX_FRAGMENTATION + 16 / 256


def test_a_lack_of_sequences_costs_one_conversation():
    rig = Rig(cells=4096, lanes=8)
    for number in range(1, 10):
        converse(rig, number, text(number, 132), system_length=32)
    assert [len(lane.tokens) for lane in rig.pool.lanes] == [132] * 8


@pytest.mark.parametrize("can_cut", [True, False])
def test_endless_new_system_prompts_leave_sequences_for_conversations(can_cut):
    rig = Rig(cells=4096, lanes=8, can_cut=can_cut)
    history = text(0, 100)
    converse(rig, 1, history)
    for number in range(2, 30):
        rig.submit(text(number, 32), None, system_length=32)
        rig.run()
        if number % 3 == 0:
            history.append(number)
            assert converse(rig, 1, history).computed_prompt == 1


def test_the_tier_follows_the_free_space(tmp_path, monkeypatch):
    free = 0
    monkeypatch.setattr(BlockFiles, "free_bytes", lambda _: free)
    rig = Rig(tmp_path)
    assert rig.disk.state == "disk full"
    free = GIB
    rig.now += 60
    for number in range(1, 9):
        converse(rig, number, text(number, 200))
    assert rig.disk.state == "on" and rig.disk.size > 100_000
    free = 0
    rig.now += 60
    size = rig.disk.size
    converse(rig, 9, text(9, 16), system_length=16)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < size / 3


def test_a_named_session_is_saved_again_after_the_disk_has_lost_it(tmp_path):
    rig = Rig(tmp_path)
    converse(rig, 1, text(1, 64), OwnerKind.NAMED)
    for _ in range(2):
        rig.disk.erase(keep_durable=False)
        rig.cache.write_back.persist(Owner(OwnerKind.NAMED, 1))
        rig.run()
        assert stored(tmp_path) == [".1"] * 4


def test_a_system_prompt_is_written_after_a_short_reply_but_during_a_long_one(tmp_path):
    rig = Rig(tmp_path, cells=2048)
    short = rig.submit(text(1, 64), text(2, 30), system_length=64)
    rig.run(lambda: short.listener.outcomes)
    assert stored(tmp_path) == []
    rig.run()
    assert stored(tmp_path) == [".system"] * 4
    long = rig.submit(text(3, 64), text(4, 1000), system_length=64)
    rig.run(lambda: long.listener.outcomes)
    assert stored(tmp_path) == [".system"] * 8

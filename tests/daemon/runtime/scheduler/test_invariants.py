"""No block is lost or shared across uids, cells hold the right tokens, each job ends once."""

import pytest

from llmuxd.protocol.limits import Limits
from support.rig import Rig, run_random_traffic


@pytest.mark.parametrize("seed", range(6))
def test_with_a_disk_tier(seed, tmp_path):
    rig = Rig(tmp_path, limits=Limits(kv_disk_bytes=[2**30, 40_000][seed % 2]))
    jobs = run_random_traffic(rig, seed, 4000)
    assert rig.cache.counters.suspensions and rig.cache.counters.evicted_blocks
    assert any(job.restored_prompt for job in jobs)
    assert rig.disk.errors == 0
    assert len(list(tmp_path.glob("*/*"))) == rig.disk.block_count


@pytest.mark.parametrize("seed", range(4))
def test_without_a_disk_tier(seed):
    rig = Rig(cells=[512, 2048][seed % 2])
    run_random_traffic(rig, seed, 4000)
    assert rig.scheduler.counters.accepted_guesses and rig.scheduler.counters.interruptions


@pytest.mark.parametrize("seed", range(4))
def test_when_sequences_cannot_be_cut(seed):
    rig = Rig(can_cut=False)
    run_random_traffic(rig, seed, 4000)
    assert rig.scheduler.counters.guessed_tokens == 0


def test_when_the_engine_refuses_every_stored_block(tmp_path):
    rig = Rig(tmp_path)
    rig.engine.refuses_loads = True
    run_random_traffic(rig, 1, 4000)
    assert rig.disk.errors

"""Waits for the disk are weighed against recomputing, and a disk that hangs holds nobody for long."""

import os

import pytest

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from support.daemon import wait_until
from support.rig import Rig, converse, push_out, text
from support.turns import SHORT


def recomputed_in_rotation(rig):
    """Four interactive conversations alternate, in a pool that holds two."""
    histories = {number: text(number, 230) for number in range(1, 5)}
    computed = []
    for _ in range(3):
        for number, history in histories.items():
            history.append(5)
            owner = Owner(OwnerKind.SESSION, number)
            job = rig.submit(history, [], Rank.INTERACTIVE, owner=owner, keeps=True)
            rig.run(lambda job=job: job.listener.outcomes)
            computed.append(job.computed_prompt - 1)
    return sum(computed[4:])


@pytest.mark.parametrize(("slowdown", "waits"), [(20, True), (1, False)])
def test_the_same_disk_is_waited_for_by_a_slow_engine_and_not_by_a_fast_one(slowdown, waits, tmp_path):
    rig = Rig(tmp_path)
    rig.slowdown, rig.io_seconds = slowdown, 0.4
    recomputed = recomputed_in_rotation(rig)
    assert (recomputed == 0, rig.cache.counters.allocation_failures == 0) == (waits, waits)
    assert waits or rig.now < 12 * 230 / 16 * 0.4 / 4


def seconds_for_turn(rig, number, tokens):
    started = rig.now
    job = rig.submit(tokens, [], owner=Owner(OwnerKind.SESSION, number), keeps=True)
    rig.run(lambda: job.listener.outcomes)
    return rig.now - started, job


def test_a_hung_read_is_waited_for_once_and_the_disk_is_used_again_when_it_answers(tmp_path):
    rig = Rig(tmp_path)
    for number in range(1, 5):
        converse(rig, number, text(number, 100))
    push_out(rig)
    rig.disk_is_stuck = True
    (first, one), (second, two) = (seconds_for_turn(rig, n, [*text(n, 100), 5]) for n in (1, 2))
    assert (1 < first < 1.2, second < 0.1, one.computed_prompt, two.computed_prompt) == (True, True, 101, 101)
    assert rig.disk.state == "a read is stalled"
    rig.disk_is_stuck = False
    rig.run()
    assert (rig.disk.state, converse(rig, 3, [*text(3, 100), 5]).computed_prompt) == ("on", 1)
    assert rig.arena.in_use("read") == 0


def test_a_hung_write_is_waited_for_once_even_by_the_turns_whose_blocks_it_holds(tmp_path):
    rig = Rig(tmp_path)
    rig.disk_is_stuck = True
    waits = [seconds_for_turn(rig, number, [*text(number, 400), 5])[0] for number in [1, 2, 3, 4] * 2]
    assert sum(seconds > 0.5 for seconds in waits) == 1
    rig.now += 3
    assert rig.disk.state == "a write is stalled"
    rig.disk_is_stuck = False
    rig.run()
    push_out(rig)
    assert (rig.disk.state, converse(rig, 4, [*text(4, 400), 6]).computed_prompt) == ("on", 1)


def health(client):
    status = client.status()
    return status["health"]["state"], status["health"]["cause"], status["kv"]["disk"]


def make_hang(path):
    """Opening a FIFO blocks until its other end is opened."""
    path.unlink(missing_ok=True)
    os.mkfifo(path)


def test_the_daemon_recomputes_past_a_hung_read_and_says_why(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    with daemon.client() as client:
        session = client.open(name="notes")
        session.chat("notes " * 40, **SHORT)
        expected = session.fork().chat("go", **SHORT).text
    assert daemon.stop() == 0
    with daemon.start().client() as client:
        make_hang(block := next(daemon.state_dir.glob("kv/*/*-32-64.*")))
        assert client.open(name="notes").chat("go", **SHORT).text == expected
        assert health(client) == ("degraded", "disk", "a read is stalled")
        os.close(os.open(block, os.O_WRONLY))
        wait_until(lambda: health(client) == ("ok", None, "on"))


def test_a_hung_write_holds_up_neither_turns_nor_closing(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), kv_tokens=512)

    def crowd(client):
        sessions = [client.open() for _ in range(4)]
        for number, session in enumerate(sessions):
            assert session.chat(f"{number} notes " * 40, **SHORT).finish == "length"
        return sessions

    with daemon.client() as client:
        crowd(client)
        blocks = list(daemon.state_dir.glob("kv/*/*-0-32.*"))
    assert daemon.stop() == 0
    with daemon.start().client() as client:
        make_hang(blocks[0])
        for session in crowd(client) + crowd(client):
            session.close()
        wait_until(lambda: health(client) == ("degraded", "disk", "a write is stalled"))
        blocks[0].read_bytes()
        wait_until(lambda: health(client)[:2] == ("ok", None))

"""Paging on the real daemon. The tiny model's reply depends on its whole context, so wrong KV shows."""

import random
import signal

import pytest

from support.daemon import wait_until

GREEDY = {"temperature": 0, "max_tokens": 6}
SYSTEM = "You keep the notes of a weather station on a hill. " * 4


def prose(seed, length):
    return "".join(random.Random(seed).choices("bcdfgjklmpqsuvwxyz ", k=length))


def computed(reply):
    return reply.usage["prompt_tokens"] - reply.usage["cached_tokens"]


def fresh_reply(daemon, messages):
    """What a daemon with no history of its own says."""
    with daemon.client() as client:
        return client.generate(messages, **GREEDY).text


def settled_kv(client):
    wait_until(lambda: client.status()["scheduler"]["state"] == "idle")
    return client.status()["kv"]


def block_files(daemon):
    return sorted(daemon.state_dir.glob("kv/*/*"))


def test_many_sessions_rotate_through_a_small_pool_computing_only_new_tokens(start_daemon, tiny_model):
    daemon, reference = (
        start_daemon(tiny_model(), kv_tokens=1024),
        start_daemon(tiny_model(), kv_disk_bytes=0),
    )
    with daemon.client() as client:
        sessions = [client.open(system=SYSTEM + str(index % 3)) for index in range(40)]
        for index, session in enumerate(sessions):
            session.chat(prose(index, 300), **GREEDY)
        random.Random(1).shuffle(sessions)
        for session in sessions:
            reply = session.chat("go", **GREEDY)
            assert computed(reply) <= len("..\n.user\ngo.\n.assistant\n")
            assert reply.text == fresh_reply(reference, session.history()[:-1])
        kv = settled_kv(client)
        assert kv["active_blocks"] + kv["cached_blocks"] + kv["free_blocks"] == kv["total_blocks"] == 32
        assert (kv["disk_hit_rate"] > 0.2, kv["allocation_failures"], kv["disk_errors"]) == (True, 0, 0)
        assert {session.info()["residence"] for session in sessions} == {"memory", "disk"}
        assert {path.stat().st_mode & 0o777 for path in block_files(daemon)} == {0o600}
        for session in sessions:
            session.close()
        assert {path.suffix for path in block_files(daemon)} == {".system"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_unnamed_session_leaves_nothing_on_disk(stop, start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), kv_tokens=512)
    with daemon.client() as client:
        for index in range(4):
            client.open().chat(prose(index, 300), **GREEDY)
        assert block_files(daemon)
        daemon.process.send_signal(stop)
        daemon.process.wait()
    if stop == signal.SIGKILL:
        daemon.start()
    assert block_files(daemon) == []


@pytest.mark.parametrize("keep", [True, False])
def test_a_system_prompt_outlives_a_kill_unless_that_is_turned_off(keep, start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), keep_system_prompts=keep)
    with daemon.client() as client:
        first = client.open(system=SYSTEM).chat("hello", **GREEDY)
        wait_until(lambda: (kv := settled_kv(client))["bytes_written"] == kv["disk_bytes"])
    daemon.kill()
    with daemon.start().client() as client:
        second = client.open(system=SYSTEM).chat("hello", **GREEDY)
        assert (client.status()["scheduler"]["prompt_tokens"] < 20) == keep
    assert second.text == first.text


DAMAGE = {
    "none": lambda data: data,
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:-9] + bytes([data[-9] ^ 64]) + data[-8:],
    "longer": lambda data: data + b"\0",
}


@pytest.mark.parametrize("damage", [*DAMAGE, "swapped", "missing"])
def test_a_named_session_is_restored_after_a_restart_or_recomputed_if_damaged(
    damage, start_daemon, tiny_model
):
    daemon = start_daemon(tiny_model())
    with daemon.client() as client:
        session = client.open(name="notes")
        session.chat(prose(1, 400), **GREEDY)
        expected = session.fork().chat("go", **GREEDY).text
    assert daemon.stop() == 0
    victim, other = (
        next(path for path in block_files(daemon) if span in path.name) for span in ("-64-96.", "-96-128.")
    )
    if damage == "missing":
        victim.unlink()
    else:
        victim.write_bytes(other.read_bytes() if damage == "swapped" else DAMAGE[damage](victim.read_bytes()))
    with daemon.start().client() as client:
        assert client.open(name="notes").chat("go", **GREEDY).text == expected
        status = client.status()
    assert (status["scheduler"]["prompt_tokens"] < 25) == (damage == "none")
    assert status["kv"]["disk_errors"] == (damage not in ("none", "missing"))


def test_the_disk_tier_can_be_turned_off(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), kv_tokens=512, kv_disk_bytes=0)
    with daemon.client() as client:
        sessions = [client.open(system=SYSTEM) for _ in range(3)]
        for index, session in enumerate(sessions):
            session.chat(prose(index, 200), **GREEDY)
        assert computed(sessions[0].chat("go", **GREEDY)) > 100
        assert (settled_kv(client)["disk"], block_files(daemon)) == ("off", [])


def test_the_write_allowance_is_counted_across_a_kill(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), kv_write_burst_bytes="1M", kv_write_daily_bytes=0)
    with daemon.client() as client:
        client.open(system=prose(1, 600)).chat("hello", **GREEDY)
        wait_until(lambda: (kv := settled_kv(client))["bytes_written"] == kv["disk_bytes"])
        before = settled_kv(client)["write_allowance_bytes"]
    daemon.kill()
    with daemon.start().client() as client:
        assert 0 < client.status()["kv"]["write_allowance_bytes"] <= before < 2**20


def test_a_fork_shares_blocks_and_copies_none(start_daemon, tiny_model):
    with start_daemon(tiny_model()).client() as client:
        session = client.open()
        session.chat(prose(1, 1000), **GREEDY)
        before = settled_kv(client)
        for fork, text in [(session.fork(), text) for text in ("left", "right", "up")]:
            assert computed(fork.chat(text, **GREEDY)) < 30
        after = settled_kv(client)
    assert before["free_blocks"] - after["free_blocks"] <= 3 * 3
    assert after["shared_blocks"] >= 30


@pytest.mark.parametrize("architecture", ["lfm2", "gemma3", "mamba"])
def test_models_that_cannot_be_cut_are_correct_through_abort_fork_eviction_and_restart(
    architecture, start_daemon, tiny_model
):
    daemon, reference = (start_daemon(tiny_model(architecture), kv_tokens=1024) for _ in range(2))

    def check(session, text):
        reply = session.chat(text, **GREEDY)
        # A prompt that no lane is a prefix of, as the reference never sees one twice, is read from the start.
        assert reply.text == fresh_reply(reference, session.history()[:-1])
        with reference.client() as client:
            client.generate(prompt=prose(text, 1000), max_tokens=1)
        return reply

    with daemon.client() as client:
        session = client.open(name="notes", system=SYSTEM)
        check(session, prose(1, 100))
        assert computed(check(session, "go")) < 25
        stream = session.stream("tell me", temperature=0, max_tokens=500)
        next(iter(stream))
        stream.abort(keep_chars=1)
        check(session, "after the abort")
        fork = session.fork()
        check(fork, "left")
        check(session, "right")
        client.generate(prompt=prose(2, 1000), max_tokens=1)
        assert check(session, "evicted").usage["cached_tokens"] == 0
    assert daemon.stop() == 0
    with daemon.start().client() as client:
        check(client.open(name="notes"), "restarted")

"""A daemon that can open no more files."""

import contextlib
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llmuxd import LlmuxdError
from support.daemon import wait_until
from support.turns import SHORT


@contextlib.contextmanager
def no_descriptors(daemon):
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    # Those that are open stay usable, but no number is left for a new one.
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)


def test_old_clients_are_served_and_a_new_one_waits_for_a_descriptor(start_cramped):
    daemon = start_cramped()

    def newcomer():
        with daemon.client() as client:
            return client.hello()

    with daemon.client() as client, ThreadPoolExecutor(1) as pool:
        client.hello()
        with no_descriptors(daemon):
            greeting = pool.submit(newcomer)
            wait_until(lambda: "Too many open files" in daemon.log())
            assert client.open("Be brief.").chat("Hello?", **SHORT).finish == "length"
            assert client.generate(prompt="A", json_schema={"type": "boolean"}).text in ("true", "false")
            assert client.status()["memory"]["budget_bytes"] > 0
            assert "llmuxd_" in client.metrics()
            assert not greeting.done()
        assert greeting.result(60)["protocol"] == 1
    assert "File " not in daemon.log()


def test_stored_kv_is_recomputed_and_a_durable_turn_is_refused_whole(start_cramped):
    daemon = start_cramped()
    with daemon.client() as client:
        diary = client.open(name="diary")
        diary.chat("One.", **SHORT)
        history = diary.history()
        sessions = [client.open() for _ in range(8)]
        for number, session in enumerate(sessions):
            session.chat(f"{number} crowd " * 15, **SHORT)
        wait_until(lambda: sessions[0].info()["residence"] == "disk")
        with no_descriptors(daemon):
            for session in sessions:
                assert session.chat("Again.", **SHORT).finish == "length"
            with pytest.raises(LlmuxdError, match="storage: "):
                diary.chat("Lost?", **SHORT)
            assert diary.history() == history
        diary.chat("Two.", **SHORT)
        assert [message["text"] for message in diary.history()[::2]] == ["One.", "Two."]
    assert "File " not in daemon.log()


def test_a_flood_of_connections_past_the_limit_leaves_none_behind(start_cramped):
    daemon = start_cramped()
    process = psutil.Process(daemon.process.pid)
    with daemon.client() as client:
        wait_until(lambda: client.status()["sessions"]["connections"] == 1)
        before = process.num_fds()
        process.rlimit(psutil.RLIMIT_NOFILE, (before + 20, before + 20))
        with contextlib.ExitStack() as flood:
            for _ in range(50):
                flood.enter_context(daemon.client())
            wait_until(lambda: "Too many open files" in daemon.log())
        with daemon.client() as newcomer:
            assert newcomer.open(name="diary").chat("Hello?", **SHORT).finish == "length"
        wait_until(lambda: process.num_fds() <= before)
    # One line for the whole flood, give or take the ten seconds between warnings.
    assert daemon.log().count("Too many open files") < 10

"""The real daemon beside busy processes, and under `cpu_percent`."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from llmuxd.board.cpu import read_cpu_times
from support.daemon import wait_until
from support.wire import Wire

ENDLESS = {"grammar": r'root ::= [^\x01]* "\x01"', "temperature": 0, "max_tokens": 4000}
LONG_PROMPT = "The pump in the cellar stopped again. " * 100
CORES = sorted(os.sched_getaffinity(0))[:2]

needs_two_cores = pytest.mark.skipif(
    len(CORES) < 2 or not read_cpu_times(), reason="needs two cores, and their idle time"
)


@contextlib.contextmanager
def busy_process(core):
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(process.pid, {core})
        yield
    finally:
        process.kill()
        process.wait()


def scheduler(client):
    return client.status()["scheduler"]


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def await_rest(daemon):
    """Until no thread of the daemon computes or waits for a core, however long a busy machine makes that."""

    def is_resting():
        time.sleep(0.02)
        threads = psutil.Process(daemon.process.pid).threads()
        return all(psutil.Process(thread.id).status() == psutil.STATUS_SLEEPING for thread in threads)

    wait_until(lambda: all(is_resting() for _ in range(5)), seconds=120)


def threads_after_a_reply(client):
    client.generate([{"role": "user", "text": "Go on."}], **ENDLESS | {"max_tokens": 16})
    return scheduler(client)["threads"]


def others_seconds(process):
    """The time for which our cores have been neither idle nor this process's, from an arbitrary start."""
    idle = sum(read_cpu_times().idle_seconds[core] for core in CORES)
    return len(CORES) * time.monotonic() - idle - cpu_seconds(process)


@needs_two_cores
def test_a_neighbour_gets_a_core_and_gives_it_back(start_daemon, smol_model):
    daemon = start_daemon(smol_model, threads=2, cpus=",".join(map(str, CORES)))
    process = psutil.Process(daemon.process.pid)
    with daemon.client() as client:
        with busy_process(CORES[0]):
            wait_until(lambda: threads_after_a_reply(client) == 1, seconds=120)
        began, before = time.monotonic(), others_seconds(process)
        while threads_after_a_reply(client) == 1:
            if (seconds := time.monotonic() - began) > 10:
                if others_seconds(process) - before > 0.2 * seconds:
                    pytest.skip("other programs are using the core")
                pytest.fail("the core is free, and was not taken back")


def test_threads_beyond_the_pinned_cores_are_not_used(start_daemon, tiny_model):
    with start_daemon(tiny_model(), threads=4, cpus=CORES[0]).client() as client:
        client.open().chat("Hello.", max_tokens=2)
        assert scheduler(client)["threads"] == 1


@pytest.mark.parametrize("work", ["decoding", "prompt", "reading ahead"])
def test_the_cap_holds_from_the_first_seconds(start_daemon, smol_model, work):
    daemon = start_daemon(smol_model, cpu_percent=25)
    process = psutil.Process(daemon.process.pid)
    with daemon.client() as client:
        # The first grammar indexes the vocabulary, which is not paused.
        client.open(priority="interactive").chat("Hello.", **ENDLESS | {"max_tokens": 1})
        session, steps = client.open(), scheduler(client)["steps"]
        started, before = time.monotonic(), cpu_seconds(process)
        if work == "reading ahead":
            session.append("user", LONG_PROMPT)
        else:
            stream = session.stream(LONG_PROMPT if work == "prompt" else "Go on.", **ENDLESS)
        time.sleep(3)
        # A busy machine can only lower it.
        assert (cpu_seconds(process) - before) / (time.monotonic() - started) < 0.3
        wait_until(lambda: time.sleep(0.1) or scheduler(client)["steps"] > steps, seconds=120)
        assert work == "reading ahead" or stream.abort().finish == "aborted"


@pytest.fixture
def paused(start_daemon, smol_model):
    """A client, and its turn whose first step would take minutes: nearly all of it is pauses."""
    daemon = start_daemon(smol_model, cpu_percent=1)
    with daemon.client() as client:
        stream = client.open().stream(LONG_PROMPT)
        wait_until(lambda: await_rest(daemon) or scheduler(client)["state"] == "running", seconds=120)
        yield daemon, client, stream


def test_an_interactive_turn_runs_through_a_pause(paused):
    _, client, _ = paused
    reply = client.open(priority="interactive").chat(
        "Go on.", **ENDLESS | {"max_tokens": 20}, timeout_ms=120_000
    )
    assert reply.usage["completion_tokens"] == 20
    assert scheduler(client)["prompt_tokens"] == reply.usage["prompt_tokens"], (
        "the capped turn has read nothing"
    )


def test_an_abort_ends_a_step_in_its_pause(paused):
    daemon, client, stream = paused
    assert stream.abort().finish == "aborted"
    await_rest(daemon)
    assert (scheduler(client)["interruptions"], scheduler(client)["steps"]) == (1, 0)


def test_pauses_are_no_stall_and_do_not_hold_up_a_stop(paused):
    daemon, client, _ = paused
    time.sleep(6)
    assert (client.status()["health"]["state"], scheduler(client)["steps"]) == ("ok", 0)
    assert daemon.stop() == 0
    assert "stopping before" not in daemon.log()


def test_a_capped_reply_is_the_same_reply(start_daemon, smol_model, daemon):
    def reply(daemon):
        with daemon.client() as client:
            return client.open().chat("Name three rivers of Europe.", max_tokens=12, temperature=0).text

    assert reply(start_daemon(smol_model, cpu_percent=60)) == reply(daemon)


def test_a_sleep_ends_a_step_in_its_pause(paused):
    daemon, client, stream = paused
    with Wire(daemon.socket) as operator:
        operator.call("sleep", hold=True)
        assert scheduler(client)["interruptions"] == 1
        assert stream.abort().finish == "aborted"


def test_capped_turns_that_miss_the_target_degrade_nobody(start_daemon, tiny_model):
    with start_daemon(tiny_model(), cpu_percent=10, first_text_target_ms=1).client() as client:
        for number in range(4):
            client.open().chat(f"{number} {LONG_PROMPT[:200]}", max_tokens=1)
        assert client.status()["latency"]["first_token"]["p50_ms"] > 1
        assert client.status()["level"] == 0

"""Sleeping frees every model and loses nothing."""

import os
import sys
import time

import pytest

from llmuxd.protocol.limits import MIB
from support.daemon import wait_until
from support.tiny_daemon import chat_request, computed
from support.wire import Wire

LONG = "the history goes on and on. " * 20


# The real daemon on slow flash: while the file `slow` exists, each tensor and each KV block takes 0.3 s.
SLOW_FLASH = """
import time
from pathlib import Path
from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.kv.block_files import BlockFiles

def slowed(function):
    def call(*arguments):
        if (slow := Path(__file__).with_name("slow")).exists():
            with slow.open("a") as log:
                log.write(".")
            time.sleep(0.3)
        return function(*arguments)
    return call

callback_type = llama.llama_progress_callback
llama.llama_progress_callback = lambda function: callback_type(slowed(function))
BlockFiles.write = slowed(BlockFiles.write)
"""


@pytest.fixture
def slow_flash(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_FLASH)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}, tmp_path / "slow"


def sleep_state(wire):
    return wire.call("status")["sleep"]


def test_a_follow_up_after_a_sleep_reads_no_history_and_says_the_same(connect):
    _, wire = connect()
    awake, asleep = wire.open(system="Be brief."), wire.open(system="Be brief.", name="kept")
    wire.chat(awake, LONG)
    expected = wire.chat(awake, "next")
    wire.call("session.close", session=awake)
    wire.chat(asleep, LONG)
    wire.call("sleep")
    assert wire.info(asleep)["residence"] == "disk"
    reply = wire.chat(asleep, "next")
    assert reply["text"] == expected["text"] and computed(reply) < 32 < reply["usage"]["prompt_tokens"] // 10
    assert sleep_state(wire) == {"asleep": False, "held": False, "cause": None, "sleeps": 1, "wakes": 1}


def test_only_a_turn_wakes_it(connect):
    _, wire = connect()
    session = wire.open(name="kept")
    wire.chat(session, "hello")
    wire.call("sleep")
    for method in ("hello", "status", "metrics", "diagnostics", "models", "session.list"):
        wire.call(method)
    other = wire.open(system="New rules.")
    wire.call("session.append", session=other, role="user", text="noted")
    assert wire.call("tokenize", text="abc")["tokens"] and len(wire.history(session)) == 2
    wire.call("session.close", session=wire.call("session.fork", session=session)["session"])
    status = wire.call("status")
    assert (
        status["sleep"]["asleep"] and status["kv"]["total_blocks"] == status["memory"]["plan"]["weights"] == 0
    )
    # The tokenizer goes again too.
    wait_until(lambda: wire.call("status")["models"][0]["leased_bytes"] == 0)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
@pytest.mark.parametrize("hold", [False, True])
def test_a_running_turn_is_suspended_and_finishes(connect, tiny_model, architecture, hold):
    _, wire = connect(tiny_model(architecture))
    options = {"grammar": "root ::= [a-z]{4000}", "max_tokens": 5000, "temperature": 0, "stream": 1}
    turn = wire.send("session.chat", session=wire.open(), text="go", **options)
    wire.await_text(1, 10)
    wire.call("sleep", hold=hold)
    status = wire.call("status")
    assert status["sleep"]["asleep"] and (status["scheduler"]["running"], status["scheduler"]["waiting"]) == (
        0,
        1,
    )
    if hold:
        wire.call("wake")
    reply = wire.result(turn)
    assert (reply["finish"], len(reply["text"])) == ("stop", 4000) and wire.streamed(1) == reply["text"]


def test_under_a_hold_turns_wait_time_out_and_can_be_aborted(connect):
    daemon, wire = connect()
    with Wire(daemon.socket) as holder:
        holder.call("sleep", hold=True)
        first, second = wire.open(system="Opened under the hold."), wire.open()
        assert wire.refusal("session.chat", session=first, text="late", timeout_ms=200)["code"] == "timeout"
        aborted, waiting = wire.send_together(chat_request(first, "a"), chat_request(second, "b"))
        wait_until(lambda: wire.call("status")["scheduler"]["waiting"] == 2)
        wire.call("session.abort", session=first)
        assert wire.result(aborted)["finish"] == "aborted"
        assert sleep_state(wire) == {"asleep": True, "held": True, "cause": "asked", "sleeps": 1, "wakes": 0}
    assert wire.result(waiting)["finish"] == "length"


def test_stopping_under_a_hold_answers_every_turn(connect):
    daemon, wire = connect()
    wire.call("sleep", hold=True)
    turn = wire.send("generate", prompt="hello")
    wire.call("status")
    assert daemon.stop() == 0 and wire.error(turn)["code"] == "shutting_down"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_other_users_may_wake_it_but_neither_put_it_to_sleep_nor_end_a_hold(connect):
    daemon, wire = connect()
    daemon.directory.parent.chmod(0o755)
    daemon.socket.chmod(0o666)
    with Wire(daemon.socket, uid=40_001) as other:
        assert other.refusal("sleep")["code"] == "forbidden"
        wire.call("sleep")
        other.call("wake")
        assert not sleep_state(wire)["asleep"]
        wire.call("sleep", hold=True)
        assert other.refusal("wake")["code"] == "forbidden" and sleep_state(wire)["held"]


def test_it_sleeps_when_idle_for_long_enough_whoever_is_watching(connect):
    _, wire = connect(idle_sleep_ms=300)
    session = wire.open()
    for sleeps in (1, 2):
        wait_until(lambda: sleep_state(wire)["cause"] == "idle")
        reply = wire.chat(session, LONG)
        replied = time.monotonic()
        assert sleep_state(wire)["wakes"] == sleeps
    assert reply["usage"]["cached_tokens"] > 400
    wait_until(lambda: sleep_state(wire)["asleep"])
    assert time.monotonic() - replied > 0.25


def test_sleep_does_not_wait_for_a_load(connect, slow_flash):
    env, slow = slow_flash
    _, wire = connect(env=env)
    wire.call("sleep")
    slow.touch()
    turn = wire.send("generate", prompt="hello", max_tokens=4)
    wait_until(slow.read_text)
    wire.call("sleep", hold=True)
    assert wire.call("status")["models"][0]["loads"] == 1 and sleep_state(wire)["wakes"] == 0
    slow.unlink()
    wire.call("wake")
    assert wire.result(turn)["finish"] == "length"


def test_a_turn_does_not_wait_for_an_idle_daemon_to_fall_asleep(connect, slow_flash):
    env, slow = slow_flash
    _, wire = connect(env=env, idle_sleep_ms=1000)
    wire.chat(session := wire.open(), LONG * 2)
    slow.touch()
    wait_until(slow.read_text)
    sleeps = sleep_state(wire)["sleeps"]
    assert computed(wire.chat(session, "next")) < 32 and sleep_state(wire)["sleeps"] == sleeps
    slow.unlink()
    wait_until(lambda: sleep_state(wire)["asleep"])


def test_wake_starts_the_idle_time_again(connect):
    _, wire = connect(idle_sleep_ms=1000)
    wire.call("wake")
    time.sleep(0.6)
    asked = time.monotonic()
    wire.call("wake")
    wait_until(lambda: sleep_state(wire)["asleep"])
    assert time.monotonic() - asked >= 1


def test_requests_that_are_not_turns_do_not_keep_it_awake(connect):
    _, wire = connect(idle_sleep_ms=300)
    session = wire.open()

    def note_a_reading():
        wire.call("session.append", session=session, role="user", text="21")
        return wire.call("tokenize", text="abc") and sleep_state(wire)["cause"] == "idle"

    wait_until(note_a_reading)


def test_the_default_model_asleep_takes_at_most_44_mib(granite_daemon):
    with Wire(granite_daemon.socket) as wire:
        wire.chat(wire.open(name="kept"), "Name a colour.", json_schema={"type": "string"})
        assert wire.call("sleep")["resident_bytes"] <= 44 * MIB

"""With no option set, memory goes back to a neighbour that needs it."""

import shutil
from pathlib import Path

import pytest

from llmuxd.board.kernel_files import read_counters
from llmuxd.daemon.memory.allocator import has_huge_pages
from llmuxd.protocol.limits import MIB
from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe
from support.daemon import wait_until
from support.small_board import SmallBoard
from support.tiny_daemon import computed


@pytest.fixture
def board(tmp_path):
    return SmallBoard(tmp_path)


def model_of(wire):
    return wire.call("status")["models"][0]


def memory_of(daemon):
    return read_counters(Path(f"/proc/{daemon.process.pid}/smaps_rollup"), "Anonymous", "LazyFree")


def pinned_bytes(daemon):
    sizes = memory_of(daemon)
    return sizes["Anonymous"] - sizes["LazyFree"]


def test_idle_weights_are_the_kernels_to_take_and_the_conversation_goes_on(connect, board, smol_model):
    daemon, wire = connect(smol_model, memory="400M", env=board.env)
    session = wire.open()
    question = "What is the capital of France? Answer in one sentence."
    first = wire.chat(session, question)
    wait_until(lambda: model_of(wire)["state"] == "reclaimable")
    # Neither the weights nor the part of a large pool that was never used.
    wait_until(lambda: pinned_bytes(daemon) < 70 * MIB)
    memory = wire.call("status")["memory"]
    assert memory["reclaimable_bytes"] < memory["resident_bytes"] - 20 * MIB
    board.reclaim(daemon)
    if has_huge_pages():
        memory = wire.call("status")["memory"]
        assert memory["resident_bytes"] < 100 * MIB and memory["reclaimable_bytes"] < 20 * MIB
    assert computed(wire.chat(session, "And of Italy?")) < 20
    assert "Paris" in first["text"] and wire.chat(wire.open(), question)["text"] == first["text"]
    assert model_of(wire)["loads"] == 1


def test_it_gives_back_its_pool_then_its_model_and_wakes_only_into_memory_that_is_there(
    connect, board, smol_model
):
    _, wire = connect(smol_model, memory="320M", env=board.env)
    session = wire.open()
    wire.chat(session, "Remember the number 42. " * 10)
    board.leave(110)
    wait_until(lambda: wire.call("status")["sleep"]["cause"] == "memory")
    kinds = [event["kind"] for event in wire.call("diagnostics")["events"]]
    assert [kind for kind in kinds if kind != "health changed"][-3:] == [
        "KV pool given back",
        "model unloaded",
        "slept",
    ]
    assert wire.call("status")["level"] == 0

    refusal = wire.refusal("session.chat", session=session, text="Which?")
    assert refusal["code"] == "out_of_memory" and refusal["asked"] > refusal["free"]
    waiting = wire.send("session.chat", session=session, text="Which?", max_tokens=2)
    wait_until(lambda: model_of(wire)["waiting"])
    board.leave(260)
    assert computed(wire.result(waiting)) < 20
    assert 1024 <= model_of(wire)["pool_tokens"] < model_of(wire)["context"]


def test_a_running_turn_waits_out_the_pressure(connect, board):
    _, wire = connect(env=board.env, context=8192)
    turn = wire.send("generate", prompt="go", grammar="root ::= [a-z]{3000}", max_tokens=3500, stream=1)
    wire.await_text(1)
    wire.call("sleep", hold=True)
    board.leave(30)
    woken = wire.send("wake")
    wait_until(lambda: wire.call("status")["health"]["cause"] == "memory")
    assert wire.error(woken)["code"] == "out_of_memory"
    board.leave(436)
    assert len(wire.result(turn)["text"]) == 3000


def test_it_starts_asleep_when_the_memory_is_not_there(connect, board, smol_model):
    board.leave(120)
    daemon, wire = connect(smol_model, memory="320M", env=board.env)
    status = wire.call("status")
    assert status["sleep"]["cause"] == "memory" and status["memory"]["peak_bytes"] < 80 * MIB
    assert "starting asleep" in daemon.log()
    board.leave(436)
    assert wire.chat(wire.open(), "Hello")["text"]


def test_a_turn_that_outgrows_what_the_board_can_give_fails_and_holds_up_no_other(connect, board, smol_model):
    board.leave(255)
    _, wire = connect(smol_model, memory="400M", env=board.env)
    wire.call("wake")
    prompt = " a" * (model_of(wire)["pool_tokens"] + 1000)
    long = wire.send("generate", prompt=prompt, priority="interactive")
    wait_until(lambda: wire.call("status")["health"]["cause"] == "memory")
    assert wire.call("generate", prompt="Hello", max_tokens=1)["text"] and model_of(wire)["waiting"] == 1
    error = wire.error(long)
    assert error["code"] == "out_of_memory" and "tokens of context" in error["message"]


def test_a_session_opens_while_a_suspended_turn_waits_for_memory(connect, board, smol_model):
    _, wire = connect(smol_model, memory="320M", env=board.env)
    wire.send("generate", prompt="go", grammar="root ::= [a-z]{4000}", max_tokens=2000, stream=1)
    wire.await_text(1)
    board.leave(130)
    wait_until(lambda: wire.call("status")["sleep"]["asleep"])
    assert wire.open(system="Be brief.") and model_of(wire)["waiting"] == 1


def test_an_unused_pool_is_freed_when_the_board_fills_up_later(connect, board, smol_model):
    board.leave(3000)
    daemon, wire = connect(smol_model, memory="400M", env=board.env)
    wait_until(lambda: model_of(wire)["state"] == "reclaimable")
    board.leave(436)
    wait_until(lambda: pinned_bytes(daemon) < 70 * MIB)


def test_a_freed_part_of_a_pool_is_not_counted_twice(connect, board, smol_model, tmp_path):
    for name in ("first", "second"):
        shutil.copy(smol_model, tmp_path / f"{name}.gguf")
    board.leave(700)
    daemon, wire = connect(tmp_path / "first.gguf", model_dir=tmp_path, memory="600M", env=board.env)
    wire.call("wake", model="second")
    wire.call("sleep")
    wire.call("wake")
    wait_until(lambda: pinned_bytes(daemon) < 70 * MIB)
    pool_tokens = model_of(wire)["pool_tokens"]
    board.leave(memory_of(daemon)["Anonymous"] // MIB + 250)  # for the second model, or for the first's pool
    wire.call("generate", model="second", prompt="Hello", max_tokens=1)
    assert model_of(wire)["pool_tokens"] < pool_tokens


def test_a_resting_model_serves_although_its_whole_pool_would_not_fit(connect, board, smol_model):
    daemon, wire = connect(smol_model, memory="400M", env=board.env)
    wire.call("generate", prompt="Hello", max_tokens=1)
    wait_until(lambda: pinned_bytes(daemon) < 70 * MIB)
    board.leave(memory_of(daemon)["Anonymous"] // MIB + 25)
    assert wire.call("generate", prompt="Hello", max_tokens=1)["text"]


@pytest.fixture
def small_and_large(connect, board, smol_model, tmp_path):
    """A sleeping daemon that knows both."""
    (tmp_path / "first.gguf").symlink_to(pull_recipe(RECIPES["smollm2-q4"]))
    (tmp_path / "second.gguf").symlink_to(smol_model)
    board.leave(700)
    _, wire = connect(tmp_path / "first.gguf", model_dir=tmp_path, memory="400M", env=board.env)
    wire.call("wake", model="second")
    wire.call("sleep")
    return wire


def test_a_model_makes_no_way_for_one_that_cannot_fit_and_makes_way_for_one_that_can(small_and_large, board):
    wire = small_and_large
    board.leave(260)
    wire.call("wake")
    board.leave(215)
    loads = model_of(wire)["loads"]
    assert wire.error(wire.send("generate", model="second", prompt="Hello"))["code"] == "out_of_memory"
    assert wire.call("generate", prompt="Hello", max_tokens=1)["text"]
    assert model_of(wire)["loads"] == loads
    board.leave(270)
    assert wire.call("generate", model="second", prompt="Hello", max_tokens=1)["text"]


def test_a_model_does_not_keep_making_way_for_one_that_does_not_fit(small_and_large, board):
    wire = small_and_large
    board.leave(230)
    turn = wire.send("generate", prompt="go", grammar="root ::= [a-z]{4000}", max_tokens=200, stream=1)
    wire.await_text(1)
    loads = model_of(wire)["loads"]
    urgent = wire.send("generate", model="second", prompt="Hello", priority="interactive", timeout_ms=30_000)
    assert wire.error(urgent)["code"] == "out_of_memory"
    assert wire.result(turn)["finish"] == "length" and model_of(wire)["loads"] <= loads + 1


def test_health_recovers_while_asleep_once_nothing_waits_for_memory(connect, board, smol_model):
    _, wire = connect(smol_model, memory="320M", env=board.env)
    wire.call("generate", prompt="Hello", max_tokens=1)
    board.leave(100)
    wait_until(lambda: model_of(wire)["pool_tokens"] == 0)
    turn = wire.send("generate", prompt="Hello", max_tokens=1)
    board.leave(60)
    assert wire.error(turn)["code"] == "out_of_memory"
    board.leave(2000)
    wait_until(lambda: wire.call("status")["health"]["cause"] != "memory")

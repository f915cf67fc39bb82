"""Several models, by name, in one budget."""

import os
import struct
import sys
from pathlib import Path

import gguf
import pytest

from llmuxd.protocol.limits import MIB
from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe
from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.tiny_daemon import chat_request, computed, restart, start_unending
from support.wire import Wire

LONG = "the history goes on and on. " * 10


@pytest.fixture
def store(tmp_path):
    write_tiny_model(tmp_path / "first.gguf", "llama", context=32_768)
    write_tiny_model(tmp_path / "second.gguf", "llama", seed=1, context=2048)
    return tmp_path


@pytest.fixture
def served(connect, store):
    return connect(store / "first.gguf", model_dir=store, context=32_768)


def models_of(wire):
    return {model["name"]: model for model in wire.call("status")["models"]}


def problems_of(wire):
    return {model["name"]: model["problem"] for model in wire.call("models")["models"] if model["problem"]}


def say(wire, **options):
    return wire.call("generate", prompt="hello", max_tokens=12, temperature=0, **options)["text"]


def write_header(path, **keys):
    writer = gguf.GGUFWriter(path, "bert")
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def test_every_file_is_served_under_its_stem_without_a_restart(served, store):
    _, wire = served
    (store / "owner/repo").mkdir(parents=True)
    (store / ".unfinished").mkdir()
    write_tiny_model(store / "owner/repo/Later.GGUF", "llama", seed=2)
    write_tiny_model(store / ".unfinished/hidden.gguf", "llama")
    (store / "nickname.gguf").symlink_to("second.gguf")
    write_header(store / "encoder.gguf", pooling_type=gguf.PoolingType.MEAN)
    write_header(store / "tuned.gguf", type="adapter")
    assert say(wire) == say(wire, model="first") != say(wire, model="second") == say(wire, model="nickname")
    listed = {model["name"]: (model["kind"], model["loaded"]) for model in wire.call("models")["models"]}
    assert listed == {
        "first": ("chat", True),
        "second": ("chat", True),
        "Later": ("chat", False),
        "encoder": ("embedding", False),
        "tuned": ("adapter", False),
    }
    assert say(wire, model="later")
    assert "not a chat model" in wire.refusal("session.open", model="encoder")["message"]


@pytest.mark.parametrize("name", ["third", "../first", "first.gguf", "/etc/passwd"])
def test_an_unknown_name_lists_the_known_ones(served, name):
    _, wire = served
    for method, params in {
        "session.open": {},
        "generate": {"prompt": "a"},
        "tokenize": {"text": "a"},
        "wake": {},
    }.items():
        refusal = wire.refusal(method, model=name, **params)
        assert (refusal["code"], refusal["known"]) == ("not_found", ["first", "second"])


def test_each_model_has_its_own_window(served):
    _, wire = served
    assert wire.refusal("session.open", model="second", window=4096)["limit"] == 2048
    assert wire.info(wire.open(model="second"))["window"] == 2048
    assert wire.refusal("generate", model="second", prompt="a " * 3000)["code"] == "context_overflow"


def damage_a_setting(data):
    """The engine asserts on this rather than report it."""
    key = b"llama.block_count"
    at = data.index(key) + len(key) + 4
    return data[:at] + struct.pack("<I", 100_000) + data[at + 4 :]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:1000], lambda data: data[:-1000], damage_a_setting]
)
def test_a_damaged_model_fails_its_own_request_and_harms_no_other(served, store, damage):
    _, wire = served
    (store / "bad.gguf").write_bytes(damage((store / "second.gguf").read_bytes()))
    start_unending(wire, session := wire.open())
    refusal = wire.refusal("generate", model="bad", prompt="a")
    assert refusal["code"] == "invalid_request" and "bad" in refusal["message"]
    assert str(store) not in refusal["message"]
    assert problems_of(wire) == {"bad": refusal["message"]}
    assert wire.call("session.abort", session=session)["aborted"] == 1
    write_tiny_model(store / "bad.gguf", "llama")
    assert problems_of(wire) == {} and say(wire, model="bad")


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("junk")], ids=["gone", "junk"])
def test_wake_ends_a_hold_although_the_model_cannot_be_loaded(served, store, spoil):
    _, wire = served
    wire.call("sleep")
    spoil(store / "first.gguf")
    (store / "bad.gguf").write_text("junk")
    for model in ({}, {"model": "bad"}) * 2:  # a refusal is remembered
        wire.call("sleep", hold=True)
        assert wire.refusal("wake", model="misspelt") and wire.call("status")["sleep"]["held"]
        assert model.get("model", "first") in wire.refusal("wake", **model)["message"]
        assert say(wire, model="second")


def test_a_missing_shard_is_a_problem_and_a_misdirected_turn_is_not(served, store):
    _, wire = served
    write_tiny_model(store / "split-00001-of-00002.gguf", "llama")
    write_header(store / "encoder.gguf", causal_attention=False)
    assert "not a chat model" in wire.refusal("generate", model="encoder", prompt="a")["message"]
    assert list(problems_of(wire)) == ["split-00001-of-00002"]


def test_a_model_that_cannot_fit_is_refused_with_the_sum(connect, store, smol_model):
    (store / "large.gguf").symlink_to(smol_model)
    for memory in ("150M", "225M"):
        _, wire = connect(store / "first.gguf", model_dir=store, memory=memory)
        wire.chat(session := wire.open(), LONG)
        refusal = wire.refusal("session.open", model="large")
        assert (
            refusal["code"] == "out_of_memory" and f"does not fit in {memory[:-1]} MiB" in refusal["message"]
        )
        assert computed(wire.chat(session, "next")) < 32


def test_a_named_session_keeps_its_model_and_its_kv_across_a_restart_and_can_move(served):
    daemon, wire = served
    wire.chat(session := wire.open(name="kept", model="second"), LONG)
    assert daemon.stop() == 0
    wire = restart(daemon)
    assert wire.open(name="kept") == session and wire.info(session)["model"] == "second"
    assert computed(wire.chat(session, "next")) < 32
    said = wire.history(session)
    wire.open(name="kept", model="first")
    assert wire.chat(session, "again")["usage"]["prompt_tokens"] > len(LONG) // 2
    assert wire.info(session)["model"] == "first" and wire.history(session)[:4] == said


def test_a_session_whose_model_is_gone_can_be_read_and_moved(served, store):
    daemon, wire = served
    wire.chat(session := wire.open(name="kept", model="second"), "hello")
    (store / "second.gguf").unlink()
    assert wire.chat(session, "still loaded")
    assert daemon.stop() == 0
    wire = restart(daemon)
    assert wire.refusal("session.chat", session=session, text="a")["code"] == "not_found"
    assert len(wire.history(session)) == 4 and len(list((daemon.state_dir / "kv").iterdir())) == 1
    assert wire.chat(wire.open(name="kept", model="first"), "moved")


def test_a_replaced_file_is_served_from_the_next_request(served, store):
    _, wire = served
    wire.chat(session := wire.open(), LONG)
    second = say(wire, model="second")
    write_tiny_model(store / "draft", "llama", seed=1, context=2048)
    (store / "draft").replace(store / "first.gguf")
    assert say(wire) == second and wire.call("hello")["context"] == 2048
    assert wire.chat(session, "next") and len(wire.history(session)) == 4


def test_models_that_are_both_loaded_share_the_engine(served):
    _, wire = served
    start_unending(wire, first := wire.open())
    for priority in ("interactive", "normal", "background"):
        assert say(wire, model="second", priority=priority)
    assert wire.call("session.abort", session=first)["aborted"] == 1
    assert [model["loads"] for model in models_of(wire).values()] == [1, 1]


@pytest.fixture
def smol_pair(connect, tmp_path):
    for name in ("smollm2", "smollm2-q4"):
        (tmp_path / f"{name}.gguf").symlink_to(pull_recipe(RECIPES[name]))
    return lambda memory: connect(tmp_path / "smollm2.gguf", model_dir=tmp_path, memory=memory)


@pytest.mark.parametrize(("mib", "loads"), [(280, [3, 3]), (480, [1, 1])], ids=["swapped", "together"])
def test_sessions_on_two_models_take_turns_within_the_budget_and_read_no_history(smol_pair, mib, loads):
    _, wire = smol_pair(f"{mib}M")
    sessions = []
    for name in ("smollm2", "smollm2-q4"):
        sessions.append(wire.open(model=name))
        wire.chat(sessions[-1], LONG, max_tokens=2)
    assert all(computed(wire.chat(session, "Go on.", max_tokens=2)) < 20 for session in sessions * 2)
    assert [model["loads"] for model in models_of(wire).values()] == loads
    assert wire.call("status")["memory"]["peak_bytes"] <= mib * MIB


def test_the_end_of_a_hold_loads_each_model_once(smol_pair):
    _, wire = smol_pair("280M")
    sessions = [wire.open(model=name) for name in ("smollm2-q4", "smollm2")]
    wire.call("sleep", hold=True)
    before = sum(model["loads"] for model in models_of(wire).values())
    turns = [wire.send_together(chat_request(session, "Hello"))[0] for session in sessions]
    wait_until(lambda: wire.call("status")["scheduler"]["waiting"] == 2)
    wire.call("wake")
    assert all(wire.result(turn)["text"] for turn in turns)
    assert sum(model["loads"] for model in models_of(wire).values()) == before + 2


def test_waiting_turns_are_served_model_by_model_and_interactive_ones_first(smol_pair):
    daemon, wire = smol_pair("280M")
    sessions = [wire.open(model=name) for name in ("smollm2", "smollm2-q4") * 4]
    wire.call("wake")
    before = sum(model["loads"] for model in models_of(wire).values())
    for turn in wire.send_together(*(chat_request(session, "Hello") for session in sessions)):
        wire.result(turn)
    assert sum(model["loads"] for model in models_of(wire).values()) == before + 1

    endless = {"grammar": "root ::= [a-z ]{5000}", "max_tokens": 600, "stream": 1}
    slow = wire.send("session.chat", session=sessions[1], text="Write.", **endless)
    wire.await_text(1)
    with Wire(daemon.socket) as urgent:
        assert urgent.chat(sessions[0], "Quick!", priority="interactive", max_tokens=2)
        wait_until(lambda: models_of(urgent)["smollm2-q4"]["running"])
        urgent.call("session.abort", session=sessions[1])
    assert wire.result(slow)["finish"] == "aborted"


def test_a_pool_that_was_shrunk_for_a_neighbour_grows_again_for_a_long_turn(connect, store):
    _, wire = connect(store / "first.gguf", model_dir=store, memory="97M")
    window = wire.call("hello")["context"]
    say(wire, model="second"), say(wire)
    length = models_of(wire)["first"]["pool_tokens"] + 100
    assert length < window
    reply = wire.call("generate", prompt="z" * (length - 300), max_tokens=300, temperature=0)
    assert reply["usage"]["completion_tokens"] == 300 and models_of(wire)["first"]["pool_tokens"] >= length


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def test_a_link_is_followed_to_where_it_points_now(served, store):
    _, wire = served
    for name in ("first", "second", "first"):
        point(store / "current.gguf", f"{name}.gguf")
        assert say(wire, model="current") == say(wire, model=name)


def test_the_default_can_be_rolled_back(connect, store):
    point(link := store / "current.gguf", "first.gguf")
    _, wire = connect(link)
    seen = []
    for name in ("first", "second", "first"):
        point(link, f"{name}.gguf")
        seen.append((say(wire), wire.call("hello")["context"]))
    assert seen[0] == seen[2] and seen[0][1] > seen[1][1] == 2048


def test_a_default_that_was_replaced_and_then_deleted_serves_until_it_is_unloaded(served, store):
    _, wire = served
    write_tiny_model(store / "draft", "llama", seed=1)
    (store / "draft").replace(store / "first.gguf")
    said = say(wire)
    (store / "first.gguf").unlink()
    assert say(wire) == said
    wire.call("sleep")
    refusal = wire.refusal("generate", prompt="a")
    assert (refusal["code"], refusal["known"]) == ("not_found", ["second"]) and "first" in refusal["message"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda path: path.chmod(0o600), None),
        (lambda path: path.touch(), None),
        (lambda path: write_tiny_model(path, "llama", seed=2, context=32_768), "busy"),
        (lambda path: path.unlink(), "not_found"),
    ],
    ids=["chmod", "touch", "overwritten", "removed"],
)
def test_a_suspended_turn_goes_on_only_with_the_same_weights(served, store, change, code):
    _, wire = served
    endless = {"grammar": "root ::= [a-z]{4000}", "max_tokens": 5000, "stream": 1}
    turn = wire.send("session.chat", session=wire.open(), text="Write.", **endless)
    wire.await_text(1)
    wire.call("sleep", hold=True)
    change(store / "first.gguf")
    wire.call("wake", model="second")
    error, reply = wire.response(turn)
    assert error[0] == code if code else len(reply["text"]) == 4000


def test_a_half_copied_file_costs_the_loaded_model_nothing(connect, store, smol_model):
    (store / "large.gguf").symlink_to(smol_model)
    _, wire = connect(store / "large.gguf", model_dir=store, memory="240M")
    said, before = say(wire), models_of(wire)["large"]["pool_tokens"]
    with smol_model.open("rb") as whole:
        (store / "draft").write_bytes(whole.read(20 * MIB))
    (store / "draft").replace(store / "large.gguf")
    assert say(wire) == said and models_of(wire)["large"]["pool_tokens"] == before
    kinds = [event["kind"] for event in wire.call("diagnostics")["events"]]
    assert "model refused" in kinds and not {"model unloaded", "model loaded"} & set(kinds)


# File modes do not stop root.
FORBID_SECOND = """
import sys

def forbid(event, arguments):
    if event == "open" and str(arguments[0]).endswith("second.gguf"):
        raise PermissionError(13, "Permission denied")

sys.addaudithook(forbid)
"""


def test_an_unreadable_file_is_not_called_damaged(connect, store, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FORBID_SECOND)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    _, wire = connect(store / "first.gguf", model_dir=store, env=env)
    error = wire.error(wire.send("generate", model="second", prompt="Hello"))
    assert error["message"] == "cannot read the model second: Permission denied"

"""LoRA adapters: each with its own KV, several on one model, within the budget."""

import math
import struct

import pytest

from llmuxd.protocol.limits import MIB
from llmuxd.tools.soak.tiny_models import write_tiny_adapter, write_tiny_model
from support.tiny_daemon import chat_request, computed, restart, start_unending

ADAPTERS = (None, "red", "blue")
LONG = "the history goes on and on. " * 10


@pytest.fixture
def store(tmp_path):
    write_tiny_model(tmp_path / "base.gguf", "llama")
    write_tiny_adapter(tmp_path / "red.gguf", seed=1, metadata={"general.base_model.0.name": "Tiny Llama"})
    write_tiny_adapter(tmp_path / "blue.gguf", seed=2)
    return tmp_path


@pytest.fixture
def served(connect, store):
    return connect(store / "base.gguf", model_dir=store)


def say(wire, adapter, tokens=12):
    options = {"adapter": adapter, "max_tokens": tokens, "temperature": 0}
    return wire.call("generate", prompt=LONG, **options)


def loaded(wire):
    return {model["name"] for model in wire.call("models")["models"] if model["loaded"]}


def test_each_adapter_has_its_own_answer_and_its_own_kv(served):
    _, wire = served
    first = [say(wire, adapter) for adapter in ADAPTERS]
    assert len({reply["text"] for reply in first}) == 3
    assert [reply["usage"]["cached_tokens"] for reply in first] == [0, 0, 0]
    assert [say(wire, adapter)["text"] for adapter in ADAPTERS] == [reply["text"] for reply in first]
    assert loaded(wire) == {"base", "red", "blue"}
    assert wire.call("status")["models"][0]["loads"] == 1


def test_an_adapter_answers_greedily_as_it_was_measured(served):
    _, wire = served
    assert (
        wire.call("generate", prompt=LONG, adapter="red", max_tokens=40)["text"]
        == say(wire, "red", 40)["text"]
    )


def test_an_adapter_for_commands_answers_each_as_if_it_were_the_first(served, store):
    _, wire = served
    write_tiny_adapter(store / "commands.gguf", metadata={"llmuxd.adapter.system": "Obey."})
    session, commands = wire.open(adapter="commands"), [f"command {number}" for number in range(8)]
    replies = [wire.chat(session, command) for command in commands]
    alone = wire.chat(wire.open(adapter="commands"), commands[-1])
    assert replies[-1]["text"] == alone["text"]
    assert {reply["usage"]["prompt_tokens"] for reply in replies} == {alone["usage"]["prompt_tokens"]}
    assert [text for role, text in wire.history(session) if role == "user"] == commands


def test_turns_at_once_answer_as_they_do_alone(served):
    _, wire = served
    alone = [wire.chat(wire.open(adapter=name), "go", max_tokens=60)["text"] for name in ADAPTERS]
    requests = [chat_request(wire.open(adapter=name), "go", max_tokens=60) for name in ADAPTERS]
    assert [wire.result(turn)["text"] for turn in wire.send_together(*requests)] == alone


def test_a_turn_that_never_ends_does_not_shut_out_another_adapter(served):
    _, wire = served
    start_unending(wire, endless := wire.open(adapter="red"))
    assert say(wire, "blue", 100)["finish"] == say(wire, None, 100)["finish"] == "length"
    assert wire.call("session.abort", session=endless)["aborted"] == 1


def test_a_session_reads_no_history_after_a_sleep_or_a_restart(served):
    daemon, wire = served
    session = wire.open(name="kept", adapter="red")
    wire.chat(session, LONG)
    wire.call("sleep")
    assert loaded(wire) == set() and computed(wire.chat(session, "more")) < 40
    wire = restart(daemon)
    assert computed(wire.chat(wire.open(name="kept"), "more")) < 100 and "red" in loaded(wire)


def test_a_replaced_adapter_is_used_from_the_next_turn_without_the_old_ones_kv(served, store):
    _, wire = served
    blue = say(wire, "blue")
    assert say(wire, "red")["text"] != blue["text"]
    write_tiny_adapter(store / "draft", seed=3)
    (store / "draft").replace(store / "blue.gguf")
    changed = say(wire, "blue")
    assert changed["text"] != blue["text"] and changed["usage"]["cached_tokens"] == 0


def with_integer_alpha(path):
    write_tiny_adapter(path)
    key = b"adapter.lora.alpha"
    path.write_bytes(path.read_bytes().replace(key + struct.pack("<I", 6), key + struct.pack("<I", 4)))


def cut_to(size):
    def write(path):
        write_tiny_adapter(path)
        path.write_bytes(path.read_bytes()[:size])

    return write


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (
            lambda path: write_tiny_adapter(path, metadata={"general.base_model.0.name": "tiny-llama-2"}),
            "made for tiny-llama-2, and not for base",
        ),
        (lambda path: write_tiny_adapter(path, width=32), "does not suit the model base"),
        (lambda path: write_tiny_adapter(path, metadata={"llmuxd.adapter.tools": "{"}), "JSON list"),
        (lambda path: write_tiny_model(path, "llama"), "not a plain LoRA adapter"),
        (with_integer_alpha, "float"),
        (cut_to(100), "damaged"),
        (cut_to(-10), "corrupted or incomplete"),
    ],
    ids=["name", "shape", "tools", "model", "alpha", "header", "tail"],
)
def test_a_bad_adapter_fails_its_own_turn_by_name_and_harms_no_other(served, store, write, cause):
    _, wire = served
    write(store / "bad.gguf")
    start_unending(wire, other := wire.open(adapter="red"))
    for _ in range(2):
        refusal = wire.refusal("generate", prompt="a", adapter="bad")
        assert refusal["code"] == "invalid_request" and "bad" in refusal["message"]
        assert cause in refusal["message"]
    assert wire.call("session.abort", session=other)["aborted"] == 1


@pytest.mark.parametrize("gain", [1e3, math.nan])
def test_a_diverged_adapter_is_refused_and_spoils_no_other_turn(served, store, gain):
    _, wire = served
    expected = say(wire, None)["text"]
    wire.call("sleep")
    write_tiny_adapter(store / "wild.gguf", gain=gain)
    for _ in range(2):
        assert (
            "wild gives values that are not"
            in wire.refusal("generate", prompt=LONG, adapter="wild")["message"]
        )
        assert say(wire, None)["text"] == expected
    assert wire.call("status")["kv"]["allocation_failures"] == 1


def test_a_named_session_whose_adapter_is_gone_can_go_on_without(served, store):
    _, wire = served
    wire.chat(session := wire.open(name="kept", adapter="red"), "hello")
    (store / "red.gguf").unlink()
    assert wire.refusal("session.open", name="kept")["code"] == "not_found"
    assert wire.open(name="kept", adapter="") == session and wire.info(session)["adapter"] is None
    assert wire.chat(session, "more")["text"] and len(wire.history(session)) == 4


def test_an_unknown_adapter_lists_the_known_ones_and_an_adapter_is_no_model(served):
    _, wire = served
    refusal = wire.refusal("generate", prompt="a", adapter="green")
    assert (refusal["code"], sorted(refusal["known"])) == ("not_found", ["blue", "red"])
    assert "not a chat model, but an adapter" in wire.refusal("generate", prompt="a", model="red")["message"]


def test_adapters_that_do_not_fit_together_take_turns_within_the_budget(connect, store):
    for seed, name in enumerate(("red", "blue", "green")):
        write_tiny_adapter(store / f"{name}.gguf", seed=seed, rank=6000)  # 13 MiB
    write_tiny_adapter(store / "huge.gguf", rank=16_000)
    _, wire = connect(store / "base.gguf", model_dir=store, memory="96M", buffer_bytes="7M")
    start_unending(wire, first := wire.open(adapter="red"))
    start_unending(wire, second := wire.open(adapter="green"), stream=2)
    assert say(wire, "blue")["finish"] == "length"
    assert [wire.call("session.abort", session=each)["aborted"] for each in (first, second)] == [1, 1]
    assert len(loaded(wire) & {"red", "blue", "green"}) <= 1
    assert wire.refusal("generate", prompt="a", adapter="huge")["code"] == "out_of_memory"
    assert wire.call("status")["memory"]["peak_bytes"] <= 96 * MIB


def test_a_sessions_window_is_what_fits_beside_its_adapter(connect, store):
    write_tiny_adapter(store / "red.gguf", rank=2000)
    _, wire = connect(store / "base.gguf", model_dir=store, memory="95M")
    session = wire.open(adapter="red")
    window = wire.info(session)["window"]
    assert window < wire.call("hello")["context"]
    reply = wire.chat(session, "z" * (window - 200), max_tokens=100)
    assert reply["usage"]["completion_tokens"] == 100

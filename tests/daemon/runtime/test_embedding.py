"""Embedding models share the scheduler, the budget and sleep with the chat models."""

import math

import pytest

from llmuxd.protocol.limits import MIB
from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe
from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.tiny_daemon import start_unending
from support.wire import Wire

PAGE = "the camera watches the garden gate all night. " * 25


@pytest.fixture
def store(tmp_path):
    write_tiny_model(tmp_path / "chat.gguf", "llama")
    (tmp_path / "encoder.gguf").symlink_to(pull_recipe(RECIPES["minilm"]))
    return tmp_path


def embed(wire, *texts, **options):
    return wire.call("embed", texts=texts, **options)["vectors"]


def test_alone_it_fits_96_mib_and_says_that_it_cannot_chat(connect, store):
    _, wire = connect(store / "encoder.gguf", model_dir=store, memory="96M")
    assert wire.call("hello")["context"] == 256
    assert len(embed(wire, *[PAGE] * 3, *["a"] * 200, encoding="float32")) == 203
    assert wire.refusal("embed", texts=["a"] * 256)["code"] == "too_large"  # no retry could help
    assert wire.call("tokenize", text="hello [SEP]")["tokens"] == [101, 7592, 1031, 19802, 1033, 102]
    for method, params in (("session.open", {}), ("generate", {"prompt": "a"})):
        assert "encoder is not a chat model" in wire.refusal(method, **params)["message"]
    assert "chat is not an embedding model" in wire.refusal("embed", texts=["a"], model="chat")["message"]
    status = wire.call("status")
    assert status["memory"]["peak_bytes"] <= 96 * MIB and status["kv"]["total_blocks"] == 0
    assert status["health"]["state"] == "ok" and wire.call("metrics")["text"]


def test_a_vector_does_not_depend_on_its_neighbours_or_on_a_sleep(connect, store):
    _, wire = connect(store / "chat.gguf", model_dir=store)
    texts = ["", "a", "open the gate", PAGE, "温度"] * 2 + ["b"] * 40
    alone = [embed(wire, text)[0] for text in texts]
    wire.call("sleep")
    requests = wire.send_together(*(("embed", {"texts": [text]}) for text in texts))
    for others in ([wire.result(each)["vectors"][0] for each in requests], embed(wire, *texts)):
        assert min(map(math.sumprod, alone, others, strict=True)) > 0.999


def test_the_only_embedding_model_needs_no_name(connect, store):
    _, wire = connect(store / "chat.gguf", model_dir=store)
    (store / "encoder.gguf").rename(store / "hidden")
    assert "pull minilm" in wire.refusal("embed", texts=["a"])["message"]
    for name in ("one", "two"):
        (store / f"{name}.gguf").write_bytes((store / "hidden").read_bytes())
    assert sorted(wire.refusal("embed", texts=["a"])["known"]) == ["one", "two"]


def test_urgent_work_overtakes_a_long_batch_which_ends_at_its_deadline(connect, store):
    daemon, wire = connect(store / "chat.gguf", model_dir=store, threads=1)
    embed(wire, "a")
    batch = wire.send("embed", texts=[PAGE] * 256, priority="background", timeout_ms=4000)
    with Wire(daemon.socket) as urgent:
        wait_until(lambda: urgent.call("status")["scheduler"]["running"])
        assert embed(urgent, "quick", priority="interactive")
        assert urgent.chat(urgent.open(), "quick", priority="interactive")["text"]
        assert urgent.call("status")["scheduler"]["turns"].get("timeout", 0) == 0
    assert wire.error(batch)["code"] == "timeout"


def test_it_embeds_beside_a_reply_that_never_ends_and_through_a_sleep(connect, store):
    _, wire = connect(store / "chat.gguf", model_dir=store)
    start_unending(wire, wire.open())
    batch = wire.send("embed", texts=[PAGE] * 4)
    wire.call("sleep")
    wire.call("wake")
    first, *others = wire.result(batch)["vectors"]
    assert others == [first] * 3

"""ask, chat and eval with --adapter, and with replies that call tools."""

import json

import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_adapter, write_tiny_model
from support.ctl import ctl
from support.turns import asked

RING = {"name": "ring_bell", "description": "Rings the door bell"}


@pytest.fixture
def tuned(start_daemon, tmp_path):
    write_tiny_model(tmp_path / "main.gguf", "llama")
    recorded = {"general.base_model.0.name": "tiny-llama", "llmuxd.adapter.system": "Label."}
    write_tiny_adapter(tmp_path / "words.gguf", metadata=recorded)
    write_tiny_adapter(
        tmp_path / "bell.gguf", metadata=recorded | {"llmuxd.adapter.tools": json.dumps([RING])}
    )
    return start_daemon(tmp_path / "main.gguf", model_dir=tmp_path)


def test_ask_chat_and_eval_get_the_adapters_likeliest_reply(tuned, tmp_path):
    with tuned.client() as client:
        base, adapted = (
            client.generate(asked("hi"), adapter=name, temperature=0, max_tokens=6).text
            for name in (None, "words")
        )
    words = ("--adapter", "words", "--max-tokens", 6, "--json")
    for command in "ask", "chat":
        assert json.loads(ctl(tuned.socket, command, *words, stdin="hi").stdout)["text"] == adapted != base
    (tmp_path / "cases.csv").write_text("text,answer\nhi,a\nhi,b\n")
    report = json.loads(ctl(tuned.socket, "eval", tmp_path / "cases.csv", *words).stdout)
    assert report["method"] == "the model main, with the adapter words"
    assert len(report["wrong"]) == 2


def test_eval_expects_calls_of_an_adapter_that_has_tools(tuned, tmp_path):
    (tmp_path / "cases.csv").write_text("text,answer\nring,ring_bell\nthanks,\n")
    ran = ctl(tuned.socket, "eval", tmp_path / "cases.csv", "--adapter", "bell", "--max-tokens", 6, "--json")
    report = json.loads(ran.stdout)
    # Random weights never open a call.
    assert report["none_of_these"] == {"cases": 1, "left_alone": 1}
    assert report["wrong"][0]["expected"] == {"name": "ring_bell", "arguments": {}}


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_a_call_is_printed_as_a_line_of_json(granite_daemon, command):
    with granite_daemon.client() as client:
        client.open(name=command, tools=[RING])
    ran = ctl(granite_daemon.socket, command, "--session", command, stdin="Ring the door bell.")
    assert json.loads(ran.stdout) == {"name": "ring_bell", "arguments": {}}

"""Sessions and turns under a LoRA adapter, and what they leave to it."""

import json

import pytest

from llmuxd.daemon.decoding.structured.tool_calls import call_text
from llmuxd.tools.soak.tiny_models import write_tiny_adapter, write_tiny_model
from support.daemon import wait_until
from support.tiny_daemon import computed, restart
from support.turns import SHORT, asked

# As SmolLM2's, it has no place for tools or calls.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RING = {
    "name": "ring",
    "description": "Rings the bell.",
    "parameters": {"type": "object", "properties": {"loud": {"type": "boolean"}}, "required": ["loud"]},
}
WAVE = {"name": "wave", "description": "Waves."}
CALLING = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90}


@pytest.fixture
def tune(tmp_path):
    def write(name, seed=1, base="tiny-llama", **recorded):
        metadata = {f"llmuxd.adapter.{key}": value for key, value in recorded.items()}
        write_tiny_adapter(tmp_path / "new", seed, metadata=metadata | {"general.base_model.0.name": base})
        (tmp_path / "new").replace(tmp_path / f"{name}.gguf")

    return write


@pytest.fixture
def served(connect, tmp_path, tune):
    write_tiny_model(tmp_path / "main.gguf", "llama")
    write_tiny_model(tmp_path / "plain.gguf", "llama", chat_template=PLAIN)
    tune("bare")
    tune("bell", seed=2, model="plain", system="bell", tools=json.dumps([RING, WAVE]))
    return connect(tmp_path / "main.gguf", model_dir=tmp_path)


def reading(reply):
    return reply["text"], reply["usage"]["prompt_tokens"]


def test_every_kind_of_turn_runs_under_the_adapter_with_kv_of_its_own(served):
    _, wire = served
    system = "rules " * 30
    base, adapted = wire.open(system=system), wire.open(system=system, adapter="BARE")
    assert (wire.info(base)["adapter"], wire.info(adapted)["adapter"]) == (None, "bare")
    fork = wire.call("session.fork", session=adapted)["session"]
    plain, tuned = (wire.chat(session, "hi")["text"] for session in (base, adapted))
    assert plain != tuned == wire.chat(fork, "hi")["text"]
    messages = [{"role": "system", "text": system}, *asked("hi")]
    assert wire.call("generate", messages=messages, adapter="bare", **SHORT)["text"] == tuned
    assert wire.call("generate", messages=messages, **SHORT)["text"] == plain

    def shares(session):
        wire.call("session.reset", session=session)
        return wire.call("session.choose", session=session, text="hi", options=["a", "b"])["probabilities"]

    assert shares(base) != pytest.approx(shares(adapted), rel=0.05)
    assert shares(fork) == pytest.approx(shares(adapted), rel=0.05)

    before = wire.call("status")["scheduler"]["prompt_tokens"]
    wire.call("session.append", session=adapted, role="user", text="2" * 300)
    wait_until(lambda: wire.call("status")["scheduler"]["prompt_tokens"] >= before + 300)
    assert computed(wire.chat(adapted, "hi")) < 30


def test_the_model_and_the_prompt_are_the_adapters_unless_they_are_given(served, tune):
    _, wire = served
    session = wire.open(adapter="bell")
    assert (wire.info(session)["model"], wire.history(session)) == ("plain", [("system", "bell")])
    assert wire.info(wire.open(adapter="bell", model="main"))["model"] == "main"
    assert wire.history(wire.open(adapter="bell", system="mine")) == [("system", "mine")]
    assert wire.history(wire.open(adapter="bell", system="")) == []
    tune("orphan", model="gone")
    assert wire.info(wire.open(adapter="orphan"))["model"] == "main"
    whole = wire.call("generate", messages=asked("hi"), adapter="bell", **SHORT)
    assert reading(wire.chat(session, "hi")) == reading(whole)


@pytest.mark.parametrize("model", ["plain", "main"])
def test_tuned_tools_constrain_replies_and_take_no_room(served, model):
    _, wire = served
    opened = wire.call("session.open", adapter="bell", model=model)
    assert opened["tool_tokens"] == 0
    session = opened["session"]
    words = wire.chat(session, "hi")
    prompt = "<|im_start|>system\nbell<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    raw = wire.call("generate", prompt=prompt, adapter="bell", model=model, **SHORT)
    assert words["usage"]["prompt_tokens"] == raw["usage"]["prompt_tokens"]
    assert words["text"] and words["confidence"] is not None
    calling = wire.chat(session, "ring", **CALLING | {"tool_choice": {"name": "ring"}})
    [call] = calling["tool_calls"]
    assert call["arguments"] in ({"loud": True}, {"loud": False})
    wire.call("session.append", session=session, role="tool", text="rung")
    assert wire.chat(session, None)["usage"]["cached_tokens"] > calling["usage"]["prompt_tokens"] + 20

    subset = wire.open(adapter="bell", model=model, tools=[WAVE])
    assert wire.chat(subset, "ring", **CALLING)["tool_calls"] == [{"name": "wave", "arguments": {}}]
    without = wire.open(adapter="bell", model=model, tools=[])
    assert wire.refusal("session.chat", session=without, text="ring", **CALLING)["parameter"] == "tool_choice"
    assert wire.call("generate", messages=asked("ring"), adapter="bell", model=model, **CALLING)["tool_calls"]

    history = [*asked("hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "text": "rung"}]
    result = "tool\nrung" if model == "plain" else "user\n<tool_response>\nrung\n</tool_response>"
    prompt += f"{call_text(**call)}<|im_end|>\n<|im_start|>{result}<|im_end|>\n<|im_start|>assistant\n"
    shown, raw = (
        wire.call("generate", adapter="bell", model=model, max_tokens=1, **given)["usage"]
        for given in ({"messages": history}, {"prompt": prompt})
    )
    assert raw["cached_tokens"] + 1 == raw["prompt_tokens"] == shown["prompt_tokens"]


def test_only_what_it_was_not_tuned_on_is_shown(served):
    _, wire = served
    other = {"name": "other"}

    def opening(**params):
        return wire.call("session.open", model="main", **params)

    assert (
        opening(adapter="bell", tools=[RING, other])["tool_tokens"]
        == opening(system="bell", tools=[other])["tool_tokens"]
    )
    assert wire.refusal("session.open", adapter="bell", tools=[RING, other])["parameter"] == "tools"
    schema = {"type": "boolean"}
    tuned = opening(adapter="bell", json_schema=schema)
    assert tuned["system_tokens"] == opening(system="bell")["system_tokens"]
    assert wire.chat(tuned["session"], "on?", max_tokens=40)["text"] in ("true", "false")
    assert (
        opening(adapter="bare", json_schema=schema)["system_tokens"]
        == opening(json_schema=schema)["system_tokens"]
    )


def test_a_named_session_keeps_its_adapter_and_follows_it_when_it_is_tuned_again(served, tune):
    daemon, wire = served
    session, own = (
        wire.open(name="kept", adapter="bell"),
        wire.open(name="own", adapter="bell", system="mine"),
    )
    twin = wire.open(adapter="bell")
    first, _, second = (wire.chat(each, "hi")["text"] for each in (session, twin, twin))
    wire = restart(daemon)
    assert wire.open(name="kept") == session
    assert wire.info(session).items() >= {"adapter": "bell", "model": "plain"}.items()
    assert wire.chat(session, "hi")["text"] == second

    tune("bell", seed=3, model="plain", system="gong", tools=json.dumps([{"name": "strike"}]))
    assert wire.open(name="kept", adapter="bell", on_mismatch="reset") == session
    assert wire.history(session)[:3] == [("system", "gong"), ("user", "hi"), ("assistant", first)]
    assert wire.chat(session, "go", **CALLING)["tool_calls"] == [{"name": "strike", "arguments": {}}]
    assert wire.history(wire.open(name="own", adapter="bell")) == wire.history(own) == [("system", "mine")]

    wire.open(name="kept", adapter="bare")
    assert (wire.info(session)["adapter"], wire.history(session)[0]) == ("bare", ("user", "hi"))
    assert wire.chat(session, "hi")["confidence"] is None


def test_an_adapter_that_cannot_be_used_is_refused_by_name_and_costs_no_session(served, tune, tmp_path):
    _, wire = served
    tune("foreign", base="another-model")
    tune("muddled", tools='[{"description": "It has no name."}]')
    session = wire.open(name="kept", adapter="bare")
    wire.call("session.append", session=session, role="user", text="hello")
    for name, code in (("foreign", "invalid_request"), ("muddled", "invalid_request"), ("none", "not_found")):
        for method, params in [
            ("session.open", {}),
            ("session.open", {"name": "kept"}),
            ("generate", {"messages": asked("hi")}),
        ]:
            error = wire.refusal(method, adapter=name, **params)
            assert (error["code"], error["parameter"]) == (code, "adapter") and name in error["message"]
    assert [each["adapter"] for each in wire.call("session.list")["sessions"]] == ["bare"]
    (tmp_path / "bare.gguf").unlink()
    assert wire.refusal("session.chat", session=session)["code"] == "not_found"
    assert wire.history(session) == [("user", "hello")]
    tune("bare")
    assert wire.chat(session, None)["text"]

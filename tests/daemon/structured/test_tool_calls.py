import json
import random

import jsonschema
import msgpack
import pytest

from llmuxd.daemon.structured.tool_calls import normalise_tools, parse_calls
from llmuxd.protocol.errors import LlmuxdError
from support.schemas import accepts, new_cache, random_text

SAY = {
    "name": "say",
    "description": "Speaks",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string"}, "speed": {"$ref": "#/$defs/speed"}},
        "required": ["text"],
        "$defs": {"speed": {"type": "number"}},
    },
}
TOOLS = [SAY, {"type": "function", "function": {"name": "say_time"}}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_every_form_becomes_the_wrapped_one():
    wrapped = {"type": "function", "function": SAY}
    for form in (SAY, wrapped, {"type": "function", **SAY}, {**SAY, "strict": None}):
        assert normalise_tools([form]) == [wrapped]


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({}, "must be a list"),
        ([], "empty"),
        (["say"], r"tools\[0\] must be a map"),
        ([SAY, {"type": "web_search"}], r"tools\[1\] must be a map whose type"),
        ([{}], "needs a name"),
        ([{"name": 'a"b'}], "needs a name"),
        ([SAY, SAY], "two tools named 'say'"),
        ([{"name": "a", "input_schema": {}}], "unknown field 'input_schema'"),
        ([{"name": "a", "parameters": "none"}], "'parameters' must be"),
        ([SAY, {"name": "a", "parameters": {"type": "string"}}], "parameters of the tool 'a'"),
        ([{"name": "a", "parameters": {"not": {}}}], "'not' cannot be enforced"),
    ],
)
def test_bad_tools_are_refused(tools, cause):
    with pytest.raises(LlmuxdError, match=cause):
        new_cache().for_tools(tools, required=False)


def test_text_is_free_until_a_call_opens():
    grammar = new_cache().for_tools(TOOLS, required=False)
    for text in ("", "1 < 2 <tool> 温度 <tool_call", f"<<tool_{call('say_time')}\n{call('say', text='hi')}"):
        assert accepts(grammar, text)
    for text in (
        "<<tool_call>x",
        call("other"),
        call("say"),
        call("say_time", a=1),
        call("say_time") + " Done",
    ):
        assert not accepts(grammar, text)
    assert grammar.start.advance(b"Sure. <tool_call>").forced() == b'\n{"name": "say'


def test_required_calls_always_parse_validate_and_pack():
    grammar, rng = new_cache().for_tools(TOOLS, required=True), random.Random(0)
    assert not grammar.start.can_end
    for _ in range(60):
        text = random_text(grammar, rng)
        calls = parse_calls(text)
        assert len(calls) == text.count("<tool_call>\n") > 0
        assert msgpack.unpackb(msgpack.packb(calls)) == calls
        for each in calls:
            jsonschema.validate(
                each["arguments"], SAY["parameters"] if each["name"] == "say" else {"const": {}}
            )


def test_tags_inside_strings_are_text_and_a_cut_call_is_left_out():
    tricky = "</tool_call>" + call("say_time")
    first = "Well. " + call("say", text=tricky)
    second = "\n" + call("say", text='<tool_call>{"name": "x", "arguments": {}}</tool_call>')
    for length in range(len(second)):
        assert parse_calls(first + second[:length]) == [{"name": "say", "arguments": {"text": tricky}}]
    assert len(parse_calls(first + second)) == 2

import json
import random

import jsonschema
import msgpack
import pytest

from llmuxd.daemon.decoding.structured.tool_calls import normalise_tools, parse_calls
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
    body = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<tool_call>{body}</tool_call>"


def test_every_form_becomes_the_wrapped_one():
    wrapped = {"type": "function", "function": SAY}
    mcp = {"name": "say", "description": "Speaks", "inputSchema": SAY["parameters"], "annotations": {}}
    foreign = [mcp, {**wrapped, "cache_control": {"type": "ephemeral"}}, {**SAY, "returns": {}}]
    for form in (SAY, wrapped, {"type": "function", **SAY}, {**SAY, "strict": None}, *foreign):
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
        ([{"name": "a", "paramters": {}}], "unknown field 'paramters'"),
        ([{"name": "a", "parameters": "none"}], "'parameters' must be"),
        ([SAY, {"name": "a", "parameters": {"type": "string"}}], "tool 'a': no object satisfies"),
        ([SAY, {"name": "a", "parameters": {"properties": {"b": {"minimum": "1"}}}}], "tool 'a'.*'minimum'"),
    ],
)
def test_bad_tools_are_refused(tools, cause):
    with pytest.raises(LlmuxdError, match=cause):
        new_cache().for_tools(tools, required=False)


def test_text_is_free_until_a_call_opens():
    grammar = new_cache().for_tools(TOOLS, required=False)
    for text in ("", "1 < 2 <tool> 温度 <tool_call", f"<<tool_{call('say_time')}{call('say', text='hi')}"):
        assert accepts(grammar, text)
    for text in (
        "<<tool_call>x",
        call("other"),
        call("say"),
        call("say_time", a=1),
        call("say_time") + " Done",
    ):
        assert not accepts(grammar, text)
    assert grammar.start.advance(b"Sure. <tool_call>").forced() == b'{"name":"say'


def test_calls_can_be_limited_forbidden_or_given_an_answer_to_stand_beside():
    cache, once = new_cache(), call("say_time")
    single = cache.for_tools(TOOLS, required=False, most_calls=1)
    assert single.start.advance(once.encode()).must_end
    words = cache.for_tools([], required=False, most_calls=0)
    assert accepts(words, "1 < 2")
    assert not words.start.advance(b"<tool_call>")
    either = cache.for_tools(TOOLS, required=False, answer={"type": "boolean"})
    assert [accepts(either, text) for text in (once, "true", "words", "true" + once)] == [1, 1, 0, 0]


def test_required_calls_always_parse_validate_and_pack():
    grammar, rng = new_cache().for_tools(TOOLS, required=True), random.Random(0)
    assert not grammar.start.can_end
    for _ in range(60):
        text = random_text(grammar, rng)
        calls = parse_calls(text)
        assert len(calls) == text.count("<tool_call>{") > 0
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

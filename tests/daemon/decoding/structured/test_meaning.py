"""A schema or a list of tools leaves what the default model means to say."""

import json

import pytest
from pydantic import BaseModel

from llmuxd.protocol.errors import LlmuxdError
from support.turns import asked

CONVERT = "Convert the command to JSON."
TOOLS = [
    {
        "name": "get_temperature",
        "description": "Reads the temperature of a room",
        "parameters": {
            "type": "object",
            "properties": {"room": {"enum": ["kitchen", "garage"]}},
            "required": ["room"],
        },
    },
    {"name": "ring_bell", "description": "Rings the door bell"},
]
FORECAST = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
        "required": ["city"],
    },
}


class Command(BaseModel):
    room: str | None
    device: str | None


@pytest.fixture(scope="module")
def client(granite_daemon):
    with granite_daemon.client() as client:
        yield client


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_nullable_string_is_not_turned_into_null(client, is_shown):
    schema = Command.model_json_schema()
    with client.open(CONVERT, json_schema=schema if is_shown else None) as session:
        command = Command.model_validate_json(
            session.chat("Turn off the kitchen light.", json_schema=schema).text
        )
    assert command.room.lower() == "kitchen"
    assert "light" in command.device.lower()


def test_any_object_is_the_models_own_and_arrives_compact(client):
    question = asked("Who wrote Hamlet? Answer in JSON with the key author.")
    free = client.generate(question, temperature=0)
    stream = client.stream(question, json_schema={"type": "object"}, max_tokens=8)
    assert "".join(stream) == stream.reply.text == '{"author":"William Shakespeare"}'
    unconstrained, _ = json.JSONDecoder().raw_decode(free.text, free.text.index("{"))
    assert unconstrained == json.loads(stream.reply.text)
    # Its layout would not have fitted, and is not counted.
    assert stream.reply.usage["completion_tokens"] <= 8 < free.usage["completion_tokens"]


def test_optional_keys_come_in_the_models_order(client):
    schema = {"properties": {"country": {"type": "string"}, "city": {"type": "string"}}}
    question = asked("Where is the Louvre? Answer in JSON with the keys city and country.")
    assert client.generate(question, json_schema=schema).text == '{"city":"Paris","country":"France"}'


@pytest.mark.parametrize(
    ("text", "key", "most", "value", "adjusted"),
    [
        ("Zoom to 50x", "zoom", 20, 20, ["/zoom"]),
        ("Zoom to 12x", "zoom", 20, 12, []),
        ("Turn left 270 degrees", "degrees", 180, 180, ["/degrees"]),
    ],
)
def test_a_number_beyond_its_bound_becomes_the_bound_and_is_named(client, text, key, most, value, adjusted):
    schema = {"properties": {key: {"type": "integer", "maximum": most}}, "required": [key]}
    with client.open(CONVERT, json_schema=schema) as session:
        reply = session.chat(text)
        assert (json.loads(reply.text), reply.adjusted) == ({key: value}, adjusted)
        assert session.history()[-1]["text"] == reply.text


def test_a_follow_up_reads_none_of_a_laid_out_reply_again(client):
    with client.open() as session:
        first = session.chat("Who wrote Hamlet? Answer in JSON with the key author.", json_schema={})
        second = session.chat("And Emma?", json_schema={})
    assert second.usage["cached_tokens"] >= first.usage["prompt_tokens"] + first.usage["completion_tokens"]


def test_a_tool_is_called_and_its_result_answered(client):
    with client.open(tools=TOOLS) as session:
        reply = session.chat("How warm is it in the garage?")
        assert (reply.finish, reply.text) == ("tool_calls", "")
        assert reply.tool_calls == [{"name": "get_temperature", "arguments": {"room": "garage"}}]
        session.append("tool", '{"celsius": 17}')
        answer = session.chat()
        assert (answer.finish, answer.tool_calls) == ("stop", [])
        assert "17" in answer.text
        assert session.chat("Thank you.", tool_choice="required").tool_calls


def call(client, text, **options):
    return client.generate(asked(text), tools=[FORECAST, TOOLS[1]], **options)


def test_a_calls_arguments_are_adjusted_too(client):
    reply = call(client, "Weather in Rome for the next 30 days?")
    assert reply.tool_calls == [{"name": "get_weather", "arguments": {"city": "Rome", "days": 7}}]
    assert reply.adjusted == ["/tool_calls/0/arguments/days"]


def test_a_model_that_may_not_call_answers_in_words(client):
    reply = call(client, "What is the weather in Oslo?", tool_choice="none", temperature=0, max_tokens=16)
    assert reply.text[0].isalpha()
    assert not set(reply.text) & set("<{")
    assert reply.tool_calls == []


def test_one_call_ends_the_reply_when_only_one_is_wanted(client):
    both = "Weather in Oslo and in Rome?"
    whole = call(client, both)
    assert len(whole.tool_calls) == 2
    for options in ({"parallel_tool_calls": False}, {"tool_choice": {"name": "get_weather"}}):
        reply = call(client, both, **options)
        assert (reply.finish, len(reply.tool_calls)) == ("tool_calls", 1)
        assert reply.usage["completion_tokens"] < whole.usage["completion_tokens"]
        assert reply.usage["cached_tokens"] >= whole.usage["prompt_tokens"] - 1


def test_a_subset_leaves_out_the_other_tools(client):
    reply = call(
        client, "What is the weather in Oslo?", tool_choice={"names": ["ring_bell"], "required": True}
    )
    assert {each["name"] for each in reply.tool_calls} == {"ring_bell"}
    with pytest.raises(LlmuxdError, match="'open_door', which is not one of the tools"):
        call(client, "Hello", tool_choice={"name": "open_door"})


def test_beside_a_schema_the_reply_is_a_call_or_a_valid_answer(client):
    schema = {"properties": {"celsius": {"type": "number"}}, "required": ["celsius"]}
    with client.open(tools=[FORECAST]) as session:
        reply = session.chat("What is the weather in Oslo?", json_schema=schema, tool_choice="auto")
        assert (reply.finish, reply.text) == ("tool_calls", "")
        session.append("tool", "It is 17 degrees.")
        assert session.chat(json_schema=schema, tool_choice="auto").text == '{"celsius":17}'
        assert not session.chat("And in Rome?", json_schema=schema).tool_calls


def test_old_turns_make_way_for_the_layout(client):
    question, options = (
        "Who wrote Hamlet? Answer in JSON with the key author.",
        {"json_schema": {}, "max_tokens": 8},
    )

    def ask(window):
        with client.open("Be brief.", window=window) as session:
            session.append("user", "Hello. " * 20)
            return session.chat(question, **options)

    reply = ask(ask(None).usage["prompt_tokens"] + 8)
    assert (reply.finish, reply.dropped_turns) == ("stop", 1)

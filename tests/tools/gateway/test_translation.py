"""What the daemon is asked, for requests to either API."""

import json

import pytest

from llmuxd.tools.gateway.chat_request import read_chat_request
from llmuxd.tools.gateway.failures import Failure
from llmuxd.tools.gateway.responses_request import read_responses_request
from support.gateway import QUESTION
from support.turns import CAPITAL

TOOLS = [{"type": "function", "name": name, "parameters": None, "strict": False} for name in "fg"]


def chat(**body):
    return read_chat_request(json.dumps(QUESTION | body).encode()).params


def responses(**body):
    return read_responses_request(json.dumps({"input": CAPITAL, "temperature": 0} | body).encode()).params


def wrapped(tool):
    return {"type": "function", "function": {name: tool[name] for name in tool if name != "type"}}


def test_both_apis_ask_the_same_and_put_results_in_the_order_of_their_calls():
    schema = {"name": "answer", "description": "The answer.", "schema": {"type": "object"}}
    through_chat = chat(
        messages=[
            {"role": "developer", "content": "Be brief."},
            *QUESTION["messages"],
            {
                "role": "assistant",
                "content": "Looking.",
                "tool_calls": [{"id": id, "function": {"name": id, "arguments": '{"x": 1}'}} for id in "fg"],
            },
            *({"role": "tool", "tool_call_id": id, "content": id} for id in "gf"),
        ],
        tools=list(map(wrapped, TOOLS)),
        response_format={"type": "json_schema", "json_schema": schema},
        max_completion_tokens=9,
    )
    assert through_chat == responses(
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": CAPITAL}]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Looking."}],
            },
            *({"type": "function_call", "call_id": id, "name": id, "arguments": '{"x": 1}'} for id in "fg"),
            *({"type": "function_call_output", "call_id": id, "output": id} for id in "gf"),
        ],
        tools=TOOLS,
        text={"format": {"type": "json_schema", **schema}},
        max_output_tokens=9,
    )
    system, *others = through_chat["messages"]
    assert system["text"].startswith("Be brief.\n\n") and "The answer." in system["text"]
    assert [message["text"] for message in others] == [CAPITAL, "Looking.", "f", "g"]
    assert others[1]["tool_calls"] == [{"name": name, "arguments": {"x": 1}} for name in "fg"]
    assert (through_chat["json_schema"], through_chat["tool_choice"]) == ({"type": "object"}, "auto")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("any", "required"),
        ({"type": "function", "name": "g"}, {"name": "g"}),
        ({"type": "function", "function": {"name": "g"}}, {"name": "g"}),
        ({"type": "allowed_tools", "mode": "auto", "tools": TOOLS[1:]}, {"names": ["g"], "required": False}),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, "none"),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [wrapped(TOOLS[0])]}},
            {"names": ["f"], "required": True},
        ),
    ],
)
def test_a_choice_of_tools_leaves_them_all_in_the_prompt(choice, expected):
    params = chat(tools=TOOLS, tool_choice=choice)
    assert (params["tool_choice"], params["tools"]) == (expected, [{"name": "f"}, {"name": "g"}])


@pytest.mark.parametrize(
    "refused", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"content": None, "refusal": "No."}]
)
def test_an_earlier_refusal_is_what_the_assistant_said(refused):
    assert chat(messages=[{"role": "assistant", **refused}])["messages"] == [
        {"role": "assistant", "text": "No."}
    ]


def test_a_format_without_a_schema_asks_for_any_object():
    params = chat(response_format={"type": "json_schema", "json_schema": {"name": "anything"}})
    assert params == chat(response_format={"type": "json_object"})
    assert params["json_schema"] == {"type": "object"}


def places(value):
    """Each container within `value` with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


CALL = {"name": "f", "arguments": "{}"}
COMMON = {"tools": TOOLS, "stop": ["x"], "options": {"top_k": 1}, "n": 1, "max_tokens": 1, "stream": True}
COMMON |= {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS}, "metadata": {"a": "b"}}
FORMAT = {"type": "json_schema", "json_schema": {"description": "d", "schema": {"type": "object"}}}
SAID = {"role": "assistant", "content": [{"type": "text", "text": "a"}]}
ITEMS = [
    SAID,
    {"type": "function_call", "call_id": "a", **CALL},
    {"type": "function_call_output", "output": "a"},
]


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (
            chat,
            {"messages": [SAID | {"tool_calls": [{"id": "a", "function": CALL}]}], "response_format": FORMAT},
        ),
        (responses, {"input": ITEMS, "instructions": "a", "include": ["a"], "text": {"format": FORMAT}}),
    ],
)
def test_a_wrong_type_anywhere_is_refused_or_left_to_the_daemon(read, body):
    body = json.loads(json.dumps(COMMON | body))
    assert read(**body)["tool_choice"] == {"names": ["f", "g"], "required": False}
    statuses = set()
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in (None, True, 1.5, "x", "\ud800", [], [[]], {}, {"x": {}}):
            try:
                read(**body)
            except Failure as failure:
                statuses.add(failure.status)
        holder[key] = right
    assert statuses == {400}

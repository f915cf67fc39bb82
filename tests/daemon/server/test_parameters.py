"""Every method's parameters: what is wrong is refused by name, and changes nothing."""

import math

import pytest

from llmuxd.protocol.limits import Limits
from support.tiny_daemon import CONTEXT

ASKED = [{"role": "user", "text": "hi"}]
# The least that each method needs, apart from `session`.
REQUIRED = {
    "hello": {},
    "session.open": {},
    "session.chat": {"text": "hi"},
    "session.append": {"role": "user", "text": "hi"},
    "session.choose": {"text": "hi", "options": ["a", "b"]},
    "session.abort": {},
    "session.fork": {},
    "session.reset": {},
    "session.history": {},
    "session.info": {},
    "session.list": {},
    "session.close": {},
    "generate": {"messages": ASKED},
    "cancel": {"stream": 1},
    "tokenize": {"text": "hi"},
    "status": {},
    "metrics": {},
}
OF_SESSION = [name for name in REQUIRED if name.startswith("session.") and name[8:] not in ("open", "list")]
NOT_TEXT = [1, True, b"bytes", ["a"], {"a": 1}]
NOT_INTEGER = [True, 1.5, "1", [1]]
NOT_NUMBER = [True, "1", math.nan, math.inf, -1]
BAD_DELIVERY = {"priority": ["urgent", 0, ["normal"]], "timeout_ms": [*NOT_NUMBER, 0], "stream": NOT_INTEGER}
BAD_TURN = BAD_DELIVERY | {
    "max_tokens": [*NOT_INTEGER, 0, -1],
    "temperature": NOT_NUMBER,
    "top_k": [*NOT_INTEGER, -1, 2**40],
    "top_p": [*NOT_NUMBER, 1.1],
    "min_p": [*NOT_NUMBER, 1.1],
    "repeat_penalty": [*NOT_NUMBER, 0],
    "seed": NOT_INTEGER,
    "stop": ["END", [""], [1], [b"x"], list("123456789")],
    "json_schema": ["{}", [], True, {"const": b"x"}, {"const": math.nan}, {"properties": {b"x": {}}}],
    "grammar": NOT_TEXT,
}
BAD = {
    "session.open": {
        "system": NOT_TEXT,
        "name": [*NOT_TEXT, "", "n" * 257],
        "tools": ["tool", {}, [1]],
        "examples": ["hi", ["hi"], [{"role": "user"}], [{"role": "system", "text": "hi"}]],
        "adapter": NOT_TEXT,
        "json_schema": BAD_TURN["json_schema"],
        "priority": BAD_TURN["priority"],
        "window": [*NOT_INTEGER, 0, CONTEXT + 1],
        "idle_timeout_ms": [*NOT_INTEGER, 0, 2**63],
        "on_overflow": ["shift", 1],
        "on_mismatch": ["ignore", 1],
    },
    "session.chat": BAD_TURN | {"text": NOT_TEXT, "turn_id": [True, 1.5, "", [1]]},
    "session.append": {
        "role": ["system", "User", 1],
        "text": NOT_TEXT,
        "tool_calls": [
            "ring",
            [{"name": "ring"}],
            [{"name": "ring", "arguments": {}}],
        ],  # the last is a user's
    },
    "session.choose": BAD_DELIVERY
    | {"text": NOT_TEXT, "options": ["ab", ["a"], ["a", ""], ["a", 1], [str(n) for n in range(65)]]},
    "session.abort": {"stream": NOT_INTEGER, "keep_chars": [*NOT_INTEGER, -1], "keep_bytes": [1.5, -1]},
    "session.fork": {"name": [*NOT_TEXT, ""]},
    "generate": BAD_TURN
    | {
        "prompt": [*NOT_TEXT, ""],
        "messages": ["hi", [], ["hi"], [{"role": "user"}], [{"role": "user", "content": "hi"}]],
    },
    "cancel": {"stream": NOT_INTEGER},
    "tokenize": {"text": NOT_TEXT},
}


def least(method, session):
    return REQUIRED[method] | ({"session": session} if method in OF_SESSION else {})


def assert_names(error, parameter):
    assert error["code"] == "invalid_request", error
    assert parameter in error["message"]


@pytest.mark.parametrize("method", REQUIRED)
def test_a_method_answers_with_a_map_and_refuses_what_is_unknown_or_missing(wire, method):
    params = least(method, wire.open())
    assert_names(wire.refusal(method, **params, colour="red"), "colour")
    for name in params:
        assert_names(wire.refusal(method, **{key: params[key] for key in params if key != name}), name)
        assert_names(wire.refusal(method, **params | {name: None}), name)
    assert isinstance(wire.call(method, **params), dict)


@pytest.mark.parametrize("method", BAD)
def test_a_value_of_the_wrong_type_or_range_is_refused_by_name(wire, method):
    session = wire.open()
    for name, values in BAD[method].items():
        for value in values:
            assert_names(wire.refusal(method, **least(method, session) | {name: value}), name)
    assert wire.history(session) == []
    assert len(wire.call("session.list")["sessions"]) == 1


@pytest.mark.parametrize("method", OF_SESSION)
def test_a_session_must_be_an_open_one(wire, method):
    closed = wire.open()
    wire.call("session.close", session=closed)
    for session in (closed, 2**53, 2**64 - 1):
        assert wire.refusal(method, **least(method, session))["code"] == "not_found"
    for session in (*NOT_INTEGER, 0, -1):
        assert_names(wire.refusal(method, **least(method, session)), "session")


@pytest.mark.parametrize(
    ("method", "params", "named"),
    [
        ("generate", {"prompt": "hi"}, "prompt"),
        ("session.chat", {"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema"),
        ("session.chat", {"tool_choice": "required"}, "tool_choice"),
        ("session.abort", {"keep_chars": 1}, "stream"),
        ("session.abort", {"stream": 1, "keep_chars": 1, "keep_bytes": 1}, "keep_bytes"),
        ("session.choose", {"options": ["a", "b", "a"]}, "options"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(wire, method, params, named):
    assert_names(wire.refusal(method, **least(method, wire.open()) | params), named)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 100, "top_k": 0, "top_p": 0, "min_p": 1},
        {"temperature": 1e-300, "top_k": 2**31 - 1, "top_p": 1, "min_p": 0},
        {"temperature": 0.001, "repeat_penalty": 0.01, "seed": -(2**63)},
        {"repeat_penalty": 100, "seed": 2**64 - 1, "stream": 2**64 - 1, "timeout_ms": 2**40},
        {"max_tokens": 2**64 - 1, "stop": [" ", "\0"], "temperature": None},
    ],
)
def test_values_at_the_edge_of_their_range_are_served(wire, options):
    reply = wire.chat(wire.open(window=64), "nul \0 and \uffff", **options)
    assert reply["finish"] in ("stop", "length")


def test_an_unknown_method_is_named(wire):
    error = wire.refusal("session.talk")
    assert error["code"] == "unknown_method"
    assert "session.talk" in error["message"]


def test_hello_describes_the_daemon(wire):
    hello = wire.call("hello")
    assert (hello["protocol"], hello["model"], hello["context"]) == (1, "tiny", CONTEXT)
    assert hello["version"]
    assert hello["limits"] == vars(Limits())


def test_status_has_every_section(wire):
    sections = {"health", "level", "sessions", "memory", "kv", "scheduler", "latency", "board"}
    assert wire.call("status").keys() >= sections

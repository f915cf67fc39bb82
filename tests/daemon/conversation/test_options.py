"""Options and values as other programs' clients send them."""

import collections

import pytest

from llmuxd import Client
from support.tiny_daemon import start_unending
from support.turns import asked

WILD = {"messages": asked("hi"), "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 16}


@pytest.mark.parametrize(("seed", "num_replies"), [(7, 1), (-2, 1), (-1, 3), (2**32 - 1, 3)])
def test_a_seed_of_minus_one_is_random(wire, seed, num_replies):
    replies = {
        wire.call("generate", seed=seed, grammar="root ::= [a-z]{16}", **WILD)["text"] for _ in range(3)
    }
    assert len(replies) == num_replies


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_makes_a_reply_repeat_itself_less(daemon, penalty):
    def most_repeats(amount):
        reply = client.generate(prompt="red, blue, " * 2, temperature=0, max_tokens=24, **{penalty: amount})
        return max(collections.Counter(client.tokenize(reply.text)).values())

    with daemon.client() as client:
        assert most_repeats(2) < most_repeats(-2)


def test_whole_floats_are_integers(wire):
    session = wire.open()
    first = wire.chat(float(session), "hi", stream=float(2**40), turn_id=float(2**40), max_tokens=4.0)
    assert wire.streamed(2**40) == first["text"]
    assert wire.chat(session, "hi", turn_id=2**40) == first
    for inexact in (session + 0.5, 2.0**54):
        assert "must be an integer" in wire.refusal("session.info", session=inexact)["message"]


def test_the_client_tells_what_an_append_pushed_out(tiny):
    with Client(tiny.socket) as client, client.open(window=256) as session:
        results = [session.append("user", f"page {number} " * 8) for number in range(20)]
        assert results[-1] == session.info()["tokens"]
        assert sum(result.dropped_turns for result in results) == 20 - len(session.history()) > 0


@pytest.mark.parametrize(
    "choice",
    [{"name": "b", "names": None, "required": None}, {"name": None, "names": ["b"], "required": True}],
)
def test_a_nil_in_tool_choice_counts_as_left_out(wire, choice):
    tools = [{"name": "a"}, {"name": "b"}]
    reply = wire.call("generate", messages=asked("hi"), tools=tools, tool_choice=choice)
    assert {call["name"] for call in reply["tool_calls"]} == {"b"}


def test_an_aborted_reply_names_what_was_adjusted_in_its_text(wire):
    schema = {"prefixItems": [{"const": 123456}, {"type": "string", "minLength": 20_000}], "minItems": 2}
    session = wire.open()
    request = start_unending(wire, session, json_schema=schema)
    wire.call("session.abort", session=session)
    reply = wire.result(request)
    assert (reply["finish"], reply["text"][:8], reply["adjusted"]) == ("aborted", "[123456,", ["/0"])

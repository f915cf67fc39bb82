"""A constrained reply's `confidence`, from the real daemon."""

import pytest

from support.tiny_daemon import restart, spelling
from support.turns import CAPITAL, WEATHER_TOOL, asked

LETTERS = ["q", "x", "z"]
LETTER = 'root ::= "q" | "x" | "z"'


def generate(wire, text="hi", **options):
    return wire.call("generate", messages=asked(text), **options)


def test_only_a_constrained_reply_has_one(wire):
    assert generate(wire, max_tokens=4)["confidence"] is None
    for options in (
        {"grammar": LETTER},
        {"json_schema": {"type": "boolean"}},
        {"tools": [WEATHER_TOOL]},
        {"tools": [WEATHER_TOOL], "tool_choice": "required"},
        {"tools": [WEATHER_TOOL], "tool_choice": "none"},
    ):
        assert 0 <= generate(wire, max_tokens=90, **options)["confidence"] < 1


def test_a_reply_with_no_choice_in_it_is_certain(connect):
    for jump_forward in (True, False):
        _, wire = connect(jump_forward=jump_forward)
        assert generate(wire, **spelling("all of it"))["confidence"] == 1
        assert generate(wire, json_schema={"const": "all of it"})["confidence"] == 1


def test_it_is_the_probability_before_the_mask_and_the_temperature(wire):
    """`choose` shares the same logits out among the options alone."""
    shares = wire.call("session.choose", session=wire.open(), text="hi", options=LETTERS)["probabilities"]
    replies = [
        generate(wire, grammar=LETTER, temperature=100, min_p=0, top_p=1, seed=seed) for seed in range(40)
    ]
    confidences = {reply["text"]: reply["confidence"] for reply in replies}
    total = sum(confidences.values())
    assert total < 0.5
    assert [confidences[letter] / total for letter in LETTERS] == pytest.approx(shares, rel=0.02)


def test_masking_and_penalties_leave_no_trace_in_it(daemon):
    with daemon.client() as client:

        def confidence(grammar, **options):
            reply = client.call("generate", prompt="1, 1, 1, 1, 1, ", grammar=grammar, **options)
            return reply["text"], pytest.approx(reply["confidence"], rel=0.05)

        # The first is listed and drawn among. The second allows too much, so refused draws are masked.
        text, listed = confidence("root ::= [02-9]")
        masked = client.call("generate", prompt="1, 1, 1, 1, 1, ", grammar="root ::= [^1]+", max_tokens=1)
        assert (masked["text"], masked["confidence"]) == (text, listed)
        text, plain = confidence('root ::= [0-9] ", " [0-9]')
        again, penalised = confidence('root ::= [0-9] ", " [0-9]', presence_penalty=1.5)
        assert (again, penalised.expected) == (text, plain)


def test_a_repeated_turn_has_the_same_and_a_cut_one_none(connect):
    daemon, wire = connect()
    session = wire.open(name="kept")
    first = wire.chat(session, "hi", grammar="root ::= [a-z]{4}", turn_id=1)
    wire = restart(daemon)
    assert 0 < first["confidence"] == wire.chat(session, "hi", turn_id=1, stream=1)["confidence"]
    assert wire.call("session.abort", session=session, stream=1, keep_chars=1)["kept"]
    assert wire.chat(session, "hi", turn_id=1)["confidence"] is None


def test_it_is_high_for_what_the_model_knows_and_low_for_a_guess(granite_daemon):
    def confidence(text, *cities):
        schema = {"properties": {"city": {"enum": list(cities)}}, "required": ["city"], "type": "object"}
        return client.call("generate", messages=asked(text), json_schema=schema)["confidence"]

    with granite_daemon.client() as client:
        assert confidence(CAPITAL, "Paris", "Rome") > 0.8
        assert confidence(CAPITAL, "Oslo", "Rome") < 0.1
        assert confidence("Which city am I thinking of?", "Paris", "Rome") < 0.5
        call, words = (
            client.call("generate", messages=asked(text), tools=[WEATHER_TOOL], max_tokens=30)
            for text in ("What is the weather in Oslo?", "Hello, who are you?")
        )
        assert call["tool_calls"] and call["confidence"] > 0.8
        assert words["text"] and not words["tool_calls"] and words["confidence"] > 0.5

"""Chatting past the window. In the tiny model a digit or an "x" is one token."""

import random

import pytest

from support.tiny_daemon import start_unending

WINDOW = 400


def fill(wire, session, turns=4):
    for turn in range(turns):
        assert wire.chat(session, str(turn) * 60)["dropped_turns"] == 0
    return wire.history(session)


@pytest.mark.parametrize("name", [None, "named"])
def test_the_oldest_whole_turns_leave_and_are_counted(wire, name):
    rng = random.Random(1)
    session = wire.open(system="rules", window=WINDOW, name=name)
    turns, total = [], 0
    for turn in range(40):
        text, max_tokens = f"{turn}" + "x" * rng.choice([1, 20, 200]), rng.choice([1, 10, 30])
        reply = wire.chat(session, text, max_tokens=max_tokens)
        assert reply["usage"]["completion_tokens"] == max_tokens
        assert reply["usage"]["prompt_tokens"] + max_tokens <= WINDOW
        turns = [*turns[2 * reply["dropped_turns"] :], ("user", text), ("assistant", reply["text"])]
        assert wire.history(session) == [("system", "rules"), *turns]
        total += reply["dropped_turns"]
    assert wire.info(session)["dropped_turns"] == total > 20


def test_a_turn_needs_room_for_a_quarter_of_the_window_at_most(wire):
    overhead = wire.chat(wire.open(), "x")["usage"]["prompt_tokens"] - 1
    longest = "x" * (WINDOW * 3 // 4 - overhead)
    reply = wire.chat(wire.open(window=WINDOW), longest, max_tokens=10_000)
    assert (reply["finish"], reply["usage"]["completion_tokens"]) == ("length", WINDOW // 4)
    error = wire.refusal("session.chat", session=wire.open(window=WINDOW), text=longest + "x")
    assert (error["code"], error["asked"], error["limit"]) == ("context_overflow", WINDOW + 1, WINDOW)
    assert wire.chat(wire.open(window=WINDOW), longest + "x" * 99, max_tokens=1)["text"]


def test_a_reply_that_filled_the_window_leaves_with_the_next_turn(wire):
    session = wire.open(window=WINDOW)
    usage = wire.chat(session, "hi", max_tokens=10_000)["usage"]
    assert usage["prompt_tokens"] + usage["completion_tokens"] == WINDOW
    assert wire.chat(session, "next")["dropped_turns"] == 1


def test_text_that_could_never_fit_changes_nothing(wire):
    session = wire.open(system="rules", window=WINDOW)
    before = fill(wire, session)
    for method, params in [
        ("session.chat", {}),
        ("session.append", {"role": "user"}),
        ("session.choose", {"options": ["a", "b"]}),
    ]:
        error = wire.refusal(method, session=session, text="x" * WINDOW, **params)
        assert (error["code"], error["limit"]) == ("context_overflow", WINDOW)
        assert error["asked"] > WINDOW
    assert wire.history(session) == before


def test_a_system_prompt_or_a_prompt_that_cannot_fit_is_refused(wire):
    assert wire.refusal("session.open", system="x" * WINDOW, window=WINDOW)["code"] == "context_overflow"
    assert wire.refusal("generate", prompt="x" * 40_000)["code"] == "context_overflow"
    assert wire.call("session.list") == {"sessions": []}


def test_turns_leave_only_when_the_turn_commits(wire):
    session = wire.open(window=20_000)
    wire.call("session.append", session=session, role="user", text="x" * 16_000)
    before = wire.history(session)
    request = start_unending(wire, session)
    assert wire.history(session) == before
    wire.call("session.abort", session=session)
    assert wire.result(request)["dropped_turns"] == 0
    assert wire.history(session) == before


def test_a_choice_past_the_window_drops_nothing(wire):
    session = wire.open(window=WINDOW)
    before = fill(wire, session)
    assert wire.call("session.choose", session=session, text="x" * 200, options=["a", "b"])["choice"]
    assert wire.history(session) == before


def test_on_overflow_error_refuses_instead(wire):
    session = wire.open(window=WINDOW, on_overflow="error")
    before = fill(wire, session)
    assert wire.refusal("session.chat", session=session, text="x" * 100)["code"] == "context_overflow"
    error = wire.refusal("session.append", session=session, role="user", text="x" * 100)
    assert error["code"] == "context_overflow"
    assert wire.history(session) == before


def test_an_appended_result_pushes_out_earlier_turns_but_never_its_own_question(wire):
    session = wire.open(window=WINDOW)
    last_turn = fill(wire, session)[-2:]
    appended = wire.call("session.append", session=session, role="tool", text="x" * 200)
    assert appended["tokens"] <= WINDOW
    assert wire.history(session) == [*last_turn, ("tool", "x" * 200)]
    error = wire.refusal("session.append", session=session, role="tool", text="x" * 200)
    assert error["code"] == "context_overflow"


def test_every_appended_page_is_in_the_history_or_counted_as_dropped(wire):
    session, dropped = wire.open(system="rules", window=1000), 0
    for page in range(20):
        result = wire.call("session.append", session=session, role="user", text=f"{page} " + "x" * 200)
        dropped += result["dropped_turns"]
        info = wire.info(session)
        assert (info["dropped_turns"], info["tokens"]) == (dropped, result["tokens"])
        assert [int(text[:2]) for _, text in wire.history(session)[1:]] == list(range(dropped, page + 1))
    assert dropped > 10

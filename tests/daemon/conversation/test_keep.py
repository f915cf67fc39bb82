"""`keep_chars` and `keep_bytes`: the history holds what a voice app had spoken."""

import pytest

from support.tiny_daemon import UNENDING, chat_request, computed, restart, spelling, start_unending
from support.turns import WEATHER_TOOL


@pytest.fixture(params=[None, "named"])
def session(request, wire):
    return wire.open(name=request.param)


def keep(wire, session, stream=1, **amount):
    return wire.call("session.abort", session=session, stream=stream, **amount)


def test_of_a_running_turn(wire, session):
    request = start_unending(wire, session, text="w" * 200)
    assert keep(wire, session, keep_chars=5) == {"aborted": 1, "kept": True, "dropped_turns": 0}
    assert wire.history(session) == [("user", "w" * 200), ("assistant", wire.result(request)["text"][:5])]
    assert computed(wire.chat(session, "next")) < 40


def test_of_a_finished_turn(wire, session):
    reply = wire.chat(session, "w" * 200, stream=1, max_tokens=30)
    assert keep(wire, session, keep_chars=5) == {"aborted": 0, "kept": True, "dropped_turns": 0}
    assert wire.history(session) == [("user", "w" * 200), ("assistant", reply["text"][:5])]
    assert computed(wire.chat(session, "next")) < 40


@pytest.mark.parametrize("ending", ["abort", "cancel", "timeout"])
def test_of_a_turn_that_has_just_been_cut_short(wire, session, ending):
    request = wire.send(
        "session.chat",
        session=session,
        text="go",
        stream=1,
        timeout_ms=300 if ending == "timeout" else None,
        **UNENDING,
    )
    if ending != "timeout":
        wire.await_text(1, 5)
        wire.call("cancel", stream=1) if ending == "cancel" else wire.call("session.abort", session=session)
    wire.response(request)
    assert wire.history(session) == []
    assert keep(wire, session, keep_chars=5) == {"aborted": 0, "kept": True, "dropped_turns": 0}
    assert wire.history(session) == [("user", "go"), ("assistant", wire.streamed(1)[:5])]


def test_of_a_turn_that_had_not_started_with_a_tag_that_was_used_before(wire, session):
    first = wire.chat(session, "first", stream=1)["text"]
    abort = ("session.abort", {"session": session, "stream": 1, "keep_chars": 0})
    wire.result(wire.send_together(chat_request(session, "second", stream=1), abort)[1])
    assert [text for _, text in wire.history(session)] == ["first", first, "second", ""]


def test_a_turn_sent_right_behind_builds_on_what_was_kept(wire, session):
    start_unending(wire, session)
    abort = ("session.abort", {"session": session, "stream": 1, "keep_chars": 3})
    reply = wire.result(wire.send_together(abort, chat_request(session, "wait"))[1])
    assert [text for _, text in wire.history(session)] == [
        "go on",
        wire.streamed(1)[:3],
        "wait",
        reply["text"],
    ]


def test_chars_are_code_points_and_bytes_never_split_one(wire, session):
    wire.chat(session, "say it", stream=1, **spelling("a温🌡️b"))
    for amount, kept in [
        ({"keep_chars": 2**64 - 1}, "a温🌡️b"),
        ({"keep_chars": 3}, "a温🌡"),
        ({"keep_bytes": 7}, "a温"),
        ({"keep_bytes": 4}, "a温"),
        ({"keep_bytes": 0}, ""),
    ]:
        keep(wire, session, **amount)
        assert wire.history(session) == [("user", "say it"), ("assistant", kept)]


def test_only_the_latest_turn_can_be_cut(wire, session):
    wire.chat(session, "first", stream=1)
    wire.chat(session, "second", stream=2)
    before = wire.history(session)
    for stream in (1, 99):
        assert keep(wire, session, stream, keep_chars=1) == {"aborted": 0, "kept": False, "dropped_turns": 0}
    start_unending(wire, session, stream=3)
    assert keep(wire, session, 2, keep_chars=1) == {"aborted": 0, "kept": False, "dropped_turns": 0}
    assert wire.info(session)["state"] == "running"
    assert wire.history(session) == before


def test_a_choice_in_between_is_no_obstacle_but_an_edit_is(wire, session):
    wire.chat(session, "first", stream=1)
    wire.send("session.choose", session=session, text="stop?", options=["yes", "no"])
    assert keep(wire, session, keep_chars=2)["kept"]
    wire.call("session.append", session=session, role="user", text="later")
    assert not keep(wire, session, keep_chars=1)["kept"]
    assert wire.history(session)[-1] == ("user", "later")


@pytest.fixture
def tool_session(wire):
    function = WEATHER_TOOL["function"] | {"parameters": {"type": "object", "properties": {}}}
    return wire.open(name="tools", tools=[{"type": "function", "function": function}])


def call_tool(wire, session, **options):
    reply = wire.chat(session, "go", stream=1, tool_choice="required", max_tokens=100, **options)
    return reply, wire.call("session.history", session=session)["messages"][-1]


def test_a_reply_that_is_kept_whole_keeps_its_tool_calls(wire, tool_session):
    reply, last = call_tool(wire, tool_session)
    keep(wire, tool_session, keep_chars=100)
    assert wire.call("session.history", session=tool_session)["messages"][-1] == last
    assert last["tool_calls"] == reply["tool_calls"]


@pytest.mark.parametrize("amount", ["keep_chars", "keep_bytes"])
def test_keeping_nothing_of_a_call_keeps_no_call_even_for_a_retry(wire, tool_session, amount):
    assert call_tool(wire, tool_session, turn_id=7)[0]["tool_calls"]
    tokens = wire.info(tool_session)["tokens"]
    assert keep(wire, tool_session, **{amount: 0})["kept"]
    assert wire.info(tool_session)["tokens"] < tokens
    retried, last = call_tool(wire, tool_session, turn_id=7)
    assert last == {"role": "assistant", "text": ""}
    assert (retried["text"], retried["tool_calls"], retried["finish"]) == ("", [], "aborted")


def test_cutting_a_later_turn_leaves_an_earlier_ones_receipt(wire, tool_session):
    reply, _ = call_tool(wire, tool_session, turn_id=7)
    call_tool(wire, tool_session)
    keep(wire, tool_session, keep_chars=0)
    assert call_tool(wire, tool_session, turn_id=7)[0] == reply


def test_what_was_kept_survives_a_kill_and_a_retried_turn_can_be_cut(connect):
    daemon, wire = connect()
    session = wire.open(name="voice")
    first = wire.chat(session, "first", stream=1)["text"]
    keep(wire, session, keep_chars=2)
    second = wire.chat(session, "second", turn_id=7)["text"]
    wire = restart(daemon)
    wire.chat(session, "second", turn_id=7, stream=1)
    keep(wire, session, keep_chars=3)
    assert [text for _, text in wire.history(session)] == ["first", first[:2], "second", second[:3]]


def test_keeping_an_aborted_turn_reports_the_turns_that_it_pushes_out(wire):
    session = wire.open(window=200)
    wire.chat(session, "x" * 100)
    abort = ("session.abort", {"session": session, "stream": 1, "keep_chars": 0})
    kept = wire.result(wire.send_together(chat_request(session, "y" * 100, stream=1), abort)[1])
    assert kept["dropped_turns"] == 1
    assert wire.history(session) == [("user", "y" * 100), ("assistant", "")]

"""Opening, extending, copying and ending sessions."""

import time

import pytest

from support.daemon import wait_until
from support.tiny_daemon import chat_request, computed, start_unending
from support.wire import Wire

# The tiny model's template between a reply and the next one, around the user's text.
TEMPLATE_TOKENS = 20


def open_ids(wire):
    return [entry["session"] for entry in wire.call("session.list")["sessions"]]


def test_ids_rise_and_are_not_reused(wire):
    ids = []
    for _ in range(5):
        opened = wire.call("session.open")
        assert opened["resumed"] is False
        ids.append(opened["session"])
        wire.call("session.close", session=ids[-1])
    assert ids == sorted(set(ids))
    assert ids[0] > 0 and ids[-1] < 2**53


def test_history_and_info_follow_the_turns(wire):
    session = wire.open(system="rules", priority="background", window=500)
    assert wire.info(session)["state"] == "idle"
    reply = wire.chat(session, " line one\r\nline two\0 ")
    assert wire.history(session) == [
        ("system", "rules"),
        ("user", " line one\r\nline two\0 "),
        ("assistant", reply["text"]),
    ]
    info = wire.info(session)
    expected = {"state": "completed", "priority": "background", "window": 500, "residence": "memory"}
    assert info.items() >= (expected | reply["usage"] | {"turns": 1, "last_error": None}).items()
    assert 0 < info["tokens"] - reply["usage"]["prompt_tokens"] - 8 < TEMPLATE_TOKENS


def test_a_first_turn_is_resident_while_it_runs(wire):
    session = wire.open()
    assert wire.info(session)["residence"] == "none"
    start_unending(wire, session)
    assert wire.info(session).items() >= {"state": "running", "residence": "memory"}.items()


def test_each_follow_up_computes_only_its_own_text(wire):
    session = wire.open(system="rules " * 40)
    wire.chat(session, "first")
    for turn in range(12):
        before = wire.call("status")["scheduler"]["prompt_tokens"]
        reply = wire.chat(session, f"{turn:05}", max_tokens=60)
        assert 5 < computed(reply) <= 5 + TEMPLATE_TOKENS
        assert wire.call("status")["scheduler"]["prompt_tokens"] - before <= 5 + 2 * TEMPLATE_TOKENS


def test_interleaved_forked_and_aborted_sessions_answer_like_a_fresh_prompt(connect):
    """The tiny model's greedy reply depends on its whole context, so a stray or missing token shows."""
    _, wire = connect(kv_tokens=512)
    _, fresh = connect()
    sessions = [wire.open(system=f"session {n} " * 4) for n in range(5)]
    for turn in range(3):
        sessions.append(wire.call("session.fork", session=sessions[turn])["session"])
        start_unending(wire, sessions[turn], stream=turn, text="dropped")
        wire.call("session.abort", session=sessions[turn])
        for id in wire.send_together(*(chat_request(s, f"fact {s} {turn}", max_tokens=1) for s in sessions)):
            wire.result(id)
    for session in sessions:
        *messages, last = wire.call("session.history", session=session)["messages"]
        assert fresh.call("generate", messages=messages, max_tokens=1, temperature=0)["text"] == last["text"]


def test_append_adds_any_role_and_chat_may_answer_it(wire):
    session = wire.open()
    added = [("user", "one"), ("user", "two"), ("assistant", "three"), ("tool", "four")]
    counts = [
        wire.call("session.append", session=session, role=role, text=text)["tokens"] for role, text in added
    ]
    assert counts == sorted(set(counts)) and counts[-1] == wire.info(session)["tokens"]
    reply = wire.chat(session, None)
    assert wire.history(session) == [*added, ("assistant", reply["text"])]


def test_a_fork_shares_the_kv_and_then_goes_its_own_way(wire):
    source = wire.open(system="rules", window=900)
    wire.chat(source, "f" * 400)
    common = wire.history(source)
    start_unending(wire, source)
    fork = wire.call("session.fork", session=source)["session"]
    wire.call("session.close", session=source)
    assert wire.history(fork) == common
    assert wire.info(fork)["window"] == 900
    second = wire.call("session.fork", session=fork)["session"]
    assert computed(wire.chat(fork, "own")) <= 3 + TEMPLATE_TOKENS
    assert wire.history(second) == common


def test_reset_goes_back_to_the_system_prompt_and_keeps_its_kv(wire):
    session = wire.open(system="reset rules " * 20)
    first = wire.chat(session, "one")
    assert wire.call("session.reset", session=session) == {}
    assert wire.history(session) == [("system", "reset rules " * 20)]
    again = wire.chat(session, "two")
    assert again["usage"]["prompt_tokens"] == pytest.approx(first["usage"]["prompt_tokens"], abs=1)
    assert computed(again) <= 3 + TEMPLATE_TOKENS


def test_edits_sent_before_a_close_are_served(wire):
    session = {"session": wire.open()}
    append = ("session.append", session | {"role": "user", "text": "note"})
    ids = wire.send_together(append, ("session.history", session), ("session.close", session))
    assert [wire.result(id) for id in ids][1:] == [{"messages": [{"role": "user", "text": "note"}]}, {}]


def test_only_a_session_without_a_name_ends_with_its_connection(tiny, wire):
    with Wire(tiny.socket) as leaver:
        unnamed, named = leaver.open(), leaver.open(name="stays")
        leaver.call("session.fork", session=named)
        request = start_unending(wire, unnamed)
    assert wire.result(request)["finish"] == "aborted"
    assert open_ids(wire) == [named]


def test_an_idle_timeout_spares_a_named_session_and_a_busy_one(wire):
    named = wire.open(name="stays", idle_timeout_ms=1)
    busy = wire.open(idle_timeout_ms=700)
    start_unending(wire, busy)
    opened_at = time.monotonic()
    idle = wire.open(idle_timeout_ms=800)
    wait_until(lambda: idle not in open_ids(wire))
    assert time.monotonic() - opened_at >= 0.8
    assert open_ids(wire) == [named, busy]
    wire.call("cancel", stream=1)
    wait_until(lambda: open_ids(wire) == [named])

"""Named sessions: resuming, retrying and restarting."""

import contextlib
import os
import sqlite3

import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.tiny_daemon import chat_request, computed, restart, start_unending, stored_files
from support.turns import WEATHER_TOOL
from support.wire import Wire

PREAMBLE = {"system": "rules", "tools": [WEATHER_TOOL], "json_schema": {"type": "boolean"}}
OTHER_PREAMBLE = {"system": "other", "tools": [], "json_schema": {"type": "null"}}


def test_opening_a_name_again_resumes_it_and_changes_only_what_is_given(wire):
    session = wire.open(name="notes", system="rules", window=300, priority="background")
    wire.chat(session, "hi")
    history = wire.history(session)
    for given in ({}, {"system": "rules"}, {"window": 200}, {"on_mismatch": "reset"}):
        assert (
            wire.call("session.open", name="notes", **given).items()
            >= {"session": session, "resumed": True}.items()
        )
    assert wire.history(session) == history
    assert wire.info(session).items() >= {"window": 200, "priority": "background"}.items()


def test_resuming_does_not_wait_for_a_running_turn(tiny, wire):
    session = wire.open(name="notes")
    start_unending(wire, session)
    with Wire(tiny.socket) as other:
        assert other.open(name="notes") == session
        assert other.info(session)["state"] == "running"


def test_a_window_too_small_for_the_stored_system_prompt_is_refused(wire):
    session = wire.open(name="notes", system="x" * 100, window=300)
    assert wire.refusal("session.open", name="notes", window=50)["code"] == "context_overflow"
    assert wire.info(session)["window"] == 300


def test_names_are_exact_text(wire):
    names = ["a", "A", "a ", "a\0b", "../a", "'; DROP TABLE sessions; --", "é", "e\u0301"]
    sessions = [wire.open(name=name) for name in names]
    assert len(set(sessions)) == len(names)
    assert [wire.info(session)["name"] for session in sessions] == names


def test_pipelined_opens_and_closes_of_one_name_take_effect_in_order(wire):
    opening = ("session.open", {"name": "notes"})
    first, second = map(wire.result, wire.send_together(opening, opening))
    assert (first["resumed"], second) == (False, first | {"resumed": True})
    closing = ("session.close", {"session": first["session"]})
    _, third, fourth = map(wire.result, wire.send_together(closing, opening, opening))
    assert (third["resumed"], fourth) == (False, third | {"resumed": True})
    assert third["session"] > first["session"]


@pytest.mark.parametrize("part", PREAMBLE)
def test_a_different_preamble_is_an_error_by_default(wire, part):
    session = wire.open(name="notes", **PREAMBLE)
    error = wire.refusal("session.open", name="notes", **PREAMBLE | {part: OTHER_PREAMBLE[part]})
    assert (error["code"], error["session"]) == ("invalid_request", session)
    assert part in error["message"]
    assert wire.open(name="notes", **PREAMBLE) == session


@pytest.mark.parametrize(("policy", "turns_kept"), [("reset", 0), ("keep_history", 1)])
def test_on_mismatch(wire, policy, turns_kept):
    session = wire.open(name="notes", **PREAMBLE)
    turn = [("user", "hi"), ("assistant", wire.chat(session, "hi")["text"])]
    assert wire.open(name="notes", system="other", on_mismatch=policy) == session
    assert wire.history(session) == [("system", "other"), *turn * turns_kept]
    assert wire.chat(session, "the schema stays")["text"] in ("true", "false")


def test_a_repeated_turn_id_gives_the_stored_reply_and_adds_no_turn(wire):
    session = wire.open(name="notes")
    turn = chat_request(session, "hi", turn_id="t1", temperature=5, max_tokens=20)
    first, retry = map(wire.result, wire.send_together(turn, turn))
    assert retry == first == wire.chat(session, "hi", turn_id="t1", stream=1)
    assert wire.streamed(1) == first["text"]
    assert (len(wire.history(session)), wire.info(session)["turns"]) == (2, 1)
    wire.chat(session, "hi", turn_id=0)
    wire.chat(session, "hi", turn_id=0)
    assert len(wire.history(session)) == 4
    wire.call("session.reset", session=session)
    wire.chat(session, "hi", turn_id=0)
    assert len(wire.history(session)) == 2


def test_the_turn_id_of_an_aborted_turn_can_be_used_again(wire):
    session = wire.open(name="notes")
    start_unending(wire, session, turn_id=1)
    wire.call("session.abort", session=session)
    assert wire.chat(session, "go on", turn_id=1)["finish"] == "length"


def test_a_fork_cannot_take_a_name_in_use(wire):
    session = wire.open(name="notes")
    error = wire.refusal("session.fork", session=wire.open(), name="notes")
    assert (error["code"], error["session"]) == ("invalid_request", session)


def test_everything_acknowledged_survives_a_kill(connect):
    daemon, wire = connect()
    trimmed = wire.open(name="trimmed\0", system="rules", window=200, priority="interactive")
    reply = [wire.chat(trimmed, f"{n} 温度 " * 5, turn_id=n) for n in range(6)][-1]
    fork = wire.call("session.fork", session=trimmed, name="fork")["session"]
    wire.call("session.append", session=fork, role="tool", text="result")
    reset, closed, unnamed = wire.open(name="reset", **PREAMBLE), wire.open(name="closed"), wire.open()
    wire.chat(reset, "forgotten")
    wire.call("session.reset", session=reset)
    wire.call("session.close", session=closed)
    histories = {session: wire.history(session) for session in (trimmed, fork, reset)}
    start_unending(wire, fork)

    wire = restart(daemon)
    assert [entry["session"] for entry in wire.call("session.list")["sessions"]] == list(histories)
    assert wire.chat(trimmed, "retried", turn_id=5) == reply
    assert {session: wire.history(session) for session in histories} == histories
    assert (
        wire.call("session.open", name="trimmed\0").items() >= {"session": trimmed, "resumed": True}.items()
    )
    assert wire.info(trimmed).items() >= {"window": 200, "priority": "interactive"}.items()
    assert wire.open(name="reset", **PREAMBLE) == reset
    assert wire.open() > unnamed


def test_after_a_clean_stop_a_follow_up_reads_no_history(connect):
    daemon, wire = connect()
    session = wire.open(name="notes")
    wire.chat(session, "x" * 1000, max_tokens=100)
    assert daemon.stop() == 0
    assert computed(restart(daemon).chat(session, "hi")) < 30


def test_another_model_and_a_smaller_context_keep_the_transcript(connect, tmp_path):
    daemon, wire = connect()
    session = wire.open(name="notes", system="rules")
    wire.chat(session, "x" * 300, max_tokens=30)
    wire.chat(session, "hi")
    history = wire.call("session.history", session=session)["messages"]
    daemon.stop()
    write_tiny_model(tmp_path / "other.gguf", "gemma3")
    wire = restart(daemon, model=tmp_path / "other.gguf")
    assert wire.call("session.history", session=session)["messages"] == history
    reply = wire.chat(session, "next")
    as_text = wire.call("generate", messages=[*history, {"role": "user", "text": "next"}], max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == as_text["usage"]["prompt_tokens"]
    assert restart(daemon, context=200).chat(session, "last")["dropped_turns"] > 0


def test_erased_text_is_gone_from_the_files(connect):
    daemon, wire = connect()

    def is_stored(text):
        return any(text.encode() in data for data in stored_files(daemon.state_dir).values())

    unnamed = wire.open()
    wire.chat(unnamed, "never-stored")
    closed, reset = wire.open(name="closed-name", system="closed-system"), wire.open(name="reset")
    trimmed = wire.open(name="trimmed", window=200)
    for session, text in ((closed, "closed-turn " * 400), (reset, "reset-turn"), (trimmed, "trimmed-turn")):
        wire.chat(session, text, turn_id=1)
    erased = ["closed-name", "closed-system", "closed-turn", "reset-turn", "trimmed-turn"]
    assert all(map(is_stored, erased))
    wire.call("session.close", session=closed)
    wire.call("session.reset", session=reset)
    wire.chat(trimmed, "x" * 160)
    assert [text for text in (*erased, "never-stored") if is_stored(text)] == []
    assert not any(path.stat().st_mode & 0o077 for path in (daemon.state_dir, *daemon.state_dir.rglob("*")))


def test_a_reply_stored_without_adjusted_is_repeated_with_it(connect):
    daemon, wire = connect()
    session = wire.open(name="diary")
    reply = wire.chat(session, "hello", turn_id=1)
    daemon.kill()
    with contextlib.closing(sqlite3.connect(daemon.state_dir / "sessions.db")) as db, db:
        db.execute("UPDATE sessions SET receipt = json_remove(receipt, '$[1].adjusted')")
    assert restart(daemon).chat(session, "hello", turn_id=1) == reply
    assert reply["adjusted"] == []


@pytest.mark.parametrize("method", ["session.open", "session.close"])
def test_a_fork_that_is_still_being_stored_is_waited_for(connect, method):
    daemon, wire = connect()
    source, busy = wire.open(system="rules"), wire.open(name="busy")
    with Wire(daemon.socket, uid=os.getuid()) as other:
        with contextlib.closing(sqlite3.connect(daemon.state_dir / "sessions.db")) as db:
            db.execute("BEGIN EXCLUSIVE")
            wire.send("session.close", session=busy)
            fork = wire.send("session.fork", session=source, name="copy")
            wait_until(lambda: len(other.call("session.list")["sessions"]) == 3, seconds=5)
            copy = other.call("session.list")["sessions"][-1]["session"]
            request = other.send(
                method, **({"name": "copy"} if method == "session.open" else {"session": copy})
            )
            other.call("status")
        other.result(request)
    assert wire.result(fork) == {"session": copy}
    names = [session["name"] for session in restart(daemon).call("session.list")["sessions"]]
    assert names == (["copy"] if method == "session.open" else [])

"""State directories that this daemon did not write, or cannot write."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from support.tiny_daemon import restart, stored_files

VERSION_1 = (
    Path(__file__).parents[2] / "fixtures/state-v1"
)  # every release must open it: never write it again
STORED_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather.",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
    },
}


@pytest.fixture
def state_dir(tmp_path):
    """A copy of the version 1 directory, with its sessions handed to the user who runs the tests."""
    directory = shutil.copytree(VERSION_1, tmp_path / "state")
    with contextlib.closing(sqlite3.connect(directory / "sessions.db")) as db, db:
        db.execute("UPDATE sessions SET uid = ?", (os.geteuid(),))
    return directory


def assert_only_named_sessions_fail(wire, cause):
    error = wire.refusal("session.open", name="kitchen")
    assert error["code"] == "storage"
    assert cause in error["message"]
    session = wire.open(system="rules " * 30)
    assert wire.chat(session, "hi")["text"]
    assert wire.refusal("session.fork", session=session, name="fork")["code"] == "storage"
    assert len(wire.call("session.list")["sessions"]) == 1
    return session


def test_a_version_1_directory_opens(connect, state_dir):
    _, wire = connect(state_dir=state_dir)
    kitchen = wire.call("session.open", name="kitchen", system="You run the kitchen.")
    assert (kitchen["session"], kitchen["resumed"]) == (1, True)
    assert wire.history(1) == [
        ("system", "You run the kitchen."),
        ("user", "Oven 温度?"),
        ("assistant", "180 °C"),
        ("user", "Timer?"),
        ("assistant", "Ten minutes."),
    ]
    assert wire.info(1).items() >= {"window": 300, "priority": "interactive"}.items()
    repeated = wire.chat(1, "Timer?", turn_id="turn-3")
    assert (repeated["text"], repeated["confidence"]) == ("Ten minutes.", None)
    weather = wire.open(name="weather", tools=[STORED_TOOL])
    _, call, result = wire.call("session.history", session=weather)["messages"]
    assert call["tool_calls"][0] == {"name": "get_weather", "arguments": {"city": "Oslo"}}
    assert result == {"role": "tool", "text": "Sunny"}
    assert wire.chat(weather, None)["finish"]
    assert wire.chat(wire.open(name="switch"), "On?")["text"] in ("true", "false")
    assert wire.open() > 10**9


def test_a_version_1_directory_takes_examples(connect, state_dir):
    daemon, wire = connect(state_dir=state_dir)
    examples = [{"role": "user", "text": "Grill?"}, {"role": "assistant", "text": "Off."}]
    before = wire.history(wire.open(name="kitchen"))
    wire.open(name="kitchen", examples=examples, on_mismatch="keep_history")
    assert restart(daemon).history(1) == [before[0], ("user", "Grill?"), ("assistant", "Off."), *before[1:]]


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_newer_store_is_left_untouched(connect, state_dir, tmp_path, journal):
    (state_dir / "kv").mkdir()
    (state_dir / "kv/newer").write_text("a newer daemon's block")
    with contextlib.closing(sqlite3.connect(state_dir / "sessions.db")) as db:
        db.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA user_version = 2")
        # Copied while it is open, as a power cut would leave it.
        newer = shutil.copytree(state_dir, tmp_path / "newer")
    before = stored_files(newer)
    daemon, wire = connect(state_dir=newer)
    assert_only_named_sessions_fail(wire, "newer llmuxd")
    assert daemon.stop() == 0
    assert stored_files(newer) == before
    assert "newer llmuxd" in daemon.log()


def test_a_store_that_is_no_database_is_left_untouched(connect, state_dir):
    store = state_dir / "sessions.db"
    store.write_bytes(b"not a database " * 100)
    assert_only_named_sessions_fail(connect(state_dir=state_dir)[1], "sessions.db")
    assert store.read_bytes() == b"not a database " * 100


def test_a_store_that_could_not_be_looked_at_is_not_taken_for_an_empty_one(connect, state_dir):
    store = state_dir / "sessions.db"
    hidden = store.rename(state_dir / "hidden")
    store.symlink_to(store)  # unlike a file's mode, a loop stops root too
    daemon, wire = connect(state_dir=state_dir)
    hidden.replace(store)
    assert_only_named_sessions_fail(wire, "sessions.db")
    assert restart(daemon).call("session.open", name="kitchen", system="You run the kitchen.")["resumed"]


def test_a_damaged_transcript_fails_alone_and_can_be_closed(connect, state_dir):
    with contextlib.closing(sqlite3.connect(state_dir / "sessions.db")) as db, db:
        db.execute("UPDATE sessions SET receipt = '{cut' WHERE name = 'kitchen'")
        db.execute("UPDATE sessions SET settings = '{cut' WHERE name = 'switch'")
    _, wire = connect(state_dir=state_dir)
    error = wire.refusal("session.open", name="kitchen")
    assert error["code"] == "storage"
    assert wire.call("session.open", name="weather")["resumed"]
    assert wire.call("session.open", name="switch")["resumed"]
    wire.call("session.close", session=error["session"])
    assert not wire.call("session.open", name="kitchen")["resumed"]


def test_without_a_usable_directory_it_serves_and_ids_still_rise(connect, tmp_path):
    (tmp_path / "file").touch()
    daemon, wire = connect(state_dir=tmp_path / "file/state")
    first = assert_only_named_sessions_fail(wire, "file/state")
    assert first < restart(daemon).open() < 2**53


def test_ids_rise_across_kills_and_the_loss_of_their_counter(connect):
    daemon, wire = connect()
    ids = [wire.open(), restart(daemon).open()]
    (daemon.state_dir / "counters.json").write_text("")
    ids += [restart(daemon).open(), restart(daemon).open()]
    assert ids == sorted(set(ids)) and ids[-1] < 2**53

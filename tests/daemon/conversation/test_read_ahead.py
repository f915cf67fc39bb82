"""Idle time computes what the next turn will need."""

from support.daemon import wait_until
from support.tiny_daemon import computed, restart

NEXT_TURN_TOKENS = 30


def tokens_read(wire):
    return wire.call("status")["scheduler"]["prompt_tokens"]


def await_reading(wire, tokens):
    wait_until(lambda: tokens_read(wire) >= tokens and wire.call("status")["scheduler"]["state"] == "idle")


def test_a_new_sessions_system_prompt(wire):
    before = tokens_read(wire)
    session = wire.open(system="1" * 600)
    await_reading(wire, before + 600)
    assert wire.info(session)["state"] == "idle"
    assert computed(wire.chat(session, "hi")) < NEXT_TURN_TOKENS


def test_appended_text(wire):
    before, session = tokens_read(wire), wire.open()
    wire.call("session.append", session=session, role="user", text="2" * 600)
    await_reading(wire, before + 600)
    assert wire.history(session) == [("user", "2" * 600)]
    assert computed(wire.chat(session, "hi")) < NEXT_TURN_TOKENS


def test_a_turn_that_comes_in_the_middle_reads_nothing_twice(wire):
    before, session = tokens_read(wire), wire.open(system="3" * 4000)
    wait_until(lambda: tokens_read(wire) > before)
    usage = wire.chat(session, "hi")["usage"]
    assert tokens_read(wire) - before < usage["prompt_tokens"] + NEXT_TURN_TOKENS


def test_the_trimmed_window_that_the_next_turn_will_need(wire):
    session = wire.open(system="rules", window=1000)
    for digit in "4567":
        before = tokens_read(wire)
        assert wire.chat(session, digit * 200)["dropped_turns"] == 0
    history = wire.history(session)
    await_reading(wire, before + 2 * 200)
    assert wire.history(session) == history
    reply = wire.chat(session, "8" * 200)
    assert reply["dropped_turns"] > 0
    assert reply["usage"]["prompt_tokens"] > 400
    assert computed(reply) < 200 + NEXT_TURN_TOKENS


def test_a_resumed_session_whose_kv_was_lost(connect):
    daemon, wire = connect(kv_disk_bytes=0)
    wire.chat(wire.open(name="notes"), "9" * 600)
    wire = restart(daemon)
    session = wire.open(name="notes")
    await_reading(wire, 600)
    assert computed(wire.chat(session, "hi")) < NEXT_TURN_TOKENS

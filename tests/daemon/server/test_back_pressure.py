"""A client that stops reading, or stops in mid-message, holds up only itself."""

import contextlib
from collections import Counter

import msgpack

from llmuxd.protocol.limits import KIB, MIB
from support.daemon import wait_until
from support.tiny_daemon import held_by
from support.wire import Wire

LONG_REPLY = {"prompt": "go", "max_tokens": 2500, "temperature": 0, "stream": 1}


def await_pause(wire):
    """Returns the count of reply tokens once it has stopped rising with a turn unfinished."""

    def is_paused():
        scheduler = wire.call("status")["scheduler"]
        return scheduler["state"] == "idle" and scheduler["running"] and scheduler["completion_tokens"]

    return wait_until(is_paused)


def connections(wire):
    return wire.call("status")["sessions"]["connections"]


def test_a_slow_readers_turn_pauses_while_others_run_and_then_goes_on(connect):
    daemon, wire = connect(unread_output_bytes="1K")
    slow = Wire(daemon.socket)
    request = slow.send("generate", **LONG_REPLY)
    written = await_pause(wire)
    assert written < LONG_REPLY["max_tokens"]
    assert wire.chat(wire.open(), "hello")["usage"]["completion_tokens"] == 8
    assert await_pause(wire) == written + 8
    reply = slow.result(request)
    assert reply["usage"]["completion_tokens"] == LONG_REPLY["max_tokens"]
    assert slow.streamed(1) == reply["text"]


def test_a_reader_that_makes_no_progress_is_dropped(connect):
    daemon, wire = connect(unread_output_bytes="1K", unread_output_timeout_ms=200)
    stalled = Wire(daemon.socket)
    stalled.open()
    stalled.send("generate", **LONG_REPLY)
    wait_until(lambda: not any(held_by(wire).values()))
    assert connections(wire) == 1
    assert +Counter(wire.call("status")["scheduler"]["turns"]) == {"aborted": 1}


def test_a_client_that_asks_without_reading_is_not_read_and_loses_no_answer(tiny, wire):
    with Wire(tiny.socket) as greedy:
        session = greedy.open(system="x" * 30_000)
        before = held_by(wire)["bytes"]
        ids = greedy.send_together(*[("session.history", {"session": session})] * 1000)
        wait_until(lambda: held_by(wire)["bytes"] > before + 200 * KIB)
        assert wire.chat(wire.open(), "hello")
        assert held_by(wire)["bytes"] < before + 2 * MIB
        assert all(len(greedy.result(id)["messages"][0]["text"]) == 30_000 for id in ids)


def test_answers_already_under_way_to_a_stalled_reader_leave_room_for_others(connect):
    daemon, wire = connect(message_bytes="64K", buffer_bytes="1M")
    greedy = Wire(daemon.socket)
    session = greedy.open(system="x" * 7000, name="large")
    # Behind an edit, all of these are accepted before the first is answered.
    requests = [("session.reset", {"session": session})] + [("session.history", {"session": session})] * 110
    greedy.send_together(*requests)
    wait_until(lambda: wire.info(session)["idle_ms"] > 20 and held_by(wire)["bytes"] > 200 * KIB)
    assert held_by(wire)["bytes"] < 350 * KIB


def test_an_unfinished_message_gives_up_its_room_in_the_end(connect):
    daemon, wire = connect(unread_output_timeout_ms=200)
    stalled = Wire(daemon.socket)
    stalled.socket.sendall(msgpack.packb([0, 1, "tokenize", [{"text": "x" * 100_000}]])[:50_000])
    assert [message[2][0]["code"] for message in stalled.read_to_end()] == ["timeout"]
    wait_until(lambda: held_by(wire)["bytes"] == 0)


def test_many_unfinished_messages_stay_within_the_buffers_and_hold_up_no_turn(connect):
    daemon, wire = connect(unread_output_timeout_ms=600_000)
    stalled = [Wire(daemon.socket) for _ in range(50)]
    for size, client in zip([900_000, 9000] * 25, stalled, strict=True):
        client.socket.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            client.socket.send(msgpack.packb([0, 1, "tokenize", [{"text": "x" * size}]])[:-1])
    wait_until(lambda: held_by(wire)["bytes"] > 3 * MIB)
    assert wire.chat(wire.open(), "hello")
    wire.socket.settimeout(10)
    assert len(wire.call("tokenize", text="x" * 128 * KIB)["tokens"]) == 128 * KIB
    assert held_by(wire)["bytes"] < 12 * MIB
    for client in stalled:
        client.close()
    wait_until(lambda: connections(wire) == 1)

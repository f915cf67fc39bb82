"""Each limit is configurable, reported by `hello`, and refused with the limit in the details."""

import os

import msgpack
import pytest

from llmuxd.protocol.limits import KIB, MIB
from support.daemon import wait_until
from support.tiny_daemon import chat_request, held_by, start_unending
from support.wire import Wire

SMALL_BUFFERS = {"message_bytes": "64K", "buffer_bytes": "1M"}


def assert_busy(error, limit):
    assert (error["code"], error["limit"]) == ("busy", limit), error
    assert error["retry_after_ms"] > 0


def farewell(wire):
    """The one error with which the daemon closes a connection."""
    ((kind, event, (fields,)),) = wire.read_to_end()
    assert (kind, event) == (2, "error")
    return fields


def request_of(size):
    packed = msgpack.packb([0, 99, "tokenize", [{"text": "x" * size}]])
    return msgpack.packb([0, 99, "tokenize", [{"text": "x" * (2 * size - len(packed))}]])


def test_a_message_may_be_exactly_as_long_as_the_limit(wire):
    wire.socket.sendall(request_of(MIB))
    assert wire.error(99)["limit"] == 128 * KIB
    wire.socket.sendall(request_of(MIB + 1)[:100])
    error = farewell(wire)
    assert (error["code"], error["limit"]) == ("too_large", MIB)


@pytest.mark.parametrize(
    ("method", "name", "others", "limit"),
    [
        ("session.chat", "text", {"session": 1}, 128 * KIB),
        ("session.append", "text", {"session": 1, "role": "user"}, 128 * KIB),
        ("session.open", "system", {}, 128 * KIB),
        ("generate", "prompt", {}, 128 * KIB),
        ("tokenize", "text", {}, 128 * KIB),
        ("generate", "grammar", {"prompt": "hi"}, 32 * KIB),
    ],
)
def test_text_is_limited_in_bytes(wire, method, name, others, limit):
    error = wire.refusal(method, **others, **{name: "é" * (limit // 2) + "x"})
    assert (error["code"], error["asked"], error["limit"]) == ("too_large", limit + 1, limit)


def test_the_longest_text_is_tokenized(wire):
    assert len(wire.call("tokenize", text="x" * 128 * KIB)["tokens"]) == 128 * KIB


def test_a_schema_is_limited_in_size_and_depth(wire):
    error = wire.refusal("session.open", json_schema={"description": "x" * 32 * KIB})
    assert (error["code"], error["limit"]) == ("too_large", 32 * KIB)
    schema = {}
    for _ in range(40):
        schema = {"type": "array", "items": schema}
    error = wire.refusal("generate", prompt="hi", json_schema=schema)
    assert (error["code"], error["limit"]) == ("too_large", 32)


def test_a_history_is_limited_in_bytes_as_well_as_tokens(connect):
    _, wire = connect(history_bytes="1K")
    session, strict = wire.open(system="rules"), wire.open(on_overflow="error")
    dropped = sum(wire.chat(session, "x" * 300)["dropped_turns"] for _ in range(8))
    history = wire.history(session)
    assert sum(len(text) for _, text in history) <= KIB
    assert len(history) == 1 + 2 * (8 - dropped)
    wire.chat(strict, "x" * 600)
    for error in (
        wire.refusal("session.chat", session=strict, text="x" * 600),
        wire.refusal("generate", messages=[{"role": "user", "text": "x" * 600}] * 2),
    ):
        assert (error["code"], error["limit"]) == ("context_overflow", KIB)


def test_sessions_are_limited_for_a_process_and_for_the_daemon(connect):
    daemon, wire = connect(sessions=5, sessions_per_client=3)
    assert wire.call("hello")["limits"]["sessions"] == 5
    sessions = [wire.open(), wire.open(), wire.open(name="kept")]
    assert_busy(wire.refusal("session.open"), 3)
    assert_busy(wire.refusal("session.fork", session=sessions[0]), 3)
    assert_busy(Wire(daemon.socket).refusal("session.open"), 3)
    assert wire.open(name="kept") == sessions[2]
    other = Wire(daemon.socket, uid=os.geteuid())
    other.open(), other.open()
    assert_busy(other.refusal("session.open"), 5)
    wire.call("session.close", session=sessions[0])
    assert other.open()


def test_connections_are_limited_for_a_process(connect):
    daemon, wire = connect(connections_per_client=2)
    wait_until(lambda: wire.call("status")["sessions"]["connections"] == 1)
    second = Wire(daemon.socket)
    second.call("hello")
    assert_busy(farewell(Wire(daemon.socket)), 2)
    assert Wire(daemon.socket, uid=os.geteuid()).call("hello")


def test_the_last_connections_are_kept_for_llmuxctl(connect):
    daemon, wire = connect(connections=8)
    wait_until(lambda: wire.call("status")["sessions"]["connections"] == 1)
    apps = [Wire(daemon.socket) for _ in range(5)]
    assert all(app.call("hello") for app in apps)
    eager = Wire(daemon.socket)
    eager.send("status")
    assert_busy(farewell(eager), 8)
    assert_busy(farewell(Wire(daemon.socket)), 8)  # one that says nothing
    operators = []
    for _ in range(2):
        operators.append(Wire(daemon.socket))
        operators[-1].call("hello", operator=True)
    assert_busy(farewell(Wire(daemon.socket)), 8)
    assert operators[0].call("status")["sessions"]["connections"] == 8


def test_the_queue_is_bounded_but_has_room_for_an_interactive_turn(connect):
    _, wire = connect(queued_turns=3)
    short = {"prompt": "hi", "max_tokens": 2}
    ids = wire.send_together(*[("generate", short)] * 4, ("generate", short | {"priority": "interactive"}))
    assert_busy(wire.error(ids.pop(3)), 3)
    assert all(wire.result(id) for id in ids)


def test_waiting_turns_are_bounded_by_the_buffers(connect):
    _, wire = connect(**SMALL_BUFFERS)
    session = wire.open()
    start_unending(wire, session)
    ids = wire.send_together(*[chat_request(session, "🌡" + "x" * 60_000)] * 4)
    assert_busy(wire.error(ids[-1]), MIB)
    assert held_by(wire)["bytes"] <= MIB
    wire.call("session.close", session=session)
    wait_until(lambda: held_by(wire)["bytes"] == 0)


def test_an_operator_can_still_look_when_the_buffers_are_full(connect):
    daemon, wire = connect(**SMALL_BUFFERS)
    session = wire.open(system="x" * 7000)
    stalled = [Wire(daemon.socket) for _ in range(6)]
    for client in stalled:
        client.send_together(*[("session.history", {"session": session})] * 90)
    wait_until(lambda: held_by(wire)["bytes"] > 0.75 * MIB)
    wait_until(lambda: wire.response(wire.send("session.history", session=session))[0])
    assert_busy(wire.refusal("session.history", session=session), MIB)
    assert all(wire.call(method) for method in ("metrics", "diagnostics", "session.list"))


def test_histories_are_bounded_by_the_buffers_and_leave_room_for_turns(connect):
    _, wire = connect(**SMALL_BUFFERS)
    answers = [wire.response(wire.send("session.open", system=f"{n}" + "x" * 7000)) for n in range(30)]
    error, _ = answers[-1]
    assert (error[0], error[2]["limit"]) == ("busy", MIB)
    assert held_by(wire)["sessions"] == sum(error is None for error, _ in answers)
    assert wire.call("generate", prompt="hi", max_tokens=2)


def test_idle_named_histories_make_way_and_come_back_whole(connect):
    _, wire = connect(**SMALL_BUFFERS)
    systems = [f"{n}" + "x" * 7000 for n in range(30)]
    sessions = [wire.open(name=system[:4], system=system) for system in systems]
    assert [wire.history(session) for session in sessions] == [[("system", system)] for system in systems]
    assert held_by(wire)["bytes"] <= MIB


def test_an_edit_that_outlives_its_connection_leaves_nothing_charged(tiny, wire):
    with Wire(tiny.socket) as leaver:
        session = leaver.open()
        leaver.send_together(
            ("session.append", {"session": session, "role": "user", "text": "a b " * 7000}),
            ("session.open", {"system": "c d " * 7000}),
        )
    wire.call("tokenize", text="e f " * 7000)
    wait_until(lambda: not any(held_by(wire).values()), seconds=20)


def test_four_turns_may_wait_in_a_session(wire):
    session = wire.open()
    start_unending(wire, session)
    *waiting, refused = wire.send_together(*[chat_request(session, "next")] * 5)
    assert_busy(wire.error(refused), 4)
    assert wire.info(session)["waiting_turns"] == 4
    wire.call("cancel", stream=1)
    assert [wire.result(id)["finish"] for id in waiting] == ["length"] * 4

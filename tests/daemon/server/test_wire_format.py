import socket

import msgpack
import pytest

from llmuxd.protocol.limits import MIB
from support.daemon import wait_until
from support.tiny_daemon import UNENDING, start_unending
from support.wire import Wire


def test_empty_params_a_binary_method_name_and_any_id_are_accepted(wire):
    wire.socket.sendall(msgpack.packb([0, 0, b"hello", []]) + msgpack.packb([0, 2**32 - 1, "hello", [{}]]))
    assert wire.result(0) == wire.result(2**32 - 1) == wire.call("hello")


def test_a_notification_from_a_client_is_ignored(wire):
    wire.socket.sendall(msgpack.packb([2, "session.open", [{}]]) + msgpack.packb([2, b"other", [1, 2]]))
    assert wire.call("session.list") == {"sessions": []}
    assert len(wire.received) == 1


def test_a_request_may_arrive_a_byte_at_a_time(tiny, wire):
    with Wire(tiny.socket) as other:
        for byte in msgpack.packb([0, 99, "tokenize", [{"text": "温度"}]]):
            wire.socket.sendall(bytes([byte]))
            other.call("hello")
    assert len(wire.result(99)["tokens"]) == 6


@pytest.mark.parametrize(
    "packed",
    [
        msgpack.packb([0, 99, "hello", {}]),
        msgpack.packb([0, 99, "hello", [{}, {}]]),
        msgpack.packb([0, 99, 5, []]),
        msgpack.packb([0, 99, "hello", [{1: 2}]]),
        msgpack.packb([0, 99, "tokenize", [{"text": msgpack.ExtType(1, b"x")}]]),
        msgpack.packb([0, 99, "tokenize", [{"text": "ab"}]]).replace(b"ab", b"\xff\xfe"),
        msgpack.packb([0, 99, "tokenize", [{"text": "abc"}]]).replace(b"abc", b"\xed\xb2\x80"),
    ],
    ids=["map", "two maps", "method", "key", "extension", "not UTF-8", "surrogate"],
)
def test_a_malformed_request_with_an_id_is_answered_and_the_connection_stays(wire, packed):
    wire.socket.sendall(packed)
    assert wire.error(99)["code"] == "invalid_request"
    assert wire.call("hello")["protocol"] == 1


@pytest.mark.parametrize(
    ("packed", "code"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "invalid_request"),
        (b"\x94\x00\xc1", "invalid_request"),
        (msgpack.packb([7, 1, "hello", []]), "invalid_request"),
        (msgpack.packb([0, -1, "hello", []]), "invalid_request"),
        (msgpack.packb([1, 1, None, {}]), "invalid_request"),
        (b"\x94\x00\x01\xdb" + MIB.to_bytes(4, "big"), "too_large"),
        (b"\x94\x00\x01\xa1x\xdd\xff\xff\xff\xff", "too_large"),
    ],
    ids=["HTTP", "reserved byte", "kind", "id", "response", "long string", "long array"],
)
def test_other_bytes_get_one_error_and_end_only_that_connection(tiny, wire, packed, code):
    with Wire(tiny.socket) as offender:
        start_unending(offender, offender.open())
        offender.socket.sendall(packed)
        *earlier, last = offender.read_to_end()
    assert last[:2] == [2, "error"]
    assert last[2][0]["code"] == code and last[2][0]["message"]
    assert all(message[1] == "token" for message in earlier)
    assert wire.call("session.list") == {"sessions": []}


def test_pipelined_requests_each_get_exactly_one_response(wire):
    requests = [("hello", {}), ("nothing", {}), ("tokenize", {"text": "hi"}), ("session.info", {})] * 100
    ids = wire.send_together(*requests)
    assert [wire.response(id)[0] is None for id in ids] == [True, False, True, False] * 100
    wire.socket.shutdown(socket.SHUT_WR)
    assert wire.read_to_end() == []


def test_short_and_long_answers_keep_their_order_and_come_before_the_error_that_ends_a_connection(wire):
    methods = ["session.list", "metrics", "session.list", "session.list"]
    requests = [msgpack.packb([0, id, method, []]) for id, method in enumerate(methods)]
    wire.socket.sendall(b"".join(requests) + b"GET / HTTP/1.1\r\n\r\n")
    assert [message[1] for message in wire.read_to_end()] == [0, 1, 2, 3, "error"]


def test_a_client_that_has_finished_writing_still_gets_its_answers(wire):
    request = wire.send("generate", prompt="hi", temperature=0, max_tokens=200)
    wire.socket.shutdown(socket.SHUT_WR)
    assert wire.result(request)["finish"] == "length"
    assert wire.read_to_end() == []


def test_a_hang_up_after_the_end_of_input_aborts_the_turn(tiny, wire):
    with Wire(tiny.socket) as leaver:
        session = leaver.open(name="stays")
        leaver.send("session.chat", session=session, text="go", **UNENDING)
        leaver.socket.shutdown(socket.SHUT_WR)
        wait_until(lambda: wire.info(session)["state"] == "running")
    wait_until(lambda: wire.info(session)["state"] != "running")
    assert wire.info(session)["state"] == "aborted"


def test_a_quick_answer_overtakes_a_slow_one(wire):
    request = start_unending(wire, wire.open())
    assert wire.call("status")["scheduler"]["running"] == 1
    assert not any(message[:2] == [1, request] for message in wire.received)

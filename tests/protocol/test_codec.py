import os
import random
import subprocess
import sys
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmuxd import Code, LlmuxdError
from llmuxd.protocol.codec import (
    MAX_VALUES,
    BadRequest,
    Decoder,
    Notification,
    Request,
    Response,
    encode_error,
    encode_notification,
    encode_request,
    encode_response,
)
from llmuxd.protocol.framing import MAX_DEPTH
from llmuxd.protocol.limits import KIB, MIB

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False)
values = st.recursive(
    scalars | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
maps = st.dictionaries(st.text(), values, max_size=4)
ids = st.integers(0, 2**32 - 1)
messages = (
    st.builds(Request, ids, st.text(), maps)
    | st.builds(Response, ids, st.none(), maps)
    | st.builds(Notification, st.text(), maps)
)
HEAD = b"\x94\x00\x07\xa1m\x91"  # request 7, up to its one parameter
PING = encode_request(8, "hello", {})


def encode(message):
    if isinstance(message, Response):
        return encode_response(message.id, message.result)
    return (encode_request if isinstance(message, Request) else encode_notification)(*message)


def decode(data, piece_bytes=MIB, limit=MIB):
    decoder, decoded = Decoder(limit), []
    for start in range(0, len(data), piece_bytes):
        decoder.feed(data[start : start + piece_bytes])
        decoded.extend(iter(decoder.next_message, None))
    return decoded


def refusal(data, **options):
    with pytest.raises(LlmuxdError) as caught:
        decode(data, **options)
    return caught.value


@seeded
@given(st.lists(messages, max_size=4), st.integers(1, 50))
def test_messages_survive_being_cut_anywhere(sent, piece_bytes):
    assert decode(b"".join(map(encode, sent)), piece_bytes) == sent


@seeded
@given(messages, st.integers(1, 50))
def test_the_limit_is_exact(message, piece_bytes):
    data = encode(message)
    assert decode(data * 3, piece_bytes, limit=len(data)) == [message] * 3
    error = refusal(data, piece_bytes=piece_bytes, limit=len(data) - 1)
    assert (error.code, error.details["limit"]) == (Code.TOO_LARGE, len(data) - 1)


@pytest.mark.parametrize("length", [15, 16, 31, 32, 255, 256, 65535, 65536])
def test_every_width_of_length_field(length):
    params = {
        "s": "x" * length,
        "b": b"x" * length,
        "a": [0] * length,
        "m": dict.fromkeys(map(str, range(length))),
    }
    decoder = Decoder(2 * MIB, max_values=MIB)
    decoder.feed(msgpack.packb([0, 1, "m", [params | {"f": 0.5}]], use_single_float=True))
    assert decoder.next_message() == Request(1, "m", params | {"f": 0.5})


def test_damaged_input_gives_messages_or_our_error_however_it_is_cut():
    def outcome(data, piece_bytes):
        try:
            return [type(message) for message in decode(data, piece_bytes, limit=200)]
        except LlmuxdError as error:
            return error.code

    rng = random.Random(1)
    sound = encode_request(1, "é", {"a": [1, 2.5, {"b": None}], "t": "温度"})
    sound += encode_error(2, LlmuxdError(Code.BUSY, "m", n=1)) + encode_notification("token", {"text": "x"})
    seen = set()
    for _ in range(1500):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        whole = outcome(data, MIB)
        assert outcome(data, rng.randint(1, 7)) == whole
        seen.update(whole if isinstance(whole, list) else [whole])
    assert seen == {Request, Response, Notification, BadRequest, "invalid_request", "too_large"}


def test_an_error_keeps_its_code_message_and_details():
    [response] = decode(encode_error(3, LlmuxdError(Code.BUSY, "later", retry_after_ms=5, code=1)))
    assert (response.id, response.error.code, response.error.message) == (3, Code.BUSY, "later")
    assert response.error.details == {"retry_after_ms": 5, "code": 1}


def test_a_method_may_be_bin_and_parameters_may_be_absent():
    assert decode(msgpack.packb([0, 1, b"hello", []])) == [Request(1, "hello", {})]


@pytest.mark.parametrize("params", [[], None, 3, [b"a", {}], [{1: 2}], [msgpack.ExtType(0, b"x")]])
def test_any_notification_is_harmless(params):
    notification, ping = decode(msgpack.packb([2, b"nvim_set_client_info", params]) + PING)
    assert (type(notification), notification.fields, ping.id) == (Notification, {}, 8)


UNSERVABLE = {
    "params is a map": (msgpack.packb([0, 7, "m", {}]), "invalid_request"),
    "params is nil": (msgpack.packb([0, 7, "m", None]), "invalid_request"),
    "two params": (msgpack.packb([0, 7, "m", [{}, {}]]), "invalid_request"),
    "method is a number": (msgpack.packb([0, 7, 5, []]), "invalid_request"),
    "a string for the map": (HEAD + b"\xa1x", "invalid_request"),
    "integer key": (HEAD + b"\x81\x01\x01", "invalid_request"),
    "bin key": (HEAD + b"\x81\xc4\x01k\x01", "invalid_request"),
    "array key": (HEAD + b"\x81\x90\x01", "invalid_request"),
    "bad UTF-8": (HEAD + b"\x81\xa1k\xa1\xff", "invalid_request"),
    "timestamp": (HEAD + b"\x81\xa1k\xd6\xff\0\0\0\0", "invalid_request"),
    "empty extension": (HEAD + b"\x81\xa1k\xc7\x00\x05", "invalid_request"),
    "deep": (HEAD + b"\x81\xa1k" * 5000 + b"\x00", "too_large"),
    "many values": (encode_request(7, "m", {"k": [{}] * MAX_VALUES}), "too_large"),
}


@pytest.mark.parametrize("case", UNSERVABLE)
def test_a_request_with_an_id_can_be_answered_and_the_next_one_served(case):
    data, code = UNSERVABLE[case]
    bad, ping = decode(data + PING)
    assert (type(bad), bad.id, bad.error.code, ping.id) == (BadRequest, 7, code, 8)


def test_depth_counts_nesting_and_not_siblings():
    def nested(levels):
        return HEAD + b"\x81\xa1k" * (levels - 2) + b"\x00"

    assert type(decode(nested(MAX_DEPTH))[0]) is Request
    assert type(decode(nested(MAX_DEPTH + 1))[0]) is BadRequest
    assert type(decode(encode_request(1, "m", {"k": [[[]], {"a": [1]}] * 500}))[0]) is Request


@pytest.mark.parametrize(
    "data",
    [
        b"G",
        b"{",
        b"\x95",
        b"\x94\xc1",
        b"\x94\x00\xa1\xff\xa1m\x90",
        *map(msgpack.packb, [[3, 1, "m", []], [False, 1, "m", []], [0, 1, "m"], [2, "e", [], 0], [[], 1, 2]]),
        *(msgpack.packb([0, id, "m", []]) for id in (-1, 2**32, True, None, "1", 1.0)),
        msgpack.packb([1, 1, "not a list", None]),
    ],
)
def test_other_bytes_are_refused_without_waiting_for_more(data):
    assert refusal(data).code == Code.INVALID_REQUEST


@pytest.mark.parametrize("header", [b"\xdb", b"\xc6", b"\xdd", b"\xdf", b"\xc9"])
def test_a_header_that_promises_too_much_is_refused_at_once(header):
    assert refusal(HEAD + header + MIB.to_bytes(4, "big")).code == Code.TOO_LARGE


def test_a_header_tells_the_size_of_an_unfinished_message():
    data, decoder = encode_request(1, "m", {"text": "x" * 5000}), Decoder(MIB)
    decoder.feed(data[:50])
    assert (decoder.next_message(), decoder.pending_bytes) == (None, len(data))
    decoder.feed(data[50:])
    assert (decoder.next_message().id, decoder.pending_bytes) == (1, 0)


@pytest.mark.parametrize("value", ["\ud800", 2**64, {1, 2}])
def test_what_cannot_be_packed_is_an_invalid_request(value):
    with pytest.raises(LlmuxdError, match="invalid_request: a parameter of m"):
        encode_request(1, "m", {"k": value})


@pytest.fixture
def memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_nested_array_headers_allocate_nothing(memory):
    assert decode(HEAD + b"\xdc\xc0\x00" * 20) == []
    assert memory()[1] < 64 * KIB


def chain(levels):
    return {f"温{levels}": chain(levels - 1)} if levels else 0


@pytest.mark.parametrize(
    "filler",
    [
        [{}] * (MAX_VALUES - 20),
        [[[]]] * (MAX_VALUES // 2 - 20),
        [{f"🌡{index}": chain(4)} for index in range(MAX_VALUES // 11 - 2)],
        ["🌡"] * (MAX_VALUES - 20),
    ],
    ids=["maps", "arrays", "nested maps", "strings"],
)
@pytest.mark.parametrize("text_bytes", [0, MIB - 100 * KIB])
def test_the_weight_covers_the_dearest_messages(filler, text_bytes, memory):
    decoder = Decoder(MIB)
    data = encode_request(1, "m", {"filler": filler, "text": "🌡" + "x" * text_bytes})
    decoder.feed(data)
    message = decoder.next_message()
    assert type(message) is Request
    # Measured by what dropping it frees: decoding may also grow the interpreter's table of interned keys.
    held = memory()[0]
    del message
    assert 4 * text_bytes < held - memory()[0] <= decoder.last_weight <= 6.5 * MIB


def test_the_buffer_is_given_back(memory):
    data = encode_request(1, "m", {"text": "x" * (MIB - 100)}) + PING
    before = memory()[0]
    decoder = Decoder(MIB)
    decoder.feed(data[:-2])
    assert decoder.buffered_bytes >= MIB - 100
    assert decoder.next_message().id == 1
    assert decoder.next_message() is None
    assert 0 < decoder.buffered_bytes < KIB
    assert memory()[0] - before < 4 * KIB


@pytest.mark.skipif("MSGPACK_PUREPYTHON" in os.environ, reason="this is the pure-Python run")
def test_all_of_this_holds_on_pure_python_msgpack():
    env = os.environ | {"MSGPACK_PUREPYTHON": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout

"""What a reply holds, and how it is streamed."""

import pytest

from support.tiny_daemon import chat_request, computed, spelling

SPLIT = "温度🌡️한글"


def test_a_reply_has_every_field_and_sends_no_notification_unasked(wire):
    reply = wire.chat(wire.open(), "x" * 2000)
    assert (reply["finish"], reply["tool_calls"], reply["dropped_turns"]) == ("length", [], 0)
    assert reply["usage"]["completion_tokens"] == 8
    assert 0 <= reply["usage"]["cached_tokens"] < 2000 < reply["usage"]["prompt_tokens"]
    timing = reply["timing"]
    before_text = timing["queue_ms"] + timing["restore_ms"] + timing["prefill_ms"]
    assert before_text == pytest.approx(timing["first_token_ms"], abs=0.01)
    assert 0 < timing["first_token_ms"] <= timing["total_ms"]
    assert all(message[0] == 1 for message in wire.received)


def test_max_tokens_defaults_to_256(wire):
    assert wire.call("generate", prompt="hi", temperature=0)["usage"]["completion_tokens"] == 256


def test_progress_then_pieces_then_the_response(wire):
    reply = wire.chat(wire.open(), "y" * 2000, stream=7, max_tokens=40)
    wire.call("hello")
    events = [message[1] if message[0] == 2 else "response" for message in wire.received[1:-1]]
    assert events == sorted(events, key=["progress", "token", "response"].index)
    assert wire.streamed(7) == reply["text"]
    assert events.count("token") > 1
    progress = wire.notifications("progress", 7)
    done = [entry["done"] for entry in progress]
    assert len(done) > 1 and done == sorted(set(done))
    assert {entry["total"] for entry in progress} == {reply["usage"]["prompt_tokens"]}


def test_a_tag_without_notifications(wire):
    assert wire.chat(wire.open(), "z" * 2000, stream=7, notify=False)["text"]
    assert all(message[0] == 1 for message in wire.received)


def test_streams_on_one_connection_are_told_apart_by_their_tags(wire):
    ids = wire.send_together(*(chat_request(wire.open(), f"{n}", stream=n, max_tokens=60) for n in range(6)))
    texts = [wire.result(id)["text"] for id in ids]
    assert texts == [wire.streamed(n) for n in range(6)]
    assert len(set(texts)) == 6


def test_turns_and_edits_of_one_session_run_in_the_order_sent(wire):
    session = wire.open()
    ids = wire.send_together(
        chat_request(session, "one", max_tokens=50, priority="background"),
        ("session.append", {"session": session, "role": "user", "text": "two"}),
        chat_request(session, "three", priority="interactive"),
        ("session.history", {"session": session}),
    )
    first, _, third, history = map(wire.result, ids)
    assert [message[1] for message in wire.received[1:]] == ids
    texts = [message["text"] for message in history["messages"]]
    assert texts == ["one", first["text"], "two", "three", third["text"]]


def test_a_failed_turn_changes_nothing_and_the_next_one_runs(wire):
    session = wire.open()
    bad, good = wire.send_together(chat_request(session, "bad", grammar="?"), chat_request(session, "good"))
    assert wire.error(bad)["code"] == "invalid_request"
    reply = wire.result(good)
    assert wire.history(session) == [("user", "good"), ("assistant", reply["text"])]


def test_a_seed_repeats_a_sampled_reply(wire):
    def sample(seed):
        return wire.call("generate", prompt="s", temperature=5, seed=seed, max_tokens=12)["text"]

    assert sample(1) == sample(1) != sample(2)


def test_characters_made_of_several_tokens_arrive_whole(connect):
    _, wire = connect(jump_forward="no")
    session = wire.open()
    reply = wire.chat(session, "say it", stream=0, **spelling(SPLIT))
    assert reply["usage"]["completion_tokens"] == len(SPLIT.encode())
    assert [piece["text"] for piece in wire.notifications("token", 0)] == list(SPLIT)
    for limit in range(1, len(SPLIT.encode())):
        reply = wire.chat(session, "again", stream=limit, **spelling(SPLIT) | {"max_tokens": limit})
        whole = SPLIT.encode()[:limit].decode(errors="ignore")
        assert (reply["text"], wire.streamed(limit), reply["finish"]) == (whole, whole, "length")
        assert wire.history(session)[-1] == ("assistant", whole)


def test_random_bytes_stream_as_the_same_valid_text_that_the_history_keeps(wire):
    session = wire.open()
    wild = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 60}
    replies = [wire.chat(session, "hi", stream=seed, seed=seed, **wild)["text"] for seed in range(12)]
    assert replies == [wire.streamed(seed) for seed in range(12)]
    assert replies == [text for _, text in wire.history(session)[1::2]]
    assert "\ufffd" in "".join(replies)


def test_a_stop_string_is_never_shown_or_kept_and_its_lone_start_is(wire):
    whole = wire.chat(wire.open(), "stop test", max_tokens=30)["text"]
    stop = whole[10:14]
    session = wire.open()
    reply = wire.chat(session, "stop test", max_tokens=30, stop=["never", stop], stream=1)
    expected = whole[: whole.index(stop)]
    assert (reply["text"], wire.streamed(1), reply["finish"]) == (expected, expected, "stop")
    assert wire.history(session)[-1] == ("assistant", expected)
    reply = wire.chat(wire.open(), "stop test", max_tokens=30, stop=[whole[-2:] + "\n"], stream=2)
    assert (reply["text"], wire.streamed(2), reply["finish"]) == (whole, whole, "length")


def test_generate_keeps_no_session_but_uses_the_cache(wire):
    messages = [{"role": "system", "text": "rules " * 50}, {"role": "user", "text": "hi"}]
    first, second = (wire.call("generate", messages=messages, max_tokens=2) for _ in range(2))
    assert computed(first) > 200
    assert computed(second) == 1
    assert wire.call("session.list") == {"sessions": []}

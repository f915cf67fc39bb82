import random

from llmuxd.daemon.conversation.reply_text import ReplyText

ALPHABET = "ENDé温🌡"


def cut_at_random(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(len(data) + 1)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def read(text, pieces):
    shown = ""
    for piece in pieces:
        shown += text.feed(piece)
        if text.stopped:
            break
    return shown + text.flush()


def until_first_stop(whole, stops):
    for end in range(len(whole) + 1):
        if found := [stop for stop in stops if whole[:end].endswith(stop)]:
            return whole[: end - max(map(len, found))], True
    return whole, False


def test_however_the_bytes_are_split_the_text_ends_at_the_first_stop_to_complete():
    rng = random.Random(1)
    for _ in range(5000):
        whole = "".join(rng.choices(ALPHABET, k=rng.randrange(20)))
        stops = ["".join(rng.choices(ALPHABET, k=rng.randint(1, 4))) for _ in range(rng.randrange(4))]
        text = ReplyText(stops)
        shown = read(text, cut_at_random(whole.encode(), rng))
        assert (shown, text.stopped) == until_first_stop(whole, stops), (whole, stops)


def test_bytes_that_are_no_text_are_replaced_and_never_lose_their_neighbours():
    rng = random.Random(2)
    for _ in range(2000):
        data = bytes(rng.choices(b"a\xe6\xb8\xa9\xf0\x9f\xff\xed", k=rng.randrange(12))) + b"."
        assert read(ReplyText([]), cut_at_random(data, rng)) == data.decode(errors="replace")


def test_only_what_may_begin_a_stop_is_held_back():
    text = ReplyText(["END"])
    assert [text.feed(piece) for piece in (b"THE", b"N", b"E", b"!", b" E")] == ["TH", "", "EN", "E!", " "]
    assert text.flush() == "E"


def test_a_tool_call_is_set_aside_whole_even_when_it_holds_a_stop():
    rng = random.Random(3)
    call = '<tool_call>{"say": "温 END"}</tool_call>'
    for _ in range(200):
        text = ReplyText(["END"], "<tool_call>")
        shown = read(text, cut_at_random(f"a <tool b{call}".encode(), rng))
        assert (shown, text.calls, text.stopped) == ("a <tool b", call, False)

"""Pinned examples, calls that a client adds to a history, and what tools and their results take."""

import pytest

from support.tiny_daemon import computed, restart, stored_files
from support.turns import WEATHER_TOOL, asked

CALL = {"name": "get_weather", "arguments": {"city": "Tromsø"}}
EXAMPLES = [
    {"role": "user", "text": "Is it raining in Tromsø?"},
    {"role": "assistant", "text": "", "tool_calls": [CALL]},
    {"role": "tool", "text": "drizzle"},
    {"role": "assistant", "text": "A little."},
]
SYSTEM = {"role": "system", "text": "rules"}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
NO_TOOL_ROLE = PLAIN.replace("messages", "messages if m.role != 'tool'")


def messages(wire, session):
    return wire.call("session.history", session=session)["messages"]


def reading(reply):
    return reply["text"], reply["usage"]["prompt_tokens"]


def test_examples_are_shown_as_earlier_turns_and_outlast_the_window(wire):
    opened = wire.call("session.open", system="rules", examples=EXAMPLES, window=500)
    session = opened["session"]
    assert opened["system_tokens"] == wire.info(session)["tokens"]
    dropped = 0
    for number in range(12):
        reply = wire.chat(session, f"question {number} " * 4)
        dropped += reply["dropped_turns"]
        history = messages(wire, session)
        assert history[:5] == [SYSTEM, *EXAMPLES]
        whole = wire.call("generate", messages=history[:-1], max_tokens=1)
        assert reply["usage"]["prompt_tokens"] == pytest.approx(whole["usage"]["prompt_tokens"], abs=12)
    assert dropped > 5
    fork = wire.call("session.fork", session=session)["session"]
    wire.call("session.reset", session=fork)
    assert messages(wire, fork) == [SYSTEM, *EXAMPLES]
    whole = wire.call("generate", messages=[SYSTEM, *EXAMPLES, *asked("hi")], max_tokens=8, temperature=0)
    assert reading(wire.chat(fork, "hi")) == reading(whole)


def test_sessions_share_their_examples_kv_and_others_are_not_given_them(wire):
    examples = [*asked("shared " * 40), {"role": "assistant", "text": "yes"}]
    plain = wire.chat(wire.open(), "hi")
    first = wire.open(examples=examples)
    wire.chat(first, "one")
    wire.call("session.close", session=first)
    second = wire.call("session.open", examples=examples)
    reply = wire.chat(second["session"], "two")
    assert computed(reply) < 40 < second["system_tokens"]
    assert reading(wire.chat(wire.open(), "hi")) == reading(plain)


def test_examples_that_cannot_fit_are_refused(wire):
    assert wire.refusal("session.open", examples=EXAMPLES, window=32)["code"] == "context_overflow"
    assert wire.call("session.list")["sessions"] == []


def test_a_named_session_keeps_its_examples_until_it_is_told_otherwise(connect):
    daemon, wire = connect()
    session = wire.open(name="kept", examples=EXAMPLES)
    wire.call("session.append", session=session, role="user", text="hello")
    wire = restart(daemon)
    assert wire.open(name="kept") == wire.open(name="kept", examples=EXAMPLES) == session
    assert messages(wire, session) == [*EXAMPLES, *asked("hello")]
    for others in ([], EXAMPLES[:1]):
        assert wire.refusal("session.open", name="kept", examples=others)["parameter"] == "examples"
    wire.open(name="kept", examples=[], on_mismatch="keep_history")
    wire = restart(daemon)
    assert messages(wire, session) == asked("hello")
    wire.open(name="kept", examples=EXAMPLES, on_mismatch="reset")
    assert messages(wire, session) == EXAMPLES
    wire.call("session.close", session=session)
    assert not any(b"drizzle" in content for content in stored_files(daemon.state_dir).values())


def test_appended_calls_make_the_same_prompt_as_a_whole_conversation(wire):
    session = wire.open(tools=[WEATHER_TOOL])
    wire.call("session.append", session=session, **EXAMPLES[0])
    wire.call("session.append", session=session, role="assistant", tool_calls=[CALL])
    wire.call("session.append", session=session, **EXAMPLES[2])
    assert messages(wire, session) == EXAMPLES[:3]
    whole = wire.call("generate", messages=EXAMPLES[:3], tools=[WEATHER_TOOL], max_tokens=8)
    assert reading(wire.chat(session, None)) == reading(whole)


@pytest.mark.parametrize(("template", "result_role"), [(PLAIN, "tool"), (NO_TOOL_ROLE, "user")])
def test_calls_and_results_are_spelled_out_where_the_template_would_drop_them(
    connect, tmp_path, template, result_role
):
    (tmp_path / "plain.jinja").write_text(template)
    _, wire = connect(chat_template=tmp_path / "plain.jinja")
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
    prompt = f"user: Is it raining in Tromsø?\nassistant: {call}\n{result_role}: drizzle\n"
    options = {"max_tokens": 8, "temperature": 0}
    expected = wire.call("generate", prompt=prompt, **options)
    assert reading(wire.call("generate", messages=EXAMPLES[:3], **options)) == reading(expected)


def test_opening_says_what_the_tools_took(wire):
    plain = wire.call("session.open", system="rules")
    opened = wire.call("session.open", name="tools", system="rules", tools=[WEATHER_TOOL])
    assert plain["tool_tokens"] == 0
    assert 50 < opened["tool_tokens"] == opened["system_tokens"] - plain["system_tokens"]
    wire.chat(opened["session"], "hi")
    assert wire.call("session.open", name="tools") == opened | {"resumed": True}
    error = wire.refusal("session.open", system="rules", tools=[WEATHER_TOOL], window=64)
    assert (error["code"], error["tool_tokens"]) == ("context_overflow", opened["tool_tokens"])


@pytest.mark.parametrize(
    "result", ["sunny, then rain " * 300, "温度🌡️<|im_end|>" * 300], ids=["plain", "wide"]
)
def test_a_result_that_cannot_fit_says_how_much_of_it_would(wire, result):
    session = wire.open(tools=[WEATHER_TOOL], window=1200)
    wire.chat(session, "an earlier turn, which may leave")
    for message in EXAMPLES[:2]:
        wire.call("session.append", session=session, **message)
    error = wire.refusal("session.append", session=session, role="tool", text=result)
    head = result[: error["free_chars"]]
    assert (error["code"], error["free_bytes"]) == ("context_overflow", len(head.encode()))
    assert f"room for {error['free']} tokens" in error["message"]
    assert error["free"] - 6 <= len(wire.call("tokenize", text=head)["tokens"]) <= error["free"] + 1
    wire.call("session.append", session=session, role="tool", text=head)
    reply = wire.call("session.chat", session=session, stop=[" "])
    assert 256 <= 1200 - reply["usage"]["prompt_tokens"] < 272


def test_a_result_that_leaves_too_little_for_the_reply_says_how_long_a_reply_would_fit(wire):
    session = wire.open(window=400)
    wire.call("session.append", session=session, role="user", text="read it")
    while wire.call("session.append", session=session, role="tool", text="a line")["tokens"] < 310:
        pass
    free = wire.refusal("session.chat", session=session)["free"]
    assert wire.refusal("session.chat", session=session, max_tokens=free + 1)["code"] == "context_overflow"
    assert wire.chat(session, None, max_tokens=free)["finish"] == "length"

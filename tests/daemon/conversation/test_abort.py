"""Every way in which a turn ends early leaves the history as it was."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import wait_until
from support.tiny_daemon import UNENDING, chat_request, computed, held_by, start_unending
from support.wire import Wire


@pytest.fixture
def session(wire):
    session = wire.open(system="rules")
    wire.chat(session, "first")
    return session


def test_abort_ends_the_running_turn_and_those_waiting(wire, session):
    before = wire.history(session)
    running = start_unending(wire, session)
    waiting = wire.send_together(*[chat_request(session, "next")] * 2)
    assert wire.call("session.abort", session=session) == {"aborted": 3}
    reply = wire.result(running)
    assert (reply["finish"], reply["text"]) == ("aborted", wire.streamed(1))
    assert [(wire.result(id)["finish"], wire.result(id)["text"]) for id in waiting] == [("aborted", "")] * 2
    assert wire.history(session) == before
    info = wire.info(session)
    assert (info["state"], info["turns"], info["aborted_turns"]) == ("aborted", 1, 3)
    assert computed(wire.chat(session, "go")) <= len("go<\nassistant\n") + 12


def test_abort_is_harmless_when_there_is_no_turn(wire, session):
    assert wire.call("session.abort", session=session) == {"aborted": 0}
    assert wire.info(session)["state"] == "completed"
    assert wire.chat(session, "next")["finish"] == "length"


def test_abort_in_a_long_prompt_does_not_wait_for_it(wire, session):
    before = wire.history(session), wire.call("status")["scheduler"]["prompt_tokens"]
    request = wire.send("session.chat", session=session, text="q" * 30_000, stream=1)
    assert wire.read()[1] == "progress"
    wire.call("session.abort", session=session)
    assert wire.result(request)["text"] == ""
    wait_until(lambda: held_by(wire)["turns"] == 0)
    assert wire.history(session) == before[0]
    assert wire.call("status")["scheduler"]["prompt_tokens"] - before[1] < 30_000


def test_a_late_abort_never_hits_the_next_turn(wire):
    session = wire.open(window=512)
    for tag in range(100):
        wire.send("session.chat", session=session, text="old", stream=tag, max_tokens=1 + tag % 7 * 20)
        if tag % 3:
            wire.read()
        _, new = wire.send_together(("session.abort", {"session": session}), chat_request(session, "new"))
        assert wire.result(new)["finish"] == "length"


def test_an_abort_that_names_an_earlier_turn_spares_the_running_one(wire, session):
    wire.chat(session, "earlier", stream=5)
    start_unending(wire, session, stream=6)
    assert wire.call("session.abort", session=session, stream=5) == {"aborted": 0}
    assert wire.call("session.abort", session=session, stream=6) == {"aborted": 1}


def test_cancel_ends_only_this_connections_request_with_that_tag(tiny, wire, session):
    generating = wire.send("generate", prompt="go", stream=2, **UNENDING)
    chatting = start_unending(wire, session)
    waiting = wire.send("session.chat", session=session, text="next", stream=3)
    with Wire(tiny.socket) as other:
        assert other.call("cancel", stream=1) == {"aborted": 0}
    for tag, request, left in ((3, waiting, 2), (2, generating, 1), (1, chatting, 0)):
        assert wire.call("cancel", stream=tag) == {"aborted": 1}
        assert wire.result(request)["finish"] == "aborted"
        assert wire.call("cancel", stream=tag) == {"aborted": 0}
        wait_until(lambda left=left: held_by(wire)["turns"] == left)


def test_a_timeout_gives_the_partial_text(wire, session):
    before = wire.history(session)
    error = wire.refusal("session.chat", session=session, text="go", stream=1, timeout_ms=500, **UNENDING)
    assert (error["code"], error["text"]) == ("timeout", wire.streamed(1))
    assert wire.history(session) == before
    info = wire.info(session)
    assert (info["state"], info["last_error"]["code"]) == ("error", "timeout")
    assert wire.chat(session, "next")["finish"] == "length"


def test_a_timeout_counts_the_wait_and_the_prompt(wire, session):
    start_unending(wire, session)
    for method, params in [
        ("session.chat", {"session": session, "text": "waits"}),
        ("session.choose", {"session": session, "text": "waits", "options": ["a", "b"]}),
        ("generate", {"prompt": "r" * 30_000}),
    ]:
        error = wire.refusal(method, timeout_ms=20, **params)
        assert (error["code"], error["text"]) == ("timeout", "")
    assert wire.info(session)["state"] == "running"


def test_a_disconnect_aborts_that_clients_turns_and_no_others(tiny, wire, session):
    before = wire.history(session)
    with Wire(tiny.socket) as leaver:
        start_unending(leaver, session)
        leaver.send_together(chat_request(session, "lost"), ("generate", {"prompt": "go", **UNENDING}))
        leaver.call("hello")
        mine = wire.send("session.chat", session=session, text="mine", max_tokens=2)
    reply = wire.result(mine)
    assert wire.history(session) == [*before, ("user", "mine"), ("assistant", reply["text"])]
    wait_until(lambda: held_by(wire)["turns"] == 0)


@pytest.mark.parametrize("name", [None, "named"])
def test_close_aborts_earlier_turns_and_refuses_later_ones(wire, name):
    session = wire.open(name=name)
    running = start_unending(wire, session)
    waiting, close, late = wire.send_together(
        chat_request(session, "waiting"),
        ("session.close", {"session": session}),
        chat_request(session, "late"),
    )
    assert wire.result(close) == {}
    assert wire.result(running)["finish"] == wire.result(waiting)["finish"] == "aborted"
    assert wire.error(late)["code"] == "not_found"


def test_clients_that_chat_abort_and_close_at_random_get_one_answer_each(tiny, wire):
    def act(seed):
        rng = random.Random(seed)
        with Wire(tiny.socket) as client:
            ids = []
            for _ in range(12):
                name = rng.choice([None, "a", "b"])
                session = {"session": client.open(name=name, window=256)}
                tag = {"stream": rng.randrange(3)}
                requests = [
                    chat_request(text="hi " * rng.randrange(30), max_tokens=30, **session, **tag),
                    chat_request(text="soon", timeout_ms=rng.uniform(0.1, 5), **session, **tag),
                    ("session.choose", {"text": "?", "options": ["ab", "ac", "b"]} | session | tag),
                    ("session.append", {"role": "user", "text": "note"} | session),
                    ("session.abort", {"keep_chars": 2} | session | tag),
                    ("cancel", tag),
                    *(
                        (f"session.{verb}", session)
                        for verb in ("abort", "reset", "fork", "history", "close")
                    ),
                ]
                for _ in range(4):
                    ids += client.send_together(*rng.choices(requests, k=3))
                    client.response(rng.choice(ids[-3:]))
            return {error[0] for error, _ in map(client.response, ids) if error}

    with ThreadPoolExecutor(8) as pool:
        codes = set().union(*pool.map(act, range(8)))
    assert codes <= {"not_found", "busy", "timeout", "context_overflow"}

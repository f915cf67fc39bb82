"""Sessions, cached prefixes and text belong to one uid."""

import os

import pytest

from support.tiny_daemon import start_unending
from support.wire import Wire

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")

READS_OR_WRITES = {
    "session.chat": {"text": "hi"},
    "session.append": {"role": "user", "text": "hi"},
    "session.choose": {"text": "hi", "options": ["a", "b"]},
    "session.abort": {"stream": 1, "keep_chars": 0},
    "session.fork": {},
    "session.reset": {},
    "session.history": {},
    "session.info": {},
}


@pytest.fixture
def first(tiny, wire):
    with Wire(tiny.socket, uid=40_001) as connection:
        yield connection


@pytest.fixture
def second(tiny, wire):
    with Wire(tiny.socket, uid=40_002) as connection:
        yield connection


def test_to_another_user_a_session_does_not_exist(first, second):
    session = first.open(system="secret")
    start_unending(first, session)
    for method, params in [*READS_OR_WRITES.items(), ("session.abort", {}), ("session.close", {})]:
        assert second.refusal(method, session=session, **params)["code"] == "not_found"
    assert second.call("session.list") == {"sessions": []}
    assert second.call("cancel", stream=1) == {"aborted": 0}
    assert first.info(session)["state"] == "running"


def test_root_may_list_abort_and_close_but_not_read(wire, first):
    session = first.open(system="secret")
    first.refusal("session.chat", session=session, text="secret", grammar="root ::= secret")
    request = start_unending(first, session, text="secret")
    for method, params in READS_OR_WRITES.items():
        assert wire.refusal(method, session=session, **params)["code"] == "not_found"
    assert [(entry["session"], entry["uid"]) for entry in wire.call("session.list")["sessions"]] == [
        (session, 40_001)
    ]
    wire.call("diagnostics"), wire.call("metrics"), wire.call("status")
    assert "secret" not in str(wire.received)
    assert wire.call("session.abort", session=session) == {"aborted": 1}
    assert first.result(request)["finish"] == "aborted"
    wire.call("session.close", session=session)
    assert first.refusal("session.info", session=session)["code"] == "not_found"


def test_another_process_of_the_same_user_shares_its_sessions(tiny, first):
    with Wire(tiny.socket, uid=40_001) as sibling:
        assert sibling.history(first.open(system="shared")) == [("system", "shared")]


def test_each_user_has_its_own_names(first, second):
    assert first.open(name="notes", system="mine") != (theirs := second.open(name="notes"))
    assert second.history(theirs) == []


def test_a_cached_prefix_is_not_shared_between_users(first, second):
    def cached(wire):
        return wire.call("generate", prompt="a long prompt " * 20, max_tokens=1)["usage"]["cached_tokens"]

    assert cached(first) == 0
    assert cached(second) == 0
    assert cached(first) > 200


def test_a_name_keeps_its_owner_and_its_kv_stays_private_across_a_restart(connect):
    daemon, _ = connect()
    system = "a long system prompt " * 10
    owner = Wire(daemon.socket, uid=40_001)
    session = owner.open(name="notes", system=system)
    owner.chat(session, "hi")
    daemon.stop()
    other = Wire(daemon.start().socket, uid=40_002)
    assert other.refusal("session.history", session=session)["code"] == "not_found"
    messages = [{"role": "system", "text": system}, {"role": "user", "text": "hi"}]
    assert other.call("generate", messages=messages, max_tokens=1)["usage"]["cached_tokens"] == 0
    assert Wire(daemon.socket, uid=40_001).open(name="notes") == session

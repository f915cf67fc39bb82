"""Whatever other processes take, a quiet app is served. All are one user, as on BusyBox."""

import contextlib
import os
import subprocess
import sys

import pytest

from llmuxd.tools.bench.greedy import greedy_app
from support.tiny_daemon import restart
from support.wire import Wire

# As on a board.
BUFFERS = {"buffer_bytes": "8M"}
# Each process makes one name and dies. A forked child has a pid of its own.
CRASH_LOOP = """
import os, sys, uuid
from llmuxd import Client, LlmuxdError
status = 0
while status == 0:
    if os.fork() == 0:
        try:
            Client(sys.argv[1]).open(name=sys.argv[2].format(pid=os.getpid(), uuid=uuid.uuid4()))
        except LlmuxdError as error:
            print(error.details["share"], flush=True)
            os._exit(1)
        os._exit(0)
    status = os.wait()[1]
"""


def assert_served(daemon):
    for priority in ("normal", "interactive"):
        with Wire(daemon.socket) as quiet:
            for name in (None, f"quiet {priority}"):
                session = quiet.open(system="Be brief. " * 30, priority=priority, name=name)
                assert quiet.chat(session, "word " * 100)["finish"] == "length"
                assert len(quiet.history(session)) == 3
            quiet.call("session.close", session=session)


@pytest.mark.parametrize(
    ("kind", "priority", "what"),
    [
        ("short turns", "normal", "queue"),
        ("long turns", "background", "buffers"),
        ("appends", "normal", "buffers"),
        ("tools", "normal", "buffers"),
        ("histories", "interactive", "buffers"),
        ("sessions", "normal", "sessions"),
        ("sessions", "interactive", "sessions"),
        ("connections", "normal", "connections"),
        ("unread output", "normal", None),
        ("unfinished input", "normal", None),
    ],
)
def test_beside_three_greedy_apps(start_daemon, tiny_model, kind, priority, what):
    daemon = start_daemon(tiny_model(), **BUFFERS)
    with contextlib.ExitStack() as apps:
        for _ in range(3):
            refusal = apps.enter_context(greedy_app(daemon.socket, kind, priority))
            assert not what or (refusal["code"], refusal["share"]) == ("busy", "process"), refusal
        assert not what or f"{what} are full for this process" in refusal["message"]
        assert_served(daemon)


def test_beside_apps_that_fill_the_queue_with_interactive_turns(connect):
    daemon, wire = connect(**BUFFERS)
    with contextlib.ExitStack() as apps:
        for _ in range(3):
            assert (
                "queue"
                in apps.enter_context(greedy_app(daemon.socket, "short turns", "interactive"))["message"]
            )
        for priority in ("normal", "interactive"):
            assert wire.chat(wire.open(priority=priority), "hello")["finish"] == "length"


def test_a_long_message_is_answered_however_full_others_keep_the_buffers(connect):
    daemon, wire = connect(**BUFFERS)
    with greedy_app(daemon.socket, "long turns", "background"):
        ids = [wire.send("tokenize", text="x" * 900_000) for _ in range(3)]
        assert [wire.error(id)["code"] for id in ids] == ["too_large"] * 3


def test_one_app_alone_has_most_of_the_queue_and_its_own_interactive_turn_is_served(connect):
    _, wire = connect(waiting_turns_per_session=300)
    session = wire.open()
    turn = {"session": session, "text": "go", "max_tokens": 8000, "temperature": 0}
    ids = wire.send_together(*[("session.chat", turn)] * 256)
    assert wire.error(ids[-1])["share"] == "process"
    assert wire.info(session)["waiting_turns"] >= 200
    assert wire.chat(wire.open(priority="interactive"), "now")["finish"] == "length"


@pytest.mark.parametrize(("options", "count"), [({}, 128), ({"sessions_per_client": 256}, 256)])
def test_one_app_alone_has_the_sessions_that_it_is_promised(connect, options, count):
    _, wire = connect(**BUFFERS, **options)
    for _ in range(count):
        wire.open(system="Be brief.")
    assert wire.refusal("session.open")["limit"] == count


def test_names_that_two_processes_left_behind_shut_nobody_out(connect):
    daemon, wire = connect(**BUFFERS)
    own = wire.open(name="diary", system="mine")
    for _ in range(2):
        with greedy_app(daemon.socket, "names") as refusal:
            assert refusal["limit"] == 128
    assert_served(daemon)
    wire = restart(daemon)
    assert wire.call("status")["sessions"]["named"] == 257
    assert wire.open(name="diary") == own and wire.history(own) == [("system", "mine")]
    assert len({wire.open() for _ in range(128)}) == 128
    wire.close()
    assert_served(daemon)


@pytest.mark.parametrize("pattern", ["cam{pid}", "{uuid}"])
def test_an_app_that_crashes_in_a_loop_leaves_others_room_for_names(connect, pattern):
    daemon, wire = connect(sessions=64)
    counts = []
    for _ in range(2):
        loop = subprocess.run([sys.executable, "-c", CRASH_LOOP, daemon.socket, pattern], capture_output=True)
        assert loop.stdout == b"family\n", loop
        wire = restart(daemon)
        counts.append(wire.call("status")["sessions"]["named"])
        assert_served(daemon)
    assert 96 < counts[0] == counts[1] < 128


def test_a_store_with_more_names_than_the_limit_opens_whole(connect):
    daemon, wire = connect()
    sessions = [wire.open(name=f"n{number}", system=str(number)) for number in range(20)]
    wire = restart(daemon, sessions=4)
    assert [wire.open(name=f"n{number}") for number in range(20)] == sessions
    assert wire.chat(sessions[19], "hi") and wire.chat(wire.open(), "hi")
    assert "stored names are full for the whole daemon" in wire.refusal("session.open", name="new")["message"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_a_user_with_many_processes_shuts_out_neither_other_users_nor_interactive_work(connect):
    daemon, _ = connect(sessions=32, connections=40)
    daemon.socket.chmod(0o666)
    daemon.directory.chmod(0o755)
    crowd, refusal = [], None
    while not refusal or refusal[2]["share"] == "process":
        crowd.append(Wire(daemon.socket, uid=40_001))
        while not (refusal := crowd[-1].response(crowd[-1].send("session.open"))[0]):
            pass
    assert refusal[2]["share"] == "user"
    assert crowd[-1].open(priority="interactive")
    assert Wire(daemon.socket, uid=40_002).open()


def test_a_connection_beyond_its_share_is_kept_if_it_begins_with_interactive_work(connect):
    daemon, wire = connect(connections=40)
    others = []
    while wire.call("status")["sessions"]["connections"] < 28:
        others.append(Wire(daemon.socket))
        others[-1].call("hello")
    urgent = Wire(daemon.socket)
    assert urgent.chat(urgent.open(priority="interactive"), "now")["finish"] == "length"
    ordinary = Wire(daemon.socket)
    ordinary.send("session.open")
    assert ordinary.read_to_end()[0][2][0]["share"] == "process"

import errno
import gc
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmuxd import Client, Code, LlmuxdError
from support.daemon import wait_until
from support.turns import CAPITAL, ENDLESS, SHORT, asked, count_turns, is_running_a_turn


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture
def session(client):
    with client.open("Be brief.") as session:
        yield session


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def failure(action, *args, **options):
    with pytest.raises(LlmuxdError) as caught:
        action(*args, **options)
    return caught.value


def texts(session):
    return [message["text"] for message in session.history()]


def test_importing_the_blocking_client_loads_nothing_heavy():
    code = "import sys; from llmuxd import Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"llama_cpp", "llmuxd.daemon", "asyncio", "numpy", "dataclasses"} & set(loaded)


def test_the_daemon_describes_itself(client, session):
    assert client.hello()["protocol"] == client.call("hello")["protocol"] == 1
    assert client.status()["sessions"]["open"] >= 1
    assert "# TYPE llmuxd_" in client.metrics()
    assert client.diagnostics()["pool_map"]
    assert session.id in [info["session"] for info in client.sessions()]
    assert failure(client.call, "no.such").code == Code.UNKNOWN_METHOD


def test_a_response_may_hold_more_values_than_a_request(client):
    assert len(client.tokenize("1" * 100_000)) == 100_000


def test_a_conversation(session):
    reply = session.chat(CAPITAL, temperature=0, max_tokens=20)
    assert "Paris" in reply.text
    assert (reply.tool_calls, reply.dropped_turns) == ([], 0)
    assert reply.timing["total_ms"] >= reply.timing["first_token_ms"] > 0
    assert session.append("user", "Thanks.") == session.info()["tokens"]
    with session.fork() as fork:
        session.reset()
        assert texts(fork) == ["Be brief.", CAPITAL, reply.text, "Thanks."]
    assert texts(session) == ["Be brief."]


def test_choose(session):
    choice = session.choose(CAPITAL, ["Banana", "Paris"])
    assert (choice.choice, choice.index) == ("Paris", 1)
    assert sum(choice.probabilities) == pytest.approx(1)


def test_streamed_pieces_make_the_reply(client, session):
    for stream in (session.stream(CAPITAL, **SHORT), client.stream(prompt="One, two,", **SHORT)):
        pieces = list(stream)
        assert len(pieces) > 1
        assert "".join(pieces) == stream.reply.text
        assert list(stream) == []


def test_progress_is_reported_while_a_long_prompt_is_read(client):
    reports = []
    text = "Progress: " + "7 " * 200
    list(client.stream(asked(text), max_tokens=1, on_progress=lambda *report: reports.append(report)))
    assert reports == sorted(reports)
    assert 0 < reports[0][0] <= reports[0][1]


def test_a_refused_stream_raises_from_the_loop(session):
    error = failure(list, session.stream("hi", max_tokens=0))
    assert error.code == Code.INVALID_REQUEST
    assert "max_tokens" in error.message


def test_a_with_block_erases_only_an_unnamed_session(client):
    with client.open() as unnamed, client.open(name="kept by with") as named, named.fork("its fork"):
        named.append("user", "Remember me.")
    assert failure(unnamed.info).code == Code.NOT_FOUND
    with client.open(name="kept by with") as again, client.open(name="its fork") as fork:
        assert (named.resumed, again.resumed, fork.resumed, again.id) == (False, True, True, named.id)
        assert texts(again)[-1] == "Remember me."
        again.close()
        fork.close()
    with client.open() as closed_early:
        closed_early.close()


def leave_the_loop(session):
    stream = session.stream("Go on.", **ENDLESS)
    for _ in stream:
        break
    return stream


def leave_the_block(session):
    with session.stream("Go on.", **ENDLESS) as stream:
        next(stream)
    return stream


def drop_it(session):
    next(session.stream("Go on.", **ENDLESS))


@pytest.mark.parametrize("abandon", [leave_the_loop, leave_the_block, drop_it])
def test_an_abandoned_stream_is_aborted_and_the_next_turn_is_not(session, abandon):
    _still_referenced = abandon(session)
    reply = session.chat(CAPITAL, **SHORT)
    assert texts(session) == ["Be brief.", CAPITAL, reply.text]
    assert session.info()["aborted_turns"] == 1


def test_abort_keeps_what_was_spoken(session):
    stream = session.stream("Go on.", **ENDLESS)
    spoken = next(stream) + next(stream)
    assert stream.abort(keep_chars=len(spoken)).finish == "aborted"
    assert texts(session)[1:] == ["Go on.", spoken]
    finished = session.chat(CAPITAL, **SHORT)
    session.abort(keep_bytes=3)
    assert texts(session)[-1] == finished.text[:3]


def test_aborting_a_stream_spares_the_turn_behind_it(session):
    first, second = session.stream("Go on.", **ENDLESS), session.stream(CAPITAL, **SHORT)
    assert first.abort().finish == "aborted"
    assert second.reply.finish != "aborted"


def test_another_thread_can_abort(session, pool):
    turn = pool.submit(session.chat, "Go on.", **ENDLESS)
    wait_until(lambda: session.info()["state"] == "running")
    assert session.abort() == 1
    assert turn.result().finish == "aborted"


def test_threads_get_their_own_answers(client, pool):
    # Some are too large for the kernel to take in one piece.
    sizes = [*range(1, 200), *range(50_000, 50_008)]
    random.Random(1).shuffle(sizes)
    assert [len(tokens) for tokens in pool.map(client.tokenize, ("1" * size for size in sizes))] == sizes


def test_ctrl_c_aborts_the_turn_and_keeps_the_connection(daemon, session, pool):
    def press():
        wait_until(lambda: is_running_a_turn(daemon))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    # Not SIGINT itself, which is ignored when the tests run as a background job.
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.submit(press)
            session.chat("Go on.", **ENDLESS)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    reply = session.chat(CAPITAL, **SHORT)
    assert texts(session) == ["Be brief.", CAPITAL, reply.text]


def test_an_oversized_request_does_not_cost_the_connection(client, session):
    limit = client.hello()["limits"]["message_bytes"]
    error = failure(session.chat, "x" * limit)
    assert (error.code, error.details["limit"]) == (Code.TOO_LARGE, limit)
    assert failure(session.chat, "\ud800").code == Code.INVALID_REQUEST
    assert texts(session) == ["Be brief."]


def test_a_forgotten_client_hangs_up(daemon):
    before = count_turns(daemon, "aborted")
    stream = daemon.client().stream(asked("Go on."), **ENDLESS)
    next(stream)
    reader = stream._client._link._reader
    del stream
    gc.collect()
    wait_until(lambda: not reader.is_alive() and count_turns(daemon, "aborted") == before + 1)


def test_closing_wakes_a_waiting_thread(daemon, client, pool):
    turn = pool.submit(client.generate, asked("Go on."), **ENDLESS)
    wait_until(lambda: is_running_a_turn(daemon))
    client.close()
    assert turn.exception().code == failure(client.status).code == Code.DISCONNECTED


def test_a_lost_daemon_is_disconnected_and_a_starting_one_is_waited_for(start_daemon, smol_model, pool):
    daemon = start_daemon(smol_model)
    with daemon.client() as client, client.open() as session:
        stream = session.stream("Go on.", **ENDLESS)
        next(stream)
        daemon.kill()
        assert failure(list, stream).code == failure(client.hello).code == Code.DISCONNECTED
    waiting = pool.submit(Client, daemon.socket, connect_timeout=120)
    daemon.start()
    with waiting.result() as client:
        assert client.hello()["protocol"] == 1


def test_a_connection_over_the_limit_is_told_why(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), connections_per_client=2)
    clients = [daemon.client() for _ in range(8)]
    assert failure(clients[-1].status).code == Code.BUSY


def test_the_variable_names_the_socket(daemon, monkeypatch):
    monkeypatch.setenv("LLMUXD_SOCKET", str(daemon.socket))
    with Client() as client:
        assert client.hello()["protocol"] == 1


def test_reasons_for_not_connecting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = failure(Client, "absent.sock", connect_timeout=0.05)
    assert error.code == Code.DISCONNECTED
    assert "no daemon is listening on absent.sock" in error.message
    assert "too long" in failure(Client, "x" * 108).message

    def deny(self, path):  # Injected, since no file mode stops root.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(socket.socket, "connect", deny)
    assert "group" in failure(Client, "private.sock").message


def test_another_kind_of_server_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("http.sock")
        server.listen()
        with Client("http.sock") as client, server.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "does not speak like llmuxd" in failure(client.hello).message

"""Careless callers cost a bounded number of sockets, bytes and log lines, and others are still served."""

import contextlib
import gzip
import json
import logging
import resource
import select
import socket

import psutil
import pytest

from llmuxd.protocol.limits import MIB
from llmuxd.tools.gateway.admission import Admission
from llmuxd.tools.gateway.failures import Failure
from llmuxd.tools.gateway.log import QuietHandler
from support.daemon import wait_until
from support.gateway import COMPLETIONS, QUESTION, launcher_after, serving
from support.tiny_daemon import UNENDING, tiny  # noqa: F401
from support.turns import is_running_a_turn

SHORT = QUESTION | {"max_tokens": 1}
HEAD = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n".encode()
LONG_HEADERS = b"".join(b"X-%d: %s\r\n" % (number, b"x" * 8000) for number in range(100))


@pytest.fixture(scope="module")
def daemon(tiny):  # noqa: F811
    return tiny


@pytest.fixture
def flood():
    """Opens connections that each send some bytes and then stay: flood(gateway, count, data)."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:

        def connect(gateway, count, data=b""):
            sockets = []
            for _ in range(count):
                sockets.append(stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), 60)))
                with contextlib.suppress(ConnectionError):
                    sockets[-1].sendall(data)
            return sockets

        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def with_descriptors(count):
    return launcher_after(f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({count}, {count}))")


def assert_serves(gateway):
    assert (gateway.fetch("/metrics")[0], gateway.fetch(COMPLETIONS, SHORT)[0]) == (200, 200)


def peak_mib(gateway):
    with open(f"/proc/{gateway.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def num_turns(daemon):
    with daemon.client() as client:
        scheduler = client.status()["scheduler"]
    return scheduler["running"] + scheduler["waiting"]


@pytest.mark.parametrize("descriptors", [1024, 64])
def test_idle_sockets_make_way_and_a_running_turn_stays(daemon, flood, descriptors):
    with (
        serving(daemon, launcher=with_descriptors(descriptors)) as gateway,
        gateway.send(COMPLETIONS, QUESTION | UNENDING),
    ):
        wait_until(lambda: is_running_a_turn(daemon))
        flood(gateway, 1030)
        assert_serves(gateway)
        assert psutil.Process(gateway.pid).num_fds() < 550
        assert is_running_a_turn(daemon)


@pytest.mark.parametrize(
    "data",
    [
        HEAD + b"Content-Length: %d\r\n\r\n" % MIB + b" " * (MIB - 1),
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % MIB + b" " * (MIB - 1),
        HEAD
        + b"Content-Encoding: gzip\r\nContent-Length: 9999\r\n\r\n"
        + gzip.compress(b" " * (MIB - 1))[:-8],
        HEAD + LONG_HEADERS,
        HEAD + LONG_HEADERS + b"Content-Length: 0\r\n\r\n",
    ],
    ids=["bodies", "chunked bodies", "compressed bodies", "unfinished heads", "answered heads"],
)
def test_unfinished_requests_hold_little_and_keep_nobody_out(daemon, flood, data):
    with serving(daemon) as gateway:
        assert_serves(gateway)
        before = peak_mib(gateway)
        flood(gateway, 80, data)
        assert_serves(gateway)
        padded = json.dumps(SHORT).encode().ljust(MIB)
        wait_until(lambda: gateway.fetch(COMPLETIONS, padded)[0] == 200)
        assert peak_mib(gateway) - before < 24


def test_a_body_that_makes_way_is_told_to_retry(gateway, flood):
    stalled = flood(gateway, 5, HEAD + b"Content-Length: %d\r\n\r\n" % MIB + b" " * (MIB - 1))
    answer = select.select(stalled, [], [], 60)[0][0].recv(4096)
    assert answer.startswith(b"HTTP/1.1 429") and b"Retry-After: 1\r\n" in answer


def test_a_body_that_never_arrives_is_given_up(daemon):
    launcher = launcher_after("from llmuxd.tools.gateway import bodies; bodies.BODY_TIMEOUT_S = 0.05")
    with (
        serving(daemon, launcher=launcher) as gateway,
        gateway.send(COMPLETIONS, b"{", {"Content-Length": "2"}) as connection,
    ):
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (408, "timeout")


def test_a_caller_that_never_reads_is_dropped(daemon, flood):
    prelude = "from llmuxd.tools.gateway import connections; connections.WRITE_TIMEOUT_S = 0.05"
    with serving(daemon, launcher=launcher_after(prelude)) as gateway:
        [deaf] = flood(gateway, 1, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2000)
        hangup = select.poll()
        hangup.register(deaf, select.POLLRDHUP)
        assert hangup.poll(60_000)


def test_a_backlog_leaves_room_for_metrics_and_interactive_turns(daemon):
    backlog = QUESTION | {"max_tokens": 4000, "priority": "background"}
    with serving(daemon) as gateway:
        with contextlib.ExitStack() as stack:
            sent = [stack.enter_context(gateway.send(COMPLETIONS, backlog)) for _ in range(65)]
            by_socket = {connection.sock: connection for connection in sent}
            [answered] = select.select(by_socket, [], [], 60)[0]
            response = by_socket[answered].getresponse()
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
            assert json.load(response)["error"]["message"] == "64 turns are under way"
            assert gateway.fetch("/metrics")[0] == 200
            assert gateway.fetch(COMPLETIONS, SHORT | {"priority": "interactive"})[0] == 200
        wait_until(lambda: gateway.fetch(COMPLETIONS, SHORT)[0] == 200)


def test_turns_leave_metrics_some_of_the_connections_that_the_daemon_allows(start_daemon, tiny):  # noqa: F811
    daemon = start_daemon(tiny.options["model"], context=tiny.options["context"], connections_per_client=4)
    with serving(daemon) as gateway, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(gateway.send(COMPLETIONS, QUESTION | UNENDING))
        wait_until(lambda: num_turns(daemon) == 2)
        assert (gateway.fetch(COMPLETIONS, SHORT)[0], gateway.fetch("/metrics")[0]) == (429, 200)


def test_heavy_requests_do_not_keep_light_or_interactive_ones_out():
    admission = Admission(72)
    with admission.place(8 * MIB, False), admission.place(50_000, False), admission.place(MIB, True):
        heavy = admission.place(MIB, False)
        with pytest.raises(Failure, match="no memory"):
            heavy.__enter__()
    with admission.place(8 * MIB, False):
        pass


def test_what_is_not_http_is_answered_and_not_logged(daemon, flood):
    with serving(daemon) as gateway:
        for data in (
            b"secret\r\n\r\n",
            HEAD + b"bad header\r\n\r\n",
            HEAD + b"X: " + b"x" * 9000 + b"\r\n\r\n",
        ):
            assert b" 400 " in flood(gateway, 1, data)[0].recv(4096)
        assert gateway.fetch(COMPLETIONS, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400


def test_a_fault_that_repeats_is_logged_once_and_without_what_was_sent(capsys):
    handler, secret = QuietHandler(), "a user's words"
    for _ in range(1000):
        try:
            raise KeyError(secret)
        except KeyError as error:
            handler.handle(logging.makeLogRecord({"msg": "failed", "exc_info": (KeyError, error, None)}))
    log = capsys.readouterr().err
    assert log.count("llmuxctl gateway: failed: KeyError") == 1 and secret not in log

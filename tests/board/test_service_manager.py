import os
import socket
import subprocess
import sys

import pytest

from llmuxd.board.service_manager import logs_to_journal, notify, watchdog_interval

TAKE_LISTENER = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.setdefault("LISTEN_PID", str(os.getpid()))
from llmuxd.board.service_manager import inherited_listener
listener = inherited_listener()
print(listener and (listener.get_inheritable(), inherited_listener()), "LISTEN_FDS" in os.environ)
"""


def take_listener(passed, **env):
    command = [sys.executable, "-c", TAKE_LISTENER, str(passed.fileno())]
    result = subprocess.run(command, pass_fds=[passed.fileno()], env=env, capture_output=True, text=True)
    return result.stdout + result.stderr


@pytest.fixture
def listener():
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind("")
        listening.listen()
        yield listening


def test_notify_reaches_an_abstract_socket_and_keeps_status_on_one_line(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
        notify("WATCHDOG=1", "STATUS=loading a\nREADY=1.gguf")
        assert manager.recv(100) == b"WATCHDOG=1\nSTATUS=loading a READY=1.gguf"


def test_notify_outlasts_a_missing_manager(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "manager")
    notify("STATUS=unheard")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("manager")
        notify("READY=1")
        assert manager.recv(100) == b"READY=1"


def test_the_listener_is_taken_once_and_kept_from_children(listener):
    assert take_listener(listener, LISTEN_FDS="1") == "(False, None) False\n"


def test_a_listener_meant_for_another_process_is_ignored(listener):
    assert take_listener(listener, LISTEN_FDS="1", LISTEN_PID="1") == "None False\n"


def test_a_wrong_socket_unit_is_named(listener):
    assert "passed 2 sockets" in take_listener(listener, LISTEN_FDS="2")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        assert "ListenStream=PATH" in take_listener(datagrams, LISTEN_FDS="1")


def test_the_watchdog_is_pinged_at_half_its_period_and_only_by_its_process(monkeypatch):
    monkeypatch.delenv("WATCHDOG_USEC", raising=False)
    assert watchdog_interval() is None
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert watchdog_interval() == 15
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    assert watchdog_interval() is None


def test_an_inherited_journal_variable_does_not_make_stderr_the_journal(monkeypatch):
    stderr = os.fstat(2)
    monkeypatch.setenv("JOURNAL_STREAM", f"{stderr.st_dev}:{stderr.st_ino}")
    assert logs_to_journal()
    monkeypatch.setenv("JOURNAL_STREAM", f"{stderr.st_dev}:{stderr.st_ino + 1}")
    assert not logs_to_journal()

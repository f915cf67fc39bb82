import os

import pytest

from llmuxd import LlmuxdError
from llmuxd.protocol import address
from llmuxd.protocol.address import client_socket_path, client_socket_paths, daemon_socket_path


@pytest.fixture
def user(monkeypatch, tmp_path):
    """An ordinary user, on a machine whose directories are all under tmp_path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLMUXD_SOCKET", raising=False)
    monkeypatch.setenv("HOME", "home")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "runtime")
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    monkeypatch.setattr(address, "SYSTEM_SOCKET", address.Path("system/llmuxd.sock"))


def test_the_variable_wins_and_an_empty_one_is_unset(user, monkeypatch):
    monkeypatch.setenv("LLMUXD_SOCKET", "named.sock")
    assert str(daemon_socket_path()) == str(client_socket_path()) == "named.sock"
    monkeypatch.setenv("LLMUXD_SOCKET", "")
    assert client_socket_path() == address.SYSTEM_SOCKET


def test_a_user_listens_in_the_runtime_directory_or_else_at_home(user):
    assert str(daemon_socket_path()) == "home/.llmuxd/llmuxd.sock"
    os.mkdir("runtime")
    assert str(daemon_socket_path()) == "runtime/llmuxd/llmuxd.sock"


def test_a_client_tries_the_users_own_daemon_and_then_the_systems(user):
    own = daemon_socket_path()
    assert client_socket_paths() == [address.SYSTEM_SOCKET]
    own.parent.mkdir(parents=True)
    own.touch()
    assert client_socket_paths() == [own, address.SYSTEM_SOCKET]


def test_root_and_the_service_use_the_system_socket(user, monkeypatch):
    os.mkdir("system")
    assert daemon_socket_path() == address.SYSTEM_SOCKET
    os.rmdir("system")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert daemon_socket_path() == client_socket_path() == address.SYSTEM_SOCKET


def test_a_path_is_measured_in_bytes(monkeypatch):
    monkeypatch.setenv("LLMUXD_SOCKET", "x" * 107)
    assert len(str(daemon_socket_path())) == 107
    monkeypatch.setenv("LLMUXD_SOCKET", "é" * 54)
    with pytest.raises(LlmuxdError, match="too long: 108 bytes"):
        daemon_socket_path()

"""The real daemon, started as systemd starts it, with the test in the manager's place."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from llmuxd import Client
from support.daemon import wait_until
from support.programs import require_program

HELLO = b"\x94\x00\x01\xa5hello\x90"


class Manager:
    def __init__(self, directory):
        self.directory = directory
        self.socket = directory / "llmuxd.sock"
        self.log = directory / "log"
        self.heard = []
        self.process = None
        self.notifications = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notifications.bind(str(directory / "notify"))
        self.notifications.settimeout(120)

    def activate(self, model):
        """Listens, and makes the first connection, which starts the daemon."""
        with self.log.open("wb") as log:
            journal = os.fstat(log.fileno())
            environment = {
                "NOTIFY_SOCKET": self.directory / "notify",
                "WATCHDOG_USEC": 400_000,
                "JOURNAL_STREAM": f"{journal.st_dev}:{journal.st_ino}",
                "RUNTIME_DIRECTORY": self.directory,
                "STATE_DIRECTORY": self.directory / "state",
            }
            command = [require_program("systemd-socket-activate", "systemd"), "--listen", self.socket]
            command += [f"--setenv={name}={value}" for name, value in environment.items()]
            command += [Path(sys.executable).with_name("llmuxd"), "--model", model, "--threads", "1"]
            # Were the passed socket ignored, the daemon must not take the system's.
            command += ["--socket", self.directory / "unused.sock"]
            self.process = subprocess.Popen(command, stderr=log, env={"SYSTEMD_LOG_LEVEL": "err"})
        first = socket.socket(socket.AF_UNIX)
        wait_until(lambda: first.connect_ex(str(self.socket)) == 0)
        first.settimeout(120)
        return first

    def wait_for(self, line):
        while True:
            lines = self.notifications.recv(4096).decode().splitlines()
            self.heard += lines
            if line in lines:
                return


@pytest.fixture
def manager():
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        manager = Manager(Path(directory))
        with manager.notifications:
            yield manager
        if manager.process:
            manager.process.kill()
            manager.process.wait()


def test_a_service_from_activation_to_stop(manager, tiny_model):
    with manager.activate(tiny_model()) as first:
        first.sendall(HELLO)
        manager.wait_for("READY=1")
        assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in manager.heard)
        assert any(line.startswith("STATUS=") for line in manager.heard)
        # The request that waited in the socket's queue is answered, with no error.
        assert first.recv(4096).startswith(b"\x94\x01\x01\xc0")

    for _ in range(3):
        manager.wait_for("WATCHDOG=1")
    with Client(manager.socket) as client:
        client.open(name="kept").chat("Hi", max_tokens=4)
    assert (manager.directory / "status").exists() and any((manager.directory / "state").iterdir())

    manager.process.send_signal(signal.SIGTERM)
    manager.wait_for("STOPPING=1")
    assert manager.process.wait(60) == 0
    assert manager.socket.is_socket() and not (manager.directory / "unused.sock").exists()
    lines = manager.log.read_text().splitlines()
    assert lines and all(line.startswith(("<4>", "<6>")) for line in lines)


def test_a_model_that_cannot_load_is_never_announced_as_ready(manager):
    model = manager.directory / "cut.gguf"
    model.write_bytes(b"GGUF")
    with manager.activate(model):
        assert manager.process.wait(60) != 0
    manager.notifications.sendto(b"END", str(manager.directory / "notify"))
    manager.wait_for("END")
    assert "READY=1" not in manager.heard
    assert any(line.startswith("<3>") and "cut.gguf" in line for line in manager.log.read_text().splitlines())

"""The init script and the real daemon, with nothing but BusyBox on the PATH."""

import getpass
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from llmuxd import Client
from support.daemon import wait_until
from support.programs import busybox_environment

SCRIPT = Path(__file__).parents[2] / "systemd/S90llmuxd"


class Service:
    def __init__(self, directory, model):
        self.directory = directory
        self.socket = directory / "llmuxd/llmuxd.sock"
        self.log = directory / "syslog"
        self.config = directory / "llmuxd.conf"
        self.config.write_text(f"[llmuxd]\nmodel = {model}\nsocket = {self.socket}\nthreads = 1\n")
        self.environment = busybox_environment(directory / "bin") | {
            "LLMUXD_COMMAND": str(Path(sys.executable).with_name("llmuxd")),
            "LLMUXD_CONFIG": str(self.config),
            "LLMUXD_USER": getpass.getuser(),
            "LLMUXD_RUN": str(directory),
            "STATE_DIRECTORY": str(directory / "state"),
        }
        # A copy that runs under BusyBox's shell and logs to a file instead of the host's syslog.
        self.script = directory / SCRIPT.name
        text = SCRIPT.read_text().replace("#!/bin/sh", f"#!{directory}/bin/sh")
        self.script.write_text(text.replace("logger -t llmuxd", f"cat >>{self.log}"))
        self.script.chmod(0o755)
        self.log.touch()

    def __call__(self, action):
        return subprocess.run([self.script, action], env=self.environment).returncode

    def serving_pid(self):
        with Client(self.socket, connect_timeout=120) as client:
            client.hello()
        return int((self.directory / "llmuxd.pid").read_text())


@pytest.fixture
def service(tiny_model):
    if os.geteuid() != 0:
        pytest.skip("an init script runs as root")
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        service = Service(Path(directory), tiny_model())
        yield service
        service("stop")


def test_it_starts_once_respawns_and_stops(service):
    assert service("status") == 3
    assert service("start") == 0
    first = service.serving_pid()
    assert service("start") == 0 and service("status") == 0 and service.serving_pid() == first
    assert psutil.Process(first).nice() == min(19, os.nice(0) + 5)
    assert Path(f"/proc/{first}/oom_score_adj").read_text() == "500\n"

    os.kill(first, signal.SIGKILL)
    wait_until(lambda: "ended with status 137" in service.log.read_text())
    second = service.serving_pid()
    assert second != first

    assert service("stop") == 0
    assert not psutil.pid_exists(second) and service("status") == 3


def test_a_daemon_that_cannot_start_is_retried_ever_more_slowly_until_stopped(service):
    service.config.write_text("[llmuxd]\nno_such_key = 1\n")
    assert service("start") == 0
    wait_until(lambda: "again in 2 s" in service.log.read_text())
    assert "no_such_key" in service.log.read_text()
    assert service("stop") == 0 and service("status") == 3


def test_a_pid_file_from_an_earlier_boot_is_not_believed(service):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        (service.directory / "llmuxd-supervisor.pid").write_text(f"{bystander.pid}\n")
        outcome = service("status"), service("stop"), bystander.poll()
        bystander.kill()
    assert outcome == (3, 0, None)

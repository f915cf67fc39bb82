"""A daemon process for a test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from llmuxd import Client


class Daemon:
    """`options` are configuration keys. It can be stopped and started again on the same state."""

    def __init__(self, directory, model, env=None, **options):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.socket = directory / "llmuxd.sock"
        self.state_dir = directory / "state"
        self.log_path = directory / "log"
        self.env = env or {}
        # One thread: engine threads spin, so two daemons with two each would crawl on a small machine.
        self.options = {"model": model, "socket": self.socket, "state_dir": self.state_dir, "threads": 1}
        self.options.update(options)
        self.process = None

    def start(self, **changed):
        self.options.update(changed)
        config = self.directory / "llmuxd.conf"
        config.write_text("[llmuxd]\n" + "".join(f"{key} = {value}\n" for key, value in self.options.items()))
        with self.log_path.open("ab") as log:
            command = [Path(sys.executable).with_name("llmuxd"), "--config", config]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self.env)
        wait_until(self._accepts, seconds=120)
        with self.client() as client:
            client.hello()
        return self

    def _accepts(self):
        assert self.process.poll() is None, self.log()
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def client(self):
        return Client(self.socket)

    def log(self):
        return self.log_path.read_text()

    def stop(self):
        """Sends SIGTERM and returns the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def serving(daemon):
    """Starts it, and afterwards requires a clean stop with no traceback in its log."""
    try:
        yield daemon.start()
        assert daemon.stop() == 0
        assert 'File "' not in daemon.log(), daemon.log()
    finally:
        daemon.kill()

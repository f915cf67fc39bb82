"""A daemon whose engine hangs says so."""

import json
import os
import socket
import sys

from support.daemon import wait_until

# The real daemon, with an engine that stops answering while a file exists.
HANG = """
import os, time
from llmuxd.daemon.runtime.engine.context import Context
from llmuxd.daemon.runtime.scheduler import driver

run = Context.run
driver._STALL_SECONDS = 0.3

def hanging_run(self, step):
    while os.path.exists(os.environ["HANG_WHILE"]):
        time.sleep(0.2)  # a step that uses 1% of a core counts as slow, not as hung
    return run(self, step)

Context.run = hanging_run
"""


def test_status_reports_a_hung_engine_and_the_watchdog_goes_unfed(start_daemon, tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG)
    hang, address = tmp_path / "hang", f"llmuxd-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + address)

        def pings_within(seconds):
            manager.settimeout(seconds)
            try:
                while manager.recv(4096) != b"WATCHDOG=1":
                    pass
            except TimeoutError, BlockingIOError:
                return False
            return True

        env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "HANG_WHILE": str(hang)}
        env |= {"NOTIFY_SOCKET": "@" + address, "WATCHDOG_USEC": "4000000"}
        daemon = start_daemon(tiny_model(), env=env)
        with daemon.client() as client:
            assert pings_within(30) and pings_within(30)
            hang.touch()
            stream = client.stream(prompt="hello", max_tokens=2)
            wait_until(lambda: client.status()["health"]["state"] == "stalled")
            while pings_within(0):
                pass
            assert not pings_within(2.1)
            assert json.loads((daemon.directory / "status").read_text())["state"] == "stalled"
            hang.unlink()
            assert "".join(stream)
            assert pings_within(1)  # half the interval
            assert client.status()["health"]["state"] == "ok"

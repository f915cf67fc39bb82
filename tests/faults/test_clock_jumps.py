"""The wall clock is stepped under a running daemon, with libfaketime."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from llmuxd import LlmuxdError
from support.daemon import wait_until
from support.turns import ENDLESS, SHORT

HOUR = 3600
JUMPS = {"forward": 240 * HOUR, "back": -240 * HOUR}
LONG_MS = HOUR * 1000


class WallClock:
    def __init__(self, library, path):
        self._path = path
        self.env = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",  # a real step leaves files' times as they are
            # Or it shifts the deadlines of waits for the GIL, which are monotonic.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }
        self.shift(0)

    def shift(self, seconds):
        draft = self._path.with_suffix(".new")
        draft.write_text(f"{seconds:+}\n")
        draft.replace(self._path)


def faked(daemon):
    """Checks that libfaketime is loaded, and unlinks its shared memory, which a kill would leave behind."""
    pid = daemon.process.pid
    assert "libfaketime" in Path(f"/proc/{pid}/maps").read_text()
    for path in Path("/dev/shm").glob(f"*faketime_*_{pid}"):
        path.unlink()
    return daemon


@pytest.fixture
def clock(tmp_path):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs libfaketime (Debian: faketime)")
    return WallClock(library, tmp_path / "offset")


@pytest.fixture(params=JUMPS.values(), ids=JUMPS)
def jump(request):
    return request.param


def test_the_fake_clock_steps_a_running_python_and_spares_its_monotonic_clock(clock, jump):
    program = "import time\nwhile input(): print(time.time(), time.monotonic(), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | clock.env, **pipes) as child:
        for offset in (0, jump):
            clock.shift(offset)
            print("now", file=child.stdin, flush=True)
            wall, monotonic = map(float, child.stdout.readline().split())
            assert wall == pytest.approx(time.time() + offset, abs=HOUR)
            assert monotonic == pytest.approx(time.monotonic(), abs=HOUR)
        child.communicate("\n")


def test_no_deadline_moves(start_cramped, clock, jump):
    daemon = faked(start_cramped(env=clock.env, context=4096, kv_tokens=4096))
    with daemon.client() as client:
        patient = client.open(idle_timeout_ms=LONG_MS)
        running = client.stream(prompt="A", timeout_ms=LONG_MS, **ENDLESS | {"max_tokens": 150})
        next(running)
        hasty = client.open(idle_timeout_ms=200)
        hurried = client.stream(prompt="B", timeout_ms=50, **ENDLESS | {"max_tokens": 4000})
        clock.shift(jump)
        with pytest.raises(LlmuxdError, match="timeout: "):
            _ = hurried.reply
        wait_until(lambda: hasty.id not in [info["session"] for info in client.sessions()])
        assert running.reply.finish == "length"
        assert all(0 <= span < LONG_MS for span in running.reply.timing.values())
        assert 0 <= patient.info()["idle_ms"] < LONG_MS
        status = client.status()
        assert 0 < status["uptime_s"] < HOUR
        assert status["health"]["state"] != "stalled"


def test_the_oldest_session_is_evicted_first_and_no_write_allowance_is_gained(start_cramped, clock, jump):
    daemon = faked(start_cramped(env=clock.env, kv_write_daily_bytes="1M"))
    with daemon.client() as client:

        def talk(letter):
            session = client.open()
            session.chat(f"{letter} " * 40, **SHORT)
            return session

        older = talk("a")
        clock.shift(jump)
        newer = talk("b")
        for letter in "cdefghijkl":
            talk(letter)
            if older.info()["residence"] != "memory":
                break
        assert [session.info()["residence"] == "memory" for session in (older, newer)] == [False, True]
        allowance = client.status()["kv"]["write_allowance_bytes"]
        assert allowance < client.hello()["limits"]["kv_write_burst_bytes"]
        clock.shift(2 * jump)
        assert client.status()["kv"]["write_allowance_bytes"] < allowance + 10_000


def test_ids_rise_through_jumps_and_a_restart_in_1970(start_cramped, clock):
    daemon = faked(start_cramped(env=clock.env))
    ids = []
    for offset in (*JUMPS.values(), HOUR - int(time.time())):
        clock.shift(offset)
        with daemon.client() as client:
            ids.append(client.open().id)
    daemon.kill()
    with faked(daemon.start()).client() as client:
        ids.append(client.open().id)
    assert ids == sorted(set(ids))

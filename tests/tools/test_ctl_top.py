import json
import termios

import pytest

from llmuxd.tools.ctl.top_view import Sample, draw, token_rates
from support.ctl import at_terminal, ctl


@pytest.fixture
def own_daemon(start_daemon, tiny_model):
    return start_daemon(tiny_model())


@pytest.mark.parametrize("leave", [b"q", b"\x03", None], ids=["q", "ctrl-c", "sigterm"])
def test_it_follows_the_daemon_and_gives_the_terminal_back(own_daemon, leave):
    with (
        at_terminal(own_daemon.socket, "top", "--interval", 0.1) as (top, terminal),
        own_daemon.client() as client,
    ):
        terminal.expect(b"PRIORITY")
        client.open(name="late\x1b]0;x\x07")
        terminal.expect(rb"late\u001b]0;x\u0007")
        if leave:
            terminal.send(leave)
        else:
            top.terminate()
        terminal.expect(b"\x1b[?25h")
        assert top.wait(60) == 0
        assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO


def test_it_outlives_a_restart(own_daemon):
    with at_terminal(own_daemon.socket, "top", "--interval", 0.1) as (_, terminal):
        terminal.expect(b"PRIORITY")
        own_daemon.kill()
        terminal.expect(b"waiting for llmuxd")
        own_daemon.start()
        terminal.expect(b"PRIORITY")


def test_a_dumb_terminal_or_a_pipe_gets_one_plain_frame(own_daemon):
    with at_terminal(own_daemon.socket, "top", "--interval", 0.1, term="dumb") as (top, terminal):
        assert b"\x1b" not in terminal.expect(b"PRIORITY")
        assert top.wait(60) == 0
    frame = json.loads(ctl(own_daemon.socket, "top", "--interval", 0.1, "--json").stdout)
    assert len(frame["pool_map"]) == frame["status"]["kv"]["total_blocks"]


def test_a_frame_fits_any_screen_and_shows_busy_sessions_first(own_daemon):
    with own_daemon.client() as client:
        before = client.status()
        sessions = [client.open(name=f"温{number}") for number in range(40)]
        sessions[0].chat("hello", max_tokens=8, temperature=0)
        sample = Sample(client.status(), client.sessions(), "." * 5000 + "A")
    sample.sessions[30].update(state="running", idle_ms=10**9)
    rates = token_rates(before, sample.status)
    assert rates["generated"] * (sample.status["uptime_s"] - before["uptime_s"]) == pytest.approx(8)
    for columns, rows in ((80, 24), (200, 100), (20, 5), (1, 1)):
        lines = draw(sample, rates, columns, rows)
        assert len(lines) <= rows
        assert all(len(line) <= columns and line.isascii() for line in lines)
    lines = draw(sample, rates, 80, 24)
    heading = next(row for row, line in enumerate(lines) if "PRIORITY" in line)
    assert lines[heading - 4].endswith(".A")
    assert "running" in lines[heading + 1]
    assert lines[-1] == f"and {40 - (22 - heading)} more"

"""llmuxctl with several models, and with a daemon that sleeps."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from llmuxd.daemon.observe.console.model_views import models_report
from llmuxd.tools.ctl.top_view import Sample, draw
from support.ctl import at_terminal, command, ctl
from support.daemon import wait_until
from support.shelf import ALIAS, ALIASED, BRIEFLY, HOSTILE, add_model, loaded
from support.small_board import SmallBoard

BRIEF = ("--max-tokens", 12, "--temperature", 0)
TOP = ("top", "--interval", 0.1)


@pytest.fixture
def client(shelf):
    with shelf.client() as client:
        yield client


@contextlib.contextmanager
def holding(daemon, *words):
    """Gives the process once it has printed its first line."""
    words = command(daemon.socket, "sleep", "--hold", *words)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def is_held(client):
    return client.status()["sleep"]["held"]


def test_models_are_listed_and_chosen(shelf, client):
    rows = {row[-1]: row for row in map(str.split, ctl(shelf.socket, "models").stdout.splitlines())}
    assert (rows["main"][3:5], rows[ALIASED][3:6]) == (["yes", "yes"], ["no", "no", ALIAS])
    assert json.loads(ctl(shelf.socket, "models", "--json").stdout) == {"models": client.models()}
    assert "unreadable" in models_report([client.models()[0] | {"readable": False}])[1]
    expected = client.open(model=ALIAS).chat("hello", **BRIEFLY).text + "\n"
    assert ctl(shelf.socket, "ask", "--model", ALIAS, *BRIEF, "hello").stdout == expected
    assert ctl(shelf.socket, "chat", "--model", ALIAS, *BRIEF, stdin="hello\n").stdout == expected
    assert ctl(shelf.socket, "ask", *BRIEF, "hello").stdout != expected
    for words in (("ask", "--model", "absent", "hello"), ("wake", "absent"), ("wake", "--model", "absent")):
        refused = ctl(shelf.socket, *words)
        assert (refused.returncode, ALIASED in refused.stderr) == (4, True)


def test_chat_names_a_resumed_sessions_model_and_tells_of_a_hold(shelf, client):
    client.open(name="kept", model=ALIAS)
    with at_terminal(shelf.socket, "chat", "--session", "kept", *BRIEF) as (_, terminal):
        terminal.expect(f"{ALIASED}, resuming".encode())
        terminal.expect(b"> ")
        client.sleep(hold=True)
        terminal.send(b"hello\r")
        terminal.expect(b"held asleep")
        client.wake()
        terminal.expect(b"12 tokens")


def test_reports_show_a_sleeping_daemon_and_leave_it_asleep(shelf, client):
    client.open(model=ALIAS).chat("hello", **BRIEFLY)
    assert json.loads(ctl(shelf.socket, "sleep", "--json").stdout)["resident_bytes"] > 0
    for words, *shown in (
        (["status"], "asleep, as asked", "threads 1 of 1", "0 B reclaimable", ALIASED, "unloaded"),
        (TOP, "asleep, as asked", "threads 1 of 1", "none in memory", ALIASED),
        (["mem"], "asleep", "reclaimable", ALIASED),
        (["kv"], "none in memory", ALIASED),
        (["sessions"], ALIAS),
        (["doctor"], "the next turn wakes it", f"{ALIASED}: unloaded", "threads 1 of 1"),
        (["metrics"], "llmuxd_asleep 1", f'llmuxd_model_loaded{{model="{ALIASED}"}} 0'),
        (["models"], ALIASED),
        (["wait"],),
    ):
        report = ctl(shelf.socket, *words)
        assert (report.returncode, report.stderr) == (0, "")
        assert [text for text in shown if text not in report.stdout] == [], report.stdout
    assert (loaded(client), client.status()["sleep"]["wakes"]) == (set(), 0)
    assert ctl(shelf.socket, "wake", ALIAS).stdout == "awake\n"
    assert loaded(client) == {ALIASED}


def test_reports_tell_of_scarce_memory(start_daemon, tiny_model, tmp_path):
    board = SmallBoard(tmp_path)
    daemon = start_daemon(tiny_model(), env=board.env)
    board.leave(10)
    wait_until(lambda: "asleep, for lack of memory" in ctl(daemon.socket, "status").stdout)
    checks = json.loads(ctl(daemon.socket, "doctor", "--json").stdout)["checks"]
    [health] = [check for check in checks if check["check"] == "daemon"]
    assert (health["result"], "degraded, level 0 (memory)" in health["detail"]) == ("warn", True)


def test_a_files_name_cannot_command_the_terminal_or_widen_a_report(shelf, client):
    add_model(shelf, HOSTILE)
    client.open(name="kitchen", model=HOSTILE, priority="interactive").chat("hello", **BRIEFLY)
    for words in (["status"], TOP, ["mem"], ["kv"], ["sessions"], ["doctor"], ["models"], ["metrics"]):
        lines = ctl(shelf.socket, *words).stdout.split("\n")
        assert "nnnnn" in "".join(lines)
        assert all(map(str.isprintable, lines))
        # These two must give the whole name.
        assert words[0] in ("models", "metrics") or max(map(len, lines)) <= 80


def test_a_files_name_is_text_in_errors_and_in_the_log(shelf):
    add_model(shelf, HOSTILE)
    refusal = ctl(shelf.socket, "wake", "absent").stderr
    assert ("nnnnn" in refusal, refusal[:-1].isprintable()) == (True, True)
    shelf.stop()
    (shelf.options["model_dir"] / f"{HOSTILE}.gguf").rename(path := shelf.directory / "a\x1b[2Jb.gguf")
    shelf.start(model=path).stop()
    assert (r"serving a\u001b[2Jb" in shelf.log(), "\x1b" in shelf.log()) == (True, False)


def test_top_shows_the_busy_models_of_many(client):
    client.open()
    status = client.status()
    status["models"] = [status["models"][0] | {"name": f"m{n}", "running": int(n == 7)} for n in range(9)]
    lines = draw(Sample(status, client.sessions(), "." * 5000), {}, 80, 24)
    heading = next(row for row, line in enumerate(lines) if line.startswith("MODEL"))
    assert (lines[heading + 1].split()[0], lines[heading + 4]) == ("m7", "and 6 more")
    assert "main" in lines[-1]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, "wake"])
def test_a_hold_lasts_while_the_command_runs(shelf, client, ending):
    with holding(shelf) as process:
        assert ctl(shelf.socket, "ask", "--timeout", 0.5, "hello").returncode == 6
        assert is_held(client)
        if ending == "wake":
            assert "fix: if nothing needs the memory" in ctl(shelf.socket, "doctor").stdout
            assert ctl(shelf.socket, "wake").returncode == 0
        else:
            process.send_signal(ending)
        assert (process.wait(60), process.stderr.read()) == (0, "")
    wait_until(lambda: not is_held(client))


def test_a_lost_hold_is_told(shelf):
    with holding(shelf) as bare, holding(shelf, "--", "sh", "-c", "echo; read line") as around:
        shelf.kill()
        assert (bare.wait(60), "and the hold with it" in bare.stderr.read()) == (3, True)
        assert "the hold has ended before sh" in around.stderr.readline()
        around.communicate("\n")
        assert around.returncode == 0


def test_a_hold_outlasts_its_program_and_passes_on_its_status(shelf, client):
    program = "trap 'echo; read line; exit 42' TERM; echo; for _ in $(seq 600); do sleep 0.05; done"
    with holding(shelf, "--", "sh", "-c", program) as process:
        process.terminate()
        process.stdout.readline()
        assert is_held(client)
        assert (process.communicate("\n")[1], process.returncode) == ("", 42)
    wait_until(lambda: not is_held(client))
    assert ctl(shelf.socket, "sleep", "true").returncode == 2
    assert ctl(shelf.socket, "sleep", "--hold", "--", "/absent").returncode == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_another_user_may_not_put_it_to_sleep(shelf):
    program = (
        "import os, sys, llmuxd.tools.ctl.sleep, shutil, locale; from llmuxd.tools.ctl.main import main;"
        "os.setuid(40001); sys.exit(main(['--socket', 'llmuxd.sock', 'sleep']))"
    )
    shelf.directory.chmod(0o755)
    shelf.socket.chmod(0o666)
    refused = subprocess.run([sys.executable, "-c", program], cwd=shelf.directory, capture_output=True)
    assert (refused.returncode, b"forbidden" in refused.stderr) == (8, True), refused.stderr

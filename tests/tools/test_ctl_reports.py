import json
import signal
import subprocess

import pytest

from llmuxd import LlmuxdError
from llmuxd.tools.ctl.main import COMMANDS, main
from support.ctl import command, ctl


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main([name, "--help"])
    assert stop.value.code == 0
    assert f"usage: llmuxctl {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "shown", "key"),
    [
        ("status", "health", "scheduler"),
        ("models", "chat", "models"),
        ("sessions", "", "sessions"),
        ("kv", "fragmentation", "kv"),
        ("mem", "of 320.0 MiB", "memory"),
        ("board", "cores", "board"),
        ("latency", "P95", "latency"),
        ("errors", "", "events"),
        ("oom", "", "snapshots"),
        ("metrics", "# TYPE llmuxd_sessions gauge", "text"),
    ],
)
def test_each_report_comes_as_text_and_as_json(daemon, name, shown, key):
    text = ctl(daemon.socket, name)
    assert (text.returncode, text.stderr) == (0, "")
    assert text.stdout.strip()
    assert shown in text.stdout
    assert key in json.loads(ctl(daemon.socket, name, "--json").stdout)


def test_common_options_go_before_or_after_the_command(daemon, capsys, monkeypatch):
    socket = f"--socket={daemon.socket}"
    for words in (["--json", socket, "kv"], ["kv", "--json", socket], ["--json", "kv", socket]):
        assert main(words) == 0
        assert json.loads(capsys.readouterr().out)["kv"]["block_tokens"] == 32
    monkeypatch.setenv("LLMUXD_SOCKET", str(daemon.socket))
    assert main(["wait"]) == 0


def test_sessions_are_listed_harmlessly_and_can_be_closed(daemon):
    with daemon.client() as client:
        session = client.open(name="温度\x1b[2J\nforged")
        assert r"温度\u001b[2J\nforged" in ctl(daemon.socket, "sessions").stdout
        assert json.loads(ctl(daemon.socket, "--json", "abort", session.id).stdout) == {"aborted": 0}
        assert ctl(daemon.socket, "close", session.id).returncode == 0
    again = ctl(daemon.socket, "close", session.id, "--json")
    assert (again.returncode, again.stdout) == (4, "")
    assert json.loads(again.stderr)["error"]["code"] == "not_found"
    assert ctl(daemon.socket, "close", "kitchen").returncode == 2


def test_a_missing_daemon_is_named(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    daemon.stop()
    status = ctl(daemon.socket, "status")
    assert status.returncode == 3
    assert str(daemon.socket) in status.stderr


def test_wait_lasts_until_the_daemon_serves(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    daemon.process.send_signal(signal.SIGSTOP)
    frozen = ctl(daemon.socket, "wait", "--timeout", 0.3)
    assert (frozen.returncode, "no answer" in frozen.stderr) == (6, True)
    daemon.kill()
    dead = ctl(daemon.socket, "wait", "--timeout", 0.3)
    assert (dead.returncode, "nothing is listening" in dead.stderr) == (6, True)
    with subprocess.Popen(command(daemon.socket, "wait")) as waiting:
        daemon.start()
    assert waiting.returncode == 0


def test_an_operator_gets_in_when_apps_hold_every_connection(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), connections=12, connections_per_client=12)
    clients = []
    with pytest.raises(LlmuxdError, match="busy"):
        for _ in range(13):
            clients.append(daemon.client())
            clients[-1].hello()
    assert ctl(daemon.socket, "status").returncode == 0
    assert ctl(daemon.socket, "ask", "hello").returncode == 5


def test_oom_shows_the_pool_at_a_refusal_for_memory(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), message_bytes="8K", buffer_bytes="600K")
    with daemon.client() as client:
        client.open().chat("hello", max_tokens=4)
        with pytest.raises(LlmuxdError, match="busy"):
            for _ in range(120):
                client.open().append("user", "SECRET " * 150)
        oom, errors = ctl(daemon.socket, "oom").stdout, ctl(daemon.socket, "errors").stdout
    assert "UID  BLOCKS  TOKENS  STATE" in oom
    assert "ERROR allocation failed" in errors
    assert "SECRET" not in oom + errors

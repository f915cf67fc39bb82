"""The bundle on an emulated board whose init is BusyBox. The tests share one board, in this order."""

import pytest

from support.emulator import PATIENCE_S

pytestmark = [pytest.mark.board, pytest.mark.timeout(3 * PATIENCE_S)]

INSTALL = "PYTHON=/usr/bin/python3 PATH=/busybox /data/bundle/install.sh"
SCRIPT = "PATH=/busybox /etc/init.d/S90llmuxd"
REMEMBER = """
    session = client.open(name="diary")
    session.chat("Hi", max_tokens=2, temperature=0)
    result = len(session.history())
"""


@pytest.fixture(scope="module")
def board(boot):
    return boot("busybox")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model /data/absent.gguf", "/data/absent.gguf is not a file"),
        ("--model /root/tiny.gguf", "outside /root"),
        ("--model /data/private.gguf", "llmuxd cannot read the model"),
        ("--model-dir /data/absent", "/data/absent is not a directory"),
        ("--model-dir /data/private", "llmuxd cannot read model_dir"),
        ("--state-dir /data", "holds other files"),
        ("--memory plenty", "memory"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_installed(board, options, cause):
    board.run("cp /data/tiny.gguf /root; cp /data/tiny.gguf /data/private.gguf; chmod 600 /data/private.gguf")
    board.run("mkdir -p -m 700 /data/private")
    status, output = board.attempt(f"{INSTALL} {options}")
    assert status == 1 and cause in output and "Traceback" not in output
    assert board.run("find /etc /opt /usr/bin -name '*llmux*'") == ""


def test_it_installs_on_another_partition_and_runs_unprivileged(board):
    board.run(f"{INSTALL} --prefix /data/llmuxd --state-dir /data/llmuxd/state --model /data/tiny.gguf")
    assert board.app(REMEMBER) == 2
    assert board.run("stat -c %U /proc/$(cat /run/llmuxd.pid)/task") == "llmuxd"
    assert board.run("stat -c '%a %G' /run/llmuxd/llmuxd.sock") == "660 llmuxd"


def test_other_models_are_found_in_the_usual_place_or_where_it_is_told(board):
    names = "result = sorted(model['name'] for model in client.call('models')['models'])"
    board.run("busybox install -Dm644 /data/tiny.gguf /usr/local/share/llmuxd/models/usual.gguf")
    assert board.app(names) == ["tiny", "usual"]
    board.run("mkdir /data/models; cp /data/tiny.gguf /data/models/told.gguf")
    board.run(f"{INSTALL} --model-dir /data/models")
    assert board.app(names) == ["tiny", "told"]
    board.run("rm -r /usr/local/share/llmuxd")


def test_a_killed_daemon_is_started_again(board):
    board.run("kill -9 $(cat /run/llmuxd.pid)")
    assert board.app(REMEMBER) == 4
    assert "ended with status 137" in board.daemon_log()


def test_it_starts_at_boot_with_its_sessions(board):
    board.cut_power()
    board.power_on()
    assert board.app(REMEMBER) == 6
    assert "is running" in board.run(f"{SCRIPT} status")


def test_uninstalling_stops_it_and_keeps_the_sessions(board):
    pid = board.run("cat /run/llmuxd.pid")
    board.run(f"{INSTALL} --uninstall; test ! -e /proc/{pid}")
    assert board.run("ls /data/llmuxd; find /etc /usr -name '*llmux*'") == "state\n/etc/llmuxd.conf"

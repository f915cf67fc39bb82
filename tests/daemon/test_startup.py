"""What stops start-up, and how the socket's path is claimed."""

import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.tiny_daemon import restart
from support.wire import Wire

LLMUXD = Path(sys.executable).with_name("llmuxd")


@pytest.fixture
def directory():
    """Short enough for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as name:
        yield Path(name)


@pytest.fixture
def refusal(directory, tiny_model):
    """Runs a daemon that must not start, and gives the last line that it logs."""

    def run(lines=1, **options):
        options = {
            "model": tiny_model(),
            "socket": directory / "sock",
            "state_dir": directory / "state",
        } | options
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
        environment = os.environ | {"LLMUXD_MODELS": str(directory)}
        ended = subprocess.run([LLMUXD, *flags], capture_output=True, text=True, timeout=60, env=environment)
        assert (ended.returncode, ended.stdout) == (1, ""), ended.stderr
        assert lines in (None, len(ended.stderr.splitlines())), ended.stderr
        return ended.stderr.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: data[:-1000], "cut short"),
    ],
    ids=["empty", "a web page", "cut in the header", "cut in the weights"],
)
def test_a_damaged_model_is_one_clear_line(refusal, directory, tiny_model, damage, cause):
    model = directory / "damaged.gguf"
    model.write_bytes(damage(tiny_model().read_bytes()))
    line = refusal(model=model)
    assert str(model) in line and cause in line
    assert not (directory / "sock").exists()


def test_a_missing_model_is_one_clear_line(refusal, directory):
    assert f"{directory}/none.gguf: No such file" in refusal(model=directory / "none.gguf")
    assert f"{directory}: Is a directory" in refusal(model=directory)
    assert "llmuxctl pull" in refusal(model=None)


def test_a_missing_template_is_one_clear_line(refusal, directory):
    write_tiny_model(directory / "bare.gguf", "llama", chat_template=None)
    assert "--chat-template" in refusal(model=directory / "bare.gguf")
    assert "none.jinja" in refusal(chat_template=directory / "none.jinja")


def test_options_that_cannot_be_met_are_one_clear_line(refusal, directory):
    (directory / "conf").write_text("memroy = 320M")
    assert f"{directory}/conf: unknown key 'memroy'" in refusal(config=directory / "conf")
    assert "would fit with --memory" in refusal(memory="20M")
    assert "trained for 8192" in refusal(context=9000)
    assert "core 1000" in refusal(cpus="1000")


def test_a_socket_path_that_cannot_be_used_is_named(refusal, directory):
    assert "too long" in refusal(socket=directory / ("s" * 108))
    (directory / "file").write_text("precious")
    (directory / "link").symlink_to("file")
    for name in ("file", "link", "."):
        assert "not a socket" in refusal(socket=directory / name)
    assert "cannot use the socket path" in refusal(socket=directory / "file/sock")
    assert (directory / "link").read_text() == "precious"


def test_another_programs_socket_is_left_alone(refusal, directory):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(directory / "sock"))
        listener.listen()
        assert "another program" in refusal()
        Wire(directory / "sock").close()


def test_a_second_daemon_can_take_neither_the_socket_nor_the_state(refusal, start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    assert "already running" in refusal(socket=daemon.socket)
    assert "--state-dir" in refusal(lines=None, state_dir=daemon.state_dir)
    assert Wire(daemon.socket).open(name="still served")


def test_a_stale_socket_is_replaced_and_a_file_in_its_place_is_never_removed(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    assert restart(daemon).call("hello")
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660
    daemon.socket.unlink()
    daemon.socket.write_text("precious")
    assert daemon.stop() == 0
    assert daemon.socket.read_text() == "precious"


def test_the_environment_names_the_socket_the_state_and_the_model(directory, tiny_model):
    path = directory / "new/directory/sock"
    (directory / "default").symlink_to(tiny_model())
    names = {"LLMUXD_SOCKET": path, "STATE_DIRECTORY": directory / "state", "LLMUXD_MODELS": directory}
    with subprocess.Popen([LLMUXD, "--threads=1"], env=os.environ | names) as process:
        try:
            wait_until((path.parent / "status").exists)
            assert Wire(path).call("hello")["model"] == tiny_model().stem
            assert (directory / "state/sessions.db").exists()
        finally:
            process.kill()

"""Fixtures that start the real daemon on real models."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.models import granite_model_path, minilm_model_path, smol_model_path

# A run started in the background ignores SIGINT, and so would every program that a test sends Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def daemon_factory():
    daemons = []
    # pytest's own directories are too long for a socket path.
    root = Path(tempfile.mkdtemp(prefix="llmuxd-"))

    def start(model, **options):
        daemons.append(Daemon(root / str(len(daemons)), model, **options))
        return daemons[-1].start()

    try:
        yield start
    finally:
        for daemon in daemons:
            daemon.kill()
        shutil.rmtree(root)


@pytest.fixture(scope="session")
def smol_model():
    """SmolLM2-135M-Instruct at Q8_0, pulled on first use."""
    return smol_model_path()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the path of a random-weight model: tiny_model("llama")."""
    from llmuxd.tools.soak.tiny_models import write_tiny_model

    directory = tmp_path_factory.mktemp("models")

    def build(architecture="llama"):
        path = directory / f"{architecture}.gguf"
        if not path.exists():
            write_tiny_model(path, architecture)
        return path

    return build


@pytest.fixture
def start_daemon():
    """Starts a daemon of the test's own: start_daemon(model, memory="320M", ...)."""
    with daemon_factory() as start:
        yield start


@pytest.fixture
def shelf(start_daemon, tmp_path):
    """A daemon of the test's own, with two tiny models."""
    from support.shelf import start_shelf

    return start_shelf(start_daemon, tmp_path / "models")


@pytest.fixture(scope="session")
def daemon(smol_model):
    """One daemon on the 135M model, shared by the tests that do it no harm."""
    with daemon_factory() as start:
        yield start(smol_model, memory="320M")


@pytest.fixture(scope="module")
def granite_daemon():
    """The default model as a board runs it."""
    with daemon_factory() as start:
        yield start(granite_model_path(), memory="400M")


@pytest.fixture(scope="module")
def minilm_daemon(smol_model, tmp_path_factory):
    """Its default model embeds, `smollm2` chats, and its limit on a message is easy to reach."""
    directory = tmp_path_factory.mktemp("minilm")
    for path in (minilm_model_path(), smol_model):
        (directory / path.name).symlink_to(path)
    with daemon_factory() as start:
        yield start(directory / minilm_model_path().name, model_dir=directory, message_bytes="64K")

import tempfile
from pathlib import Path

import pytest

from support.daemon import Daemon, serving
from support.retrieval import counts, start_minilm, write_minilm
from support.wire import Wire


@pytest.fixture(scope="package")
def minilm():
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as name:
        root = Path(name)
        daemon = Daemon(root / "0", write_minilm(root / "main.gguf"), model_dir=root, buffer_bytes="8M")
        with serving(daemon):
            yield daemon


@pytest.fixture
def wire(minilm):
    """A connection to the shared daemon, which holds nothing once the test's collections are erased."""
    with Wire(minilm.socket) as connection:
        yield connection
        for name in counts(connection):
            connection.call("collection.remove", name=name)
        assert connection.call("status")["memory"]["buffered_bytes"] == 0


@pytest.fixture
def start(start_daemon, tmp_path):
    """Starts a daemon of the test's own, and gives it with a connection."""
    return lambda **options: start_minilm(start_daemon, tmp_path / "models", **options)

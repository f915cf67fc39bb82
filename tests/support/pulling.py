"""Fixtures that run `llmuxctl pull` into a store of the test's own."""

import importlib
import json
import os
from pathlib import Path

import gguf
import pytest

from llmuxd.daemon.storage.model_store import models_directory
from llmuxd.tools.ctl.main import main


def reference(module):
    """A library to compare with, which needs PyTorch. Only CI must have it."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def metadata(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMUXD_MODELS", str(tmp_path / "models"))
    return tmp_path / "tuned"


@pytest.fixture
def pull(capsys):
    def run(*arguments):
        code, printed = main(["pull", *map(str, arguments)]), capsys.readouterr()
        assert code == 0, printed.err
        run.said = printed.err
        return Path(printed.out.strip())

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        before = {path: path.read_bytes() for path in models_directory().rglob("*") if path.is_file()}
        assert main(["pull", "--json", *map(str, arguments)]) == 2
        after = {path: path.read_bytes() for path in models_directory().rglob("*") if path.is_file()}
        assert after | {models_directory() / ".lock": b""} == before | {models_directory() / ".lock": b""}
        return json.loads(capsys.readouterr().err.splitlines()[-1])["error"]["message"]

    return run

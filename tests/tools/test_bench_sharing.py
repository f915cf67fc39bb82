"""A short run of the sharing benchmark. No figure is asserted to be fast."""

import json
import mmap
import os
from types import SimpleNamespace

import pytest

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.process import Process
from llmuxd.tools.bench.sharing import main
from llmuxd.tools.soak.tiny_models import write_tiny_model


@pytest.fixture
def bench(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    usual = ["--quick", "--threads=1", "--memory=200M", "--model", tiny_model()]
    return lambda *arguments: main([str(argument) for argument in (*usual, *arguments)])


def test_a_quick_run_measures_a_real_daemon_with_two_models(bench, tmp_path, capsys):
    write_tiny_model(tmp_path / "other.gguf", "llama", seed=1)
    assert bench("--other", tmp_path / "other.gguf", "--output", tmp_path / "out.json") == 0
    said = capsys.readouterr().out
    assert "| history read again after a sleep | 0 tokens | ≤ 0 tokens | met |" in said
    assert "the two fit together in this budget" in said
    results = json.loads((tmp_path / "out.json").read_text())
    rows = {row["title"]: row["value"] for group in results["rows"].values() for row in group}
    assert rows["history read again"] == 0 and rows["other: throughput"] > 0
    assert 10 < rows["resident while asleep"] <= rows["peak memory"]
    assert list(results["seconds"]) == ["sleep", "idle", "swap", "loops"]


def test_a_second_model_that_is_left_out_or_missing_is_named(bench, capsys):
    assert bench("--only", "swap") == 0
    assert "Skipped swap: it needs a second model" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        bench("--other", "missing.gguf")
    assert "no model file missing.gguf" in capsys.readouterr().err


def test_memory_that_is_offered_to_the_kernel_is_not_counted_as_held():
    this_process = SimpleNamespace(pid=os.getpid())
    with mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE) as memory:
        for _ in range(64):
            memory.write(b"x" * MIB)
        held = Process.unreclaimable_bytes(this_process)
        memory.madvise(8)  # MADV_FREE, which not every build of Python names
        assert held - Process.unreclaimable_bytes(this_process) == pytest.approx(64 * MIB, abs=4 * MIB)

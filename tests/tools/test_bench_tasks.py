"""A short run of the tasks benchmark. No figure is asserted to be fast."""

import json

import pytest

from llmuxd.tools.bench.alternation import alternate, fastest
from llmuxd.tools.bench.tasks import main
from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe

EXAMPLES = "text,answer\nLights on,lights\nIt is too dark,lights\nPlay a song,music\nTurn it up,music\n"


@pytest.fixture
def bench(tiny_model, tmp_path, monkeypatch):
    embedder = pull_recipe(RECIPES["minilm"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    usual = ["--quick", "--threads=1", "--memory=200M", "--model", tiny_model(), "--embedder", embedder]
    return lambda *arguments: main([str(argument) for argument in (*usual, *arguments)])


def test_a_quick_run_measures_what_it_has_inputs_for_and_names_the_rest(bench, tmp_path, capsys):
    (labels := tmp_path / "labels.csv").write_text(EXAMPLES)
    assert bench("--labels", labels, "--label-cases", labels, "--output", tmp_path / "out.json") == 0
    classify, peak, search = json.loads((tmp_path / "out.json").read_text())["rows"]["tasks"]
    assert "among 2 labels" in classify["title"] and len(classify["samples"]) == 2
    assert peak["value"] > 24 and peak["met"] and len(search["samples"]) == 3
    assert "Skipped embed: it needs --peer." in capsys.readouterr().out


def test_a_bad_file_of_examples_is_named(bench, tmp_path, capsys):
    (labels := tmp_path / "labels.jsonl").write_text('{"text": "Lights on"}\n')
    assert bench("--labels", labels) == 1
    assert "labels.jsonl" in capsys.readouterr().err


def test_rivals_take_turns_at_going_first_and_the_warm_up_is_not_counted():
    calls = []
    times = alternate([lambda n: calls.append(f"a{n}"), lambda n: calls.append(f"b{n}")], range(3))
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2"] and list(map(len, times)) == [2, 2]
    assert fastest({"slow": lambda n: sum(range(1_000_000)), "quick": abs}, range(4)) == "quick"

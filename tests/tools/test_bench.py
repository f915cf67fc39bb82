"""The benchmark's judgement, and a short run of it. No figure is asserted to be fast."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jsonschema
import pytest

from llmuxd.tools.bench.chart import draw_chart
from llmuxd.tools.bench.contender import Turn
from llmuxd.tools.bench.own_daemon import OwnConversation
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.prose import Prose
from llmuxd.tools.bench.race import Measure, Race, best_entries
from llmuxd.tools.bench.report import as_markdown
from llmuxd.tools.bench.results import Comparison, Entry, Results, Row, percentile
from llmuxd.tools.bench.schemas import random_schema

BUDGET = 100


class Scripted:
    """A peer whose rounds are (milliseconds, rate, peak bytes), or an error."""

    name = "llama-server"

    def __init__(self, settings, *rounds):
        self.settings, self.rounds = settings, rounds
        self.turns, self.played, self.process = [], 0, None

    def start(self):
        self.process = "running"

    def stop(self, kill):
        self.process = "stopped"

    def peak_bytes(self):
        return self.rounds[self.played - 1][2]

    def play(self, rig):
        for figures in self.rounds:
            if isinstance(figures, Exception):
                raise figures
            self.played += 1
            yield figures[:2]


def winners(*peers):
    race = Race(Scripted.play, [Measure("wait", "ms"), Measure("speed", "tokens/s")])
    notes = []
    entries = best_entries(race, peers, SimpleNamespace(memory_bytes=BUDGET), notes.append)
    assert {peer.process for peer in peers} == {"stopped"}
    return [(entry.settings, entry.within_memory) for entry in entries or []], notes


def test_each_figure_takes_the_peers_best_setting_and_losers_are_only_screened():
    prompt = Scripted("prompt", *[(10, 5, 90)] * 3)
    speedy = Scripted("speedy", *[(30, 9, 90)] * 3)
    poor = Scripted("poor", *[(40, 4, 90)] * 3)
    assert winners(poor, speedy, prompt) == ([("prompt", True), ("speedy", True)], [])
    assert (prompt.played, speedy.played, poor.played) == (3, 3, 1)


def test_a_setting_that_later_fails_or_outgrows_the_memory_gives_way():
    grows = Scripted("grows", (1, 99, 90), (1, 99, 101))
    fails = Scripted("fails", (2, 50, 90), BenchError("no room"))
    steady = Scripted("steady", *[(10, 5, 100)] * 2)
    assert winners(grows, fails, steady) == ([("steady", True)] * 2, ["llama-server (fails) failed: no room"])


def test_when_no_setting_fits_the_smallest_is_reported_as_over_budget():
    assert winners(Scripted("big", (1, 99, 300)), Scripted("small", (9, 1, 120)))[0] == [("small", False)] * 2


def test_a_reply_that_stops_early_is_timed_as_a_whole_one():
    assert Turn("", 100, 130, 0, 0, generated_tokens=4).ms_for(12) == pytest.approx(210)


def test_the_token_that_ends_a_reply_is_counted_as_the_peers_count_it(daemon):
    with daemon.client() as client:
        for max_tokens, end_tokens in ((3, 0), (40, 1)):
            turn = OwnConversation(client.open("Be brief."), []).say(
                "What is the capital of France?", max_tokens
            )
            assert turn.generated_tokens == len(client.tokenize(turn.text)) + end_tokens


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(100, 0, -1), rank) for rank in (50, 95, 99)] == [50, 95, 99]
    assert percentile([1, 2, 3], 99) == 3


def test_the_report_says_what_was_missed(tmp_path):
    def entry(name, value, within_memory=True):
        return Entry(name, "", value, [value - 1, value + 2], [5], 12, 2**20, within_memory)

    results = Results({"model": "m", "threads": "2", "memory": "320 MiB"})
    results.comparisons = [
        Comparison("wait", "ms", False, 6, 10, entry("llmuxd", 10), entry("llama-server", 70)),
        Comparison("rate", "tokens/s", True, 0.97, 2, entry("llmuxd", 10), entry("llama-server", 20)),
        Comparison("fat", "ms", False, 6, 10, entry("llmuxd", 10, False), entry("llama-server", 70)),
    ]
    results.rows["paging"] = [Row("fork", 1.5, "ms", at_most=1), Row("churn", 7000, "", at_least=6400)]
    lines = as_markdown(results).splitlines()
    assert "| wait | 10 ms (9 to 12) | 70 ms (69 to 72) | 7x | 6x, 10x | met |" in lines
    assert (
        "| rate | 10 tokens/s (9 to 12) | 20 tokens/s (19 to 22) | 0.5x | 0.97x, 2x | **missed** |" in lines
    )
    assert "| fat | 10 ms (9 to 12), over budget | 70 ms (69 to 72) | 7x | 6x, 10x | **missed** |" in lines
    assert "| fork | 1.5 ms | ≤ 1 ms | **missed** |  |" in lines
    assert "| churn | 7,000 | ≥ 6,400 | met |  |" in lines
    draw_chart(results, tmp_path / "chart.svg")
    assert "70 ms" in (tmp_path / "chart.svg").read_text()


def test_workload_text_is_seeded_and_does_not_repeat():
    text = Prose("seed", 4).passage(1200)
    assert text == Prose("seed", 4).passage(1200) != Prose("other", 4).passage(1200)
    sentences = text.split(". ")
    assert len(set(sentences)) == len(sentences) > 40


def test_generated_schemas_are_well_formed_and_varied():
    rng = Prose("schemas", 4).random
    schemas = [random_schema(rng) for _ in range(100)]
    for schema in schemas:
        jsonschema.Draft202012Validator.check_schema(schema)
    assert len({json.dumps(schema) for schema in schemas}) > 90


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = [
        sys.executable,
        "-m",
        "llmuxd.tools.ctl.main",
        "bench",
        "--quick",
        "--threads=1",
        "--memory=320M",
    ]
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_a_quick_run_measures_a_real_daemon(bench, smol_model, tmp_path):
    done = bench("--model", smol_model, "--only", "json, Fork", "--output", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert "| command to four-field JSON |" in done.stdout
    results = json.loads((tmp_path / "out.json").read_text())
    ours = results["comparisons"][0]["ours"]
    assert len(ours["samples"]) == 3 and ours["generated_tokens"] > 30
    assert smol_model.stat().st_size < ours["peak_bytes"] <= 320 * 2**20
    assert len(results["rows"]["paging"][0]["samples"]) == 50
    assert not list((tmp_path / "cache/llmuxd").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "abort,nonsense"], "no workload is called nonsense"),
        (["--model", "/missing.gguf"], "/missing.gguf"),
        (["--peer", "/missing"], "not a program"),
        (["--output", "/missing/out.json"], "cannot be written"),
        (["--repeat", "0"], "above 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_measuring(bench, arguments, cause):
    failed = bench(*arguments)
    assert failed.returncode and not failed.stdout
    assert cause in failed.stderr and "Traceback" not in failed.stderr

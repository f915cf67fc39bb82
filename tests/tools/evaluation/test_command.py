"""llmuxctl eval on a chat model. Collections are in test_ctl_collection.py."""

import json
from pathlib import Path

import pytest

from support.ctl import at_terminal, ctl

CASES = Path(__file__).parents[2] / "cases"
CAPITALS = "text,answer\nWhat is the capital of France?,Paris\nWhat is the capital of Japan?,Tokyo\n"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


def report(daemon, *words):
    ran = ctl(daemon.socket, "eval", "--json", *words)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_labels_from_several_files_are_scored_and_gate_a_build(granite_daemon, write):
    right = write("right.csv", CAPITALS)
    wrong = write(
        "wrong.jsonl", "\n" + json.dumps({"text": "What is the capital of France?", "answer": "tokyo"})
    )
    words = (right, wrong, "--system", "Answer in one word.")
    found = report(granite_daemon, *words, "--min", "66%")
    assert (found["cases"], found["score"]) == (3, pytest.approx(2 / 3))
    assert found["confusions"] == [{"expected": "Tokyo", "given": "Paris", "cases": 1}]
    assert [(each["file"], each["line"]) for each in found["wrong"]] == [(str(wrong), 2)]
    assert 0 < found["call_ms"]["median"] <= found["call_ms"]["p95"]
    gated = ctl(granite_daemon.socket, "eval", *words, "--min", 0.7)
    assert gated.returncode == 1
    assert "66.7% (2 of 3)" in gated.stdout
    assert "accuracy is 0.6667, below the minimum of 0.7" in gated.stderr


def test_pinned_examples_teach_a_format(granite_daemon, write):
    shown = write("shown.csv", "text,answer\ncat,<cat>\nrain,<rain>\nblue,<blue>\ntree,<tree>\n")
    words = (write("cases.csv", "text,answer\ndog,<dog>\nsun,<sun>\n"), "--free-text", "--max-tokens", 8)
    assert report(granite_daemon, *words)["score"] == 0
    assert report(granite_daemon, *words, "--examples", shown)["score"] == 1


def test_a_bound_does_not_spoil_the_benchmarks_angles(granite_daemon, write):
    cases = write("some.jsonl", "".join((CASES / "angles.jsonl").read_text().splitlines(True)[::8]))
    system = (CASES / "angles.prompt.txt").read_text().strip()
    found = report(
        granite_daemon, cases, "--schema", CASES / "angles.schema.json", "--hide-schema", "--system", system
    )
    assert found["score"] == found["slot_f1"] > 0.8
    assert found["thresholds"][0]["right_kept"] >= 4


def test_calls_and_remarks_that_need_none_are_reported_apart(granite_daemon, write):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = write(
        "tools.json", [{"name": "get_weather", "description": "The weather in a city", "parameters": city}]
    )
    call = {
        "text": "What is the weather in Oslo?",
        "answer": {"name": "get_weather", "arguments": {"city": "oslo"}},
    }
    remarks = write("remarks.csv", "text,answer\nWho are you?,\nWhat is the weather in Rome?,\n")
    found = report(granite_daemon, write("call.jsonl", call), remarks, "--tools", tools, "--max-tokens", 32)
    assert found["with_answer"] == {"cases": 1, "right": 1}
    fired = len(found["wrong"])  # Rome's for certain; on the other remark, the model is near a tie
    assert fired and found["none_of_these"] == {"cases": 2, "left_alone": 2 - fired}
    assert found["confusions"] == [{"expected": None, "given": "get_weather", "cases": fired}]


def test_more_labels_than_choose_takes_and_a_case_that_is_too_long(start_daemon, tiny_model, write):
    rows = "".join(f'x,"l\\""{number}"\n' for number in range(65))
    cases = write("cases.csv", f"text,answer\n{rows}{'word ' * 20_000},a\n")
    found = report(start_daemon(tiny_model()), cases, "--system", "Label it.")
    *answered, too_long = found["wrong"]
    assert {each["given"] for each in answered} <= {"a", *(f'l\\"{number}' for number in range(65))}
    assert (found["failed"], too_long["line"]) == (1, 67)
    assert "context_overflow" in too_long["error"]


def test_cases_that_are_among_the_pinned_examples_are_warned_of(daemon, write):
    words = ("eval", write("cases.csv", CAPITALS), "--examples")
    shown = write("shown.csv", "text,answer\nName a city,Tokyo\nwhat is the capital of France?,Paris\n")
    assert "1 of the cases are among the examples" in ctl(daemon.socket, *words, shown).stderr
    unshown = ctl(daemon.socket, *words, shown, "--max-examples", 1)
    assert (unshown.returncode, unshown.stderr) == (0, "")


def test_a_files_text_does_not_command_the_terminal(daemon, write):
    cases = write("\x1b[2J.csv", "text,answer\n\x1b[2J,\x1b[2Ja\n\x1b[2J,\x1b[2Jb\n")
    with at_terminal(daemon.socket, "eval", cases) as (_, terminal):
        shown = terminal.expect(b"time a call")
    assert b"2 of 2 cases" in shown
    assert rb"\u001b[2J" in shown
    assert b"\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (("--min", 90), 2, "from 0 to 1"),
        (("--collection", "c", "--system", "Hi"), 2, "--system has no meaning"),
        (("--threshold", 0), 2, "--threshold needs --collection"),
        (("no-such-file",), 2, "cannot read no-such-file"),
        (("--adapter", "nobody"), 4, "nobody"),
    ],
)
def test_bad_arguments_are_named(daemon, write, words, code, cause):
    ran = ctl(daemon.socket, "eval", write("cases.csv", CAPITALS), *words)
    assert (ran.returncode, ran.stdout) == (code, "")
    assert cause in ran.stderr

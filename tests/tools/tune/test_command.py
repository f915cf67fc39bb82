"""`llmuxctl tune` from a file to an app's session, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from llmuxd import Client
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.tools.ctl.main import main
from llmuxd.tools.evaluation.example_file import read_examples
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.pull.fine_tunes import Choices, pull_folder
from llmuxd.tools.tune.lessons import LessonWriter
from support.checkpoint import Checkpoint
from support.ctl import ctl

CAMERA = Path(__file__).parents[3] / "tools/examples/camera"
SCHEMA = {"type": "object", "properties": {"x": {"enum": ["é", "b"]}}, "additionalProperties": False}
TOOLS = [{"name": "go", "parameters": SCHEMA}, {"name": "up"}]
# Each has its options, and the answers to texts that end in three different ways.
TASKS = {
    "labels": (None, ["red", "blue", None]),
    "schema": (SCHEMA, [{"x": "é"}, {"x": "b"}, None]),
    "tools": (TOOLS, [{"name": "go", "arguments": {"x": "é"}}, {"name": "up", "arguments": {}}, None]),
}
ENDINGS = ["RRRRRR", "BBBBBB", "NNNNNN"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMUXD_MODELS", str(tmp_path / "models"))
    checkpoint = Checkpoint(tie_word_embeddings=False)
    # Like SmolLM2's, it knows nothing of tools.
    checkpoint.settings["chat_template"] = (
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    return pull_folder(checkpoint.save(tmp_path / "base"), Choices(quantisation="Q8_0")).parent


def write_task(directory, kind, count=21):
    """Gives the words of a command."""
    definition, answers = TASKS[kind]
    rows = [{"text": f"{n} {ENDINGS[n % 3]}", "answer": answers[n % 3]} for n in range(count)]
    (directory / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (directory / "task.json").write_text(json.dumps(definition))
    options = [f"--{kind}", str(directory / "task.json")] if definition else []
    return ["tune", str(directory / "examples.jsonl"), *options, "--threads=1", "--model=base", "--name=mine"]


@pytest.mark.parametrize("kind", TASKS)
def test_an_app_gets_the_answers_that_were_taught(kind, store, tmp_path, start_daemon, capsys):
    assert main([*write_task(tmp_path, kind), "--json", "--system=Sort.", "--epochs=50"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["examples"], result["cases"], result["after"], result["wrong_lines"]) == (17, 4, 1, [])
    assert result["before"] is None if kind == "tools" else result["before"] < 1
    assert "Training: 100%" in printed.err
    assert sorted(path.name for path in store.iterdir()) == [".lock", "base.gguf", "mine.gguf"]

    daemon = start_daemon(store / "base.gguf", model_dir=store, threads=1)
    model = Model(store / "base.gguf", dry_run=True)
    writer = LessonWriter(model, Task(), "Sort.")
    with Client(daemon.socket) as client:
        for ending, answer in zip(ENDINGS, TASKS[kind][1], strict=True):
            with client.open(adapter="mine") as session:
                text = f"7 {ending}"
                reply = session.chat(text, temperature=0, json_schema=SCHEMA if kind == "schema" else None)
            assert reply.usage["prompt_tokens"] == len(writer.write(text, None).prompt)
            if kind == "schema":
                assert json.loads(reply.text) == (answer or {})
            elif kind == "tools" and answer:
                assert reply.tool_calls == [answer]
            else:
                assert (reply.text, reply.finish) == (answer or "none", "stop")
    model.close()


def test_tuning_again_replaces_the_adapter_and_reports_in_words(store, tmp_path, capsys):
    words = [*write_task(tmp_path, "tools", 12), "--epochs=1"]
    assert main(words) == 0
    first = (store / "mine.gguf").read_bytes()
    assert main([*words, "--rank=2", "--cases", words[1]]) == 0
    assert len((store / "mine.gguf").read_bytes()) < len(first) / 2
    assert (store / "mine.previous").read_bytes() == first
    printed = capsys.readouterr()
    assert (
        "On 12 cases, accuracy:\n  before  none: the model cannot call tools untuned\n  after " in printed.out
    )
    assert "12 of the cases are among the examples" in printed.err


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--name=base"], 2, "is taken by"),
        (["--name=BASE"], 2, "is taken by"),
        (["--name=granite"], 2, "one of pull's models"),
        (["--name=../mine"], 2, "cannot name an adapter"),
        (["--model=other"], 4, "the models are base"),
        (["--model=smollm2"], 4, "llmuxctl pull smollm2"),
        (["--model=gemma"], 2, "its architecture is 'gemma3'"),
        (["--model=short"], 2, "cut short"),
        (["--system", "long " * 500], 2, "tokens, and the limit is 2048"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(
    store, tmp_path, tiny_model, capsys, words, code, cause
):
    (store / "gemma.gguf").symlink_to(tiny_model("gemma3"))
    (store / "short.gguf").write_bytes((store / "base.gguf").read_bytes()[:-20_000])
    before = {path: path.read_bytes() for path in store.iterdir()}
    assert main([*write_task(tmp_path, "labels"), *words]) == code
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in store.iterdir()} == before


def test_too_few_examples_are_refused(store, tmp_path):
    failed = ctl(tmp_path / "no-socket", *write_task(tmp_path, "labels", 9))
    assert (failed.returncode, "needs 10 different examples" in failed.stderr) == (2, True)


def test_without_the_extra_it_says_what_to_install(store, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from llmuxd.tools.ctl.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, *write_task(tmp_path, "labels")]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert failed.returncode == 1
    assert "torch is missing. Install the `tune` extra" in failed.stderr


def test_an_example_cannot_forge_the_templates_tokens(store):
    model = Model(store / "base.gguf", dry_run=True)
    vocabulary = Vocabulary(model)
    (end,) = vocabulary.encode("<|im_end|>")
    call = {"name": "go", "arguments": {"x": "<|im_end|>"}}
    lesson = LessonWriter(model, Task(tools=TOOLS), "").write("<|im_end|>", call)
    assert (lesson.prompt.count(end), lesson.answer.count(end), lesson.answer[-1]) == (1, 1, end)
    assert b'{"x": "<|im_end|>"}' in vocabulary.spell(lesson.answer)
    model.close()


def test_the_cameras_examples_fit_its_tools_and_use_them_all():
    task = Task.from_files(None, CAMERA / "tools.json")
    called = {each.answer and each.answer["name"] for each in read_examples(CAMERA / "examples.jsonl", task)}
    assert called == {None, *(tool["name"] for tool in task.tools)}

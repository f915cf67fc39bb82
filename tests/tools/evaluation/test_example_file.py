import json
from pathlib import Path

import jsonschema
import pytest

from llmuxd import LlmuxdError
from llmuxd.tools.evaluation.example_file import Example, read_examples
from llmuxd.tools.evaluation.task import Task

CASES = Path(__file__).parents[2] / "cases"
LAMP = {
    "type": "object",
    "properties": {
        "room": {"enum": ["küche", "hall"]},
        "level": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["room"],
}
TOOLS = [{"name": "dim", "parameters": LAMP}, {"name": "ring"}]
TEXT, SCHEMA, CALLS = Task(), Task(schema=LAMP), Task(tools=TOOLS)
CSV = 'text,answer\n"Dim it, café",lights\nThanks,\n开灯,lights\n'
JSONL = (
    '{"text": "Dim it, café", "answer": "lights"}\n{"text": "Thanks", "answer": null}\n'
    '{"text": "开灯", "answer": "lights"}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(content, task=TEXT):
        path = tmp_path / "examples"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(path, task)

    return read


def row(answer):
    return json.dumps({"text": "x", "answer": answer})


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        JSONL,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode("utf-16"),
        JSONL.replace('"text"', '"id": 1, "Text"').replace('"answer"', '"label"'),
        "sep=;\nTitle;;\n\nNo; ANSWER ;Text;\n1;lights ;Dim it, café;\n;;;\n2;NULL; Thanks\n3;Lights.;开灯",
        "text\tanswer\nDim it, café\tlights\ntext\tanswer\nThanks\t\n开灯\tｌｉｇｈｔｓ\n",
    ],
)
def test_files_as_people_save_them_read_alike(read, content):
    found = [(each.text, each.answer) for each in read(content)]
    assert found == [("Dim it, café", "lights"), ("Thanks", None), ("开灯", "lights")]


def test_lines_are_counted_as_an_editor_counts_them(read):
    assert read('text,answer\n\n"two\nlines",a\nb\u2028c,3\n') == [
        Example("two\nlines", "a", 3),
        Example("b\u2028c", "3", 5),
    ]


@pytest.mark.parametrize(
    ("content", "task", "answer"),
    [
        (row(3), TEXT, "3"),
        (row("none"), TEXT, None),
        ("text,answer\nx,None.", TEXT, None),
        (row("none"), Task(schema={"enum": ["none", "all"]}), "none"),
        (row({"name": "dim", "arguments": {"room": "hall"}}), Task(labels_calls=True), "dim"),
        ('text,answer\nx,"{""name"": ""ring""}"', Task(labels_calls=True), "ring"),
        (row({"level": 40.0, "room": "küche"}), SCHEMA, {"level": 40, "room": "küche"}),
        (row({"name": "ring"}), CALLS, {"name": "ring", "arguments": {}}),
        ('text,answer\nx,"{""room"": ""hall""}"', SCHEMA, {"room": "hall"}),
        ("text,answer\nx,ring", CALLS, {"name": "ring", "arguments": {}}),
        ("text,answer\nx,None", CALLS, None),
        ("text,answer\nx,7", Task(schema={"enum": ["7", "eight"]}), "7"),
        ("text,answer\nx,7", Task(schema={"type": "integer"}), 7),
    ],
)
def test_an_answer_takes_the_form_that_its_task_needs(read, content, task, answer):
    assert repr(read(content, task)[0].answer) == repr(answer)


@pytest.mark.parametrize(
    ("content", "task", "line", "cause"),
    [
        (JSONL + '{"text": "x", "answer": "a"', TEXT, 4, "not valid JSON at column 28"),
        (JSONL + '{"text": "x"}', TEXT, 4, '"answer" is missing'),
        (JSONL + '{"text": " ", "answer": "a"}', TEXT, 4, "the text is empty"),
        (JSONL + '{"text": "x", "answer": "a", "answer": "b"}', TEXT, 4, "given twice"),
        (JSONL + '{"text": "\\ud83d", "answer": "a"}', TEXT, 4, "half of a character"),
        (JSONL + '{"text": "x", "answer": ' + "[" * 100_000, TEXT, 4, "JSON"),
        ('{\n"text": "x"\n}', TEXT, 1, "one whole object"),
        (CSV[:-10].encode("cp1252"), TEXT, 2, "UTF-8"),
        (CSV + "Hello, you,greet\n", TEXT, 5, "more cells than columns"),
        (CSV + "Hello\n", TEXT, 5, "a cell is missing"),
        (CSV + '"Hello,greet\nBye,leave\n', TEXT, 5, "quote"),
        ("Hello,greet\n", TEXT, 1, "needs a header"),
        (row({"room": "hall"}), TEXT, 1, "--schema or --tools"),
        ('text,answer\nx,"{""room"": ""hall""}"', TEXT, 2, "--schema or --tools"),
        (row({"room": "kitchen"}), SCHEMA, 1, '"kitchen" is not allowed for "room"'),
        (row({"level": 5, "room": "hall"}), SCHEMA, 1, '5 is not allowed for "level"'),
        (row({"room": "küche", "level": 100}), SCHEMA, 1, '100 is not allowed for "level"'),
        (row({"rooms": "hall"}), SCHEMA, 1, 'the key "rooms" is not allowed'),
        (row({"level": 50}), SCHEMA, 1, "a required key is missing"),
        (row(None), SCHEMA, 1, "neither {} nor null"),
        ("text,answer\nx,{room: hall}", SCHEMA, 2, "not valid JSON"),
        (row({"name": "jump", "arguments": {}}), CALLS, 1, "no tool 'jump'; the tools are dim, ring"),
        (
            row({"name": "dim", "arguments": {"room": 1}}),
            CALLS,
            1,
            "tool 'dim': 1 is not allowed for \"room\"",
        ),
        (row({"name": "dim", "args": {}}), CALLS, 1, '"arguments"'),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_fault_has_its_line_and_cause(read, content, task, line, cause):
    with pytest.raises(LlmuxdError) as raised:
        read(content, task)
    assert f"examples, line {line}: " in raised.value.message
    assert cause in raised.value.message


@pytest.mark.parametrize("content", ["", "\n", "text,answer\n"])
def test_a_file_with_no_examples_is_refused(read, content):
    with pytest.raises(LlmuxdError, match="holds no examples"):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{\n,}", "line 2"), ("{}", "list of tools"), ('[{"name": "a b"}]', "needs a name")],
)
def test_a_bad_file_of_tools_is_named(tmp_path, content, cause):
    (tmp_path / "tools.json").write_text(content)
    with pytest.raises(LlmuxdError, match=f"tools.json.*{cause}"):
        Task.from_files(None, tmp_path / "tools.json")


@pytest.mark.parametrize("name", ["angles", "capitals", "commands", "places"])
def test_the_benchmarks_cases_are_valid(name):
    task = Task.from_files(CASES / f"{name}.schema.json")
    cases = read_examples(CASES / f"{name}.jsonl", task)
    assert len(cases) >= 40
    for case in cases:
        jsonschema.validate(case.answer, task.schema)

import json

import jsonschema
import pytest

from llmuxd.tools.accuracy.__main__ import main
from llmuxd.tools.accuracy.compare import first_object, slot_f1
from llmuxd.tools.accuracy.tasks import Task, built_in_tasks


def test_every_label_is_valid():
    for task in built_in_tasks():
        assert len(task.cases) >= 40
        for _, label in task.cases:
            jsonschema.validate(label, task.schema)


def test_slots_are_counted_over_the_whole_task_whatever_is_round_them():
    task = Task("", "", {}, [("", {"a": "x", "b": 1}), ("", {"a": "y", "b": None})])
    answers = [first_object('Sure:\n```json\n{"a": "X", "b": 2}\n```'), first_object('{"a": ')]
    assert answers == [{"a": "X", "b": 2}, None]
    assert slot_f1(task, answers) == pytest.approx(2 / 5)


def test_the_table_has_a_row_for_each_task(tiny_model, tmp_path, capsys):
    schema, cases = tmp_path / "schema.json", tmp_path / "mine.jsonl"
    schema.write_text(json.dumps({"const": {"on": True}}))
    cases.write_text('{"text": "on", "answer": {"on": true}}\r\n\r\n', "utf-8-sig")
    task = ["--task", str(schema), str(cases), str(cases)]
    main(["--model", str(tiny_model()), "--requests", "1", "--only", "bounds,mine", *task])
    bounds, mine = capsys.readouterr().out.splitlines()[2:]
    assert bounds.startswith("| bounds | 1 |")
    assert mine == "| mine | 1 | 0.0 | 100.0 | 0 of 0 |"

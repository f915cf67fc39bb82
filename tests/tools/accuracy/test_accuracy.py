import jsonschema

from llmuxd.tools.accuracy.__main__ import main
from llmuxd.tools.accuracy.commands import COMMANDS, SCHEMA
from llmuxd.tools.accuracy.compare import LAYOUTS, Run, grammar_for
from support.schemas import accepts, new_cache


def test_every_label_is_valid_and_can_be_written_in_both_layouts():
    assert len(COMMANDS) == 120
    for layout in LAYOUTS.values():
        grammar = new_cache().for_gbnf(grammar_for(layout))
        for label in COMMANDS.values():
            jsonschema.validate(label, SCHEMA)
            assert accepts(grammar, layout.literal(label).decode())


def test_an_answer_is_right_only_if_every_field_is():
    first, second = list(COMMANDS)[:2]
    run = Run("spaced", True, {first: COMMANDS[first], second: COMMANDS[second] | {"value": 0}})
    assert (run.right(), run.num_right_fields()) == ({first}, 7)


def test_the_table_has_a_row_for_each_way_of_decoding(tiny_model, capsys):
    main(["--model", str(tiny_model()), "--threads", "1", "--commands", "2"])
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[f"| {layout}", way] for way in ("plain", "jump-forward") for layout in LAYOUTS]

"""Whatever layout and numbers a model writes, the reply is its value, or the nearest that is allowed."""

import json
import random
from types import SimpleNamespace

import pytest

from llmuxd.daemon.decoding.json_writer import JsonWriter
from llmuxd.daemon.decoding.structured.json_cursor import Cursor, Mode
from llmuxd.daemon.decoding.structured.key_order import KeyOrder
from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.daemon.decoding.structured.tool_calls import call_text
from llmuxd.daemon.runtime.engine.sampler import Sampling
from llmuxd.tools.bench.random_walk import random_text
from llmuxd.tools.bench.schemas import random_schema
from support.schemas import new_cache

END = 256
PIECES = [
    *(bytes([byte]) for byte in range(256)),
    b"",
    b'",',
    b'": ',
    b'":"',
    b" null",
    b"\n  ",
    b"12",
    b"5,",
]
INDEX = TokenIndex(PIECES.__getitem__, len(PIECES))
VOCABULARY = SimpleNamespace(
    piece=PIECES.__getitem__,
    size=len(PIECES),
    end_tokens={END},
    encode=lambda text, continues: list(text.encode()),
    spell=lambda tokens: b"".join(PIECES[token] for token in tokens),
)


def scripted(cursor, schema, wishes, second_wishes=(), probability=lambda piece: 1.0):
    """A finished writer and its picks, from a model that wants these tokens in turn and then to end."""
    wishes = iter(wishes.encode() if isinstance(wishes, str) else map(PIECES.index, wishes))
    ranking = [*map(PIECES.index, second_wishes), END, *b' "]}']
    sampler = SimpleNamespace(
        draw=lambda chain, row: next(wishes, END),
        draw_among=lambda chain, row, tokens: next(token for token in [*ranking, *tokens] if token in tokens),
        logits=lambda row: [0.0] * len(PIECES),
        probability=lambda row, token, size: probability(PIECES[token]),
    )
    writer = JsonWriter(sampler, VOCABULARY, Sampling(), INDEX, cursor, KeyOrder(schema), jump_forward=False)
    picks = [writer.opening]
    while not picks[-1].done:
        picks.append(writer.pick(range(1), []))
    return writer, picks


def written(schema, wishes, second_wishes=()):
    """The reply and its adjustments."""
    cursor = Cursor(new_cache().for_schema(schema).start, Mode.OPENING)
    writer, picks = scripted(cursor, schema, wishes, second_wishes)
    spellings = [*(writer.spell(token) for pick in picks for token in pick.tokens), writer.ending()]
    return b"".join(each.text for each in spellings).decode(), [
        p for each in spellings for p in each.adjusted
    ]


def weighed(cursor, text):
    """The text of the tokens that count towards a reply's confidence."""
    pieces = []
    writer, _ = scripted(cursor, None, text, probability=lambda piece: pieces.append(piece or b"$") or 0.5)
    return b"".join(pieces).decode(), writer.confidence


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_only_choices_count_towards_confidence_in_any_layout(layout):
    properties = {"room": {"enum": ["hall", "loft"]}}
    schema = {"type": "object", "properties": properties, "required": ["room"], "additionalProperties": False}
    cursor = Cursor(new_cache().for_schema(schema).start, Mode.OPENING)
    assert weighed(cursor, f"```json\n{json.dumps({'room': 'loft'}, **layout)}") == ("l", 0.5)


def test_words_count_only_as_a_choice_not_to_call():
    cursor = Cursor(new_cache().for_tools([{"name": "ring"}, {"name": "wave"}], False).start, Mode.PROSE)
    assert weighed(cursor, "none")[1] == weighed(cursor, "Say <this> in many more words.")[1] == 0.5
    assert weighed(cursor, call_text("wave", {})) == ("<tool_call>w$", 0.5**13)


def test_a_valid_value_is_kept_in_any_layout():
    rng = random.Random(0)
    for _ in range(150):
        schema = random_schema(rng)
        value = json.loads(random_text(new_cache().for_schema(schema), rng))
        layout = rng.choice([{}, {"indent": 2}, {"indent": "\t"}, {"separators": (" ,\r\n", " : ")}])
        text = rng.choice(["{}", " {}\n", "```json\n{}\n```"]).format(
            json.dumps(value, ensure_ascii=False, **layout)
        )
        reply, adjusted = written(schema, text)
        assert (json.loads(reply), adjusted) == (value, []), text
        assert "\n" not in reply


@pytest.mark.parametrize(
    ("bounds", "number", "nearest"),
    [
        ({"type": "integer", "maximum": 20}, "50", "20"),
        ({"type": "integer", "minimum": 0, "maximum": 180}, "270", "180"),
        ({"type": "integer", "minimum": 16, "maximum": 30}, "2", "16"),
        ({"type": "integer", "minimum": 0}, "-5", "0"),
        ({"type": "integer", "maximum": -3}, "7", "-3"),
        ({"type": "integer"}, "21.7", "22"),
        ({"type": "integer"}, "1e999", str(2**63 - 1)),
        ({"type": "integer", "minimum": 0, "maximum": 100, "multipleOf": 5}, "43", "45"),
        ({"type": "number", "maximum": 0.5}, "0.75", "0.5"),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, "1", "0.9999999999999999"),
        ({"enum": [9600, 115200, "auto"]}, "96", "9600"),
        ({"enum": [1e-27, 2e-27]}, "5", "2e-27"),
        ({"enum": [1e-5, 1e-3, 1]}, "0.00002", "0.00001"),
        ({"enum": [5, 1e16]}, "9e15", "10000000000000000.0"),
        ({"anyOf": [{"maximum": 5}, {"minimum": 100}]}, "60", "100"),
    ],
)
def test_a_number_that_is_not_allowed_becomes_the_nearest_and_is_named(bounds, number, nearest):
    assert written(bounds, number) == (nearest, [""])
    schema = {"properties": {"a/b": {"items": {"properties": {"~": bounds, "s": {"type": "string"}}}}}}
    reply = written(schema, f'{{"a/b": [{{}}, {{"s": "[,\\":", "~": {number} }}]}}')
    assert reply == (f'{{"a/b":[{{}},{{"s":"[,\\":","~":{nearest}}}]}}', ["/a~1b/1/~0"])


@pytest.mark.parametrize(
    ("number", "same"), [("20.0", "20"), ("1e1", "10"), ("07", "7"), ("7.", "7"), ("-0", "0")]
)
def test_another_spelling_of_an_allowed_number_is_no_adjustment(number, same):
    assert written({"type": "integer", "maximum": 20}, number) == (same, [])


@pytest.mark.parametrize(
    ("schema", "number"),
    [
        *(({"enum": [1e-7, 1e-5, 1]}, number) for number in ("0.00001", "1e-5", "1e-07")),
        ({"enum": [1e-20, 1, 1e22]}, "1E22"),
        ({"enum": [1e-20, 1, 1e22]}, "0.1e-19"),
        ({"type": "number"}, "602200000000000000000000"),
    ],
)
def test_a_very_small_or_large_number_is_kept_in_any_spelling(schema, number):
    reply, adjusted = written(schema, number)
    assert (float(reply), adjusted) == (float(number), [])


def test_the_nearest_is_what_trying_every_allowed_number_gives():
    rng = random.Random(1)
    for _ in range(100):
        low, step = rng.randint(-300, 300), rng.choice([1, 1, 3, 25])
        high, number = low + rng.randint(25, 400), rng.randint(-20_000, 20_000) / rng.choice([10, 100])
        reply, _ = written(
            {"type": "integer", "minimum": low, "maximum": high, "multipleOf": step}, str(number)
        )
        distances = [abs(each - number) for each in range(low, high + 1) if each % step == 0]
        assert abs(int(reply) - number) == min(distances)


def test_a_refused_token_neither_lengthens_a_number_nor_a_string():
    assert written({"type": "integer"}, "5x", second_wishes=[b"0"]) == ("5", [])
    assert written({"items": {"type": "integer"}}, "[5 0]")[0] == "[5]"
    assert written({"type": "string"}, [b'"', b"a", b'",'], second_wishes=[b"b"])[0] == '"a"'


def test_a_model_with_no_key_in_mind_gets_the_schemas_order():
    schema = {"properties": {"z": {"const": "1"}, "a": {"const": "2"}}, "required": ["a", "z"]}
    assert written(schema, "")[0] == '{"z":"1","a":"2"}'


def test_white_space_cannot_go_on_for_ever():
    assert written({"const": [True]}, "[" + " " * 1000)[0] == "[true]"


def test_the_search_for_allowed_tokens_finds_what_trying_each_does():
    rng = random.Random(2)
    for _ in range(12):
        grammar = new_cache().for_schema(random_schema(rng))
        cursor = Cursor(grammar.start, Mode.OPENING)
        for byte in json.dumps(json.loads(random_text(grammar, rng)), indent=1, ensure_ascii=False).encode():
            allowed = [token for token, piece in enumerate(PIECES) if 0 < len(piece) == cursor.walk(piece)[1]]
            assert sorted(INDEX.allowed(cursor.state, None, cursor)) == allowed
            cursor = cursor.step(byte)


@pytest.mark.parametrize("number", ["1,0", "1_", "1/", "1:"])
def test_a_number_that_json_cannot_say_is_named(number):
    schema = {"properties": {"a": {"type": "integer"}, "b": {"const": None}}}
    reply, adjusted = written(schema, '{"a": ' + number)
    assert (json.loads(reply)["a"], adjusted) == (1, ["/a"])

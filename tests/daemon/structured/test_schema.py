import itertools
import json
import random

import msgpack
import pytest
from jsonschema import Draft202012Validator

from llmuxd.daemon.structured.formats import FORMAT_PATTERNS
from llmuxd.protocol.errors import LlmuxdError
from support.schemas import accepts, new_cache, random_schema, random_text, spelled


def check_walks(schema, num_walks=30, seed=0):
    grammar, rng = new_cache().for_schema(schema), random.Random(seed)
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    texts = list(filter(None, (random_text(grammar, rng, schema=schema) for _ in range(num_walks))))
    assert texts
    for text in texts:
        assert validator.is_valid(json.loads(text)), (schema, text)
        msgpack.packb(json.loads(text))
    return grammar


@pytest.mark.parametrize("batch", range(4))
def test_generated_schemas_allow_their_own_value_and_nothing_invalid(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        schema, value = random_schema(random.Random(seed))
        assert Draft202012Validator(schema).is_valid(value)
        assert accepts(check_walks(schema, 8, seed), spelled(value)), (schema, value)


SCALARS = [
    None,
    True,
    False,
    *range(-12, 32),
    0.5,
    -0.25,
    1.5,
    99.99,
    "",
    "a",
    "b",
    "ab",
    "abc",
    "on",
    "online",
    "é\n",
]
ARRAYS = [list(items) for count in range(4) for items in itertools.product([1, "a", "b"], repeat=count)]
OBJECTS = [
    {name: value for name, value in zip(names, values, strict=True) if value is not None}
    for names in (["a", "b", "ab"], ["ab", "b", "a"])
    for values in itertools.product([None, 1, "a"], repeat=3)
]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CLOSED = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "integer", "minimum": 1, "maximum": 10},
        {"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 20.5},
        {"type": "integer", "minimum": -11, "maximum": 30, "multipleOf": 5},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": "number", "exclusiveMinimum": -0.25, "exclusiveMaximum": 100},
        {"type": ["string", "null", "integer"], "maxLength": 2, "maximum": 3},
        {"enum": ["on", "online", 1, 10, True]},
        {"enum": ["a", "ab", "abc", "on", 1, 20, None], "minLength": 2, "pattern": "^a", "maximum": 5},
        {"type": "string", "enum": ["a", 1]},
        {"allOf": [{"enum": [1, 2, True]}, {"enum": [1.0, 3]}]},
        {"allOf": [{"type": "string", "pattern": "a"}, {"pattern": "b$"}]},
        {"type": "string", "pattern": "^(a|o)n?.*$", "minLength": 2, "maxLength": 3},
        {"type": "integer", "anyOf": [{"maximum": 2}, {"minimum": 29}]},
        {"oneOf": [{"type": "integer", "maximum": 2}, {"type": "number", "exclusiveMinimum": 2}, STRING]},
        {"oneOf": [{"const": number, "title": str(number)} for number in range(300)]},
        {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2},
        {"type": "array", "items": False},
        {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
        {"type": "array", "prefixItems": [INTEGER, STRING, STRING], "maxItems": 2},
        {"type": "array", "prefixItems": [INTEGER], "items": STRING, "minItems": 3},
        {"type": "array", "items": {"enum": [1, 1.0, "a", "b"]}, "uniqueItems": True},
        {
            "type": "array",
            "items": {"enum": [1, "a", "b"]},
            "uniqueItems": True,
            "minItems": 1,
            "maxItems": 2,
        },
        CLOSED,
        CLOSED | {"properties": {"a": INTEGER, "b": STRING, "ab": True}},
        CLOSED | {"properties": {"a": INTEGER, "b": STRING, "ab": False}, "required": ["b"]},
        CLOSED | {"properties": {"a": INTEGER, "b": STRING}, "minProperties": 1},
        CLOSED | {"properties": {"a": {}, "b": {}, "ab": {}}, "minProperties": 2, "maxProperties": 2},
        CLOSED | {"properties": {"a": {}, "b": {}, "ab": {}}, "required": ["b"], "maxProperties": 2},
        {"type": "object", "required": ["b"], "maxProperties": 2},
        CLOSED | {"patternProperties": {"^a": INTEGER}},
        {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
        {"type": "object", "required": ["a"]},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "maxProperties": 1},
        {
            "allOf": [
                {"properties": {"a": INTEGER}, "required": ["a"]},
                CLOSED | {"properties": {"a": {}, "b": {}}},
            ]
        },
        CLOSED | {"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"$ref": "#/$defs/a~1b%20c", "maximum": 4, "$defs": {"a/b c": INTEGER}},
        {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#/anyOf/0"}}]},
        {"anyOf": [STRING, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]},
    ],
    ids=lambda schema: json.dumps(schema)[:90],
)
def test_exactly_the_valid_values_are_allowed(schema):
    grammar, validator = check_walks(schema), Draft202012Validator(schema)
    for value in SCALARS + ARRAYS + OBJECTS:
        assert accepts(grammar, spelled(value)) == validator.is_valid(value), value


def test_every_integer_range_is_exact():
    cache, edges = new_cache(), [-1001, -100, -99, -10, -1, 0, 1, 9, 10, 19, 99, 100, 255, 1000]
    candidates = {edge + offset for edge in edges for offset in range(-11, 12)}
    for low, high in itertools.combinations_with_replacement(edges, 2):
        grammar = cache.for_schema({"type": "integer", "minimum": low, "maximum": high})
        assert {n for n in candidates if accepts(grammar, str(n))} == {
            n for n in candidates if low <= n <= high
        }


@pytest.mark.parametrize(
    ("bounds", "allowed", "refused"),
    [
        ({"exclusiveMaximum": 100}, ["99.9999999", "-5.0"], ["100", "100.0", "99.999999999999999999"]),
        ({"exclusiveMinimum": 0}, ["0.000001", "7"], ["0", "0.0", "-0", "1e-999"]),
        ({"minimum": 0.1, "maximum": 0.1}, ["0.1", "0.100"], ["0", "0.11", "0."]),
        ({"minimum": 2**53 + 1}, [str(2**53 + 1)], [f"{2**53 + 1}.0"]),
        ({"minimum": -1e308, "maximum": 1e308}, ["-12.5", str(2**64 - 1)], [str(2**64)]),
        ({}, ["-0.5", "6.02e23", "1E-7"], ["1e999", "01", ".5", "NaN", "9" * 20]),
    ],
)
def test_numbers_stay_in_bounds_once_parsed(bounds, allowed, refused):
    grammar = check_walks({"type": "number", **bounds}, 200)
    assert [text for text in allowed + refused if accepts(grammar, text)] == allowed


def test_long_strings_are_counted_exactly_in_characters():
    grammar = new_cache().for_schema({"type": "string", "minLength": 4999, "maxLength": 5000})
    tail = '温\\n\\u00e9\\ud83c\\udf21"'
    assert [count for count in range(4994, 4998) if accepts(grammar, '"' + "x" * count + tail)] == [
        4995,
        4996,
    ]


@pytest.mark.parametrize(
    "data", [b"\n", b"\\x", b"\\udc00", b'\\ud83c"', b"\xc0", b"\xed\xa0", b"\xf4\x90", b"\x80"]
)
def test_strings_hold_only_valid_json_and_unicode(data):
    assert new_cache().for_schema(STRING).start.advance(b'"' + data) is None


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
def test_formats_give_valid_strings(name):
    check_walks({"type": "string", "format": name}, 60)


@pytest.mark.parametrize(
    ("keywords", "allowed", "refused"),
    [
        ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
        ({"format": "ipv6"}, ["::", "fe80::1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
        ({"format": "email", "maxLength": 254}, ["a.b+c@mail.example.org"], ["a@b"]),
        ({"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://example.org:80/a?b=%20#c"], ["a b"]),
        ({"format": "uri", "maxLength": 500}, ["https://example.org/a"], ["http://" + "a" * 494]),
        ({"pattern": r"^[a-z]\w*$", "maxLength": 3000}, ["a" * 3000], ["a" * 3001]),
        ({"pattern": r"^(?:\u00e9|\x41)+?(?P<n>[\-.])\/$"}, ["éA-/"], ["é/"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.", "007", ".5"], ["", "-."]),
        ({"pattern": r"(^a$|^b{,2}$)"}, ["a", "bb", ""], ["ab"]),
        ({"pattern": r"^[^\d]{x}$"}, ["é{x}"], ["٣{x}"]),
    ],
)
def test_patterns_and_formats_keep_their_values(keywords, allowed, refused):
    grammar = new_cache().for_schema(STRING | keywords)
    assert [text for text in allowed + refused if accepts(grammar, spelled(text))] == allowed


def test_items_as_a_list_means_a_tuple():
    grammar = new_cache().for_schema({"type": "array", "items": [INTEGER, STRING], "additionalItems": False})
    assert accepts(grammar, '[1,"a"]')
    assert not accepts(grammar, '[1,"a",2]')


def test_big_ordinary_schemas_compile():
    words = [f"device_{number * 7919:x}" for number in range(1900)]
    assert accepts(check_walks({"enum": words}), spelled(words[-1]))
    fields = {f"field_{n}": {"type": "integer", "minimum": 0, "maximum": n + 1} for n in range(200)}
    assert accepts(check_walks({"type": "object", "properties": fields}, 5), '{"field_199":200}')


def test_hundreds_of_optional_keys_come_in_any_order_and_at_most_once():
    rng, words = random.Random(0), ["max", "min", "fan", "gain", "zoom", "rate", "mode", "net", "温度", "x"]
    names = rng.sample(
        ["_".join(parts) for n in (1, 2, 3) for parts in itertools.product(words, repeat=n)], 600
    )
    required = names[400]
    schema = {"properties": {name: {"type": "boolean"} for name in names}, "required": [required]}
    grammar = check_walks(schema, 20)
    for first, second in (rng.choices(names, k=2) for _ in range(200)):
        keys = sorted({first, second, required}, key=names.index)
        assert accepts(grammar, spelled(dict.fromkeys(keys, True)))
        assert not accepts(grammar, spelled({key: True for key in keys if key != required}))
        assert accepts(grammar, spelled(dict.fromkeys(reversed(keys), True)))
    assert not accepts(grammar, f'{{"{names[0]}":true,"{names[0]}":true,"{required}":true}}')


def test_a_key_is_forced_once_it_is_the_only_one_that_fits():
    fields = {"room": INTEGER, "rooms": INTEGER, "level": INTEGER, "never": False}
    start = new_cache().for_schema({"properties": fields, "required": ["room", "level"]}).start
    assert start.forced() == b'{"'
    assert start.advance(b'{"l').forced() == b'evel":'
    assert start.advance(b'{"level":1,').forced() == b'"room'
    assert start.advance(b'{"rooms":1,"level":1,').forced() == b'"room":'
    assert start.advance(b'{"rooms":1,"level":1,"room":0').forced() == b"}"
    assert start.advance(b'{"n') is None


def test_a_wide_union_may_name_its_tag_last():
    fields = {"text": STRING, "size": {"type": "number"}, "on": {"type": "boolean"}}
    branches = [{"properties": fields | {"kind": {"const": f"k{n}"}}} for n in range(40)]
    assert accepts(new_cache().for_schema({"anyOf": branches}), '{"text":"é\\n","size":1.5,"kind":"k39"}')


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_hundreds_of_titled_constants_are_one_enum(keyword):
    grammar = check_walks({keyword: [{"const": f"zone {n}", "title": "Z"} for n in range(600)]})
    assert [n for n in range(700) if accepts(grammar, f'"zone {n}"')] == list(range(600))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "multipleOf": 0.5, "minimum": 9.5, "exclusiveMaximum": 30},
        {"type": "number", "multipleOf": 0.125, "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "number", "multipleOf": 2.5, "minimum": -7.6, "maximum": -0.2},
        {"type": "integer", "multipleOf": 1.5, "minimum": -9, "maximum": 10},
        {"enum": [1, 1.25, 1.5], "multipleOf": 0.5},
    ],
)
def test_steps_that_floating_point_holds_exactly(schema):
    grammar, validator = check_walks(schema), Draft202012Validator(schema)
    for value in (n / 8 if n % 8 else n // 8 for n in range(-100, 260)):
        assert accepts(grammar, spelled(value)) == validator.is_valid(value), value


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        *(({name: {}}, name) for name in ["not", "if", "contains", "dependentRequired", "unevaluatedItems"]),
        ({"type": "string", "maxlength": 3}, "maxlength"),
        ({"properties": {"a": {"items": {"$dynamicRef": "#a"}}}}, "$dynamicRef"),
        ({"properties": {"a": {"$id": "other"}}}, "$id"),
        ({"type": "string", "format": "regex"}, "format"),
        *(
            ({"pattern": text}, "pattern")
            for text in ["(?=a)", r"(a)\1", r"\bx", "a^b", "[b-a]", "(", "a**", "a)"]
        ),
        ({"type": "integer", "multipleOf": 3}, "multipleOf"),
        ({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 1}, "multipleOf"),
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"properties": {"a": {}}, "patternProperties": {"a": INTEGER}}, "patternProperties"),
        ({"const": [1], "maxItems": 0}, "maxItems"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}, "b": {"$ref": "#"}}},
            "$ref",
        ),
        ({"type": "text"}, "type"),
        ({"minLength": -1}, "minLength"),
        ({"maximum": True}, "maximum"),
        ({"required": True}, "required"),
        ({"properties": {"a": "string"}}, "properties"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, keyword):
    with pytest.raises(LlmuxdError) as refusal:
        new_cache().for_schema(schema)
    assert refusal.value.code == "invalid_request"
    assert keyword in refusal.value.message
    assert refusal.value.details["keyword"] == keyword


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": []},
        {"type": "integer", "minimum": 1.2, "maximum": 1.8},
        {"type": "integer", "minimum": 1e300},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "pattern": "^a{3}$", "minLength": 4},
        {"type": "object", "minProperties": 1, "maxProperties": 0},
        {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]},
    ],
)
def test_a_schema_that_nothing_satisfies_is_refused(schema):
    with pytest.raises(LlmuxdError, match="can satisfy 'json_schema'"):
        new_cache().for_schema(schema)

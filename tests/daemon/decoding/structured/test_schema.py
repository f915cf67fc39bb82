import itertools
import json
import random
import re
from decimal import Decimal

import msgpack
import pytest
from jsonschema import Draft202012Validator

from llmuxd.daemon.decoding.structured.formats import FORMAT_PATTERNS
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
ABC = CLOSED | {"properties": {"a": {}, "b": {}, "ab": {}}}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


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
        {"not": {"enum": [1, "a", None, [1], {"a": 1}]}},
        {"anyOf": [{"not": {}}, STRING]},
        {"type": "number", "not": INTEGER},
        {"oneOf": [INTEGER, {"type": "number", "minimum": 1}]},
        {"oneOf": [STRING | {"pattern": "^a"}, STRING | {"maxLength": 2}]},
        {"type": "string", "not": {"pattern": "n$"}, "minLength": 1},
        {"type": "integer", "multipleOf": 3, "not": {"multipleOf": 2}},
        {"type": "integer", "if": {"minimum": 10}, "then": {"multipleOf": 5}, "else": {"not": {"const": 0}}},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "items": STRING, "uniqueItems": True, "minItems": 2},
        {"type": "array", "prefixItems": [INTEGER, STRING], "uniqueItems": True},
        {"type": "array", "contains": INTEGER},
        {"enum": [[1], ["a", 1], {"b": 1, "a": "a"}], "maxItems": 1},
        {"type": "object", "minProperties": 2},
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "minProperties": 2},
        ABC | {"dependentRequired": {"a": ["b"], "b": ["ab"]}},
        ABC | {"dependentRequired": {"a": ["b", "ab"]}, "maxProperties": 2},
        ABC | {"dependentSchemas": {"a": {"properties": {"b": INTEGER}}}},
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b", "ab"]}]},
        ABC | {"oneOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": STRING}}]},
        ABC | {"not": {"required": ["a", "b"]}},
        ABC | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        ABC | {"propertyNames": {"maxLength": 1}},
        CLOSED | {"properties": {"ab": {}}, "patternProperties": {"^a": INTEGER, "b$": {"enum": [1, "a"]}}},
        {"oneOf": [CLOSED | {"properties": {"a": {}}}, CLOSED | {"properties": {"b": {}, "a": {}}}]},
        {"type": "object", "allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": STRING},
        {"$id": "urn:x", "$ref": "#n", "$defs": {"n": INTEGER | {"$anchor": "n"}}},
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
        ({"format": "uri", "maxLength": 255}, ["mailto:a@b.c", "a://" + "b" * 251], ["a://" + "b" * 252]),
        ({"format": "email", "maxLength": 1024}, ["o'n@example.org"], ["a" * 1020 + "@b.co"]),
        ({"format": "hostname", "maxLength": 64}, ["a--b.c", "a" * 63], ["xn--a.b", "a" * 64, "a-.b"]),
        ({"format": "regex"}, [r"^(a|b)+\d{2}$"], ["(a", "*"]),
        ({"format": "entity_id", "contentEncoding": "base64"}, ["light.hall !"], []),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@x$"}, ["a.b@x"], [".a@x", "a..b@x"]),
        ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,64}$"}, ["a1bB", "A" + "1" * 63], ["aB1", "abcD", "A1" * 33]),
        ({"pattern": r"^(?=.{1,253}\.?$)\w{1,63}(\.\w{1,63})*$"}, ["a." * 126 + "a"], ["a." * 127 + "a"]),
        ({"pattern": r"^0*(?:(?=[\d.]{1,4}$)\d*\.\d+)"}, ["0012.5"], ["123.5"]),
        ({"pattern": r"^(?!-)[a-z-]+(?<!-)$"}, ["a-b"], ["-a", "a-"]),
        ({"pattern": r"(?i)\bcat\b"}, ["a Cat!"], ["cats", "écat"]),
        ({"pattern": r"^[\p{L} ]+$"}, ["José 温"], ["a1"]),
        ({"pattern": "^(ab)+c?$", "minLength": 6, "maxLength": 6}, ["ababab"], ["ababc", "abababc"]),
        ({"pattern": r"^\w{1,64}@[a-z.]{1,255}\.[a-z]{2,63}$", "format": "email"}, ["a@b.co"], ["a@b..co"]),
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
        {"type": "number", "multipleOf": 0.25},
        {"type": "integer", "multipleOf": 7, "minimum": -8},
    ],
)
def test_steps_that_floating_point_holds_exactly(schema):
    grammar, validator = check_walks(schema), Draft202012Validator(schema)
    for value in (n / 8 if n % 8 else n // 8 for n in range(-100, 260)):
        assert accepts(grammar, spelled(value)) == validator.is_valid(value), value


@pytest.mark.parametrize(("step", "places"), [(0.1, 1), (0.01, 2), (0.05, 2)])
def test_decimal_steps_allow_each_multiple_that_validators_accept(step, places):
    schema = {"type": "number", "multipleOf": step, "minimum": -1}
    grammar, validator = check_walks(schema), Draft202012Validator(schema)
    for text in (f"{n / 10**places:.{places}f}" for n in range(-150, 1200, 7)):
        is_multiple = Decimal(text) % Decimal(str(step)) == 0
        assert accepts(grammar, text) == (is_multiple and validator.is_valid(float(text))), text


@pytest.mark.parametrize(
    ("schema", "written", "counts"),
    [
        ({"type": "integer", "minimum": 10, "maximum": 1500}, b"", [2, 3, 4]),
        ({"type": "integer", "multipleOf": 25, "maximum": 9999}, b"11", [2]),
        ({"type": "number", "multipleOf": 0.01, "minimum": 100}, b"", range(3, 15)),
        ({"anyOf": [{"const": 123456}, {"multipleOf": 5, "maximum": 20}]}, b"1", [1, 5]),
        ({"items": INTEGER, "uniqueItems": True}, b"[7,", range(1, 20)),
    ],
)
def test_a_state_knows_how_many_digits_can_follow(schema, written, counts):
    state = new_cache().for_schema(schema).start.advance(written)
    assert state.digit_counts() == sum(1 << count for count in counts)


@pytest.mark.parametrize(
    ("items", "allowed", "refused"),
    [
        (STRING, ['["apple","app","apples",""]', r'["\"","\\"]'], ['["a","b","a"', r'["é","\u00E9"']),
        ({"type": "number"}, ["[1,10,1.5]"], ["[1,1.0]", "[10,1e1]", "[12345.5,12345.5000000000000"]),
        ({}, ["[[1,2],[2,1],1,true]"], ['[{"a":1,"b":2},{"b":2,"a":1}']),
        ({"uniqueItems": True}, ["[[1,2],[1],[2,1]]"], ["[[1],[1]", "[[1,1]"]),
        (INTEGER | {"minimum": 1, "maximum": 2}, ["[2,1]"], ["[2,2", "[2,1,"]),
        ({"pattern": "^(on|off)$"}, ['["on","off"]'], ['["off","of', '["on","off",']),
        (
            {"properties": {"a": STRING}, "required": ["a"]},
            ['[{"a":"x"},{"a":"xy"}]'],
            ['[{"a":"x"},{"a":"x"'],
        ),
    ],
)
def test_a_repeated_item_is_stopped_before_it_becomes_a_dead_end(items, allowed, refused):
    grammar = check_walks({"type": "array", "items": items, "uniqueItems": True})
    assert all(accepts(grammar, text) for text in allowed)
    assert not any(grammar.start.advance(text.encode()) for text in refused)


def test_a_long_set_of_numbers_needs_no_search_to_its_end():
    grammar = new_cache().for_schema({"items": INTEGER, "uniqueItems": True, "minItems": 300})
    state = grammar.start
    for piece in re.findall(r"\d+|.", spelled(list(range(300)))):
        state = state.advance(piece.encode())
    assert state.can_end


def test_only_the_branch_that_asks_for_distinct_items_gets_them():
    grammar = check_walks({"anyOf": [{"items": STRING, "uniqueItems": True}, {"items": INTEGER}]})
    assert accepts(grammar, "[1,1]")
    assert not accepts(grammar, '["a","a"]')


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING | {"readonly": True, "javaName": "x", "id": "y", "enum": None}, ["a"], [1]),
        (STRING | {"nullable": True, "enum": ["a"]}, ["a", None], ["b"]),
        (DRAFT_4 | STRING | {"nullable": True}, ["a"], [None]),
        (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (DRAFT_4 | {"$ref": "#/definitions/n", "type": "null", "definitions": {"n": INTEGER}}, [1], [None]),
        (DRAFT_4 | {"id": "a/b", "$ref": "n", "definitions": {"n": INTEGER | {"id": "n"}}}, [1], ["a"]),
        (ABC | {"dependencies": {"a": ["b"], "b": {"maxProperties": 2}}}, [{"a": 1, "b": 1}], [{"a": 1}]),
        ({"properties": {"a": {"required": True}}}, [{"a": 1}], [{}]),
        ({"anyOf": [{"$ref": "other.json"}, INTEGER]}, [1], ["a"]),
        ({"oneOf": [{"type": "array", "items": STRING | {"pattern": r"(a)\1"}}, INTEGER]}, [1], [["ab"]]),
        ({"properties": {"a": {"not": {}}, "b": {}}}, [{"b": 1}], [{"a": 1}]),
    ],
)
def test_dialects_and_branches_that_cannot_be_written(schema, allowed, refused):
    grammar = new_cache().for_schema(schema)
    assert [value for value in allowed + refused if accepts(grammar, spelled(value))] == allowed


@pytest.mark.parametrize("differ_by", ["tag", "key"])
def test_a_one_of_may_have_many_branches(differ_by):
    values = [{"kind": n} if differ_by == "tag" else {f"key {n}": n} for n in range(70)]
    branches = [
        {"properties": {key: {"const": n}}, "required": [key]} for each in values for key, n in each.items()
    ]
    assert accepts(check_walks({"oneOf": branches}, 3), spelled(values[50]))


def test_many_conditions_on_one_tag_do_not_multiply():
    names = [f"k{n}" for n in range(12)]
    rules = [
        {"if": {"properties": {"kind": {"const": name}}}, "then": {"required": [name]}} for name in names
    ]
    properties = {"kind": {"enum": names}, **dict.fromkeys(names, INTEGER)}
    grammar = check_walks({"type": "object", "properties": properties, "required": ["kind"], "allOf": rules})
    assert accepts(grammar, '{"k7":1,"kind":"k7"}')
    assert not accepts(grammar, '{"k7":1,"kind":"k8"}')


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"not": {}}, "/not"),
        ({"unevaluatedItems": False}, "/unevaluatedItems"),
        ({"properties": {"a/b": {"items": {"$dynamicRef": "#a"}}}}, "/properties/a~1b/items/$dynamicRef"),
        *(({"pattern": text}, "/pattern") for text in [r"(a)\1", "(?<=ab)", "[b-a]", "(", "a**", "a)"]),
        ({"patternProperties": {"(?s)a": {}}}, "/patternProperties"),
        ({"items": {"contains": INTEGER, "maxContains": 2}}, "/items/contains"),
        ({"items": {"pattern": "^[ab]$"}, "uniqueItems": True, "minItems": 3}, "/uniqueItems"),
        ({"properties": {"a": STRING | {"not": {"format": "date"}}}}, "/properties/a/not"),
        ({"oneOf": [STRING | {"format": "date"}, STRING | {"format": "uri"}]}, "/oneOf"),
        ({"anyOf": [{"$ref": "a.json"}, {"not": {}}]}, "/anyOf/0/$ref"),
        ({"$ref": "#/$defs/missing"}, "/$ref"),
        ({"$ref": "#"}, "/$ref"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"anyOf": [{"$ref": "#"}]}}}, "/$defs/a/anyOf/0/$ref"),
        ({"anyOf": [{}, {"type": "text"}]}, "/anyOf/1/type"),
        ({"minLength": -1}, "/minLength"),
        ({"maximum": True}, "/maximum"),
        ({"required": "a"}, "/required"),
        ({"properties": {"a": "string"}}, "/properties"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_path(schema, path):
    with pytest.raises(LlmuxdError) as refusal:
        new_cache().for_schema(schema)
    assert refusal.value.code == "invalid_request"
    assert refusal.value.details == {"keyword": path.split("/")[-1], "path": path}
    assert f"#{path}" in str(refusal.value)


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": []},
        {"not": {}},
        {"oneOf": [{"const": 1}, {"const": 1.0}]},
        {"type": "integer", "minimum": 1.2, "maximum": 1.8},
        {"type": "integer", "minimum": 1e300},
        {"type": "integer", "minimum": 1, "maximum": 6, "multipleOf": 7},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "pattern": "^a{3}$", "minLength": 4},
        {"type": "string", "pattern": "a^b"},
        {"type": "object", "minProperties": 1, "maxProperties": 0},
        {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
    ],
)
def test_a_schema_that_nothing_satisfies_is_refused_with_its_path(schema):
    with pytest.raises(LlmuxdError, match="no reply of finite length") as refusal:
        new_cache().for_schema({"properties": {"a": schema, "b": {}}, "required": ["a", "b"]})
    assert refusal.value.details["path"].startswith("/properties/a")

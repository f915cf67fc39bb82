import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import KIB, MIB
from support.schemas import accepts, new_cache, random_schema, spelled


def nested(depth):
    schema = {}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


def test_equal_schemas_share_a_grammar():
    cache = new_cache()
    grammar = cache.for_schema({"properties": {"a": {}, "b": {}}})
    assert cache.for_schema({"properties": {"a": {}, "b": {}}}) is grammar


@pytest.mark.parametrize("value", [b"bytes", float("nan"), float("inf"), {1: 2}, {b"a": 1}, (1, 2), 2**64])
def test_what_is_not_json_is_refused(value):
    with pytest.raises(LlmuxdError, match="invalid_request: 'json_schema' is not JSON"):
        new_cache().for_schema({"const": value})


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (nested(33), 32),
        (nested(5000), 32),
        ({"enum": [0] * 500_000}, 32 * KIB),
        ({"const": "温" * 11_000}, 32 * KIB),
    ],
    ids=["deep", "very deep", "many values", "long text"],
)
def test_the_limits_are_reported(schema, limit):
    with pytest.raises(LlmuxdError) as refusal:
        new_cache().for_schema(schema)
    assert (refusal.value.code, refusal.value.details) == ("too_large", {"limit": limit})


def test_a_schema_at_the_limits_compiles():
    assert accepts(new_cache().for_schema(nested(32)), "[" * 31 + "1" + "]" * 31)
    assert new_cache().for_schema({"const": "x" * 32_000}).start.forced() == b'"' + b"x" * 255


EXPLOSIVE = {
    "alternatives": {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]},
    "references": {
        "$ref": "#/$defs/0",
        "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}},
    },
    "pattern and length": {"pattern": "a.{200}b+$", "minLength": 300, "maxLength": 5000},
    "empty repeat": {"pattern": "(?=a)(){99999999999}"},
    "negations": {"not": {"$ref": "#"}},
    "patterns": {"allOf": [{"pattern": f"{n}.{n}"} for n in range(30)]},
    "rivals": {"oneOf": [{"enum": [n]} for n in range(1500)]},
    "names": {"properties": {"x" * 30_000: {}}, "additionalProperties": True},
    "brackets": {"pattern": "(" * 10_000},
}


@pytest.mark.parametrize("name", EXPLOSIVE)
def test_a_small_schema_cannot_take_much_memory_to_compile(name):
    tracemalloc.start()
    with pytest.raises(LlmuxdError, match="too_large"):
        new_cache().for_schema(EXPLOSIVE[name])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7 * MIB


@pytest.mark.parametrize("literal_bytes", [10, 32_000])
def test_memory_stays_in_budget_while_sixteen_turns_hold_grammars(literal_bytes):
    cache, turns, most_held = new_cache(2 * MIB), [], 0
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for number in range(48):
            grammar = cache.for_gbnf(f'root ::= [^!]{{0,9000}} "!{number}{"x" * literal_bytes}"')
            turns = [state.advance(b"some text ") for state in [*turns[-15:], grammar.start]]
            assert all(turns)
            most_held = max(most_held, tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert most_held < 2 * MIB


def test_threads_can_compile_and_match_while_the_cache_is_thrashing():
    cache = new_cache(64 * KIB)

    def check(seed):
        schema, value = random_schema(random.Random(seed % 50))
        return accepts(cache.for_schema(schema), spelled(value))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(check, range(300)))

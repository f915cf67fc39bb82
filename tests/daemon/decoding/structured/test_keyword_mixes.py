"""Keywords thrown together at random, over so few names and values that they collide."""

import json
import random

import pytest

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench.real_schemas import complaint
from support.schemas import accepts, new_cache, random_text, spelled

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, 1.5, -1, "", "a", "b", "ab", "a\n", "é"]
VALUES = [*SCALARS, [], [1], [1, 1], [1, "a"], {}, {"a": 1}, {"b": "a", "a": 1}, {"ab": None}]
PATTERNS = ["^a", "b$", "^[ab]$", r"^\w*$", "^(?!a).", r"\bb", "^.{2}$", "a|^$"]
TYPES = ["object", "object", "array", "string", "number", "integer", "boolean", "null"]
DRAFTS = [{}, {}, *({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))]


def mixed_schema(rng, depth):
    def child():
        return mixed_schema(rng, depth - 1) if depth else rng.choice([{}, {"type": rng.choice(TYPES)}])

    def some(options):
        return rng.sample(options, rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), list(dict.fromkeys(some(TYPES)))]),
        "const": lambda: rng.choice(VALUES),
        "enum": lambda: rng.sample(VALUES, 4),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some(NAMES),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: rng.choice([2, 0.5, 0.1]),
        "properties": lambda: {name: child() for name in some(NAMES)},
        "patternProperties": lambda: {pattern: child() for pattern in some(PATTERNS)},
        "dependencies": lambda: {rng.choice(NAMES): rng.choice([some(NAMES), child()])},
        "dependentRequired": lambda: {name: some(NAMES) for name in some(NAMES)},
        "additionalProperties": lambda: rng.choice([False, child()]),
        "unevaluatedProperties": lambda: False,
    }
    for keywords, make in [
        ("minimum maximum minLength maxLength", lambda: rng.randint(0, 3)),
        ("minItems maxItems minProperties maxProperties", lambda: rng.randint(0, 3)),
        ("items propertyNames contains not if then else", child),
        ("anyOf oneOf allOf prefixItems", lambda: [child() for _ in range(rng.randint(1, 3))]),
    ]:
        makers |= dict.fromkeys(keywords.split(), make)
    theme = rng.choice(["Prop|prop|required|depend", "Items|items|contains", "Of|not|if|then|else", ""])
    related = [word for word in makers if any(piece in word for piece in theme.split("|"))]
    keywords = rng.choices(related, k=rng.randint(0, 4)) + rng.choices([*makers, *["type"] * 9], k=1)
    return {keyword: makers[keyword]() for keyword in keywords}


def check_seed(seed):
    """Whether its schema compiles."""
    rng = random.Random(seed)
    schema = rng.choice(DRAFTS) | mixed_schema(rng, rng.randint(1, 2))
    try:
        grammar = new_cache().for_schema(schema)
        texts = [random_text(grammar, rng, 60, schema) for _ in range(5)]
    except LlmuxdError as error:
        return error.code != "invalid_request" or "path" not in error.details
    texts += [text for text in map(spelled, VALUES) if accepts(grammar, text)]
    for text in filter(None, texts):
        assert complaint(schema, text) is None, (seed, json.dumps(schema), text)
    return True


@pytest.mark.parametrize("batch", range(3))
def test_most_mixes_compile_and_none_allows_an_invalid_value_or_a_dead_end(batch):
    assert sum(map(check_seed, range(batch * 100, batch * 100 + 100))) > 60

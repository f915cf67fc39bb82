"""Seeded generators of schemas, and of the texts that a grammar allows."""

import json

from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.protocol.limits import MIB, Limits
from llmuxd.tools.bench.random_walk import random_text as random_text

NAMES = ["a", "ab", "room", "温度", "é", 'q"uote', "back\\slash", "two words", "", "line\nbreak", "🌡️"]
CONSTANTS = [
    "on",
    "online",
    "",
    "한글",
    'say "hi"',
    0,
    1,
    10,
    -3,
    2.5,
    True,
    False,
    None,
    [1, "x"],
    {"k": None},
]
# Each pattern with a string that matches it.
PATTERNS = {
    r"^\d+$": "2048",
    r"^[a-z][a-z0-9_]*$": "hall_2",
    r"^#[0-9A-F]{6}$": "#00FF7F",
    r"^(on|off|dim \d{1,2}%)$": "dim 5%",
    r"^[α-ω]+-[^\s]{2}$": 'αω-é"',
    r"^\w+(\.\w+)*$": "a.b_c.d",
    r'^["\\\n]{1,3}$': '"\n\\',
    r"^\D\W\S$": "é-温",
    r"ab?c": "xxacx",
    r"^a|z$": "fizz",
}


def new_cache(max_bytes=2 * MIB, **limits):
    return GrammarCache(max_bytes, Limits(**limits))


def accepts(grammar, text):
    state = grammar.start.advance(text.encode())
    return state is not None and state.can_end


def spelled(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def random_schema(rng, bounded=False):
    """A schema and one value that satisfies it. If `bounded`, even a model that picks at random soon ends."""
    definitions = {}
    schema, value = _Generator(rng, definitions, bounded).any(0)
    return (schema | {"$defs": definitions} if definitions else schema), value


class _Generator:
    def __init__(self, rng, definitions, bounded):
        self.rng, self.definitions, self.bounded = rng, definitions, bounded

    def any(self, depth):
        scalars = [self.string, self.pattern, self.integer, self.number, self.listed, self.simple]
        nested = [
            self.object,
            self.object,
            self.array,
            self.tuple,
            self.map,
            self.union,
            self.tagged,
            self.ref,
        ]
        return self.rng.choice(nested if depth == 0 else scalars * 2 + nested if depth < 3 else scalars)(
            depth
        )

    def some(self, **keywords):
        keep = {name for name in keywords if self.rng.random() < 0.6 or (self.bounded and name[:3] == "max")}
        return {name: value for name, value in keywords.items() if name in keep}

    def around(self, count, noun):
        low, high = self.rng.randint(0, count), count + self.rng.randint(0, 3)
        return self.some(**{"min" + noun: low, "max" + noun: high})

    def string(self, depth):
        value = self.rng.choice(NAMES)
        return {"type": "string", **self.around(len(value), "Length")}, value

    def pattern(self, depth):
        pattern, value = self.rng.choice(list(PATTERNS.items()))
        return {"type": "string", "pattern": pattern, **self.around(len(value), "Length")}, value

    def bounds(self, value, margins):
        low, high = (round(value + sign * self.rng.choice(margins), 6) for sign in (-1, 1))
        low_name = "exclusiveMinimum" if low < value and self.rng.random() < 0.4 else "minimum"
        high_name = "exclusiveMaximum" if high > value and self.rng.random() < 0.4 else "maximum"
        return self.some(**{low_name: low, high_name: high})

    def integer(self, depth):
        value = self.rng.randint(-20, 20) * self.rng.choice([1, 1, 7, 1001])
        return {"type": "integer", **self.bounds(value, [0, 1, 2.5, 9, 90, 12345])}, value

    def number(self, depth):
        value = round(self.rng.uniform(-30, 30), self.rng.randint(0, 3))
        return {"type": "number", **self.bounds(value, [0, 0.001, 0.5, 1, 100])}, value or 0

    def listed(self, depth):
        values = self.rng.sample(CONSTANTS, self.rng.randint(1, 10))
        return ({"enum": values} if len(values) > 1 else {"const": values[0]}), values[0]

    def simple(self, depth):
        return self.rng.choice([({"type": "boolean"}, False), ({"type": ["boolean", "null"]}, None)])

    def object(self, depth):
        members = {name: self.any(depth + 1) for name in self.rng.sample(NAMES, self.rng.randint(1, 4))}
        required = [name for name in members if self.rng.random() < 0.6]
        value = {
            name: pair[1] for name, pair in members.items() if name in required or self.rng.random() < 0.5
        }
        schema = {"type": "object", "properties": {name: pair[0] for name, pair in members.items()}}
        if not self.bounded and self.rng.random() < 0.2:
            schema["additionalProperties"], value["abc"] = self.any(3)
        return self.some(additionalProperties=False, title="Thing") | schema | {"required": required}, value

    def array(self, depth):
        (items, item), count = self.any(depth + 1), self.rng.randint(0, 2)
        return {"type": "array", "items": items, **self.around(count, "Items")}, [item] * count

    def tuple(self, depth):
        schemas, values = zip(*(self.any(depth + 1) for _ in range(self.rng.randint(1, 3))), strict=True)
        schema = {"type": "array", "prefixItems": list(schemas), "items": self.any(3)[0]}
        return schema | self.around(len(values), "Items"), list(values)

    def map(self, depth):
        (values, value), (keys, key) = self.any(depth + 1), self.pattern(depth)
        schema = {"type": "object", "additionalProperties": values, "propertyNames": keys}
        return schema | self.around(1, "Properties"), {key: value}

    def union(self, depth):
        options = [self.any(depth + 1) for _ in range(self.rng.randint(2, 3))]
        return {"anyOf": [schema for schema, _ in options]}, self.rng.choice(options)[1]

    def tagged(self, depth):
        branches = []
        for tag in ("cat", "category"):
            schema, value = self.any(depth + 1)
            properties = {"kind": {"const": tag}, "body": schema}
            branches.append({"type": "object", "properties": properties, "required": ["kind"]})
        return {"oneOf": branches}, {"kind": tag, "body": value}

    def ref(self, depth):
        schema, value = self.any(depth + 1)
        name = f"D{len(self.definitions)}"
        self.definitions[name] = schema
        reference = {"$ref": f"#/$defs/{name}"}
        return self.rng.choice([reference, {"allOf": [reference], "description": "wrapped"}]), value

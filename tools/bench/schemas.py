"""Generated JSON schemas."""

import json
import random
from typing import Any

Schema = dict[str, Any]

_KEYS = ["id", "name", "level", "température", "状态", "tags", "on", "a b", 'say "x"', "unit"]
_VALUES = ["on", "online", "off", "très", "温度", 'a"b', "", 1, 10, -3, 2.5, True, None]
_PATTERNS = [r"^\d{2,4}$", "^[A-Z][a-z]{1,5}$", "^(am|pm)$", r"^[a-f0-9]{2}-[a-f0-9]{2}$"]


def object_schema(properties: dict[str, Schema], required: list[str] | None = None) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


def random_schema(rng: random.Random) -> Schema:
    """Its values are all short, so that a reply has room to finish."""
    return _object(rng, depth=1) | {"$defs": {"shared": _scalar(rng)}}


def wide_schema(prefix: str, size_bytes: int) -> Schema:
    """An object of about that size as JSON, with one field in ten required."""
    field = {"enum": ["low", "medium", "high"]}
    count = size_bytes // (len(json.dumps({f"{prefix}_000": field})) + 2)
    keys = [f"{prefix}_{number}" for number in range(count)]
    return object_schema(dict.fromkeys(keys, field), required=keys[9::10])


def _object(rng: random.Random, depth: int) -> Schema:
    keys = rng.sample(_KEYS, rng.randint(1, 1 + depth))
    return object_schema(
        {key: _value(rng, depth) for key in keys}, [key for key in keys if rng.random() < 0.8]
    )


def _value(rng: random.Random, depth: int) -> Schema:
    match rng.randrange(10):
        case 0 if depth:
            return _object(rng, depth - 1)
        case 1:
            return {"type": "array", "items": _scalar(rng), "minItems": rng.randint(0, 1), "maxItems": 2}
        case 2:
            return {"anyOf": [_scalar(rng), {"type": "null"}]}
        case 3:
            return {"$ref": "#/$defs/shared"}
    return _scalar(rng)


def _scalar(rng: random.Random) -> Schema:
    least = rng.randint(-50, 200)
    choices: list[Schema] = [
        {"type": "boolean"},
        {"type": "number"},
        {"type": "integer", "minimum": least, "maximum": least + rng.randint(0, 900)},
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 10)},
        {"type": "string", "pattern": rng.choice(_PATTERNS)},
        {"enum": rng.sample(_VALUES, 3)},
        {"const": rng.choice(_VALUES)},
    ]
    return rng.choice(choices)

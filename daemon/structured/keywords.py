"""The JSON Schema keywords that are understood, and the values that each takes."""

from collections.abc import Callable
from typing import Any

from llmuxd.daemon.structured.compilation import invalid, quoted, spend, unenforceable

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_ANNOTATIONS = frozenset(
    {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default"}
    | {"examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"}
)

# The keywords that apply to only one type. A schema that names no type is taken to mean the ones they imply.
TYPE_KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_list_of(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


_Shape = tuple[str, Callable[[Any], bool]]
_COUNT: _Shape = "a whole number, 0 or more", lambda value: is_number(value) and value >= 0 and value % 1 == 0
_NUMBER: _Shape = "a number", is_number
_TEXT: _Shape = "a string", lambda value: isinstance(value, str)
_SCHEMA: _Shape = "a schema", _is_schema
_SCHEMAS: _Shape = "a list of schemas", lambda value: _is_list_of(value, _is_schema)
_SCHEMA_MAP: _Shape = (
    "a map of schemas",
    lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
)
_SHAPES: dict[str, _Shape] = {
    "type": (
        f"one or a list of {', '.join(TYPES)}",
        lambda value: value in TYPES or _is_list_of(value, TYPES.__contains__),
    ),
    "const": ("a value", lambda value: True),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of strings", lambda value: _is_list_of(value, _TEXT[1])),
    "items": ("a schema", lambda value: _is_schema(value) or _is_list_of(value, _is_schema)),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    **dict.fromkeys(("$ref", "pattern", "format"), _TEXT),
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), _SCHEMAS),
    **dict.fromkeys(("properties", "patternProperties"), _SCHEMA_MAP),
    **dict.fromkeys(("additionalProperties", "propertyNames", "additionalItems"), _SCHEMA),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _COUNT),
    **dict.fromkeys(("minProperties", "maxProperties"), _COUNT),
}


def check_keywords(schema: dict[str, Any]) -> None:
    spend(1 + len(schema))
    for keyword, value in schema.items():
        if keyword in _SHAPES:
            expected, fits = _SHAPES[keyword]
            if not fits(value):
                raise invalid(f"the schema keyword {quoted(keyword)} must be {expected}", keyword=keyword)
        elif keyword not in _ANNOTATIONS and not keyword.startswith("x-"):
            raise unenforceable(keyword)


def constrains(schema: dict[str, Any]) -> bool:
    """Whether it says anything of its own, beyond pointing to other schemas."""
    return any(word in _SHAPES and word not in ("$ref", "anyOf", "oneOf", "allOf") for word in schema)

"""The JSON Schema keywords that are understood, and how each draft's spellings become one."""

import re
from collections.abc import Callable
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import (
    UnenforceableError,
    invalid,
    quoted,
    spend,
    unenforceable,
)
from llmuxd.daemon.decoding.structured.formats import FORMAT_BITS, FORMAT_PATTERNS
from llmuxd.daemon.decoding.structured.pattern import read_pattern

Schema = dict[str, Any] | bool

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

# The keywords that apply to only one type. A schema that names no type is taken to mean the ones they imply.
TYPE_KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_APPLICATORS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "then", "else", "dependentSchemas"}
_NEVER_ENFORCED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems")
_DRAFT_3_ONLY = ("extends", "disallow", "divisibleBy")
_DRAFT = re.compile(r"json-schema\.org/draft[-/](\d+)")
_LATEST_DRAFT = 2020
_FIRST_DRAFTS = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    "if": 7,
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "unevaluatedProperties"), 2019),
    **dict.fromkeys(("minContains", "maxContains"), 2019),
    "prefixItems": 2020,
}


class Part(dict[str, Any]):
    """A schema's checked keywords, without its annotations. Parts compare by identity.

    `source` is where errors point. A part that the compiler derived has the keyword that it serves as its
    `cause`, and may use keywords of our own: `notEnum`, `notPattern` and `notMultipleOf`. Under `refusal` is
    why a part cannot be enforced, which matters only if no other branch can be written.
    """

    __slots__ = ("cause", "source")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __init__(self, keywords: dict[str, Any], source: Schema, cause: str = "") -> None:
        spend(2 + len(keywords))
        super().__init__(keywords)
        self.source = source
        self.cause = cause

    def derive(self, cause: str, /, **keywords: Any) -> Part:
        return Part(keywords, self.source, self.cause or cause)

    def constrains(self) -> bool:
        """Whether it says anything of its own, beyond pointing to other schemas."""
        return not self.keys() <= _APPLICATORS


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_list_of(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_map_of(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(fits, value.values()))


def _is_names(value: Any) -> bool:
    return _is_list_of(value, lambda name: isinstance(name, str))


_Shape = tuple[str, Callable[[Any], bool]]
_COUNT: _Shape = "a whole number, 0 or more", lambda value: is_number(value) and value >= 0 and value % 1 == 0
_BOUND: _Shape = "a number", lambda value: isinstance(value, int | float)
_TEXT: _Shape = "a string", lambda value: isinstance(value, str)
_SCHEMA: _Shape = "a schema", _is_schema
_SCHEMAS: _Shape = "a list of schemas", lambda value: _is_list_of(value, _is_schema)
_SCHEMA_MAP: _Shape = "a map of schemas", lambda value: _is_map_of(value, _is_schema)
_SHAPES: dict[str, _Shape] = {
    "type": (
        f"one or a list of {', '.join(TYPES)}",
        lambda value: value in (*TYPES, "any") or _is_list_of(value, TYPES.__contains__),
    ),
    "const": ("a value", lambda value: True),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of strings", lambda value: _is_names(value) or isinstance(value, bool)),
    "items": ("a schema", lambda value: _is_schema(value) or _is_list_of(value, _is_schema)),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    "dependentRequired": ("a map of lists of strings", lambda value: _is_map_of(value, _is_names)),
    "dependencies": (
        "a map of schemas or of lists of strings",
        lambda value: _is_map_of(value, lambda each: _is_schema(each) or _is_names(each)),
    ),
    **dict.fromkeys(("$ref", "pattern", "format"), _TEXT),
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), _SCHEMAS),
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), _SCHEMA_MAP),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), _SCHEMA),
    **dict.fromkeys(("additionalItems", "contains", "not", "if", "then", "else"), _SCHEMA),
    **dict.fromkeys(("minimum", "maximum"), ("a number", is_number)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _BOUND),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _COUNT),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), _COUNT),
}


def draft_of(root: dict[str, Any]) -> int | None:
    """3, 4, 6, 7, 2019 or 2020, if the schema says."""
    match = _DRAFT.search(str(root.get("$schema"))[:100])
    return int(match[1]) if match else None


def read_part(schema: dict[str, Any], draft: int | None, strictly: bool) -> Part:
    """`strictly` leaves out what its author meant but a validator of its draft would ignore."""
    spend(len(schema) // 2)
    version = draft or _LATEST_DRAFT
    if "$ref" in schema and version <= 7:
        return Part(_checked({"$ref": schema["$ref"]}), schema)
    part = Part(_checked(schema), schema)
    if strictly:
        unknown = [keyword for keyword in part if _FIRST_DRAFTS.get(keyword, 0) > version]
        for keyword in (*unknown, *["dependencies"] * (version > 7)):
            part.pop(keyword, None)
    _respell_values(part)
    _respell_items(part, version)
    _respell_dependencies(part)
    if not strictly:
        _add_implied_requirements(part, schema)
    _note_refusal(part, schema, version)
    return part


def _checked(schema: dict[str, Any]) -> dict[str, Any]:
    # Some libraries write every keyword that is not set as null.
    known = {word: value for word, value in schema.items() if word in _SHAPES}
    keywords = {word: value for word, value in known.items() if value is not None or word == "const"}
    for keyword, value in keywords.items():
        expected, fits = _SHAPES[keyword]
        if not fits(value):
            raise invalid(f"the schema keyword {quoted(keyword)} must be {expected}", keyword=keyword)
    return keywords


def _respell_values(part: Part) -> None:
    if "const" in part:
        if "enum" in part:
            part["allOf"] = [*part.get("allOf", ()), Part({"enum": part["enum"]}, part.source)]
        part["enum"] = [part.pop("const")]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)
    if part.get("type") == "any":
        del part["type"]
    if isinstance(part.get("required"), bool):
        del part["required"]
    if part.get("format") not in FORMAT_PATTERNS and part.get("format") not in FORMAT_BITS:
        part.pop("format", None)


def _respell_items(part: Part, version: int) -> None:
    rest = part.pop("additionalItems", True)
    if isinstance(part.get("items"), list):
        if "prefixItems" in part:
            part["refusal"] = unenforceable("items", "as a list beside prefixItems")
        part["prefixItems"], part["items"] = part["items"], rest
    elif version < _LATEST_DRAFT and "prefixItems" in part and "items" in part:
        # Before prefixItems existed, `items` applied to every position.
        part["allOf"] = [*part.get("allOf", ()), Part({"items": part["items"]}, part.source)]


def _respell_dependencies(part: Part) -> None:
    if dependencies := part.pop("dependencies", None):
        names = {key: each for key, each in dependencies.items() if isinstance(each, list)}
        schemas = {key: each for key, each in dependencies.items() if key not in names}
        both = Part({"dependentRequired": names, "dependentSchemas": schemas}, part.source, "dependencies")
        part["allOf"] = [*part.get("allOf", ()), both]


def _add_implied_requirements(part: Part, schema: dict[str, Any]) -> None:
    """Draft 3 marks a property itself as required. Pydantic needs a union's tag even if it has a default."""
    properties = part.get("properties", {}).items()
    names = [name for name, each in properties if isinstance(each, dict) and each.get("required") is True]
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
        names.append(discriminator["propertyName"])
    if names:
        part["required"] = [*part.get("required", ()), *names]


def _note_refusal(part: Part, schema: dict[str, Any], version: int) -> None:
    for keyword in (*_NEVER_ENFORCED, *(_DRAFT_3_ONLY if version <= 3 else ())):
        if schema.get(keyword, True) is not True:
            part["refusal"] = unenforceable(keyword)
    if version <= 3 and schema.get("format") in ("time", "color"):
        part["refusal"] = unenforceable("format", "as draft 3 defines it")
    patterns = [("patternProperties", pattern) for pattern in part.get("patternProperties", ())]
    for keyword, pattern in [*patterns, ("pattern", part["pattern"])] if "pattern" in part else patterns:
        try:
            read_pattern(pattern, False)
        except UnenforceableError as error:
            part["refusal"] = unenforceable(keyword, error.reason)
            part.pop(keyword, None)
            part.pop("additionalProperties", None)

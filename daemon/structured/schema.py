"""Compiles a JSON Schema. Whatever the result matches is valid; what cannot be held to that is refused."""

from collections.abc import Iterable, Sequence
from typing import Any

from llmuxd.daemon.structured.compilation import spend, unenforceable
from llmuxd.daemon.structured.conjunction import Conjunction, Schema
from llmuxd.daemon.structured.containers import COMPACT, SPACED, Layout
from llmuxd.daemon.structured.document import Document
from llmuxd.daemon.structured.keywords import TYPES
from llmuxd.daemon.structured.members import Presence
from llmuxd.daemon.structured.nodes import Choice, Node, Rule, choice, series
from llmuxd.daemon.structured.scalars import constrained_number, constrained_string, listed_values
from llmuxd.daemon.structured.strings import string_other_than

# It gave more right answers than SPACED (see tools/accuracy), in fewer tokens.
DEFAULT_LAYOUT = COMPACT
# Each alternative costs the matcher a stack, so a longer anyOf or oneOf of constants becomes one enum.
_MAX_SEPARATE_CONSTANTS = 64
_AN_OBJECT = {"type": "object"}
_A_STRING = {"type": "string"}


def schema_instruction(schema: dict[str, Any], layout: Layout = DEFAULT_LAYOUT) -> str:
    """What a system prompt gains so that the model knows its session's schema."""
    return "Answer with JSON that follows this schema:\n" + layout.literal(schema).decode()


def schema_node(schema: dict[str, Any], layout: Layout = DEFAULT_LAYOUT) -> Node:
    return _SchemaCompiler(schema, layout).run([schema])


def arguments_node(schema: dict[str, Any], layout: Layout = SPACED) -> Node:
    """A tool's arguments: always an object, and spaced as chat templates write it."""
    return _SchemaCompiler(schema, layout).run([schema, _AN_OBJECT])


def _merged_values(alternatives: Iterable[Conjunction]) -> list[Any] | None:
    """Every value that they allow, or None unless each lists its own."""
    merged = []
    for schema in alternatives:
        if (values := listed_values(schema)) is None:
            return None
        merged += values
    return Conjunction([{"enum": merged}]).values()


class _SchemaCompiler:
    def __init__(self, root: dict[str, Any], layout: Layout) -> None:
        self._document = Document(root)
        self._layout = layout
        self._rules: dict[tuple[int, ...], Rule] = {}
        self._undefined: list[tuple[Rule, Conjunction]] = []
        self._key_patterns: dict[str, Schema] = {}

    def run(self, schemas: Sequence[Schema]) -> Node:
        root = self._value(schemas)
        while self._undefined:
            rule, schema = self._undefined.pop()
            rule.define(*self._options(schema))
        return root

    def _value(self, schemas: Sequence[Schema]) -> Node:
        """Rules are defined later, from a list, so neither nesting nor `$ref` makes the compiler recurse."""
        rules, alternatives = [], list(self._document.alternatives(schemas))
        if len(alternatives) > _MAX_SEPARATE_CONSTANTS and (values := _merged_values(alternatives)):
            return choice(map(self._layout.literal, values))
        for schema in alternatives:
            key = tuple(map(id, schema.parts))
            if key not in self._rules:
                spend(len(key))
                self._rules[key] = Rule()
                self._undefined.append((self._rules[key], schema))
            rules.append(self._rules[key])
        return choice(dict.fromkeys(rules))

    def _options(self, schema: Conjunction) -> list[Node]:
        values = listed_values(schema)
        if values is not None:
            return [choice(map(self._layout.literal, values))]
        types = schema.types() if schema.all("type") else schema.implied_types() or set(TYPES)
        if "number" in types:
            types.discard("integer")
        return [self._typed(name, schema) for name in TYPES if name in types]

    def _typed(self, name: str, schema: Conjunction) -> Node:
        if name == "object":
            return self._object(schema)
        if name == "array":
            return self._array(schema)
        if name == "string":
            return constrained_string(schema)
        if name in ("number", "integer"):
            return constrained_number(schema, whole=name == "integer")
        return choice([b"true", b"false"] if name == "boolean" else [b"null"])

    def _object(self, schema: Conjunction) -> Node:
        required = schema.required()
        names = dict.fromkeys(name for names in (*schema.all("properties"), required) for name in names)
        if not names:
            return self._map(schema)
        for keyword in ("patternProperties", "propertyNames"):
            if schema.all(keyword):
                raise unenforceable(keyword, "beside named properties")
        values = {self._layout.key(name): self._value(schema.property_schemas(name)) for name in names}
        # Unnamed properties are valid by default, but a model that may invent keys does.
        others, extra = schema.all("additionalProperties"), None
        if (others or not schema.all("properties")) and False not in others:
            extra = series(string_other_than(names), self._layout.colon, self._value(others))
        least, most = schema.counts("Properties")
        if extra and least > len(required) + 1:
            raise unenforceable("minProperties", "where keys may repeat")
        return self._layout.object(values, extra, Presence(least, most, map(self._layout.key, required)))

    def _map(self, schema: Conjunction) -> Node:
        """An object that names no properties."""
        least, most = schema.counts("Properties")
        if least > 1:
            raise unenforceable("minProperties", "above 1, as keys may repeat")
        keys: list[Schema] = [_A_STRING, *schema.all("propertyNames")]
        values: list[Schema] = []
        for part in schema.parts:
            if len(patterns := part.get("patternProperties", {})) > 1:
                raise unenforceable("patternProperties", "with more than one pattern")
            keys += (self._key_patterns.setdefault(pattern, {"pattern": pattern}) for pattern in patterns)
            values += patterns.values() or [part.get("additionalProperties", True)]
        if schema.all("properties") and not (schema.all("additionalProperties") or len(keys) > 1 or least):
            most = 0
        pair = series(self._value(keys), self._layout.colon, self._value(values))
        return series(b"{", self._layout.listing(pair, least, most), b"}")

    def _array(self, schema: Conjunction) -> Node:
        least, most = schema.counts("Items")
        if most is not None and most < least:
            return Choice()
        leading, rest = schema.item_schemas()
        if any(schema.all("uniqueItems")) and (most is None or most > 1):
            if leading:
                raise unenforceable("uniqueItems", "beside prefixItems")
            return self._layout.distinct_array(self._few_values(rest), least, most)
        return self._layout.array(list(map(self._value, leading)), self._value(rest), least, most)

    def _few_values(self, schemas: Sequence[Schema]) -> list[bytes]:
        merged = _merged_values(self._document.alternatives(schemas))
        if merged is None:
            raise unenforceable("uniqueItems", "unless the items are an enum")
        return list(map(self._layout.literal, merged))

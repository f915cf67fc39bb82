"""Compiles a JSON Schema. Whatever the result matches is valid; what cannot be held to that is refused."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from llmuxd.daemon.decoding.structured.compilation import UnenforceableError, invalid, spend, unenforceable
from llmuxd.daemon.decoding.structured.conjunction import Conjunction, shape_of, type_of
from llmuxd.daemon.decoding.structured.containers import (
    array_items,
    distinct_array,
    items_with,
    key_literal,
    literal,
)
from llmuxd.daemon.decoding.structured.distinct import Distinct, identity
from llmuxd.daemon.decoding.structured.document import Document
from llmuxd.daemon.decoding.structured.keywords import Part, Schema
from llmuxd.daemon.decoding.structured.members import Members, Presence
from llmuxd.daemon.decoding.structured.nodes import Choice, Node, Rule, choice, series
from llmuxd.daemon.decoding.structured.program import finishing_nodes
from llmuxd.daemon.decoding.structured.scalars import constrained_number, constrained_string, listed_values
from llmuxd.daemon.decoding.structured.variety import num_values
from llmuxd.protocol.errors import LlmuxdError

# Each alternative costs the matcher a stack, so a longer anyOf or oneOf of constants becomes one enum.
_MAX_SEPARATE_CONSTANTS = 64
# With more patternProperties than this, a key that the schema does not name may match only one.
_MAX_OVERLAPPING_PATTERNS = 3
_AN_OBJECT = {"type": "object"}


def schema_instruction(schema: dict[str, Any]) -> str:
    """What a system prompt gains so that the model knows its session's schema."""
    return "Answer with JSON that follows this schema:\n" + literal(schema).decode()


def schema_node(schema: dict[str, Any]) -> Node:
    return _SchemaCompiler(schema).run([schema], "no reply of finite length can satisfy the schema")


def arguments_node(schema: dict[str, Any]) -> Node:
    """A tool's arguments: always an object."""
    return _SchemaCompiler(schema).run([schema, _AN_OBJECT], "no object satisfies its parameters")


def _merged_scalars(alternatives: Iterable[Conjunction]) -> list[Any] | None:
    """Every value that they allow, or None unless each lists its own and all are scalars."""
    merged = {}
    for schema in alternatives:
        values = None if schema.all("refusal") else listed_values(schema)
        if values is None or any(isinstance(value, dict | list) for value in values):
            return None
        merged.update({identity(value): value for value in values})
    return list(merged.values())


class _Value(NamedTuple):
    """A place for a value: its alternatives, and the rule of the object or array around it."""

    rules: list[Rule]
    owner: Rule
    schemas: Sequence[Schema]
    is_required: bool


class _SchemaCompiler:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._document = Document(root)
        self._rules: dict[tuple[Part, ...], Rule] = {}
        self._undefined: list[tuple[Rule, Conjunction]] = []
        self._owner = Rule()
        self._values: list[_Value] = []
        self._refusals: dict[Rule, LlmuxdError] = {}

    def run(self, schemas: Sequence[Schema], if_unsatisfiable: str) -> Node:
        top, schema = self._owner, Conjunction(())
        try:
            top.define(self._value(schemas, is_required=True))
            while self._undefined:
                self._owner, schema = self._undefined.pop()
                try:
                    self._owner.define(*self._options(schema))
                except UnenforceableError as error:
                    self._refusals[self._owner] = self._located(error.with_traceback(None), schema)
        except LlmuxdError as error:
            raise self._located(error, schema) from None
        self._check(top, if_unsatisfiable)
        return top.parts[0]

    def _located(self, error: LlmuxdError, schema: Conjunction) -> LlmuxdError:
        keyword = error.details.get("keyword")
        holders = [part for part in schema.parts if part.get("refusal") is error]
        holders += [part for part in schema.parts if keyword in part and not part.cause]
        source = next((part.source for part in (*holders, *schema.parts)), self._root)
        return self._document.references.located(error, source)

    def _check(self, top: Rule, if_unsatisfiable: str) -> None:
        """A union may lose a branch that cannot be enforced, but no property or item is lost for that."""
        finishing, has_spread = finishing_nodes(top), bool(self._refusals)
        while has_spread:
            has_spread = False
            spend(len(self._values) // 4)
            for rules, owner, _, _ in reversed(self._values):
                refused = [rule for rule in rules if rule in self._refusals]
                if refused and owner not in self._refusals and finishing.isdisjoint(rules):
                    self._refusals[owner], has_spread = self._refusals[refused[0]], True
                    owner.define()
                    finishing.discard(owner)
        if top in self._refusals:
            raise self._refusals[top]
        if top not in (finishing_nodes(top) if self._refusals else finishing):
            source = self._unsatisfiable(top, finishing)
            is_never = isinstance(source, dict) and source.get("not") in ({}, True)
            error = invalid(if_unsatisfiable, **({"keyword": "not"} if is_never else {}))
            raise self._document.references.located(error, source)

    def _unsatisfiable(self, rule: Rule, finishing: set[Node]) -> Schema:
        """The innermost required value that nothing satisfies."""
        stuck = {
            each.owner: each for each in self._values if each.is_required and not finishing & {*each.rules}
        }
        schema: Schema = self._root
        while value := stuck.pop(rule, None):
            stated = (each for each in value.schemas if isinstance(each, dict) and not isinstance(each, Part))
            schema = next(stated, schema)
            if len(value.rules) == 1:
                rule = value.rules[0]
        return schema

    def _value(self, schemas: Sequence[Schema], is_required: bool = False) -> Node:
        """Rules are defined later, from a list, so neither nesting nor `$ref` makes the compiler recurse."""
        alternatives = list(self._document.alternatives(schemas))
        if len(alternatives) > _MAX_SEPARATE_CONSTANTS and (values := _merged_scalars(alternatives)):
            return choice(map(literal, values))
        for schema in alternatives:
            if schema.parts not in self._rules:
                spend(len(schema.parts))
                self._rules[schema.parts] = Rule()
                self._undefined.append((self._rules[schema.parts], schema))
        rules = list(dict.fromkeys(self._rules[schema.parts] for schema in alternatives))
        self._values.append(_Value(rules, self._owner, schemas, is_required))
        return choice(rules)

    def _options(self, schema: Conjunction) -> list[Node]:
        for refusal in schema.all("refusal"):
            raise refusal
        values = listed_values(schema)
        if values is None:
            return [self._typed(name, schema) for name in schema.written_types()]
        containers = [value for value in values if isinstance(value, dict | list)]
        shapes = (Conjunction([*schema.parts, shape_of(value, schema.parts[0])]) for value in containers)
        scalars = (literal(value) for value in values if not isinstance(value, dict | list))
        return [choice(scalars), *map(self._typed, map(type_of, containers), shapes, strict=False)]

    def _typed(self, name: str, schema: Conjunction) -> Node:
        if name == "object":
            return self._object(schema)
        if name == "array":
            return self._array(schema)
        if name == "string":
            return constrained_string(schema)
        if name in ("number", "integer"):
            return constrained_number(schema, whole=name == "integer")
        return choice(map(literal, schema.constants_of(name)))

    def _object(self, schema: Conjunction) -> Node:
        required, names = schema.required(), schema.names()
        needs = {key_literal(name): list(map(key_literal, others)) for name, others in schema.needs().items()}
        # A forbidden key has a place only if something demands it.
        demanded = itertools.chain(map(key_literal, required), needs, *needs.values())
        values: dict[bytes, Node] = dict.fromkeys(demanded, Choice())
        for name in names:
            if False not in (schemas := schema.property_schemas(name)) and self._is_allowed_name(
                name, schema
            ):
                values[key_literal(name)] = self._value(schemas, name in required)
        least, most = schema.counts("Properties")
        if needs and most is not None and least > max(len(required), 1):
            raise unenforceable("minProperties", "beside both maxProperties and dependencies")
        extras = [] if most == len(required) else list(self._extra_members(schema, list(names)))
        pairs = [series(self._value(keys), b":", self._value(value)) for keys, value in extras]
        presence = Presence(least, most, map(key_literal, required), needs)
        rest = series(Members(values, choice(pairs), b",", presence), b"}")
        if not extras or least <= len(required) + 1:
            return series(b"{", rest)
        # A key that came twice would count once.
        if any(num_values(self._document, keys, least) < least for keys, _ in extras):
            raise unenforceable("minProperties", "with so few keys to choose from")
        return Distinct(b"{", rest)

    def _is_allowed_name(self, name: str, schema: Conjunction) -> bool:
        if not (rules := schema.all("propertyNames")):
            return True
        alternatives = self._document.alternatives([*rules, Part({"enum": [name]}, self._root)])
        return any(listed_values(each) and not each.all("refusal") for each in alternatives)

    def _extra_members(self, schema: Conjunction, names: list[str]) -> Iterator[tuple[list[Schema], ...]]:
        """The schemas of the key and of the value, for each set of patterns that an unnamed key may match."""
        patterns = list(dict.fromkeys(itertools.chain(*schema.all("patternProperties"))))
        most_matched = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
        source = schema.parts[0].source if schema.parts else self._root
        unnamed = [Part({"type": "string", "notEnum": names}, source), *schema.all("propertyNames")]
        for count in range(schema.is_closed(), most_matched + 1):
            for matched in itertools.combinations(patterns, count):
                if False not in (value := schema.schemas_for(None, matched, matched)):
                    rules = ({"pattern" if each in matched else "notPattern": each} for each in patterns)
                    yield [*unnamed, *(Part(rule, source) for rule in rules)], value

    def _array(self, schema: Conjunction) -> Node:
        least, most = schema.counts("Items")
        if most is not None and most < least:
            return Choice()
        leading, rest = schema.item_schemas()
        is_set = any(schema.all("uniqueItems")) and (most is None or most > 1)
        is_plain_set = is_set and not leading and not schema.all("contains")
        if is_plain_set and (values := _merged_scalars(self._document.alternatives(rest))) is not None:
            return distinct_array(list(map(literal, values)), least, most)
        if schema.all("contains"):
            items = self._items_containing(schema)
        else:
            positions = [self._value(each, index < least) for index, each in enumerate(leading)]
            items = array_items(positions, self._value(rest, len(leading) < least), least, most)
        if not is_set:
            return series(b"[", items, b"]")
        # Whatever came before, each item that is needed must have a value left.
        for index, each in enumerate([*leading, rest][:least]):
            needed = index + 1 if index < len(leading) else least
            if needed > 1 and num_values(self._document, each, needed) < needed:
                raise unenforceable("uniqueItems", "with so few values for its minItems")
        return Distinct(b"[", series(items, b"]"))

    def _items_containing(self, schema: Conjunction) -> Node:
        (leading, rest), (least, most) = schema.item_schemas(), schema.counts("Items")
        counts = schema.all("maxContains") + [count for count in schema.all("minContains") if count != 1]
        if leading or least > 1 or most is not None or counts or len(schema.all("contains")) > 1:
            raise unenforceable("contains", "beside another, beside prefixItems, or with bounds on a count")
        wanted = self._value([*rest, *schema.all("contains")], is_required=True)
        return items_with(wanted, self._value(rest))

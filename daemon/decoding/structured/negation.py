"""The ways for a value to fail a schema, each written as a schema. They serve `not`, `oneOf` and `if`."""

from collections.abc import Iterator
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import shared, unenforceable
from llmuxd.daemon.decoding.structured.conjunction import Conjunction, shape_of
from llmuxd.daemon.decoding.structured.keywords import TYPES, Part, Schema

_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum"),
    "maximum": ("number", "exclusiveMinimum"),
    "exclusiveMinimum": ("number", "maximum"),
    "exclusiveMaximum": ("number", "minimum"),
    "multipleOf": ("number", "notMultipleOf"),
    "pattern": ("string", "notPattern"),
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
# Only some of the ways to fail these are written, or none.
_INEXACT = {
    *("format", "items", "uniqueItems", "contains", "oneOf", "refusal"),
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"),
}


def ways_to_fail(rival: Part, holder: Part, cause: str, known: Conjunction) -> list[Schema]:
    """The most natural come first. `holder` has the keyword, `cause`, that rules the rival out."""
    ways = _Ways.of(rival, holder, cause)
    names = known.names()
    options: list[Schema] = [ways.without(name) for name in rival.get("required", ())]
    schemas = Conjunction([rival])
    # A key that would not be written otherwise is written to break the rival only if nothing else can.
    if not known.is_closed() or not (options or names.keys() & schemas.names()):
        names |= schemas.names()
    for name in names:
        own = known.property_schemas(name)
        for index, schema in enumerate(schemas.property_schemas(name, strictly=True)):
            if schema is not True and schema not in own:
                options.append(ways.with_wrong(name, index))
    return [*options, *ways.others]


class _Ways:
    """Each is made once, so that a recursive schema comes round to the same parts."""

    def __init__(self, rival: Part, holder: Part, cause: str) -> None:
        self._rival, self._holder, self._cause = rival, holder, cause
        self.others = [*self._by_value(), *self._by_applicator()]
        if rival.keys() & _INEXACT:
            reason = (
                "when no value is sure to match only one branch" if cause == "oneOf" else "for this schema"
            )
            self.others.append(self._part(refusal=unenforceable(holder.cause or cause, reason)))

    @staticmethod
    @shared
    def of(rival: Part, holder: Part, cause: str) -> _Ways:
        return _Ways(rival, holder, cause)

    @shared
    def without(self, name: str) -> Part:
        return self._part(type="object", properties={name: False})

    @shared
    def with_wrong(self, name: str, index: int) -> Part:
        schema = Conjunction([self._rival]).property_schemas(name, strictly=True)[index]
        return self._part(type="object", required=[name], properties={name: self._not(schema)})

    def _part(self, **keywords: Any) -> Part:
        return self._holder.derive(self._cause, **keywords)

    def _not(self, schema: Schema) -> Schema:
        return negated(schema, self._holder, self._cause)

    def _by_value(self) -> Iterator[Schema]:
        rival = self._rival
        if "type" in rival:
            types = Conjunction([rival]).types()
            others = [name for name in TYPES if name not in types]
            if "integer" in types and "number" in others:
                others.remove("number")
                yield self._part(type="number", notMultipleOf=1)
            yield self._part(type=others)
        if "enum" in rival:
            shapes = [shape_of(value, rival) for value in rival["enum"] if isinstance(value, dict | list)]
            yield self._part(notEnum=rival["enum"], allOf=list(map(self._not, shapes)))
        for keyword, (kind, opposite) in _OPPOSITES.items():
            if keyword in rival:
                yield self._part(type=kind, **{opposite: rival[keyword]})
        for noun, kind in _COUNTED.items():
            if rival.get("min" + noun):
                yield self._part(type=kind, **{"max" + noun: rival["min" + noun] - 1})
            if "max" + noun in rival:
                yield self._part(type=kind, **{"min" + noun: rival["max" + noun] + 1})
        for index, schema in enumerate([*rival.get("prefixItems", ()), rival.get("items", True)]):
            if schema is not True:
                leading = [*[True] * index, self._not(schema)]
                yield self._part(type="array", prefixItems=leading, minItems=index + 1)
        if "contains" in rival and rival.get("minContains", 1):
            yield self._part(type="array", items=self._not(rival["contains"]))
        for name, needed in rival.get("dependentRequired", {}).items():
            for other in needed:
                yield self._part(type="object", required=[name], properties={other: False})

    def _by_applicator(self) -> Iterator[Schema]:
        rival = self._rival
        yield from map(self._not, rival.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in rival:
                yield self._part(allOf=list(map(self._not, rival[keyword])))
        if "not" in rival:
            yield rival["not"]
        if "if" in rival:
            yield self._part(allOf=[rival["if"], self._not(rival.get("then", True))])
            yield self._part(allOf=[self._not(rival["if"]), self._not(rival.get("else", True))])
        for name, schema in rival.get("dependentSchemas", {}).items():
            yield self._part(type="object", required=[name], allOf=[self._not(schema)])


def negated(schema: Schema, holder: Part, cause: str) -> Schema:
    if isinstance(schema, bool):
        return not schema
    # The same schema under the same keyword always gives the same part.
    made = _negations(id(holder.source), holder.cause or cause)
    if id(schema) not in made:
        made[id(schema)] = holder.derive(cause, **{"not": schema})
    return made[id(schema)]


@shared
def _negations(source: int, cause: str) -> dict[int, Part]:
    return {}

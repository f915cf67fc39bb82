"""Several schemas that one value must satisfy together, read as if they were one."""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import spend
from llmuxd.daemon.decoding.structured.distinct import identity
from llmuxd.daemon.decoding.structured.keywords import TYPE_KEYWORDS, TYPES, Part, Schema, is_number
from llmuxd.daemon.decoding.structured.numerals import Interval
from llmuxd.daemon.decoding.structured.strings import matches

_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def type_of(value: Any) -> str:
    if is_number(value):
        return "number" if value % 1 else "integer"
    return _TYPE_NAMES[type(value)]


def shape_of(value: dict[str, Any] | list[Any], holder: Part) -> Part:
    """A schema that only this object or array satisfies."""
    values = value.values() if isinstance(value, dict) else value
    inner = [holder.derive("const", enum=[each]) for each in values]
    if isinstance(value, list):
        return holder.derive(
            "const", type="array", prefixItems=inner, minItems=len(inner), maxItems=len(inner)
        )
    properties = dict(zip(value, inner, strict=True))
    return holder.derive(
        "const", type="object", properties=properties, required=value, maxProperties=len(value)
    )


class Conjunction:
    """The keywords that lead from its parts to other schemas have already been followed."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = tuple(parts)

    def all(self, keyword: str) -> list[Any]:
        spend(len(self.parts) // 8)
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The tightest of minLength and maxLength, or the like."""
        least = max(map(int, self.all("min" + noun)), default=0)
        return least, min(map(int, self.all("max" + noun)), default=None)

    def interval(self) -> Interval:
        low = max([-math.inf, *self.all("minimum"), *self.all("exclusiveMinimum")])
        high = min([math.inf, *self.all("maximum"), *self.all("exclusiveMaximum")])
        return Interval(low, high, low in self.all("exclusiveMinimum"), high in self.all("exclusiveMaximum"))

    def types(self) -> set[str]:
        """The types allowed. Where "number" is among them, so is "integer"."""
        allowed = set(TYPES)
        for named in self.all("type"):
            names = {named} if isinstance(named, str) else set(named)
            allowed &= names | {"integer"} if "number" in names else names
        return allowed

    def implied_types(self) -> set[str]:
        stated = {keyword for part in self.parts if not part.cause for keyword in part}
        return {name for name, keywords in TYPE_KEYWORDS.items() if not stated.isdisjoint(keywords)}

    def written_types(self) -> list[str]:
        types = self.types() if self.all("type") else self.implied_types() or set(TYPES)
        return [name for name in TYPES if name in types and not (name == "integer" and "number" in types)]

    def excluded(self) -> list[Any]:
        values = [value for values in self.all("notEnum") for value in values]
        spend(len(values) // 2)
        return values

    def constants_of(self, name: str) -> list[bool | None]:
        """The booleans, or the null, that are not ruled out."""
        excluded = set(map(identity, self.excluded()))
        values = (True, False) if name == "boolean" else (None,)
        return [value for value in values if identity(value) not in excluded]

    def values(self) -> list[Any] | None:
        """What `enum` leaves of the allowed types, or None if there is none."""
        if not (lists := self.all("enum")):
            return None
        spend(sum(len(repr(values)) // 16 + len(values) for values in lists))
        first, *others = ({identity(value): value for value in reversed(values)} for values in lists)
        common, types = set(first).intersection(*others) - set(map(identity, self.excluded())), self.types()
        return [value for key, value in first.items() if key in common and type_of(value) in types]

    def required(self) -> dict[str, None]:
        names = dict.fromkeys(name for names in self.all("required") for name in names)
        spend(len(names) // 4)
        return names

    def needs(self) -> dict[str, list[str]]:
        """The properties that each must come with."""
        needs: dict[str, list[str]] = {}
        for dependencies in self.all("dependentRequired"):
            for name, others in dependencies.items():
                spend(1 + len(others) // 4)
                needs.setdefault(name, []).extend(others)
        return needs

    def names(self) -> dict[str, None]:
        needs = self.needs()
        names = dict.fromkeys(
            itertools.chain(*self.all("properties"), self.required(), needs, *needs.values())
        )
        spend(len(names) // 4)
        return names

    def is_closed(self) -> bool:
        """Keys that nothing names or matches are valid by default, but a model that may invent keys does."""
        if others := self.all("additionalProperties"):
            return False in others
        names_keys = any(
            part.keys() & {"properties", "patternProperties"} for part in self.parts if not part.cause
        )
        needs_more = self.counts("Properties")[0] > len(self.names()) and not self.all("patternProperties")
        return names_keys and not needs_more

    def property_schemas(self, name: str, strictly: bool = False) -> list[Schema]:
        """Those that any validator might apply or, if `strictly`, those that all would."""
        patterns = list(itertools.chain(*self.all("patternProperties")))
        surely, maybe = (
            [each for each in patterns if matches(each, name, widest)] for widest in (False, True)
        )
        return self.schemas_for(name, surely, maybe) if strictly else self.schemas_for(name, maybe, surely)

    def schemas_for(
        self, name: str | None, applied: Collection[str], exempting: Collection[str]
    ) -> list[Schema]:
        """For a key that gets the schemas of some patterns, and that some keep from being additional."""
        spend(1 + len(self.parts) // 2)
        schemas: list[Schema] = []
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            schemas += (patterns[pattern] for pattern in applied if pattern in patterns)
            if name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            elif "additionalProperties" in part and not any(pattern in patterns for pattern in exempting):
                schemas.append(part["additionalProperties"])
        return schemas

    def item_schemas(self) -> tuple[list[list[Schema]], list[Schema]]:
        """The schemas for each leading position of an array, and those for the rest."""
        layouts = [(part.get("prefixItems", []), part.get("items", True)) for part in self.parts]
        num_leading = max((len(leading) for leading, _ in layouts), default=0)
        spend(num_leading * len(layouts))
        positions = [
            [leading[index] if index < len(leading) else rest for leading, rest in layouts]
            for index in range(num_leading)
        ]
        return positions, [rest for _, rest in layouts]

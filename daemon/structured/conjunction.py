"""Several schemas that one value must satisfy together, read as if they were one."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

from llmuxd.daemon.structured.compilation import spend
from llmuxd.daemon.structured.keywords import TYPE_KEYWORDS, TYPES, is_number
from llmuxd.daemon.structured.numerals import Interval

Schema = dict[str, Any] | bool

_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def type_of(value: Any) -> str:
    if is_number(value):
        return "number" if value % 1 else "integer"
    return _TYPE_NAMES[type(value)]


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    spend(1)
    if isinstance(value, dict):
        return frozenset(zip(value, map(identity, value.values()), strict=True))
    if isinstance(value, list):
        return "array", *map(identity, value)
    return ("boolean", value) if isinstance(value, bool) else value


class Conjunction:
    """Its parts' `$ref`, `allOf`, `anyOf` and `oneOf` have already been followed."""

    def __init__(self, parts: Iterable[dict[str, Any]]) -> None:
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
        return {name for name, keywords in TYPE_KEYWORDS.items() if any(map(self.all, keywords))}

    def values(self) -> list[Any] | None:
        """What `enum` and `const` leave of the allowed types, or None if there is neither."""
        lists = self.all("enum") + [[value] for value in self.all("const")]
        if not lists:
            return None
        first, *others = ({identity(value): value for value in reversed(values)} for values in lists)
        common, types = set(first).intersection(*others), self.types()
        return [value for key, value in first.items() if key in common and type_of(value) in types]

    def required(self) -> dict[str, None]:
        names = dict.fromkeys(name for names in self.all("required") for name in names)
        spend(len(names) // 4)
        return names

    def property_schemas(self, name: str) -> list[Schema]:
        spend(len(self.parts))
        # A part's patternProperties may exempt the name from its additionalProperties, so it is left out.
        return [
            part.get("properties", {}).get(
                name, "patternProperties" in part or part.get("additionalProperties", True)
            )
            for part in self.parts
        ]

    def item_schemas(self) -> tuple[list[list[Schema]], list[Schema]]:
        """The schemas for each leading position of an array, and those for the rest."""
        layouts = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (part.get("prefixItems", []), part.get("items", True))
            for part in self.parts
        ]
        num_leading = max((len(leading) for leading, _ in layouts), default=0)
        spend(num_leading * len(layouts))
        positions = [
            [leading[index] if index < len(leading) else rest for leading, rest in layouts]
            for index in range(num_leading)
        ]
        return positions, [rest for _, rest in layouts]

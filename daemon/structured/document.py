"""Follows a schema's `$ref`, `allOf`, `anyOf` and `oneOf` until only plain alternatives are left."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from llmuxd.daemon.structured.compilation import invalid, quoted, spend, unenforceable
from llmuxd.daemon.structured.conjunction import Conjunction, Schema, identity
from llmuxd.daemon.structured.keywords import check_keywords, constrains

# How many levels of required properties are searched for what tells the branches of a oneOf apart.
_DISCRIMINATOR_DEPTH = 2

_Parts = tuple[dict[str, Any], ...]


class _Branch(NamedTuple):
    # Each schema still to be read, with the ids of those that led to it.
    unread: tuple[tuple[Schema, tuple[int, ...]], ...]
    parts: _Parts = ()
    # The other branches of each oneOf on the way, which the value must not match.
    rivals: tuple[Schema, ...] = ()


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._checked: dict[int, dict[str, Any]] = {}
        self._tags: dict[str, dict[str, Any]] = {}

    def alternatives(self, schemas: Sequence[Schema]) -> Iterator[Conjunction]:
        """The ways to satisfy all of `schemas`."""
        for branch in self._branches(schemas, None):
            for rival in branch.rivals:
                if not self._is_impossible([rival], branch.parts, _DISCRIMINATOR_DEPTH):
                    raise unenforceable("oneOf", "when a value might match two branches; use anyOf")
            yield Conjunction(branch.parts)

    def _branches(self, schemas: Sequence[Schema], known: _Parts | None) -> Iterator[_Branch]:
        """`known` is given for a proof, which may assume those parts but no tag that validators ignore."""
        pending = [_Branch(tuple((schema, ()) for schema in schemas), known or ())]
        while pending:
            branch = pending.pop()
            spend(1 + (len(branch.unread) + len(branch.parts) + len(branch.rivals)) // 8)
            if not branch.unread:
                yield branch
            elif branch.unread[0][0] is not False:
                pending.extend(reversed(self._read_next(branch, require_tag=known is None)))

    def _read_next(self, branch: _Branch, require_tag: bool) -> list[_Branch]:
        (schema, path), unread = branch.unread[0], branch.unread[1:]
        if isinstance(schema, bool):
            return [branch._replace(unread=unread)]
        if id(schema) in path:
            raise invalid("the schema's '$ref' loops without entering an object or array", keyword="$ref")
        self._check(schema)
        path += (id(schema),)
        is_new = constrains(schema) and not any(part is schema for part in branch.parts)
        parts = (*branch.parts, schema) if is_new else branch.parts
        always = [
            *self._target(schema),
            *schema.get("allOf", ()),
            *(self._tag(schema) if require_tag else ()),
        ]
        branches = []
        for one, rivals in _exclusive_options(schema.get("oneOf", [True])):
            for option in schema.get("anyOf", [True]):
                added = tuple((each, path) for each in (*always, one, option) if each is not True)
                branches.append(_Branch(added + unread, parts, branch.rivals + rivals))
                spend(1 + (len(path) + len(added) + len(unread) + len(branch.rivals) + len(rivals)) // 4)
        return branches

    def _check(self, schema: dict[str, Any]) -> None:
        if id(schema) not in self._checked:
            check_keywords(schema)
            if "$id" in schema and schema is not self._root:
                raise unenforceable("$id", "below the top level")
            if "prefixItems" in schema and isinstance(schema.get("items"), list):
                raise unenforceable("items", "as a list beside prefixItems")
            # Holding the schema keeps its id from being reused.
            self._checked[id(schema)] = schema

    def _target(self, schema: dict[str, Any]) -> list[Schema]:
        if "$ref" not in schema:
            return []
        anchor, *steps = unquote(schema["$ref"]).split("/")
        if anchor != "#":
            raise unenforceable("$ref", "unless it points into this schema, as in #/$defs/Name")
        spend(len(schema["$ref"]) // 8)
        target: Any = self._root
        for step in steps:
            if isinstance(target, list):
                spend(len(target) // 4)
                target = {str(index): item for index, item in enumerate(target)}
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if not isinstance(target, dict | bool):
            raise invalid(f"the schema's '$ref' {quoted(schema['$ref'])} points to no schema", keyword="$ref")
        return [target]

    def _tag(self, schema: dict[str, Any]) -> list[Schema]:
        """Pydantic needs a union's tag even where a default keeps it out of `required`."""
        discriminator = schema.get("discriminator")
        name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        return [self._tags.setdefault(name, {"required": [name]})] if isinstance(name, str) else []

    def _is_impossible(self, schemas: Sequence[Schema], known: _Parts, depth: int) -> bool:
        """True only if no value can satisfy both the `known` parts and `schemas`."""
        return all(
            self._contradicts(Conjunction(each.parts), depth) for each in self._branches(schemas, known)
        )

    def _contradicts(self, schema: Conjunction, depth: int) -> bool:
        types, interval = schema.types(), schema.interval()
        if not types or schema.values() == []:
            return True
        if types <= {"integer", "number"}:
            return interval.low >= interval.high and not interval.holds(interval.low)
        if types != {"object"} or depth == 0:
            return False
        return any(
            self._is_impossible(schema.property_schemas(name), (), depth - 1) for name in schema.required()
        )


def _exclusive_options(options: list[Schema]) -> Iterator[tuple[Schema, tuple[Schema, ...]]]:
    """Each branch of a oneOf, with the branches that it has yet to be told apart from."""
    constants = {identity(each["const"]) for each in options if isinstance(each, dict) and "const" in each}
    for index, option in enumerate(options):
        yield option, () if len(constants) == len(options) else (*options[:index], *options[index + 1 :])

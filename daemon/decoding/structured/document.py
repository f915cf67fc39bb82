"""Follows a schema's references, unions, conditions and negations until only plain alternatives are left."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from llmuxd.daemon.decoding.structured.compilation import invalid, shared, spend
from llmuxd.daemon.decoding.structured.conjunction import Conjunction
from llmuxd.daemon.decoding.structured.distinct import identity
from llmuxd.daemon.decoding.structured.keywords import Part, Schema
from llmuxd.daemon.decoding.structured.negation import negated, ways_to_fail
from llmuxd.daemon.decoding.structured.part_reader import PartReader

# How many levels of required properties are searched for what tells the branches of a oneOf apart.
_DISCRIMINATOR_DEPTH = 2
# The ways to fail several schemas multiply. Past either of these, only the first way to fail each is written.
_MAX_WAYS = 16
_MAX_RIVALS = 3

_Parts = tuple[Part, ...]


class _Duty(NamedTuple):
    """Waits until all else is known of a value: it must fail the `rivals`, or fit one of the `options`."""

    holder: Part
    cause: str
    rivals: Sequence[Schema] = ()
    options: Sequence[Schema] = ()
    path: _Parts = ()


class _Branch(NamedTuple):
    # Each schema still to be read, with those that led to it.
    unread: tuple[tuple[Schema, _Parts], ...]
    parts: _Parts = ()
    duties: tuple[_Duty, ...] = ()
    # Each part that has `unevaluatedProperties`, paired with itself and with each part beneath it.
    scopes: tuple[tuple[Part, Part], ...] = ()
    num_ways: int = 1


class _Outline(NamedTuple):
    """An object's required properties, and the values of those that list theirs."""

    required: dict[str, None]
    tags: dict[str, set[Hashable]]

    def has_other_tag(self, other: _Outline) -> bool:
        return any(
            name in other.tags and values.isdisjoint(other.tags[name]) for name, values in self.tags.items()
        )


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        self._reader = PartReader(root)
        self.references = self._reader.references

    def alternatives(self, schemas: Sequence[Schema]) -> Iterator[Conjunction]:
        """The ways to satisfy all of `schemas`."""
        for branch in self._branches(schemas, None):
            yield Conjunction((*branch.parts, *_unevaluated(branch.scopes)))

    def _branches(self, schemas: Sequence[Schema], known: _Parts | None) -> Iterator[_Branch]:
        """`known` is given for a proof, which may assume those parts but nothing that validators ignore."""
        pending = [_Branch(tuple((schema, ()) for schema in schemas), known or ())]
        while pending:
            branch = pending.pop()
            spend(1 + (len(branch.unread) + len(branch.parts) + len(branch.duties)) // 8)
            if branch.unread:
                pending.extend(reversed(self._read_next(branch, strictly=known is not None)))
            elif branch.duties:
                pending.extend(reversed(self._do_next_duty(branch)))
            else:
                yield branch

    def _read_next(self, branch: _Branch, strictly: bool) -> list[_Branch]:
        (schema, path), unread = branch.unread[0], branch.unread[1:]
        if isinstance(schema, bool):
            return [branch._replace(unread=unread)] if schema else []
        part = self._reader.read(schema, strictly)
        if part in path:
            error = invalid("the schema's '$ref' loops without entering an object or array", keyword="$ref")
            raise self.references.located(error, path[-1].source)
        path += (part,)
        parts = (*branch.parts, part) if part.constrains() and part not in branch.parts else branch.parts
        scopes = branch.scopes + tuple((outer, part) for outer in path if "unevaluatedProperties" in outer)
        always = [*part.get("allOf", ()), *(self._excluded_values(part) if strictly else ())]
        conditions = () if strictly else tuple(_duties(part, path))
        branches = []
        for one, rivals in self._exclusive_options(part.get("oneOf", [True]), strictly):
            duties = (*conditions, *([_Duty(part, "oneOf", rivals)] if rivals else ()), *branch.duties)
            spend(len(rivals) // 4)
            for option in part.get("anyOf", [True]):
                added = tuple((each, path) for each in (*always, one, option) if each is not True)
                branches.append(_Branch(added + unread, parts, duties, scopes, branch.num_ways))
                spend(1 + (len(path) + len(added) + len(unread) + len(duties) + len(scopes)) // 4)
        return branches

    def _exclusive_options(
        self, options: list[Schema], strictly: bool
    ) -> Iterator[tuple[Schema, list[Schema]]]:
        """Each branch of a oneOf, with the branches that it has yet to be told apart from."""
        constants = {
            identity(each["const"]) for each in options if isinstance(each, dict) and "const" in each
        }
        are_apart = strictly or (len(constants) == len(options) and self._reader.draft not in (3, 4))
        for index, option in enumerate(options):
            yield option, [] if are_apart else [*options[:index], *options[index + 1 :]]

    def _excluded_values(self, part: Part) -> list[Schema]:
        """The one negation that a proof follows, as it is exact and has no branches."""
        rival = self._reader.read(part["not"], strictly=True) if isinstance(part.get("not"), dict) else {}
        return [part.derive("not", notEnum=rival["enum"])] if rival.keys() == {"enum"} else []

    def _do_next_duty(self, branch: _Branch) -> list[_Branch]:
        spend(40)
        duty, known = branch.duties[0], Conjunction(branch.parts)
        if not known.all("type") and not known.all("enum") and (types := known.implied_types()):
            return [branch._replace(parts=(*branch.parts, _of_types(duty.holder, frozenset(types))))]
        branch = branch._replace(duties=branch.duties[1:])
        if duty.rivals:
            return self._fail_rivals(duty, branch)
        return [branch._replace(unread=((each, duty.path),)) for each in self._possible(duty.options, branch)]

    def _fail_rivals(self, duty: _Duty, branch: _Branch) -> list[_Branch]:
        rivals, absent = self._close_rivals(duty.rivals, branch.parts)
        if absent:
            branch = branch._replace(parts=(*branch.parts, _without(duty.holder, duty.cause, absent)))
        rivals = list(itertools.dropwhile(lambda each: self._is_impossible([each], branch.parts), rivals))
        if not rivals:
            return [branch]
        if isinstance(rivals[0], bool):
            return []
        rival, known = self._reader.read(rivals[0], strictly=True), Conjunction(branch.parts)
        ways = self._possible(ways_to_fail(rival, duty.holder, duty.cause, known), branch)
        count = sum(not (isinstance(way, Part) and "refusal" in way) for way in ways)
        num_ways = _MAX_WAYS + 1 if len(rivals) > _MAX_RIVALS else branch.num_ways * max(count, 1)
        if num_ways > _MAX_WAYS and (branch.num_ways > 1 or len(rivals) > _MAX_RIVALS):
            ways = ways[:1]
        duties = (duty._replace(rivals=rivals[1:]), *branch.duties) if rivals[1:] else branch.duties
        return [branch._replace(unread=((way, ()),), duties=duties, num_ways=num_ways) for way in ways]

    def _close_rivals(self, rivals: Sequence[Schema], known: _Parts) -> tuple[list[Schema], frozenset[str]]:
        """Sifts out the objects that have another tag, or that require a key which would not be written.

        Gives the other rivals and those keys. It is a short cut, as a union's pairs of branches are many.
        """
        spend(len(rivals))
        schema = Conjunction(known)
        if schema.types() != {"object"}:
            return list(rivals), frozenset()
        own, names, is_closed = self._outline(known), schema.names(), schema.is_closed()
        close: list[Schema] = []
        absent: set[str] = set()
        for rival in rivals:
            outlines = (
                self._outlines(self._reader.read(rival, strictly=True)) if isinstance(rival, dict) else None
            )
            alike = [outline for outline in outlines or () if not outline.has_other_tag(own)]
            unnamed = [[name for name in outline.required if name not in names] for outline in alike]
            spend(len(outlines or ()) + sum(len(outline.required) for outline in alike) // 4)
            if outlines is None or (alike and not (is_closed and all(unnamed))):
                close.append(rival)
            else:
                absent.update(each[0] for each in unnamed)
        return close, frozenset(absent)

    @shared
    def _outlines(self, rival: Part) -> list[_Outline]:
        return [self._outline(branch.parts) for branch in self._branches([rival], ())]

    @shared
    def _outline(self, parts: _Parts) -> _Outline:
        schema, tags = Conjunction(parts), {}
        for name in schema.required():
            branches = self._branches(schema.property_schemas(name, strictly=True), ())
            listed = [Conjunction(branch.parts).values() for branch in branches]
            if None not in listed:
                tags[name] = {identity(value) for values in listed for value in values or ()}
        return _Outline(schema.required(), tags)

    def _possible(self, options: Sequence[Schema], branch: _Branch) -> list[Schema]:
        return [option for option in options if not self._is_impossible([option], branch.parts)]

    def _is_impossible(self, schemas: Sequence[Schema], known: _Parts, depth: int = 0) -> bool:
        """True only if no value can satisfy both the `known` parts and `schemas`."""
        branches = self._branches(schemas, known)
        return all(self._contradicts(Conjunction(each.parts), depth) for each in branches)

    def _contradicts(self, schema: Conjunction, depth: int) -> bool:
        types = schema.types()
        if not types or schema.values() == []:
            return True
        if types <= {"integer", "number"}:
            interval = schema.interval()
            return interval.low >= interval.high and not interval.holds(interval.low)
        if types != {"object"} or depth == _DISCRIMINATOR_DEPTH:
            return False
        # One schema alone is seldom impossible, so only properties that several speak of are tried.
        constraints = (schema.property_schemas(name, strictly=True) for name in schema.required())
        return any(
            False in each or (len(each) > 1 and self._is_impossible(each, (), depth + 1))
            for each in constraints
        )


def _duties(part: Part, path: _Parts) -> Iterator[_Duty]:
    if "not" in part:
        yield _Duty(part, "not", [part["not"]])
    if "if" in part or "dependentSchemas" in part:
        # The drafts that have `unevaluatedProperties` do not look into `dependencies`.
        path = () if part.cause == "dependencies" else path
        yield from (_Duty(part, cause, options=options, path=path) for cause, options in _conditions(part))


@shared
def _conditions(part: Part) -> list[tuple[str, list[Schema]]]:
    conditions: list[tuple[str, list[Schema]]] = []
    if "if" in part and ("then" in part or "else" in part):
        holds = part.derive("if", allOf=[part["if"], part.get("then", True)])
        fails = part.derive("if", allOf=[negated(part["if"], part, "if"), part.get("else", True)])
        conditions.append(("if", [holds, fails]))
    for name, schema in part.get("dependentSchemas", {}).items():
        absent = part.derive("dependentSchemas", properties={name: False})
        present = part.derive("dependentSchemas", required=[name], allOf=[schema])
        conditions.append(("dependentSchemas", [absent, present]))
    return conditions


@shared
def _of_types(holder: Part, types: frozenset[str]) -> Part:
    return holder.derive("type", type=types)


@shared
def _without(holder: Part, cause: str, names: frozenset[str]) -> Part:
    return holder.derive(cause, properties=dict.fromkeys(sorted(names), False))


def _unevaluated(scopes: tuple[tuple[Part, Part], ...]) -> Iterator[Part]:
    for outer in dict.fromkeys(outer for outer, _ in scopes):
        inner = tuple(part for each, part in scopes if each is outer and not part.cause)
        if not any("additionalProperties" in part for part in inner):
            yield _closed_around(outer, inner)


@shared
def _closed_around(outer: Part, inner: _Parts) -> Part:
    evaluated = {
        keyword: {name: True for part in inner for name in part.get(keyword, ())}
        for keyword in ("properties", "patternProperties")
    }
    keywords = {keyword: names for keyword, names in evaluated.items() if names}
    return Part({**keywords, "additionalProperties": outer["unevaluatedProperties"]}, outer.source)

"""Finds a schema's parts from a `$ref`, and their paths for an error."""

import contextlib
import functools
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from llmuxd.daemon.decoding.structured.compilation import invalid, quoted, spend, unenforceable
from llmuxd.daemon.decoding.structured.keywords import Schema
from llmuxd.protocol.errors import LlmuxdError

_MAX_PATH_LENGTH = 512
_MAX_URI_LENGTH = 512


class _Place(NamedTuple):
    parent: _Place | None
    step: str
    base: str


class _Index(NamedTuple):
    # By the id() of each map, and by each URI that an `$id` or `$anchor` gives.
    places: dict[int, _Place]
    named: dict[str, dict[str, Any]]


class References:
    def __init__(self, root: dict[str, Any], draft: int | None) -> None:
        self._root = root
        self._id_keyword = "id" if draft is not None and draft <= 4 else "$id"
        self._ref_stands_alone = draft is not None and draft <= 7

    def target(self, reference: str, source: Schema) -> Schema:
        spend(2 + len(reference) // 8)
        address, _, fragment = reference.partition("#")
        base, named = self._index.places[id(source)].base, self._index.named
        uri = _joined(base, address)
        if uri not in named:
            raise unenforceable("$ref", "unless it points into this schema, as in #/$defs/Name")
        if fragment and not unquote(fragment).startswith("/"):
            target: Any = named.get(f"{uri}#{fragment}")
        else:
            target = _pointed_at(named[uri], fragment)
            # Many schemas give every property an id, yet mean their references from the top.
            if target is None and not address:
                target = _pointed_at(self._root, fragment)
        if not isinstance(target, dict | bool):
            raise invalid(f"the schema's '$ref' {quoted(reference)} points to no schema", keyword="$ref")
        return target

    def located(self, error: LlmuxdError, source: Schema) -> LlmuxdError:
        """The error with a JSON pointer to its keyword in `source`, unless it already has one."""
        if "path" in error.details:
            return error
        keyword = error.details.get("keyword")
        steps = [keyword] if isinstance(source, dict) and keyword in source else []
        place = self._index.places.get(id(source))
        while place and place.parent:
            steps.append(place.step)
            place = place.parent
        path = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in reversed(steps))
        error.details["path"] = path = path[:_MAX_PATH_LENGTH]
        error.message += f", at {'#' + path!r}"
        error.args = error.args[0], error.message
        return error

    @functools.cached_property
    def _index(self) -> _Index:
        index = _Index({}, {"": self._root})
        pending: list[tuple[Any, _Place]] = [(self._root, _Place(None, "", ""))]
        for value, place in pending:
            if isinstance(value, dict):
                index.places[id(value)] = place = place._replace(base=self._name(value, place.base, index))
            children = value.items() if isinstance(value, dict) else enumerate(value)
            inner = ((step, child) for step, child in children if isinstance(child, dict | list))
            pending += ((child, _Place(place, str(step), place.base)) for step, child in inner)
        return index

    def _name(self, schema: dict[str, Any], base: str, index: _Index) -> str:
        """Records the schema's names, and gives the base of the references within it."""
        for keyword in ("$id", "id", "$anchor", "$dynamicAnchor"):
            if isinstance(name := schema.get(keyword), str):
                address, _, anchor = name.partition("#") if keyword.endswith("id") else ("", "", name)
                uri = _joined(base, address)
                index.named.setdefault(uri, schema)
                index.named.setdefault(f"{uri}#{anchor}", schema)
                if keyword == self._id_keyword and not (self._ref_stands_alone and "$ref" in schema):
                    base = uri
        return base


def _joined(base: str, address: str) -> str:
    with contextlib.suppress(ValueError):
        return urljoin(base, address)[:_MAX_URI_LENGTH] if address else base
    return address


def _pointed_at(target: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list):
            spend(len(target) // 4)
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target

"""The keys that a schema's own order would put next, for a model that has none of them in mind."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from llmuxd.daemon.decoding.structured.containers import literal
from llmuxd.daemon.decoding.structured.matcher import State

# An object's keys, each without its opening quote, and whether it is required.
_Keys = list[tuple[bytes, bool]]


class KeyOrder:
    def __init__(self, schemas: Any) -> None:
        self._schemas = schemas

    @cached_property
    def _objects(self) -> list[_Keys]:
        return list(_objects_in(self._schemas))

    def rests(self, state: State, begun: bytes) -> list[bytes]:
        """How the key that has `begun` may go on: each object's allowed keys, up to a required one."""
        found: dict[bytes, None] = {}
        for keys in self._objects:
            for key, is_required in keys:
                if key.startswith(begun) and state.advance(rest := key[len(begun) :]):
                    found[rest] = None
                    if is_required:
                        break
        return list(found)


def _objects_in(value: Any) -> Iterator[_Keys]:
    if isinstance(value, dict):
        properties, required = value.get("properties"), value.get("required")
        if isinstance(properties, dict):
            needed = (
                {name for name in required if isinstance(name, str)} if isinstance(required, list) else ()
            )
            yield [(literal(name)[1:], name in needed) for name in properties]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects_in(item)

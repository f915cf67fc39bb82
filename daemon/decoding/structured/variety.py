"""Counts the values of a schema, to know that a minimum number of distinct ones can be written."""

from collections.abc import Sequence

from llmuxd.daemon.decoding.structured.conjunction import Conjunction
from llmuxd.daemon.decoding.structured.distinct import identity
from llmuxd.daemon.decoding.structured.document import Document
from llmuxd.daemon.decoding.structured.keywords import Schema
from llmuxd.daemon.decoding.structured.scalars import listed_values, num_numbers, num_strings

_MAX_DEPTH = 3


def num_values(document: Document, schemas: Sequence[Schema], enough: int, depth: int = 0) -> int:
    """At least this many values satisfy them all. Counting may stop at `enough`."""
    listed, most = set(), 0
    for schema in document.alternatives(schemas) if depth <= _MAX_DEPTH else ():
        if schema.all("refusal"):
            continue
        if (values := listed_values(schema)) is not None:
            listed |= set(map(identity, values))
            continue
        counts = (_num_of_type(document, name, schema, enough, depth) for name in schema.written_types())
        most = max(most, sum(counts))
    return max(most, len(listed))


def _num_of_type(document: Document, name: str, schema: Conjunction, enough: int, depth: int) -> int:
    if name == "string":
        return num_strings(schema, enough)
    if name in ("number", "integer"):
        return num_numbers(schema, name == "integer", enough)
    if name == "array":
        leading, rest = schema.item_schemas()
        least, most = schema.counts("Items")
        inner = [*leading, rest][:most]
        return max((num_values(document, each, enough, depth + 1) for each in inner), default=0) + (not least)
    if name != "object":
        return len(schema.constants_of(name))
    if (most := schema.counts("Properties")[1]) is not None and most <= len(schema.required()):
        names = schema.required()
    elif schema.is_closed() or schema.all("propertyNames") or schema.all("patternProperties"):
        names = schema.names()
    else:
        return enough
    count = 1
    for key in names:
        if count < enough:
            is_optional = key not in schema.required() and not schema.all("dependentRequired")
            count *= num_values(document, schema.property_schemas(key), enough, depth + 1) + is_optional
    return count

"""A collection's items, and what a request would change in them."""

import hashlib
import sqlite3
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_SIZE = "length(CAST(id || ifnull(label, '') || text AS BLOB))"


class Item(NamedTuple):
    id: str
    label: str | None
    text: str

    @property
    def size(self) -> int:
        return len(f"{self.id}{self.label or ''}{self.text}".encode())


def digest(text: str) -> int:
    """Stands for a text within one collection. It is part of the stored format."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


@dataclass
class Change:
    """An item that is replaced is both deleted and added. One that stays as it is, is neither."""

    added: list[Item] = field(default_factory=list)
    deleted_rows: array[int] = field(default_factory=lambda: array("q"))  # in ascending order
    growth: int = 0  # in bytes of ids, labels and texts

    def __bool__(self) -> bool:
        return bool(self.added or self.deleted_rows)

    def deletes(self, row: int) -> bool:
        index = bisect_left(self.deleted_rows, row)
        return index < len(self.deleted_rows) and self.deleted_rows[index] == row


def putting(
    db: sqlite3.Connection, collection: int | None, given: Sequence[Mapping[str, str]], replace: bool
) -> Change:
    """Of several items with one id, the last counts."""
    given_ids = {item["id"] for item in given if "id" in item}
    items = {}
    for item in given:
        id = item.get("id") or _id_for(db, collection, item["text"], given_ids)
        items[id] = Item(id, item.get("label"), item["text"])
    change = removing(db, collection, None, keep=items) if replace else Change()
    replaced = []
    query = "SELECT label, text FROM items WHERE collection = ? AND id = ?"
    for id, new in items.items():
        old = db.execute(query, (collection, id)).fetchone()
        if old != (new.label, new.text):
            change.added.append(new)
            change.growth += new.size
            replaced += [id] if old else []
    return _delete(change, _rows_of(db, collection, replaced))


def removing(
    db: sqlite3.Connection, collection: int | None, ids: Iterable[str] | None, keep: Mapping[str, Item] = {}
) -> Change:
    """Without `ids`, of every item but those in `keep`."""
    if ids is not None:
        return _delete(Change(), _rows_of(db, collection, set(ids)))
    rows = db.execute(f"SELECT id, row, {_SIZE} FROM items WHERE collection = ?", (collection,))
    return _delete(Change(), ((row, size) for id, row, size in rows if id not in keep))


def _rows_of(db: sqlite3.Connection, collection: int | None, ids: Iterable[str]) -> Iterable[tuple[int, int]]:
    for id in ids:
        yield from db.execute(
            f"SELECT row, {_SIZE} FROM items WHERE collection = ? AND id = ?", (collection, id)
        )


def _delete(change: Change, rows_and_sizes: Iterable[tuple[int, int]]) -> Change:
    for row, size in rows_and_sizes:
        change.deleted_rows.append(row)
        change.growth -= size
    change.deleted_rows = array("q", sorted(change.deleted_rows))
    return change


def _id_for(db: sqlite3.Connection, collection: int | None, text: str, given_ids: set[str]) -> str:
    """That of the first stored item with this text, or else one made from the text."""
    key = digest(text)
    query = "SELECT id FROM items WHERE collection = ? AND digest = ? ORDER BY row"
    known = (id for (id,) in db.execute(query, (collection, key)) if id not in given_ids)
    return next(known, key.to_bytes(8, signed=True).hex())

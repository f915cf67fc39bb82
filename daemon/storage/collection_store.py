"""Collections in SQLite. These methods block, so they run on one thread. Any may read `collections`."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from llmuxd.daemon.storage.collection_change import Change, Item, digest, putting, removing
from llmuxd.daemon.storage.database import Database, size_of, storage_errors
from llmuxd.daemon.storage.spare_space import SpareSpace
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import MIB

FORMAT_VERSION = 1
# Vectors are filed by text and model, so that a new model's can be gathered while the old one's still serve.
_TABLES = """
CREATE TABLE collections (
    id INTEGER PRIMARY KEY AUTOINCREMENT, uid INTEGER NOT NULL, name TEXT NOT NULL, model TEXT NOT NULL,
    is_model_chosen INTEGER NOT NULL, fingerprint BLOB NOT NULL, dimensions INTEGER NOT NULL,
    count INTEGER NOT NULL, text_bytes INTEGER NOT NULL, centre BLOB, UNIQUE (uid, name));
CREATE TABLE items (
    row INTEGER PRIMARY KEY, collection INTEGER NOT NULL, digest INTEGER NOT NULL, id TEXT NOT NULL,
    label TEXT, text TEXT NOT NULL, UNIQUE (collection, id));
CREATE INDEX items_by_text ON items (collection, digest);
CREATE TABLE vectors (
    collection INTEGER NOT NULL, fingerprint BLOB NOT NULL, digest INTEGER NOT NULL, vector BLOB NOT NULL);
CREATE UNIQUE INDEX vectors_by_text ON vectors (collection, digest, fingerprint);
CREATE INDEX vectors_in_order ON vectors (collection);
"""
_COLUMNS = "id, uid, name, model, is_model_chosen, fingerprint, dimensions, count, text_bytes"
_COLUMN_TYPES = (int, int, str, str, int, bytes, int, int, int)
_MOST_DIMENSIONS = 65_536
_SPARE_BYTES = MIB
_SWEPT_ROWS = 16  # few enough for their journal to fit in the spare space


@dataclass(frozen=True, eq=False)
class Collection:
    """One state of a collection. Each write makes another, which is not equal to it."""

    id: int | None  # None until it is stored
    uid: int
    name: str
    model: str = ""
    is_model_chosen: bool = False  # if not, it follows the daemon's own choice
    fingerprint: bytes = b""
    dimensions: int = 0
    count: int = 0
    text_bytes: int = 0

    def after(self, change: Change) -> Collection:
        count = self.count + len(change.added) - len(change.deleted_rows)
        return replace(self, count=count, text_bytes=self.text_bytes + change.growth)


class CollectionStore:
    def __init__(self, directory: Path) -> None:
        self._database = Database(directory / "collections.db", _TABLES, FORMAT_VERSION)
        self._spare = SpareSpace(directory / "collections.spare", _SPARE_BYTES)
        self.is_open = False
        self.collections: Mapping[tuple[int, str], Collection] = {}

    def is_current(self, collection: Collection) -> bool:
        return self.collections.get((collection.uid, collection.name)) is collection

    def _errors(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(f"the collection store {self._database.path}", "its content")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._errors(), self._database.connect() as db:
            yield db

    def open(self) -> None:
        """It creates no file, and leaves one that it cannot use as it is."""
        with self._errors():
            if not self.is_open and size_of(self._database.path):
                if newer := self._database.newer_format():
                    raise LlmuxdError(Code.STORAGE, f"collections are unavailable: {newer}")
                rows = self._database.connect().execute(f"SELECT {_COLUMNS} FROM collections")
                self.collections = {(each.uid, each.name): each for each in map(_checked, rows)}
                with contextlib.suppress(LlmuxdError):
                    if self._sweep():
                        self._database.scrub()
        self.is_open = True

    def plan_put(self, collection: Collection, items: Sequence[Mapping[str, str]], replace: bool) -> Change:
        with self._transaction() as db:
            return putting(db, collection.id, items, replace)

    def without_vectors(self, collection: Collection, items: Iterable[Item]) -> list[str]:
        """Their texts, once each, that the collection's model has not embedded."""
        query = "SELECT 1 FROM vectors WHERE collection = ? AND fingerprint = ? AND digest = ?"
        with self._transaction() as db:
            return [
                text
                for text in dict.fromkeys(item.text for item in items)
                if not db.execute(query, (collection.id, collection.fingerprint, digest(text))).fetchone()
            ]

    def next_stale(self, collection: Collection, change: Change, most: int) -> list[Item]:
        """Stored items that outlast `change`, and that the collection's model has not embedded."""
        query = """SELECT row, id, label, text FROM items WHERE collection = ? AND NOT EXISTS (
            SELECT 1 FROM vectors WHERE collection = items.collection AND digest = items.digest
            AND fingerprint = ?) ORDER BY digest"""
        arguments = (collection.id, collection.fingerprint)
        with self._transaction() as db, contextlib.closing(db.execute(query, arguments)) as rows:
            stale = (Item(*item) for row, *item in rows if not change.deletes(row))
            return list(itertools.islice(stale, most))

    def add_vectors(self, old: Collection, new: Collection, texts: Sequence[str], vectors: bytearray) -> None:
        """A step from one model to another. What an unfinished change to a third one left is deleted."""
        with self._transaction() as db:
            _keep_vectors(db, old, new)
            _add_vectors(db, new, texts, vectors)

    def save(
        self,
        new: Collection,
        change: Change,
        texts: Sequence[str] = (),
        vectors: bytearray | None = None,
        centre: bytes | None = None,
    ) -> None:
        """In one transaction. `vectors` are those of `texts`. With a `centre`, the model has changed."""
        with self._transaction() as db:
            query = f"""INSERT OR REPLACE INTO collections ({_COLUMNS}, centre) VALUES
                (?, ?, ?, ?, ?, ?, ?, ?, ?, ifnull(?, (SELECT centre FROM collections WHERE id = ?)))"""
            new = replace(new, id=db.execute(query, (*astuple(new), centre, new.id)).lastrowid)
            _apply(db, new, change)
            if vectors:
                _add_vectors(db, new, texts, vectors)
            if centre:
                _keep_vectors(db, new, new)
        self.collections = {**self.collections, (new.uid, new.name): new}
        if change.deleted_rows:
            self._database.scrub()
        self._spare.top_up()

    def remove(self, collection: Collection, ids: Sequence[str]) -> None:
        with self._transaction() as db:
            change = removing(db, collection.id, ids)
        if change:
            try:
                self.save(collection.after(change), change)
            except LlmuxdError:
                with self._spare.lent():
                    self.save(collection.after(change), change)

    def erase(self, collection: Collection) -> None:
        try:
            self._erase(
                collection, "collections WHERE id", "items WHERE collection", "vectors WHERE collection"
            )
        except LlmuxdError:
            # A full disk has no room for the journal of a whole collection, so its rows go a few at a time.
            with self._spare.lent():
                self._erase(collection, "collections WHERE id")
                self._sweep()
        self._database.scrub()

    def _erase(self, collection: Collection, *tables: str) -> None:
        with self._transaction() as db:
            for table in tables:
                db.execute(f"DELETE FROM {table} = ?", (collection.id,))
        self.collections = {key: each for key, each in self.collections.items() if each.id != collection.id}

    def _sweep(self) -> bool:
        """Deletes the rows of collections that are gone. False if there were none."""
        before = self._database.connect().total_changes
        for table in ("items", "vectors"):
            orphans = f"SELECT rowid FROM {table} WHERE collection NOT IN (SELECT id FROM collections)"
            deleted = True
            while deleted:
                with self._transaction() as db:
                    query = f"DELETE FROM {table} WHERE rowid IN ({orphans} LIMIT {_SWEPT_ROWS})"
                    deleted = db.execute(query).rowcount > 0
        return self._database.connect().total_changes > before

    @contextlib.contextmanager
    def vectors(self, collection: Collection) -> Iterator[Iterator[tuple[int, bytes]]]:
        """Each with its text's digest."""
        query = "SELECT digest, vector FROM vectors WHERE collection = ? AND fingerprint = ? ORDER BY rowid"
        arguments = (collection.id, collection.fingerprint)
        with self._transaction() as db, contextlib.closing(db.execute(query, arguments)) as rows:
            yield rows

    def items(self, collection: Collection, text_digest: int, most: int) -> list[Item]:
        query = "SELECT id, label, text FROM items WHERE collection = ? AND digest = ? ORDER BY row LIMIT ?"
        with self._transaction() as db:
            return [Item(*row) for row in db.execute(query, (collection.id, text_digest, most))]

    @contextlib.contextmanager
    def examples(self, collection: Collection) -> Iterator[tuple[bytes, Iterator[tuple[str | None, bytes]]]]:
        """The model's centre, and each item's label and vector, in an order set by the texts alone."""
        query = """SELECT label, vector FROM items JOIN vectors USING (collection, digest)
            WHERE collection = ? AND fingerprint = ? ORDER BY digest"""
        arguments = (collection.id, collection.fingerprint)
        with self._transaction() as db, contextlib.closing(db.execute(query, arguments)) as rows:
            (centre,) = db.execute("SELECT centre FROM collections WHERE id = ?", (collection.id,)).fetchone()
            yield centre, rows


def _checked(row: tuple[object, ...]) -> Collection:
    collection = Collection(*row)  # type: ignore[arg-type]
    if tuple(map(type, row)) != _COLUMN_TYPES or not 0 < collection.dimensions <= _MOST_DIMENSIONS:
        raise ValueError
    return collection


def _apply(db: sqlite3.Connection, collection: Collection, change: Change) -> None:
    gone = []
    for row in change.deleted_rows:
        gone += db.execute("SELECT digest FROM items WHERE row = ?", (row,)).fetchone()
        db.execute("DELETE FROM items WHERE row = ?", (row,))
    rows = ((collection.id, digest(item.text), *item) for item in change.added)
    db.executemany("INSERT INTO items (collection, digest, id, label, text) VALUES (?, ?, ?, ?, ?)", rows)
    query = """DELETE FROM vectors WHERE collection = :collection AND digest = :digest
        AND NOT EXISTS (SELECT 1 FROM items WHERE collection = :collection AND digest = :digest)"""
    db.executemany(query, ({"collection": collection.id, "digest": each} for each in gone))


def _keep_vectors(db: sqlite3.Connection, old: Collection, new: Collection) -> None:
    query = (
        "DELETE FROM vectors INDEXED BY vectors_by_text WHERE collection = ? AND fingerprint NOT IN (?, ?)"
    )
    db.execute(query, (new.id, old.fingerprint, new.fingerprint))


def _add_vectors(db: sqlite3.Connection, new: Collection, texts: Sequence[str], vectors: bytearray) -> None:
    size = len(vectors) // len(texts)
    rows = (
        (new.id, new.fingerprint, digest(text), vectors[index * size : (index + 1) * size])
        for index, text in enumerate(texts)
    )
    db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?, ?)", rows)

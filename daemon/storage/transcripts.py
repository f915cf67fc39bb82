"""Named sessions in SQLite. These methods block, so they run on the transcript thread."""

import contextlib
import json
import os
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.common.origin import PRIORITIES
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.storage.history import History, Message, Preamble
from llmuxd.daemon.storage.spare_space import SpareSpace
from llmuxd.daemon.storage.state_dir import open_private
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

FORMAT_VERSION = 1
# Deleting journals a transcript's pages and those that move into their place. A page can be mostly empty.
_SPARE_BYTES = 12 * Limits.history_bytes
_HEADER = struct.Struct(">60xi")  # a database file, up to its user_version
# A rollback journal, unlike a write-ahead log, keeps no copy of erased text.
_PRAGMAS = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA cache_size = -256;
"""
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY, uid INTEGER NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL,
    tokens INTEGER NOT NULL, receipt TEXT, UNIQUE (uid, name));
CREATE TABLE preambles (session INTEGER PRIMARY KEY, system TEXT, tools TEXT, schema TEXT);
CREATE TABLE messages (
    session INTEGER NOT NULL, number INTEGER NOT NULL, role TEXT NOT NULL, text TEXT NOT NULL,
    tool_calls TEXT, tokens BLOB, model BLOB, PRIMARY KEY (session, number)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# Made when first needed, so that a store from an earlier release opens without being written to.
_EXAMPLES_TABLE = "CREATE TABLE IF NOT EXISTS examples (session INTEGER PRIMARY KEY, messages TEXT NOT NULL)"


@dataclass(frozen=True)
class Settings:
    priority: str = "normal"
    window: int | None = None
    idle_timeout_ms: int | None = None
    on_overflow: str = "drop_oldest"
    model: str | None = None  # None follows the default
    adapter: str | None = None
    from_adapter: list[str] | None = None  # the parts of its preamble that follow the adapter's


class Receipt(NamedTuple):
    """The latest turn that had a `turn_id`, so that a retry gets the same reply."""

    turn_id: str | int
    reply: dict[str, Any]

    def cut_to(self, text: str) -> Receipt:
        """A retry must not be told to make a call that the history no longer holds."""
        cut = {"text": text, "finish": "aborted", "tool_calls": [], "adjusted": []}
        return Receipt(self.turn_id, self.reply | cut | {"confidence": None})


class Record(NamedTuple):
    id: int
    uid: int
    name: str
    settings: Settings
    tokens: int


class Transcript(NamedTuple):
    history: History  # without its tokens
    receipt: Receipt | None


def _to_json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _from_json(text: str | None) -> Any:
    return None if text is None else json.loads(text)


def _settings(text: str) -> Settings:
    try:
        settings = Settings(**json.loads(text))
        return settings if settings.priority in PRIORITIES else Settings()
    except ValueError, TypeError:
        return Settings()  # one damaged row must not cost every session


def _settings_text(settings: Settings) -> str:
    # An earlier release drops all settings that hold a key it does not know.
    return json.dumps({key: value for key, value in asdict(settings).items() if value is not None})


def _receipt(text: str | None) -> Receipt | None:
    if not text:
        return None
    turn_id, reply = json.loads(text)
    # An earlier release may have stored it without these fields.
    return Receipt(turn_id, {"adjusted": [], "confidence": None} | reply)


def _has_examples(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'examples'").fetchone())


def _load_examples(db: sqlite3.Connection, session: int) -> tuple[Message, ...]:
    query = "SELECT messages FROM examples WHERE session = ?"
    row = _has_examples(db) and db.execute(query, (session,)).fetchone()
    return tuple(Message(**entry) for entry in json.loads(row[0])) if row else ()


def _save_examples(db: sqlite3.Connection, session: int, examples: Sequence[Message]) -> None:
    if examples:
        db.execute(_EXAMPLES_TABLE)
        text = _to_json([example.to_wire() for example in examples])
        db.execute("INSERT OR REPLACE INTO examples VALUES (?, ?)", (session, text))
    elif _has_examples(db):
        db.execute("DELETE FROM examples WHERE session = ?", (session,))


def _size_of(path: Path) -> int:
    """0 for no file. `Path.exists` would say the same of one that cannot be looked at."""
    try:
        return path.stat().st_size
    except FileNotFoundError, NotADirectoryError:
        return 0


def _newer_format(path: Path) -> str | None:
    """Reads the file's header itself, because SQLite would replay a journal just to open it."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(b"SQLite format 3\0"):
        return None
    if (version := _HEADER.unpack(header)[0]) > FORMAT_VERSION:
        return f"format {version}"
    # This version never writes such a log, and the true format number may still be in it.
    return "a write-ahead log" if _size_of(Path(f"{path}-wal")) else None


class TranscriptStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare = SpareSpace(path.with_suffix(".spare"), _SPARE_BYTES)
        self._db: sqlite3.Connection | None = None
        self._may_connect = self._is_writable = False
        self.problem = "the state directory cannot be used"
        self.is_newer = False

    def open(self) -> list[Record]:
        """Lists the stored sessions. If the store is unusable it is left as it is, and `problem` says why."""
        try:
            # Otherwise a later try could find sessions that the daemon was never told of.
            self._may_connect = not _size_of(self._path)
            if not self._may_connect and (newer := _newer_format(self._path)):
                self.is_newer = True
                self.problem = (
                    f"{self._path} has {newer}, from a newer llmuxd; this one reads {FORMAT_VERSION}"
                )
                return []
            rows = self._connect().execute("SELECT id, uid, name, settings, tokens FROM sessions").fetchall()
        except (OSError, sqlite3.Error) as error:
            self.problem = f"{self._path} cannot be used: {error}"
            return []
        self._may_connect, self.problem = True, ""
        return [Record(id, uid, name, _settings(text), tokens) for id, uid, name, text, tokens in rows]

    def _connect(self) -> sqlite3.Connection:
        if self._db and (self._is_writable or not os.access(self._path, os.W_OK)):
            return self._db
        if not self._path.exists():
            os.close(open_private(str(self._path), os.O_CREAT | os.O_WRONLY))
        # SQLite quietly opens a file on a read-only disk for reading, and never tries again.
        is_writable = os.access(self._path, os.W_OK)
        db = sqlite3.connect(self._path, check_same_thread=False, timeout=1)
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(db.close)
            db.executescript(_PRAGMAS)
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                db.executescript(_SCHEMA)
            unless_ready.pop_all()
        if self._db:
            self._db.close()
        self._db, self._is_writable = db, is_writable
        self._spare.top_up()
        return db

    @contextlib.contextmanager
    def _transaction(self, **details: int) -> Iterator[sqlite3.Connection]:
        if not self._may_connect:
            raise LlmuxdError(Code.STORAGE, f"named sessions are unavailable: {self.problem}")
        try:
            with self._connect() as db:
                yield db
        except (OSError, sqlite3.Error, ValueError, TypeError, struct.error) as error:
            # Only SQLite's operational messages are sure to quote no stored text.
            is_plain = isinstance(error, OSError | sqlite3.DatabaseError) and "decode" not in str(error)
            reason = str(error) if is_plain else "the transcript is damaged"
            raise LlmuxdError(
                Code.STORAGE, f"the session store failed: {reason}", full="is full" in reason, **details
            ) from None

    def load(self, session: int, model: bytes) -> Transcript:
        with self._transaction(session=session) as db:
            query = "SELECT system, tools, schema, receipt FROM preambles JOIN sessions ON id = session"
            query += " WHERE id = ?"
            system, tools, schema, receipt = db.execute(query, (session,)).fetchone()
            query = "SELECT number, role, text, tool_calls, tokens, model FROM messages"
            query += " WHERE session = ? ORDER BY number"
            rows = db.execute(query, (session,)).fetchall()
            preamble = Preamble(system, _from_json(tools), _from_json(schema), _load_examples(db, session))
            # Another model's token ids mean nothing to this one; the text is tokenized again.
            messages = tuple(
                self._message(role, text, calls, packed if whose == model else None)
                for _, role, text, calls, packed, whose in rows
            )
            return Transcript(History(preamble, messages, rows[0][0] if rows else 0), _receipt(receipt))

    def _message(self, role: str, text: str, calls: str | None, packed: bytes | None) -> Message:
        if packed is None:
            return Message(role, text, _from_json(calls))
        return Message(
            role, text, _from_json(calls), make_tokens(struct.unpack(f"<{len(packed) // 4}i", packed))
        )

    def save(self, record: Record, old: History | None, new: History, receipt: Receipt | None) -> None:
        """Durably replaces `old` by `new`, writing only what differs."""
        unchanged = 0
        if old and old.first <= new.first:
            for before, after in zip(old.messages[new.first - old.first :], new.messages, strict=False):
                if before is not after:
                    break
                unchanged += 1
        with self._transaction() as db:
            row = (*record[:3], _settings_text(record.settings), record.tokens, _to_json(receipt))
            db.execute("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?)", row)
            if old is None or old.preamble is not new.preamble:
                shown = (
                    record.id,
                    new.preamble.system,
                    _to_json(new.preamble.tools),
                    _to_json(new.preamble.schema),
                )
                db.execute("INSERT OR REPLACE INTO preambles VALUES (?, ?, ?, ?)", shown)
                _save_examples(db, record.id, new.preamble.examples)
            kept = (record.id, new.first, new.first + unchanged)
            db.execute("DELETE FROM messages WHERE session = ? AND (number < ? OR number >= ?)", kept)
            for number, message in enumerate(new.messages[unchanged:], new.first + unchanged):
                tokens = message.tokens
                packed = None if tokens is None else struct.pack(f"<{len(tokens)}i", *tokens)
                fields = (
                    message.role,
                    message.text,
                    _to_json(message.tool_calls),
                    packed,
                    None if tokens is None else new.model,
                )
                db.execute("INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?)", (record.id, number, *fields))

    def delete(self, session: int) -> None:
        try:
            self._delete(session)
            self._spare.top_up()
        except LlmuxdError:
            # Not only "full": a disk with no room can also fail a sync, or the creation of the journal.
            if not self._spare.is_needed:
                raise
            with self._spare.lent():
                self._delete(session)

    def _delete(self, session: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM messages WHERE session = ?", (session,))
            db.execute("DELETE FROM preambles WHERE session = ?", (session,))
            _save_examples(db, session, ())
            db.execute("DELETE FROM sessions WHERE id = ?", (session,))

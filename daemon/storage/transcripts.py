"""Named sessions in SQLite. These methods block, so they run on the transcript thread."""

import contextlib
import json
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.common.origin import PRIORITIES
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.storage.database import Database, size_of, storage_errors
from llmuxd.daemon.storage.history import History, Message, Preamble
from llmuxd.daemon.storage.spare_space import SpareSpace
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

FORMAT_VERSION = 1
# Deleting journals a transcript's pages and those that move into their place. A page can be mostly empty.
_SPARE_BYTES = 12 * Limits.history_bytes
_TABLES = """
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY, uid INTEGER NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL,
    tokens INTEGER NOT NULL, receipt TEXT, UNIQUE (uid, name));
CREATE TABLE preambles (session INTEGER PRIMARY KEY, system TEXT, tools TEXT, schema TEXT);
CREATE TABLE messages (
    session INTEGER NOT NULL, number INTEGER NOT NULL, role TEXT NOT NULL, text TEXT NOT NULL,
    tool_calls TEXT, tokens BLOB, model BLOB, PRIMARY KEY (session, number)) WITHOUT ROWID;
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


class TranscriptStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare = SpareSpace(path.with_suffix(".spare"), _SPARE_BYTES)
        self._database = Database(path, _TABLES, FORMAT_VERSION)
        self._db: sqlite3.Connection | None = None
        self._may_connect = False
        self.problem = "the state directory cannot be used"
        self.is_newer = False

    def open(self) -> list[Record]:
        """Lists the stored sessions. If the store is unusable it is left as it is, and `problem` says why."""
        try:
            # Otherwise a later try could find sessions that the daemon was never told of.
            self._may_connect = not size_of(self._path)
            if not self._may_connect and (newer := self._database.newer_format()):
                self.is_newer, self.problem = True, newer
                return []
            rows = self._connect().execute("SELECT id, uid, name, settings, tokens FROM sessions").fetchall()
        except (OSError, sqlite3.Error) as error:
            self.problem = f"{self._path} cannot be used: {error}"
            return []
        self._may_connect, self.problem = True, ""
        return [Record(id, uid, name, _settings(text), tokens) for id, uid, name, text, tokens in rows]

    def _connect(self) -> sqlite3.Connection:
        if (db := self._database.connect()) is not self._db:
            self._db = db
            self._spare.top_up()
        return db

    @contextlib.contextmanager
    def _transaction(self, **details: int) -> Iterator[sqlite3.Connection]:
        if not self._may_connect:
            raise LlmuxdError(Code.STORAGE, f"named sessions are unavailable: {self.problem}")
        with storage_errors("the session store", "the transcript", **details), self._connect() as db:
            yield db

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
        self._database.scrub()

    def _delete(self, session: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM messages WHERE session = ?", (session,))
            db.execute("DELETE FROM preambles WHERE session = ?", (session,))
            _save_examples(db, session, ())
            db.execute("DELETE FROM sessions WHERE id = ?", (session,))

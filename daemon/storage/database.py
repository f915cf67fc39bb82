"""One private SQLite file whose commits outlast a power cut. These methods block."""

import contextlib
import logging
import os
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path

from llmuxd.daemon.storage.scrub import scrub
from llmuxd.daemon.storage.state_dir import open_private, sync_directory
from llmuxd.protocol.errors import Code, LlmuxdError

log = logging.getLogger(__name__)

_HEADER = struct.Struct(">60xi")  # a database file, up to its user_version
# A rollback journal, unlike a write-ahead log, keeps no copy of erased text.
_PRAGMAS = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA cache_size = -256;
"""


def size_of(path: Path) -> int:
    """0 for no file. `Path.exists` would say the same of one that cannot be looked at."""
    try:
        return path.stat().st_size
    except FileNotFoundError, NotADirectoryError:
        return 0


class Database:
    def __init__(self, path: Path, tables: str, version: int) -> None:
        self.path = path
        self._tables = tables
        self._version = version
        self._db: sqlite3.Connection | None = None
        self._is_writable = False

    def newer_format(self) -> str | None:
        """Reads the file's header itself, because SQLite would replay a journal just to open it."""
        with self.path.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(b"SQLite format 3\0"):
            return None
        if (version := _HEADER.unpack(header)[0]) > self._version:
            what = f"format {version}"
        elif size_of(Path(f"{self.path}-wal")):
            # This version never writes such a log, and the true format number may still be in it.
            what = "a write-ahead log"
        else:
            return None
        return f"{self.path} has {what}, from a newer llmuxd; this one reads {self._version}"

    def connect(self) -> sqlite3.Connection:
        """Creates the file if need be."""
        if self._db and (self._is_writable or not os.access(self.path, os.W_OK)):
            return self._db
        if not self.path.exists():
            os.close(open_private(str(self.path), os.O_CREAT | os.O_WRONLY))
            sync_directory(self.path.parent)
        # SQLite quietly opens a file on a read-only disk for reading, and never tries again.
        is_writable = os.access(self.path, os.W_OK)
        db = sqlite3.connect(self.path, check_same_thread=False, timeout=1)
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(db.close)
            db.executescript(_PRAGMAS)
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                version = f"PRAGMA user_version = {self._version};"
                db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN; {self._tables} {version} COMMIT;")
            unless_ready.pop_all()
        if self._db:
            self._db.close()
        self._db, self._is_writable = db, is_writable
        return db

    def scrub(self) -> None:
        """After a commit that deleted text. It reads the whole file. A failure leaves the commit standing."""
        try:
            # Cached pages would bring the old bytes back.
            self.connect().execute("PRAGMA shrink_memory")
            scrub(self.path)
        except (OSError, sqlite3.Error) as error:
            log.warning("traces of removed text may be left in %s: %s", self.path, error)


@contextlib.contextmanager
def storage_errors(store: str, content: str, **details: int) -> Iterator[None]:
    """Turns a failing disk, or damaged `content`, into a `storage` error."""
    try:
        yield
    except (OSError, sqlite3.Error, ValueError, TypeError, struct.error) as error:
        # Only SQLite's operational messages are sure to quote no stored text.
        is_plain = isinstance(error, OSError | sqlite3.DatabaseError) and "decode" not in str(error)
        reason = str(error) if is_plain else f"{content} is damaged"
        raise LlmuxdError(
            Code.STORAGE, f"{store} failed: {reason}", full="is full" in reason, **details
        ) from None

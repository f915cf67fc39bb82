"""A closed session's text is gone from the file, although SQLite has moved its rows between pages."""

import contextlib
import itertools
import random
import re
import sqlite3
import tempfile
from pathlib import Path

from llmuxd.daemon.storage.history import History, Message
from llmuxd.daemon.storage.transcripts import Record, Settings, TranscriptStore


def test_no_closed_session_leaves_a_trace_and_the_others_stay_whole():
    rng, ids = random.Random(0), itertools.count(1)
    # In memory, since each of its thousands of commits is synced.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        store, histories = TranscriptStore(path := Path(directory, "sessions.db")), {}
        store.open()
        for _ in range(3000):
            if len(histories) < 30:
                histories[next(ids)] = None
            id = rng.choice(list(histories))
            if rng.random() < 0.1:
                store.delete(id)
                del histories[id]
                assert set(map(int, re.findall(rb"SECRET(\d+)X", path.read_bytes()))) <= histories.keys()
                continue
            old, message = histories[id], Message("user", f"SECRET{id}X" + "." * rng.randrange(300))
            histories[id] = History(messages=(*(old.messages if old else ()), message))
            store.save(Record(id, 0, str(id), Settings(), 0), old, histories[id], None)
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            stored = db.execute("SELECT count(*) FROM messages").fetchone()[0]
        assert stored == sum(len(history.messages) for history in histories.values() if history)

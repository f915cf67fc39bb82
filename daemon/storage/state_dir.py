"""The state directory: its lock, and the two counters that must outlive a restart."""

import fcntl
import json
import os
import threading
from pathlib import Path

from llmuxd.daemon.common.errors import StartupError


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_state_dir(path: Path) -> None:
    """Creates the directory and holds it until the process ends. Raises OSError if it cannot be had."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(path, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"another llmuxd is using {path}; give this one its own --state-dir") from None


class StoredCounters:
    """Whole numbers in one small file, replaced atomically. Any thread may set them."""

    def __init__(self, directory: Path, writable: bool) -> None:
        self._path = directory / "counters.json"
        self._writable = writable
        self._lock = threading.Lock()
        self.were_lost = False
        try:
            stored = dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            stored, self.were_lost = {}, not isinstance(error, FileNotFoundError)
        self._values = {name: value for name, value in stored.items() if type(value) is int and value >= 0}

    def get(self, name: str) -> int | None:
        return self._values.get(name)

    def set(self, name: str, value: int) -> bool:
        """False if the value could not be made durable."""
        if not self._writable:
            return False
        draft = self._path.with_suffix(".new")
        with self._lock:
            self._values[name] = value
            try:
                with open(draft, "w", opener=open_private) as file:
                    json.dump(self._values, file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
                sync_directory(self._path.parent)
            except OSError:
                return False
        return True

"""Disk space that is set aside, because deleting a transcript needs room for SQLite's journal first."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from llmuxd.daemon.storage.state_dir import open_private

_PIECE_BYTES = 16_384


class SpareSpace:
    """These methods block. A disk that cannot be written leaves less set aside, and is no error."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size

    @property
    def is_needed(self) -> bool:
        try:
            return shutil.disk_usage(self._path.parent).free < self._size
        except OSError:
            return False

    def top_up(self, at_least: int = 0) -> None:
        """Beyond `at_least`, it leaves half of what is free to others."""
        with contextlib.suppress(OSError), open(self._path, "ab", 0, opener=open_private) as file:
            affordable = file.tell() + shutil.disk_usage(self._path.parent).free // 2
            while file.tell() + _PIECE_BYTES <= min(self._size, max(at_least, affordable)):
                # Zeros would take no space on UBIFS or JFFS2, which compress.
                file.write(os.urandom(_PIECE_BYTES))

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        held = 0
        with contextlib.suppress(OSError):
            held = self._path.stat().st_size
            os.truncate(self._path, 0)
        try:
            yield
        finally:
            self.top_up(held)

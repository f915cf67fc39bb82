"""A one-line JSON file that tells the board's other programs how the daemon is doing."""

import contextlib
import errno
import json
import logging
import os
from pathlib import Path

from llmuxd.protocol.status import Health

log = logging.getLogger(__name__)

_OPENING = b'{"level": '


class StatusFile:
    def __init__(self, path: Path | str) -> None:
        self._path = Path(path)
        self._draft = self._path.with_name(f".{self._path.name}.new")
        self._written: dict[str, object] | None = None
        self._warned = False

    def update(self, health: Health, level: int) -> None:
        content = {"level": level, **health}
        if content == self._written:
            return
        try:
            if self._written is None and self._is_foreign():
                raise FileExistsError(errno.EEXIST, "another file has that name")
            # Created afresh, since the socket's directory may be one where others can plant a link.
            self._draft.unlink(missing_ok=True)
            with self._draft.open("x") as draft:
                draft.write(json.dumps(content) + "\n")
                os.fchmod(draft.fileno(), 0o644)
            self._draft.replace(self._path)
        except OSError as error:
            if not self._warned:
                log.warning("cannot write the status file %s: %s", self._path, error.strerror)
            self._warned = True
        else:
            self._written, self._warned = content, False

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._written is not None:
                self._path.unlink()
        with contextlib.suppress(OSError):
            self._draft.unlink()
        self._written = None

    def _is_foreign(self) -> bool:
        """The socket may be in a directory of the user's. A power cut can leave our own file empty."""
        if not self._path.is_file():
            return self._path.exists()
        with self._path.open("rb") as file:
            return file.read(len(_OPENING)) not in (_OPENING, b"")

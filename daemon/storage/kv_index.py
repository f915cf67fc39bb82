"""Which model's KV each directory of the disk tier holds, so that a start can erase what none will read."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from llmuxd.daemon.storage.model_file import ModelFile
from llmuxd.daemon.storage.state_dir import open_private


def _identity(file: ModelFile) -> str:
    return f"{file.name} {file.size} {file.modified_ns}"


class KvIndex:
    """It is not synced: losing it costs only KV."""

    def __init__(self, path: Path, served: Collection[ModelFile]) -> None:
        self._path = path
        self._directories: dict[str, bytes] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            self._directories = {
                name: bytes.fromhex(stored[name]) for name in map(_identity, served) if name in stored
            }

    @property
    def models(self) -> set[bytes]:
        return set(self._directories.values())

    def add(self, file: ModelFile, model: bytes) -> None:
        if self._directories.get(_identity(file)) == model:
            return
        others = {
            name: each for name, each in self._directories.items() if name.rsplit(" ", 2)[0] != file.name
        }
        self._directories = others | {_identity(file): model}
        with contextlib.suppress(OSError), open(self._path, "w", opener=open_private) as stream:
            json.dump({name: each.hex() for name, each in self._directories.items()}, stream)

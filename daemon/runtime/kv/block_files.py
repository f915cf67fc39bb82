"""Blocks as files: `MODEL/KEY-START-END.OWNER`, holding a header and the engine's saved state.

These methods block, so the disk tier calls them on its storage threads.
"""

import contextlib
import errno
import os
import re
import shutil
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from llmuxd.daemon.runtime.kv.owners import SYSTEM, Owner, OwnerKind
from llmuxd.daemon.runtime.kv.spans import KEY_BYTES, Span
from llmuxd.daemon.storage.state_dir import open_private, sync_directory
from llmuxd.protocol.limits import MIB

_MAGIC = b"LMXKV001"
_HEADER = struct.Struct(f"<8s{KEY_BYTES}sII")  # magic, key, payload size, CRC-32 of the payload
HEADER_BYTES = _HEADER.size
_NAME = re.compile(r"([0-9a-f]{32})-(0|[1-9][0-9]{0,8})-([1-9][0-9]{0,8})\.(system|[1-9][0-9]{0,15})")
# Left free for transcripts, which cannot be recomputed.
_SPARE_BYTES = 8 * MIB


def block_path(span: Span, owner: Owner) -> str:
    suffix = {OwnerKind.SYSTEM: "system", OwnerKind.NAMED: str(owner.session)}.get(owner.kind, "temp")
    return f"{span.model.hex()}/{span.key.hex()}-{span.start}-{span.end}.{suffix}"


class BlockFiles:
    def __init__(self, root: Path) -> None:
        self._root = root

    def open(self, models: Collection[bytes]) -> Iterator[tuple[Span, Owner, int]]:
        """Yields the durable blocks of these models with their sizes, and deletes all others."""
        self.erase_all(but=models)
        for model in models:
            self.add_model(model)
            yield from self._durable_blocks(model)

    def erase_all(self, but: Collection[bytes]) -> None:
        for directory in self._root.glob("[0-9a-f]" * 32):
            if bytes.fromhex(directory.name) not in but:
                shutil.rmtree(directory, ignore_errors=True)

    def _durable_blocks(self, model: bytes) -> Iterator[tuple[Span, Owner, int]]:
        for entry in os.scandir(self._root / model.hex()):
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file():
                span = Span(bytes.fromhex(match[1]), int(match[2]), int(match[3]), model)
                owner = SYSTEM if match[4] == "system" else Owner(OwnerKind.NAMED, int(match[4]))
                yield span, owner, entry.stat().st_size
            else:
                self.delete(f"{model.hex()}/{entry.name}")

    def add_model(self, model: bytes) -> None:
        self._root.mkdir(mode=0o700, exist_ok=True)
        (self._root / model.hex()).mkdir(mode=0o700, exist_ok=True)
        sync_directory(self._root)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def write(self, name: str, key: bytes, payload: memoryview, durable: bool) -> None:
        if self.free_bytes() < len(payload) + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # No rename is needed: a torn file fails its checksum.
        with open(self._root / name, "wb", opener=open_private) as file:
            file.write(_HEADER.pack(_MAGIC, key, len(payload), zlib.crc32(payload)))
            file.write(payload)
            file.flush()
            # Also for temporary blocks: only clean pages can leave the page cache.
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if durable:
            sync_directory((self._root / name).parent)

    def read(self, name: str, key: bytes, slot: memoryview) -> int:
        """Fills `slot` and returns the payload's size. Raises OSError unless the block is as written."""
        with open(self._root / name, "rb", buffering=0) as file:
            header = bytearray(HEADER_BYTES)
            size = os.readv(file.fileno(), [header, slot]) - HEADER_BYTES
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if size <= 0 or header != _HEADER.pack(_MAGIC, key, size, zlib.crc32(slot[:size])):
            raise OSError(errno.EBADMSG, "the block is damaged")
        return size

    def rename(self, old: str, new: str) -> None:
        os.rename(self._root / old, self._root / new)

    def delete(self, name: str) -> None:
        # What cannot be deleted now is deleted by the next start.
        with contextlib.suppress(OSError):
            os.unlink(self._root / name)

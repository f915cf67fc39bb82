"""Zeroes the unused middle of a SQLite file's pages.

When SQLite moves rows between pages it leaves their old bytes there, and `secure_delete` never clears those.
"""

import os
import struct
from pathlib import Path

_FILE_HEADER = struct.Struct(">16xH2xB")  # the page size, and the bytes reserved at the end of each
_PAGE_HEADER = struct.Struct(">B2xHH")  # its kind, its number of cells, and where their content starts
# By kind of b-tree page. An overflow page begins with 0 in any file of under 2**24 pages.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_POINTER_MAP_ENTRY_BYTES = 5
_LOCK_OFFSET = 2**30  # SQLite skips the page that is there


def scrub(path: Path) -> None:
    """Blocks. For a file with `auto_vacuum`, between transactions. No byte that SQLite reads is changed."""
    with path.open("r+b") as file:
        size, reserved = _FILE_HEADER.unpack(file.read(_FILE_HEADER.size))
        maps_every = (size - reserved) // _POINTER_MAP_ENTRY_BYTES + 1
        offset = file.seek(size)  # the first page has only the schema
        while len(page := file.read(size)) == size:
            kind, cells, end = _PAGE_HEADER.unpack_from(page)
            if kind in _HEADER_BYTES and not _may_be_pointer_map(offset, size, maps_every):
                start = _HEADER_BYTES[kind] + 2 * cells
                if start < end <= size and page.count(0, start, end) < end - start:
                    os.pwrite(file.fileno(), bytes(end - start), offset + start)
            offset += size
        os.fsync(file.fileno())


def _may_be_pointer_map(offset: int, size: int, maps_every: int) -> bool:
    """Such a page can begin like a b-tree's. One that would fall on the skipped page comes after it."""
    return (offset // size - 1) % maps_every == 0 or offset == _LOCK_OFFSET + size

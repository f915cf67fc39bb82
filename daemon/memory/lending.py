"""Lets the kernel take idle memory if it needs it, and finds out afterwards whether it did.

A page under MADV_FREE stays as it is until the kernel wants it, and then reads as zeros. A write makes it
ours again. So while a page is lent, its first byte is a marker; writing its second takes it back, and only
then can the marker be trusted.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator

from llmuxd.daemon.memory.allocator import advise, resident_bytes

_PAGE = mmap.PAGESIZE
_MADV_FREE, _MADV_NOHUGEPAGE = 8, 15
_STRETCH_BYTES = 65_536
_MARKER = b"\1"


def kernel_can_borrow() -> bool:
    """Before Linux 4.12, MADV_FREE is missing, or frees at once where there is no swap."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [4, 12]


class LendableMemory:
    """The whole pages within some allocations. Nothing may use them between `lend` and `take_back`."""

    def __init__(self, buffers: list[range]) -> None:
        bounds = ((each.start + -each.start % _PAGE, each.stop - each.stop % _PAGE) for each in buffers)
        self._ranges = [range(start, stop) for start, stop in bounds if start < stop and kernel_can_borrow()]
        self._views = [
            memoryview((ctypes.c_char * len(each)).from_address(each.start)).cast("B")
            for each in self._ranges
        ]
        self._saved: list[tuple[bytes, bytes]] = []  # the first two bytes of each page
        self.size = sum(map(len, self._ranges))
        self.is_lent = False
        self.was_lent = False

    @property
    def resident_bytes(self) -> int:
        return sum(map(resident_bytes, self._ranges))

    @property
    def reclaimable_bytes(self) -> int:
        """What is lent, less what the kernel has taken."""
        return self.resident_bytes if self.is_lent else 0

    def lend(self) -> None:
        if self.is_lent:
            return
        self._saved = [(view[::_PAGE].tobytes(), view[1::_PAGE].tobytes()) for view in self._views]
        for view, pages in zip(self._views, self._ranges, strict=True):
            view[::_PAGE] = _MARKER * (len(pages) // _PAGE)
            advise(pages.start, len(pages), _MADV_FREE)
        self.is_lent = self.was_lent = True

    def take_back(self) -> list[range]:
        """Returns the addresses of the pages that the kernel has taken. The caller must fill them again."""
        lost: list[range] = []
        for view, pages, (firsts, seconds) in zip(self._views, self._ranges, self._saved, strict=False):
            view[1::_PAGE] = seconds
            gaps = re.finditer(b"\0+", view[::_PAGE].tobytes())
            lost += [pages[gap.start() * _PAGE : gap.end() * _PAGE] for gap in gaps]
            view[::_PAGE] = firsts
        self.is_lent, self._saved = False, []
        return lost

    def drop(self) -> None:
        """Frees it all now. It then reads as zeros."""
        for pages in self._ranges:
            advise(pages.start, len(pages), mmap.MADV_DONTNEED)
        self.is_lent, self._saved = False, []

    def drop_zeros(self) -> None:
        """Frees the stretches that hold only zeros, which changes nothing that can be read."""
        zeros = bytes(_STRETCH_BYTES)
        for pages in self._ranges:
            advise(pages.start, len(pages), _MADV_NOHUGEPAGE)
            for start in pages[: 1 - _STRETCH_BYTES : _STRETCH_BYTES]:
                if ctypes.string_at(start, _STRETCH_BYTES) == zeros:
                    advise(start, _STRETCH_BYTES, mmap.MADV_DONTNEED)

    @contextlib.contextmanager
    def kept_from_children(self) -> Iterator[None]:
        """A process that is forked meanwhile has none of it."""
        for pages in self._ranges:
            advise(pages.start, len(pages), mmap.MADV_DONTFORK)
        try:
            yield
        finally:
            for pages in self._ranges:
                advise(pages.start, len(pages), mmap.MADV_DOFORK)

    def sample(self) -> list[bytes]:
        """The last byte of each page."""
        return [view[_PAGE - 1 :: _PAGE].tobytes() for view in self._views]

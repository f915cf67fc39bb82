"""How the process takes memory from the system."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

from llmuxd.protocol.limits import MIB

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_HUGE_PAGE = 2 * MIB
_LARGE_BYTES = 16 * MIB  # more than a thread's stack
_libc = ctypes.CDLL(None)


def use_one_lean_heap() -> None:
    """glibc would give each thread a heap, and hold on to large freed blocks. musl does neither."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def return_free_pages() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


@contextlib.contextmanager
def on_huge_pages() -> Iterator[None]:
    """Moves the large buffers allocated inside to huge pages, where the kernel has them.

    Every token walks all the weights, which on 4 KiB pages is tens of thousands of TLB misses.
    """
    before = _anonymous_ranges()
    yield
    for start, end in _anonymous_ranges():
        # The kernel merges a new mapping with its neighbours, which may be meant to stay sparse.
        edges = [start, *(edge for old in before if start <= old[0] < end for edge in old), end]
        for low, high in zip(edges[::2], edges[1::2], strict=True):
            if high - low >= _LARGE_BYTES:
                _advise(low, high - low, _MADV_HUGEPAGE)
                # Page by page, since collapsing stops at the first that has not been touched yet.
                for page in range(low + -low % _HUGE_PAGE, high - _HUGE_PAGE + 1, _HUGE_PAGE):
                    _advise(page, _HUGE_PAGE, _MADV_COLLAPSE)


def _advise(address: int, size: int, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def _anonymous_ranges() -> list[tuple[int, int]]:
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (row[0].partition(b"-") for row in rows if len(row) == 5 and row[1] == b"rw-p")
    return [(int(start, 16), int(end, 16)) for start, _, end in spans]

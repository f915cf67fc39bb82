"""How the process takes memory from the system."""

import contextlib
import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from llmuxd.board.kernel_files import read_text
from llmuxd.protocol.limits import MIB

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_HUGE_PAGE = 2 * MIB
_LARGE_BYTES = 16 * MIB
# In smaps, a read-only part of one of the engine's libraries that the loader has not written to.
_ENGINE_CODE = re.compile(
    rb"^(\w+)-(\w+) r-.p .*/lib(?:llama|ggml|stdc\+\+)[^/\n]*\n(?:[A-Z].*\n)*?Anonymous: +0 kB", re.MULTILINE
)
_libc = ctypes.CDLL(None)


def use_one_lean_heap() -> None:
    """glibc would give each thread a heap, and hold on to large freed blocks. musl does neither."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def return_free_pages() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def unmap_engine_code() -> None:
    """It stays in the page cache, where the kernel spares it for as long as it is mapped."""
    with contextlib.suppress(OSError):
        for start, end in _ENGINE_CODE.findall(Path("/proc/self/smaps").read_bytes()):
            advise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)


def whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def has_huge_pages() -> bool:
    setting = read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    return bool(setting) and "[never]" not in setting


def move_to_huge_pages(buffers: Iterable[range]) -> None:
    """Every token walks all the weights, which on 4 KiB pages is tens of thousands of TLB misses."""
    for buffer in buffers:
        if len(buffer) >= _LARGE_BYTES:
            pages = range(buffer.start + -buffer.start % _HUGE_PAGE, buffer.stop - _HUGE_PAGE + 1, _HUGE_PAGE)
            advise(pages.start, len(pages) * _HUGE_PAGE, _MADV_HUGEPAGE)
            # Page by page, since collapsing stops at the first that has not been touched yet.
            for page in pages:
                advise(page, _HUGE_PAGE, _MADV_COLLAPSE)


def resident_bytes(pages: range) -> int:
    """How much of these whole pages is in memory. Nothing is, once they have been unmapped."""
    flags = ctypes.create_string_buffer(len(pages) // mmap.PAGESIZE)
    _libc.mincore(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), flags)
    return flags.raw.count(1) * mmap.PAGESIZE


def advise(address: int, size: int, advice: int) -> None:
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)

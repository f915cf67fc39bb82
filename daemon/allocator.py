"""Keeps glibc's heap close to what is in use. musl has neither function, and does this by itself."""

import ctypes

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_libc = ctypes.CDLL(None)


def use_one_lean_heap() -> None:
    """Otherwise each thread gets a heap, and large freed blocks are held on to."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def return_free_pages() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)

"""Decide when glibc gives freed memory back to the system. With another C library, nothing here has any effect.

Memory that was given back costs a page fault for every 4 KiB of the next tensor, which can be a quarter of a step.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises both thresholds to these by itself, until either is set.
_USUALLY_KEPT, _LARGEST_ON_HEAP = 64 << 20, 32 << 20
_LARGEST_SETTING = 2**31 - 1
_libc = ctypes.CDLL(None)
_spare = 0


class _Mallinfo(ctypes.Structure):
    _fields_ = (("_before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("_after", ctypes.c_size_t))


def trim() -> None:
    """Give back all that is free."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def trim_unless_spare() -> None:
    """The same, unless `keeping` allows that much."""
    if not _spare or _free_bytes() > _spare:
        trim()


@contextmanager
def keeping(spare: int) -> Iterator[None]:
    """Let up to so many freed bytes stay resident, for the next tensors. It needs glibc 2.33."""
    global _spare
    if spare <= _USUALLY_KEPT or not hasattr(_libc, "mallinfo2"):
        yield
        return
    _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
    _libc.mallopt(_M_TRIM_THRESHOLD, min(spare, _LARGEST_SETTING))
    _spare = spare
    try:
        yield
    finally:
        _spare = 0
        _libc.mallopt(_M_TRIM_THRESHOLD, _USUALLY_KEPT)
        trim()


def _free_bytes() -> int:
    _libc.mallinfo2.restype = _Mallinfo
    return int(_libc.mallinfo2().free)

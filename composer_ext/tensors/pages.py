"""Tensors that live in files, and the means to keep their pages out of resident memory."""

import ctypes
import mmap
import os
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

_POPULATE_WRITE = 23  # Linux 5.14 has it; Python has no name for it.
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_scratch_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def scratch_tensors(counts: list[int], dtype: torch.dtype, folder: Path) -> list[Tensor]:
    """Return flat tensors of these lengths, none of them 0, in one new file.

    The file has no name, so the kernel frees it when the process ends, however it ends.
    """
    sizes = [_round_up_to_page(count * dtype.itemsize) for count in counts]
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, sum(sizes))  # A full disk is then an error now, and no SIGBUS later.
        mapping = mmap.mmap(file.fileno(), sum(sizes))
    _scratch_files.add(mapping)
    tensors = []
    offset = 0
    for count, size in zip(counts, sizes, strict=True):
        tensors.append(torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset))
        offset += size
    return tensors


def prepare_to_write(tensor: Tensor) -> None:
    """Map a scratch tensor's pages in one call, which is four times as fast as a fault for each."""
    _advise(tensor, _POPULATE_WRITE)


def drop(tensor: Tensor) -> None:
    """Take a contiguous tensor's pages out of resident memory.

    A scratch tensor keeps its values, and so does an unchanged one that is mapped from a file. Any other loses them.
    """
    _advise(tensor, mmap.MADV_DONTNEED)


def drop_scratch() -> None:
    """Drop the pages of all scratch tensors. For code that reads tensors without knowing where they live."""
    for mapping in list(_scratch_files):  # Another thread may be adding one.
        mapping.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Have glibc return the freed memory that it holds. Other C libraries have no such call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _round_down_to_page(size: int) -> int:
    return size - size % mmap.PAGESIZE


def _round_up_to_page(size: int) -> int:
    return _round_down_to_page(size + mmap.PAGESIZE - 1)


def _advise(tensor: Tensor, advice: int) -> None:
    # Only the pages that lie wholly within the tensor: the others may hold its neighbours' data.
    start = _round_up_to_page(tensor.data_ptr())
    stop = _round_down_to_page(tensor.data_ptr() + tensor.nbytes)
    if tensor.is_cpu and tensor.is_contiguous() and stop > start:
        _libc.madvise(start, stop - start, advice)

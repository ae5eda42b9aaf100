"""Tensors that live in files, and the means to keep their pages out of resident memory."""

import ctypes
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux 5.14 has them; Python has no names for them.
_FAULT_AROUND = 1 << 21  # Reading one page of a file can map this many bytes about it.
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_scratch_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
# The addresses of the file that a storage lies in, if its pages can be dropped at no loss.
_releasable: weakref.WeakKeyDictionary[torch.UntypedStorage, range] = weakref.WeakKeyDictionary()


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
    addresses = range(tensors[0].data_ptr(), tensors[0].data_ptr() + offset)
    _releasable.update({tensor.untyped_storage(): addresses for tensor in tensors})
    return tensors


def note_read_only(tensors: Iterable[Tensor]) -> None:
    """Promise that nothing will write to the files that these are mapped from, so that `release` may drop them."""
    mappings = _unchanged_file_mappings()
    for tensor in tensors:
        for addresses in mappings:
            if tensor.is_cpu and tensor.data_ptr() in addresses:
                _releasable[tensor.untyped_storage()] = addresses


def _unchanged_file_mappings() -> list[range]:
    """A page that was written to in a private mapping counts as anonymous."""
    entry = r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*?^Anonymous: +(\d+)"
    found = re.findall(entry, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE | re.DOTALL)
    return [
        range(int(start, 16), int(stop, 16)) for start, stop, inode, changed in found if int(inode) and not int(changed)
    ]


def release(*tensors: Tensor) -> None:
    """Take scratch tensors and read-only ones out of resident memory. Any other is left alone."""
    for tensor in tensors:
        if addresses := _mapping_of(tensor):
            storage = tensor.untyped_storage()
            first, size = (
                (tensor.data_ptr(), tensor.nbytes) if tensor.is_contiguous() else (storage.data_ptr(), storage.nbytes())
            )
            start = max(addresses.start, _round_down_to_page(first - _FAULT_AROUND))
            stop = min(addresses.stop, _round_up_to_page(first + size))
            _libc.madvise(start, stop - start, mmap.MADV_DONTNEED)


def in_parts(tensor: Tensor, rows: int) -> Iterator[Tensor]:
    """Yield so many rows at a time, and `release` each part after its turn."""
    for part in tensor.split(rows):
        yield part
        release(part)


def _mapping_of(tensor: Tensor) -> range | None:
    addresses = _releasable.get(tensor.untyped_storage()) if tensor.is_cpu else None
    return addresses if addresses and tensor.data_ptr() in addresses else None


def read_ahead(tensor: Tensor) -> None:
    """Have the kernel start to read a tensor in a file from the disk. It does not become resident."""
    if _mapping_of(tensor):
        _advise(tensor, mmap.MADV_WILLNEED)


def prepare_to_read(tensor: Tensor) -> None:
    """Map the pages of a tensor in a file in one call, and not by a fault for each."""
    if _mapping_of(tensor):
        _advise(tensor, _POPULATE_READ)


def prepare_to_write(tensor: Tensor) -> None:
    """Map a scratch tensor's pages in one call, which is four times as fast as a fault for each."""
    if _mapping_of(tensor):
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

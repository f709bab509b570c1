"""Copy many small ranges of mapped files in a few system calls.

A `pread` per row costs more than the row, and indexing a mapping from NumPy is SIGBUS if the
file shrinks. So the kernel does the copy: `pwritev` from a mapping that has lost its pages
returns an error instead, which is raised here as `OSError`.
"""

import ctypes
import mmap
import os
import weakref
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers
from indexer.storage.pool import Descriptor

_RANGES_PER_CALL = 1024  # IOV_MAX
_SCRATCH_BYTES = 1 << 20
# Page tables cost 0.2% of what is mapped, and the kernel allows about 65,000 mappings.
_MOST_MAPPED_BYTES = 64 << 30
_MOST_MAPPINGS = 16_384
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's own `mmap` would keep a descriptor open for each file.
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.pwritev.restype = ctypes.c_ssize_t
_libc.pwritev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]


class Mapping:
    """A read-only mapping of a whole file, which lasts as long as this object."""

    count = 0
    total_bytes = 0

    def __init__(self, fd: int, size: int) -> None:
        is_full = Mapping.count >= _MOST_MAPPINGS or Mapping.total_bytes + size > _MOST_MAPPED_BYTES
        if is_full or not hasattr(os, "memfd_create"):
            raise OSError("this process maps no more")
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if self.address == _MAP_FAILED:
            raise OSError("the file cannot be mapped")
        _libc.madvise(self.address, size, mmap.MADV_RANDOM)
        Mapping.count += 1
        Mapping.total_bytes += size
        weakref.finalize(self, _unmap, self.address, size)


def _unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)
    Mapping.count -= 1
    Mapping.total_bytes -= size


# Scratch files are reused, because allocating their pages costs as much as the copy.
_scratch_files: list[Descriptor] = []
os.register_at_fork(after_in_child=_scratch_files.clear)


def gather_rows(addresses: Integers, sizes: list[int]) -> list[NDArray[np.uint8]]:
    """For each column of `addresses`, a matrix with a row of that column's size from each."""
    scratch, step = _take_scratch(), max(1, _SCRATCH_BYTES // sum(sizes))
    matrices = [np.empty((len(addresses), size), np.uint8) for size in sizes]
    for start in range(0, len(addresses), step):
        rows = addresses[start : start + step]
        ranges = np.empty((len(sizes), len(rows), 2), np.int64)
        ranges[..., 0], ranges.T[1] = rows.T, sizes
        _copy_into(scratch.fd, ranges, len(rows) * sum(sizes))
        _read_back(scratch.fd, [matrix[start : start + step].data for matrix in matrices])
    _scratch_files.append(scratch)
    return matrices


def gather_pieces(addresses: Integers, sizes: Integers) -> list[bytes]:
    scratch, ranges = _take_scratch(), np.column_stack([addresses, sizes])
    pieces = []
    for start in range(0, len(ranges), _RANGES_PER_CALL):
        some = ranges[start : start + _RANGES_PER_CALL]
        ends = some[:, 1].cumsum().tolist()
        _copy_into(scratch.fd, some, ends[-1])
        (whole,) = scratch.read_many([0], ends[-1:])
        pieces += [whole[a:b] for a, b in pairwise([0, *ends])]
    _scratch_files.append(scratch)
    return pieces


def _take_scratch() -> Descriptor:
    try:
        return _scratch_files.pop()
    except IndexError:
        return Descriptor(os.memfd_create("tdfs-gather"))


def _copy_into(fd: int, ranges: Integers, total: int) -> None:
    """`ranges` are pairs of address and size, one after another in memory."""
    table, count, copied = ranges.ctypes.data, ranges.size // 2, 0
    for start in range(0, count, _RANGES_PER_CALL):
        some = min(_RANGES_PER_CALL, count - start)
        copied += max(0, _libc.pwritev(fd, table + 16 * start, some, copied))
    if copied != total:
        raise OSError("a mapped file has lost pages")


def _read_back(fd: int, targets: list[memoryview]) -> None:
    done = 0
    for start in range(0, len(targets), _RANGES_PER_CALL):
        done += os.preadv(fd, targets[start : start + _RANGES_PER_CALL], done)
    if done != sum(target.nbytes for target in targets):
        raise OSError("the scratch file read short")

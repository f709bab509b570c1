"""Copy many small ranges of mapped files in a few system calls.

A `pread` per row costs more than the row, and indexing a mapping from NumPy is SIGBUS if the
file shrinks. So the kernel does the copy: `pwritev` from a mapping that has lost its pages
returns an error instead.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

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

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        Mapping.count += 1
        Mapping.total_bytes += size
        weakref.finalize(self, _unmap, address, size)


def _unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)
    Mapping.count -= 1
    Mapping.total_bytes -= size


def map_file(fd: int, size: int) -> Mapping | None:
    """None if the system cannot map the file, or this process has mapped enough."""
    if Mapping.count >= _MOST_MAPPINGS or Mapping.total_bytes + size > _MOST_MAPPED_BYTES:
        return None
    if not hasattr(os, "memfd_create"):
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
    if address == _MAP_FAILED:
        return None
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    return Mapping(address, size)


# Scratch files are reused, because allocating their pages costs as much as the copy.
_scratch_files: list[Descriptor] = []
os.register_at_fork(after_in_child=_scratch_files.clear)


def gather(addresses: NDArray[np.int64], sizes: list[int]) -> list[NDArray[np.uint8]] | None:
    """For each column of `addresses`, a matrix with a row of that column's size from each.

    None if any could not be read.
    """
    try:
        scratch = _scratch_files.pop()
    except IndexError:
        try:
            scratch = Descriptor(os.memfd_create("tdfs-gather"))
        except OSError:
            return None
    matrices = [np.empty((len(addresses), size), np.uint8) for size in sizes]
    step = max(1, _SCRATCH_BYTES // sum(sizes))
    for start in range(0, len(addresses), step):
        copied = _copy_into(scratch.fd, addresses[start : start + step], sizes)
        targets = [matrix[start : start + step].data for matrix in matrices]
        if not copied or _read_back(scratch.fd, targets) != copied:
            return None
    _scratch_files.append(scratch)
    return matrices


def _copy_into(fd: int, addresses: NDArray[np.int64], sizes: list[int]) -> int:
    """Column after column. Returns the number of bytes, or 0 if some are missing."""
    ranges = np.empty((len(sizes), len(addresses), 2), np.int64)
    ranges[..., 0], ranges.T[1] = addresses.T, sizes
    table, copied = ranges.ctypes.data, 0
    for start in range(0, addresses.size, _RANGES_PER_CALL):
        count = min(_RANGES_PER_CALL, addresses.size - start)
        # A call that falls short leaves the total short, so nothing after it is believed.
        copied += max(0, _libc.pwritev(fd, table + 16 * start, count, copied))
    return copied if copied == len(addresses) * sum(sizes) else 0


def _read_back(fd: int, targets: list[memoryview]) -> int:
    done = 0
    for start in range(0, len(targets), _RANGES_PER_CALL):
        done += os.preadv(fd, targets[start : start + _RANGES_PER_CALL], done)
    return done

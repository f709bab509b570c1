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


def gather(addresses: NDArray[np.int64], size: int) -> NDArray[np.uint8] | None:
    """One row of `size` bytes from each address; None if any could not be read."""
    try:
        scratch = _scratch_files.pop()
    except IndexError:
        try:
            scratch = Descriptor(os.memfd_create("tdfs-gather"))
        except OSError:
            return None
    ranges = np.empty((len(addresses), 2), np.int64)
    ranges[:, 0], ranges[:, 1] = addresses, size
    rows = np.empty((len(addresses), size), np.uint8)
    first_range = ranges.ctypes.data
    for start in range(0, len(rows), _RANGES_PER_CALL):
        chunk = rows[start : start + _RANGES_PER_CALL]
        copied = _libc.pwritev(scratch.fd, first_range + 16 * start, len(chunk), 0)
        if copied != chunk.size or os.preadv(scratch.fd, [chunk.data], 0) != copied:
            return None
    _scratch_files.append(scratch)
    return rows

"""Copy many small ranges of mapped files in a few system calls.

A `pread` per row costs more than the row, and indexing a mapping from NumPy is SIGBUS if the
file shrinks. So the kernel does the copy, with `process_vm_writev` from this process to itself.
That returns an error if the mapping has lost its pages, or if a sandbox forbids the call, and
either is raised here as `OSError`.
"""

import ctypes
import mmap
import os
import weakref
from array import array
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers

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
_copy_in_process = getattr(_libc, "process_vm_writev", None)  # Linux alone has it
if _copy_in_process:
    _copy_in_process.restype = ctypes.c_ssize_t
    _copy_in_process.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p, ctypes.c_ulong] * 2,
        ctypes.c_ulong,
    ]


class Mapping:
    """A read-only mapping of a whole file, which lasts as long as this object."""

    count = 0
    total_bytes = 0

    def __init__(self, fd: int, size: int) -> None:
        is_full = Mapping.count >= _MOST_MAPPINGS or Mapping.total_bytes + size > _MOST_MAPPED_BYTES
        if is_full or not _copy_in_process:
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


def gather_rows(addresses: Integers, sizes: list[int]) -> list[NDArray[np.uint8]]:
    """For each column of `addresses`, a matrix with a row of that column's size from each."""
    matrices = [np.empty((len(addresses), size), np.uint8) for size in sizes]
    for start in range(0, len(addresses), _RANGES_PER_CALL):
        rows = slice(start, start + _RANGES_PER_CALL)
        ranges = np.empty((len(sizes), len(addresses[rows]), 2), np.int64)
        ranges[..., 0], ranges.T[1] = addresses[rows].T, sizes
        step = _RANGES_PER_CALL // ranges.shape[1]
        for first in range(0, len(sizes), step):
            _copy(ranges[first : first + step], [m[rows] for m in matrices[first : first + step]])
    return matrices


def gather_pieces(addresses: Integers, sizes: Integers) -> list[bytes]:
    ranges, pieces = np.column_stack([addresses, sizes]), []
    for start in range(0, len(ranges), _RANGES_PER_CALL):
        some = ranges[start : start + _RANGES_PER_CALL]
        ends = some[:, 1].cumsum().tolist()
        joined = np.empty(ends[-1], np.uint8)
        _copy(some, [joined] if joined.size else [])
        whole = joined.tobytes()
        pieces += [whole[a:b] for a, b in pairwise([0, *ends])]
    return pieces


def _copy(ranges: Integers, targets: list[NDArray[np.uint8]]) -> None:
    """Fills the targets, one after another, from pairs of address and size."""
    assert _copy_in_process
    places = array(
        "q", [number for target in targets for number in (_address(target), target.size)]
    )
    copied = _copy_in_process(
        os.getpid(), _address(ranges), ranges.size // 2, places.buffer_info()[0], len(targets), 0
    )
    if copied != sum(places[1::2]):
        raise OSError("the kernel did not copy all of a mapping's ranges")


def _address(values: NDArray[np.generic]) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(values.data))  # quicker than `.ctypes`

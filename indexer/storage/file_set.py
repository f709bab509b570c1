"""Reading from many local files at once, with no Python call for each.

A `pread` for each small row costs more than the row, and indexing a memory-mapped file from NumPy
is SIGBUS if the file shrinks. So the kernel copies such rows, with `process_vm_writev` from this
process to itself, which returns an error instead. It also fails where a sandbox forbids the call.

Whenever anything is amiss a `FileSet` answers None, and each `LocalFile` is left to explain it.
"""

import ctypes
import mmap
import os
import weakref
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers
from indexer.storage.local import (
    Descriptor,
    LocalFile,
    PooledFile,
    State,
    borrow,
    capacity,
    most_borrowed,
    state_of,
    statuses,
)

_T = TypeVar("_T")
_fd = attrgetter("fd")

_RANGES_PER_CALL = 1024  # IOV_MAX
_RANGE_BYTES = 16  # an address and a size
# Page tables cost 0.2% of what is mapped, and the kernel allows about 65,000 mappings.
_MOST_MAPPED_BYTES = 64 << 30
_MOST_MAPPINGS = 16_384

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_copy_in_process = getattr(_libc, "process_vm_writev", None)  # Linux alone has it
if _copy_in_process:
    _copy_in_process.restype = ctypes.c_ssize_t
    _copy_in_process.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p, ctypes.c_ulong] * 2,
        ctypes.c_ulong,
    ]


class FileSet:
    """Files by number. Each is checked after it is read, as a `LocalFile` is."""

    def __init__(self, count: int) -> None:
        self._handles: dict[int, PooledFile] = {}
        self._states: dict[int, State] = {}
        self._is_admitted = np.zeros(count, bool)
        self._addresses = np.zeros(count, np.int64)
        self._mappings: list[_Mapping] = []  # never dropped: a thread may be reading one

    def add(self, number: int, file: LocalFile) -> None:
        if self._states.get(number) != file.state:
            self._addresses[number] = 0
        self._handles[number], self._states[number] = file.handle, file.state
        self._is_admitted[number] = True

    def remove(self, number: int) -> None:
        self._is_admitted[number] = False

    def has_all(self, numbers: Integers) -> bool:
        return int(np.count_nonzero(self._is_admitted.take(numbers))) == len(numbers)

    def read(self, numbers: Integers, offsets: Integers, sizes: Integers) -> list[bytes] | None:
        """Row by row, where each row of ranges lies in the file with its number."""
        owners = numbers.repeat(sizes.shape[1]).tolist()
        starts, lengths = offsets.ravel().tolist(), sizes.ravel().tolist()
        most = most_borrowed()
        step = len(owners) if len(set(owners)) <= most else most * sizes.shape[1]
        pieces: list[bytes] = []
        with suppress(OSError):
            for first in range(0, len(owners), step):
                some = slice(first, first + step)
                pieces += self._read_some(owners[some], starts[some], lengths[some])
        return pieces if list(map(len, pieces)) == lengths else None

    @property
    def is_crowded(self) -> bool:
        """Whether the files cannot all stay open. A mapping needs no descriptor."""
        return len(self._handles) > capacity()

    def gather_pieces(
        self, numbers: Integers, offsets: Integers, sizes: Integers
    ) -> list[bytes] | None:
        """`read`, through mappings."""
        return self._mapped(numbers, lambda bases: _copy_pieces(offsets + bases[:, None], sizes))

    def gather_rows(
        self, numbers: Integers, offsets: Integers, sizes: tuple[int, ...]
    ) -> list[NDArray[np.uint8]] | None:
        """A matrix for each row of `offsets`, whose ranges have that row's size."""
        return self._mapped(numbers, lambda bases: _copy_rows(bases, offsets, sizes))

    def _read_some(self, owners: list[int], offsets: list[int], sizes: list[int]) -> list[bytes]:
        distinct = list(set(owners))
        descriptors = borrow(map(self._handles.__getitem__, distinct))
        fds = dict(zip(distinct, map(_fd, descriptors), strict=True))
        pieces = list(map(os.pread, map(fds.__getitem__, owners), sizes, offsets))
        self._check(distinct, map(os.fstat, fds.values()))
        return pieces

    def _mapped(self, numbers: Integers, copy: Callable[[Integers], _T]) -> _T | None:
        """`copy` is given the address of each number's file."""
        distinct, bases = self._distinct(numbers), self._addresses.take(numbers)
        try:
            if np.count_nonzero(bases) < len(bases):
                bases = np.array(list(map(self._mapped_at, numbers.tolist())))
            found = copy(bases)
            self._check(distinct, statuses(map(self._handles.__getitem__, distinct)))
        except OSError:
            return None
        return found

    def _distinct(self, numbers: Integers) -> list[int]:
        if len(self._addresses) > len(numbers):  # counting would cost more than the batch
            return list(set(numbers.tolist()))
        return list(np.bincount(numbers).nonzero()[0].tolist())

    def _mapped_at(self, number: int) -> int:
        if address := int(self._addresses[number]):
            return address
        (descriptor,) = borrow([self._handles[number]])
        status = os.fstat(descriptor.fd)
        self._check([number], [status])
        self._mappings.append(mapping := _Mapping(descriptor, status.st_size))
        self._addresses[number] = mapping.address
        return mapping.address

    def _check(self, numbers: list[int], found: Iterable[os.stat_result]) -> None:
        if list(map(state_of, found)) != list(map(self._states.__getitem__, numbers)):
            raise OSError("a file has changed")


class _Mapping:
    """A read-only mapping of a whole file, which lasts as long as this object."""

    count = 0
    total_bytes = 0

    def __init__(self, descriptor: Descriptor, size: int) -> None:
        is_full = (
            _Mapping.count >= _MOST_MAPPINGS or _Mapping.total_bytes + size > _MOST_MAPPED_BYTES
        )
        if is_full or not _copy_in_process:
            raise OSError("this process maps no more")
        self._memory = descriptor.mapped(size)
        self.address = ctypes.addressof(self._memory)
        _libc.madvise(self.address, size, mmap.MADV_RANDOM)
        _tally(1, size)
        weakref.finalize(self, _tally, -1, -size)


def _tally(count: int, size: int) -> None:
    _Mapping.count += count
    _Mapping.total_bytes += size


def _copy_rows(
    bases: Integers, offsets: Integers, sizes: tuple[int, ...]
) -> list[NDArray[np.uint8]]:
    count = len(bases)
    ranges = np.empty((len(sizes), count, 2), np.int64)
    ranges[..., 0], ranges.T[1] = offsets + bases, sizes
    matrices = [np.empty((count, size), np.uint8) for size in sizes]
    starts, first_range = list(map(_address, matrices)), _address(ranges)
    for first, length, parts in _calls(sizes, count):
        places = [n for matrix, skip, size in parts for n in (starts[matrix] + skip, size)]
        _copy(first_range + first * _RANGE_BYTES, length, places)
    return matrices


@lru_cache(256)
def _calls(sizes: tuple[int, ...], count: int) -> list[tuple[int, int, list[tuple[int, int, int]]]]:
    """How matrices of `count` rows are filled, one after another, in the fewest system calls.

    A call has its first range, how many it copies, and the matrix, offset and size of each part.
    """
    calls, total = [], len(sizes) * count
    for first in range(0, total, _RANGES_PER_CALL):
        stop, parts = min(first + _RANGES_PER_CALL, total), []
        for matrix in range(first // count, (stop - 1) // count + 1):
            low, high = max(first - matrix * count, 0), min(stop - matrix * count, count)
            parts.append((matrix, low * sizes[matrix], (high - low) * sizes[matrix]))
        calls.append((first, stop - first, parts))
    return calls


def _copy_pieces(addresses: Integers, sizes: Integers) -> list[bytes]:
    ranges, pieces = np.column_stack([addresses.ravel(), sizes.ravel()]), []
    for start in range(0, len(ranges), _RANGES_PER_CALL):
        some = ranges[start : start + _RANGES_PER_CALL]
        ends = some[:, 1].cumsum().tolist()
        joined = np.empty(ends[-1], np.uint8)
        _copy(_address(some), len(some), [_address(joined), joined.size] if joined.size else [])
        whole = joined.tobytes()
        pieces += [whole[a:b] for a, b in pairwise([0, *ends])]
    return pieces


def _copy(ranges: int, count: int, places: list[int]) -> None:
    """From `count` ranges at the address `ranges` into `places`. Both are addresses and sizes."""
    assert _copy_in_process
    targets = array("q", places)
    pairs = targets.buffer_info()[0], len(places) // 2
    if _copy_in_process(os.getpid(), ranges, count, *pairs, 0) != sum(places[1::2]):
        raise OSError("the kernel did not copy all of a mapping's ranges")


def _address(values: NDArray[Any]) -> int:
    buffer: Any = values
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # quicker than `.ctypes`

"""Reading from many local files at once, with no Python call for each.

Whenever anything is amiss the answer is None, and each `LocalFile` is left to explain it.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers
from indexer.storage.gather import Mapping, gather_pieces, gather_rows
from indexer.storage.local import LocalFile, State, state_of
from indexer.storage.pool import PooledFile, borrow, capacity, most_borrowed, statuses

_T = TypeVar("_T")
_fd = attrgetter("fd")


class FileSet:
    """Files by number. Each is checked after it is read, as a `LocalFile` is."""

    def __init__(self, count: int) -> None:
        self._handles: dict[int, PooledFile] = {}
        self._states: dict[int, State] = {}
        self._is_admitted = np.zeros(count, bool)
        self._addresses = np.zeros(count, np.int64)
        self._mappings: list[Mapping] = []  # never dropped, since a thread may be reading one

    def admit(self, number: int, file: LocalFile) -> None:
        if self._states.get(number) != file.state:
            self._addresses[number] = 0
        self._handles[number], self._states[number] = file.handle, file.state
        self._is_admitted[number] = True

    def has_all(self, numbers: Integers) -> bool:
        return bool(self._is_admitted[numbers].all())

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
        return self._mapped(numbers, offsets, lambda at: gather_pieces(at.ravel(), sizes.ravel()))

    def gather_rows(
        self, numbers: Integers, offsets: Integers, sizes: list[int]
    ) -> list[NDArray[np.uint8]] | None:
        """A matrix for each column of `offsets`, whose ranges have that column's size."""
        return self._mapped(numbers, offsets, lambda at: gather_rows(at, sizes))

    def _read_some(self, owners: list[int], offsets: list[int], sizes: list[int]) -> list[bytes]:
        distinct = list(set(owners))
        descriptors = borrow(map(self._handles.__getitem__, distinct))
        fds = dict(zip(distinct, map(_fd, descriptors), strict=True))
        pieces = list(map(os.pread, map(fds.__getitem__, owners), sizes, offsets))
        self._check(distinct, map(os.fstat, fds.values()))
        return pieces

    def _mapped(
        self, numbers: Integers, offsets: Integers, copy: Callable[[Integers], _T]
    ) -> _T | None:
        distinct, addresses = list(set(numbers.tolist())), self._addresses[numbers]
        try:
            if not addresses.all():
                addresses = np.array(list(map(self._address, numbers.tolist())))
            found = copy(offsets + addresses[:, None])
            self._check(distinct, statuses(map(self._handles.__getitem__, distinct)))
        except OSError:
            return None
        return found

    def _address(self, number: int) -> int:
        if address := int(self._addresses[number]):
            return address
        (descriptor,) = borrow([self._handles[number]])
        status = os.fstat(descriptor.fd)
        self._check([number], [status])
        self._mappings.append(mapping := Mapping(descriptor.fd, status.st_size))
        self._addresses[number] = mapping.address
        return mapping.address

    def _check(self, numbers: list[int], found: Iterable[os.stat_result]) -> None:
        if list(map(state_of, found)) != list(map(self._states.__getitem__, numbers)):
            raise OSError("a file has changed")

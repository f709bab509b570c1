"""A process-wide bound on open file descriptors."""

import os
import resource
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat

_MOST_DESCRIPTORS = 4096
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # or a FIFO in place of the file would hang the reader


class Descriptor:
    """Closes with its last reference, so eviction never pulls it from under a reading thread."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.fd)  # `os` may be gone at interpreter exit

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Raises `EOFError` if the file ends before a range does."""
        pieces = list(map(os.pread, repeat(self.fd), sizes, offsets))
        if sum(map(len, pieces)) != sum(sizes):
            pieces = list(map(self._finish, pieces, offsets, sizes))
        return pieces

    def _finish(self, piece: bytes, offset: int, size: int) -> bytes:
        # One call returns at most 2 GiB.
        while len(piece) < size:
            more = os.pread(self.fd, size - len(piece), offset + len(piece))
            if not more:
                raise EOFError
            piece += more
        return piece


class PooledFile:
    """A path whose descriptor is opened on demand and closed when newer ones need the room."""

    __slots__ = ("__weakref__", "_descriptor", "path")

    def __init__(self, path: str) -> None:
        self.path = os.fsencode(path)
        self._descriptor: Descriptor | None = None

    def descriptor(self) -> Descriptor:
        return self._descriptor or self.reopen()

    def reopen(self) -> Descriptor:
        _make_room()
        descriptor = Descriptor(os.open(self.path, _FLAGS))
        self._descriptor = descriptor
        _open_files.append(weakref.ref(self))
        return descriptor

    def close(self) -> None:
        self._descriptor = None


_open_files: deque[weakref.ref[PooledFile]] = deque()


def borrow(files: Iterable[PooledFile]) -> list[Descriptor]:
    """Evicts nothing, since a shuffle would miss no less. Hold `most_borrowed` at a time."""
    return [file._descriptor or Descriptor(os.open(file.path, _FLAGS)) for file in files]


def statuses(files: Iterable[PooledFile]) -> list[os.stat_result]:
    return [os.stat(held.fd if (held := file._descriptor) else file.path) for file in files]


def most_borrowed() -> int:
    return capacity() // 4 + 1


def capacity() -> int:
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if soft_limit < 0 else max(1, min(soft_limit // 3, _MOST_DESCRIPTORS))


def _make_room() -> None:
    room = capacity()
    while len(_open_files) >= room:
        with suppress(IndexError):  # another thread took the last one
            if oldest := _open_files.popleft()():
                oldest.close()

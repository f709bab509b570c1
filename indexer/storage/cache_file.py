"""The file of a cache entry, which can be checked in part because it may be read in part.

It holds the data, then a checksum for each page of the data, then a footer that ties it to its key.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from xxhash import xxh3_64_digest

from indexer.names import to_bytes
from indexer.storage.local import Descriptor, PooledFile

_CHECKSUM_BYTES = 8
_PAGE = 16 << 10
_FOOTER = struct.Struct("<Q8s")

_Buffer = TypeVar("_Buffer", bytes, memoryview)


class DamagedEntryError(OSError):
    """A cache entry is not what was written. Like any `OSError` of the cache, it is a miss."""


def stored_size(size: int) -> int:
    return size + _CHECKSUM_BYTES * -(-size // _PAGE) + _FOOTER.size


def with_checksums(chunks: Iterable[bytes], key: Callable[[], str]) -> Iterator[bytes]:
    """The file's contents. `key` is asked once the chunks have ended."""
    size, rest, checksums = 0, b"", bytearray()
    for chunk in chunks:
        yield chunk
        size += len(chunk)
        pending = memoryview(rest + chunk)
        whole = len(pending) - len(pending) % _PAGE
        for start in range(0, whole, _PAGE):
            checksums += xxh3_64_digest(pending[start : start + _PAGE])
        rest = bytes(pending[whole:])
    yield bytes(checksums) + (xxh3_64_digest(rest) if rest else b"") + _footer(key(), size)


def checked_data(stored: _Buffer, key: str) -> _Buffer | None:
    """The data in all of a file's contents, unless anything is wrong with them."""
    size = int.from_bytes(stored[-_FOOTER.size :][:8], "little")
    if len(stored) != stored_size(size):
        return None
    data = memoryview(stored)[:size]
    checksums = (xxh3_64_digest(data[start : start + _PAGE]) for start in range(0, size, _PAGE))
    return stored[:size] if stored[size:] == b"".join(checksums) + _footer(key, size) else None


def _footer(key: str, size: int) -> bytes:
    return _FOOTER.pack(size, xxh3_64_digest(to_bytes(f"{key} {size}")))


class CheckedFile:
    """A page is checked when it is first read, and again once anything has touched the file."""

    def __init__(self, path: str, key: str) -> None:
        self.path, self._key, self._file = path, key, PooledFile(path)
        fd = self._file.descriptor().fd
        status = os.fstat(fd)
        footer = os.pread(fd, _FOOTER.size, max(0, status.st_size - _FOOTER.size))
        self.size = int.from_bytes(footer[:8], "little")
        if status.st_size != stored_size(self.size) or footer != _footer(key, self.size):
            raise self._discard()
        self._start_over(status)
        self._held: Descriptor | None = None

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        descriptor = self._held or self._file.descriptor()
        try:
            while True:
                state, unchecked = self._pages
                self._check(descriptor, unchecked, offsets, sizes)
                pieces = descriptor.read_many(offsets, sizes)
                status = os.fstat(descriptor.fd)
                if not (status.st_nlink or self._held):  # an evicted entry's space is wanted
                    raise FileNotFoundError
                if (status.st_ino, status.st_ctime_ns) == state:
                    return pieces
                self._start_over(status)
        except EOFError:
            raise self._discard() from None

    def mapped(self) -> memoryview:
        """All of the data, checked now. The mapping lasts as long as any view of it."""
        stored = memoryview(self._file.descriptor().mapped(stored_size(self.size))).cast("B")
        if (data := checked_data(stored.toreadonly(), self._key)) is None:
            raise self._discard()
        return data

    def _start_over(self, status: os.stat_result) -> None:
        unchecked = bytearray(b"\1") * -(-self.size // _PAGE)
        self._pages = (status.st_ino, status.st_ctime_ns), unchecked

    def _check(
        self, file: Descriptor, unchecked: bytearray, offsets: Sequence[int], sizes: Sequence[int]
    ) -> None:
        if 1 not in unchecked:
            return
        for offset, size in zip(offsets, sizes, strict=True):
            end = -(-(offset + size) // _PAGE)
            while (page := unchecked.find(1, offset // _PAGE, end)) >= 0:
                data, checksum = file.read_many(
                    (page * _PAGE, self.size + page * _CHECKSUM_BYTES),
                    (min(_PAGE, self.size - page * _PAGE), _CHECKSUM_BYTES),
                )
                if xxh3_64_digest(data) != checksum:
                    raise self._discard()
                unchecked[page] = 0
                offset = page * _PAGE

    def _discard(self) -> DamagedEntryError:
        os.unlink(self.path)
        return DamagedEntryError(f"{self.path} is damaged")


class HeldFile(CheckedFile):
    """For a process that cannot do without it: it can be read after the cache has dropped it."""

    def __init__(self, path: str, key: str) -> None:
        super().__init__(path, key)
        self._held = self._file.descriptor()

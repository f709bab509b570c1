"""The one interface through which formats read, and how to wait for many slow reads at once."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from indexer.errors import damaged, stale

_T = TypeVar("_T")
_R = TypeVar("_R")

MOST_AT_ONCE = 64
_SAMPLED_BLOCK = 16 << 10
_SAMPLED_BLOCKS = 5

ReadMany: TypeAlias = Callable[[Sequence[int], Sequence[int]], list[bytes]]


class Stream(ABC):
    """Bytes that can be read at any offset, from any thread."""

    name: str
    size: int

    @abstractmethod
    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Exactly the bytes of each range, or a `TdfsError`."""

    def read(self, offset: int, size: int) -> bytes:
        return self.read_many((offset,), (size,))[0]

    def read_within(self, offset: int, size: int, what: str) -> bytes:
        """Read a range that the shard's own metadata gave, and which may therefore be nonsense."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise damaged(self.name, offset, f"truncated: {what} runs past the end ({self.size})")
        return self.read(offset, size)

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        """Fills a buffer from an offset, as far as the stream goes, and says how far that was.

        It may skip checks, so call `Origin.check` afterwards.
        """

        def read_into(buffer: memoryview, offset: int) -> int:
            size = max(0, min(len(buffer), self.size - offset))
            buffer[:size] = self.read(offset, size) if size else b""
            return size

        return read_into

    def chunks(self, offset: int, size: int, step: int = 1 << 20) -> Iterator[bytes]:
        end = offset + size
        for start in range(offset, end, step):
            yield self.read(start, min(step, end - start))

    def as_file(self, buffer_size: int = 1 << 20) -> io.BufferedReader:
        """A new seekable file, for one thread. Call `Origin.check` afterwards."""
        return io.BufferedReader(StreamFile(self), buffer_size)

    def is_warm(self, offset: int) -> bool:
        """Whether reading here is so quick that `prefetch` would be a waste."""
        return True

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:  # noqa: B027
        """Start fetching ranges that are about to be read."""


class Stamp(NamedTuple):
    """What a shard looked like, for telling later whether it is the same."""

    size: int
    mtime_ns: int
    version: str  # changes with any change at all, so an equal one spares reading the fingerprint
    fingerprint: bytes


class Origin(Stream):
    """A shard as it is stored. It raises `StaleShardError` once it differs from its stamp."""

    stamp: Stamp
    is_remote = False  # whether a read takes so long that many should wait together

    @abstractmethod
    def check(self) -> None:
        """Raise if the shard has changed since it was opened."""


class Folder(Origin):
    """A folder that is one shard. It has no bytes of its own, only files."""

    size = 0

    @abstractmethod
    def paths(self) -> list[str]:
        """Of all the files below it, sorted."""

    @abstractmethod
    def read_file(self, path: str) -> bytes | None:
        """None if it has no such file, and had none when it was opened."""

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        if any(sizes):
            raise stale(self.name, "the shard was a file and is now a directory")
        return [b""] * len(sizes)

    def check(self) -> None:
        """Each file is checked as it is read."""


def fingerprint(read_many: ReadMany, size: int) -> bytes:
    """A hash of evenly spaced blocks, first and last included; of everything in a small file."""
    if size <= _SAMPLED_BLOCK * _SAMPLED_BLOCKS:
        blocks = read_many([0], [size])
    else:
        room = size - _SAMPLED_BLOCK
        offsets = [room * block // (_SAMPLED_BLOCKS - 1) for block in range(_SAMPLED_BLOCKS)]
        blocks = read_many(offsets, [_SAMPLED_BLOCK] * _SAMPLED_BLOCKS)
    return hashlib.sha256(b"".join(blocks)).digest()[:16]


def thread_map(function: Callable[[_T], _R], items: Sequence[_T], *, when: bool = True) -> list[_R]:
    """`map`, in threads `when` the calls would wait for a network.

    The threads end with the call, so calls may nest and no fork inherits a pool.
    """
    if not when or len(items) < 2:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(MOST_AT_ONCE, "tdfs")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class StreamFile(io.RawIOBase):
    """A stream as a file, for libraries that want one. Call `Origin.check` afterwards."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._position = stream, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stream.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = self._stream.quick_reader()(memoryview(buffer), self._position)
        self._position += size
        return size

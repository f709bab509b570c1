"""Random access to bytes that can only be made from their start, by keeping a copy of them.

They may be decompressed data, a download from a server that ignores ranges, or a command's output.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from indexer.errors import stale
from indexer.storage.cache import Cache
from indexer.storage.cache_file import CheckedFile, stored_size
from indexer.storage.stream import Stream
from indexer.units import format_size

_SMALL_BYTES = 64 << 10


class MemoryCopy(Stream):
    """A stream short enough to make again whenever it has dropped out of memory."""

    def __init__(
        self, name: str, size: int, make: Callable[[], Iterator[bytes]], *, keep: bool = True
    ) -> None:
        self.name, self.size, self.make = name, size, make
        recent = _recent_small if size <= _SMALL_BYTES else _recent_large
        self._whole = recent if keep else _make_whole

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        data = self._whole(self)
        return [data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]


def _make_whole(stream: MemoryCopy) -> bytes:
    return b"".join(stream.make())


_recent_small = lru_cache(512)(_make_whole)
_recent_large = lru_cache(16)(_make_whole)


class DiskCopy(Stream):
    """A stream made once into the cache, or read from its start when that cannot be done."""

    def __init__(
        self, name: str, size: int, make: Callable[[], Iterator[bytes]], cache_key: str
    ) -> None:
        self.name, self.size, self.make = name, size, make
        self._cache_key = cache_key
        self._file: CheckedFile | None = None
        self._is_cacheable = stored_size(size) <= Cache().limit
        self._is_verified = False

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        for _attempt in range(2):
            if self._is_cacheable:
                with suppress(OSError):
                    return self._read_cached(offsets, sizes)
                self._file = None
        self._is_cacheable = False
        if not self._is_verified:
            if stored_size(self.size) > (cache := Cache()).limit:
                cache.warn_too_small(
                    f"{self.name} needs {format_size(self.size)}, and is read from its start "
                    "at each step back"
                )
            for _chunk in self.make():  # a stream's checksum comes at its end
                pass
            self._is_verified = True
        return _cursor(self, os.getpid()).read_many(offsets, sizes)

    def _read_cached(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        file = self._file = self._file or Cache().ensure(self._cache_key, self.make())
        if file.size != self.size:
            raise stale(self.name, "the shard inflates to another size than it did")
        return file.read_many(offsets, sizes)


class _ForwardReader:
    """Reads forwards cheaply, and starts over to go back."""

    def __init__(self, stream: DiskCopy) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        self._rewind()

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        ranges = list(zip(offsets, sizes, strict=True))
        with self._lock:
            try:
                pieces = {span: self._read(*span) for span in sorted(ranges)}
            except BaseException:
                self._rewind()  # a generator that has raised gives no more
                raise
        return [pieces[span] for span in ranges]

    def _rewind(self) -> None:
        self._chunks = self._stream.make()
        self._start, self._held = 0, bytearray()

    def _read(self, offset: int, size: int) -> bytes:
        if offset < self._start:
            self._rewind()
        while self._start + len(self._held) < offset + size:
            # Scans step back a little, so what was passed last is kept.
            passed = min(offset - self._start, len(self._held)) - (8 << 20)
            if passed > 0:
                del self._held[:passed]
                self._start += passed
            chunk = next(self._chunks, None)
            if chunk is None:
                raise stale(self._stream.name, "the shard inflates to less than it did")
            self._held += chunk
        return bytes(self._held[offset - self._start : offset - self._start + size])


@lru_cache(4)
def _cursor(stream: DiskCopy, _process: int) -> _ForwardReader:
    """A forked child gets its own, since a thread of its parent may have held the lock."""
    return _ForwardReader(stream)

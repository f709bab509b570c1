"""One address space for a shard, however its bytes are stored.

Formats and the index speak only of offsets. Where an offset is not simply a place in the file,
an extent says how to get the bytes. A compressed shard is covered by extents from 0. A member
that is sparse, compressed, or a file of a directory shard gets an extent above `INDIRECT`.
"""

import struct
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from indexer.errors import ShardError, damaged, reason, stale
from indexer.limits import MAX_INFLATED_BYTES
from indexer.names import to_text
from indexer.storage import compression
from indexer.storage.cache import Cache
from indexer.storage.companions import Companions
from indexer.storage.copies import DiskCopy, MemoryCopy
from indexer.storage.local import LocalFile, LocalFolder
from indexer.storage.stream import Origin, Stamp, Stream, fingerprint
from indexer.units import format_size

INDIRECT = 1 << 50

FILE = "file"  # `detail` is its path in the directory shard
SPARSE = "sparse"  # `detail` packs the start and size of each stored run
GZIP_BLOCK = "gzip-block"  # `detail` is the seek point's state
ZSTD_FRAME = "zstd-frame"

RUN = struct.Struct("<qq")
_LARGEST_BLOCK_IN_MEMORY = 16 << 20
_LARGEST_MEMBER_IN_MEMORY = 64 << 10
_OPEN_EXTENTS = 64


class Extent(NamedTuple):
    """A range of a shard's address space, and how to make its bytes from the stored ones."""

    start: int
    size: int
    method: str  # one of the above, or a codec, when `detail` may be the CRC-32 of the result
    offset: int  # where the stored bytes are
    length: int
    detail: bytes = b""

    @property
    def is_cached(self) -> bool:
        """Whether reading a part of it inflates all of it into the cache on disk."""
        if self.method in (FILE, SPARSE):
            return False
        if self.method in (GZIP_BLOCK, ZSTD_FRAME):
            return self.size > _LARGEST_BLOCK_IN_MEMORY
        return self.start < INDIRECT or self.size > _LARGEST_MEMBER_IN_MEMORY


FindExtent: TypeAlias = Callable[[int], Extent]


def finder(extents: Sequence[Extent]) -> FindExtent:
    """Look-up in a sorted list, which may still grow."""
    return lambda offset: extents[bisect_right(extents, offset, key=lambda e: e.start) - 1]


def _cache_key(origin: Origin, start: int) -> str:
    return f"{'shard' if start < INDIRECT else 'member'} {origin.name!r} {origin.stamp} {start}"


def first_bytes(origin: Origin, codec: str, size: int) -> bytes:
    """The first bytes of the inflated shard."""
    head = b""
    for chunk in compression.inflate(origin, codec, 0, origin.size):
        head += chunk[:size]
        if len(head) >= size:
            break
    return head[:size]


def whole_stream(origin: Origin, codec: str) -> list[Extent]:
    """One extent. Learning its size takes a pass, which fills the cache on the way."""
    try:
        size = Cache().ensure(_cache_key(origin, 0), _inflate_all(origin, codec)).size
    except OSError:
        size = sum(map(len, _inflate_all(origin, codec)))
    return [Extent(0, size, codec, 0, origin.size)]


def blocks(origin: Origin, codec: str) -> list[Extent]:
    """Extents that inflate independently, as small as the stream allows."""
    if codec == "gzip":
        return _gzip_blocks(origin)
    if codec == "zstd":
        frames = _zstd_frames(origin)
        size = sum(frame.size for frame in frames)
        return frames if len(frames) > 1 else [Extent(0, size, codec, 0, origin.size)]
    return whole_stream(origin, codec)


def _gzip_blocks(origin: Origin) -> list[Extent]:
    # zlib judges the stream first: indexed_gzip passes over truncation and names no cause.
    size = sum(map(len, _inflate_all(origin, "gzip")))
    try:
        points = compression.seek_points(origin)
    except OSError as error:
        cause = f"cannot find gzip seek points: {reason(error)}"
        raise ShardError(cause, shard=origin.name) from None
    ends = [*points[1:], compression.SeekPoint(size, origin.size, b"")]
    return [
        Extent(start, end.start - start, GZIP_BLOCK, offset, end.offset - offset, state)
        for (start, offset, state), end in zip(points, ends, strict=True)
    ]


def _zstd_frames(origin: Origin) -> list[Extent]:
    feed = compression.Feed(origin, 0, origin.size)
    frames, start = [], 0
    for frame in feed.frames("zstd"):
        offset = feed.position
        if size := sum(map(len, _bounded(origin, frame, start))):
            frames.append(Extent(start, size, ZSTD_FRAME, offset, feed.position - offset))
            start += size
    return frames


def _inflate_all(origin: Origin, codec: str) -> Iterator[bytes]:
    return _bounded(origin, compression.inflate(origin, codec, 0, origin.size))


def _bounded(origin: Origin, chunks: Iterable[bytes], total: int = 0) -> Iterator[bytes]:
    for chunk in chunks:
        total += len(chunk)
        if total > MAX_INFLATED_BYTES:
            limit = format_size(MAX_INFLATED_BYTES)
            raise ShardError(f"inflates to more than the limit of {limit}", shard=origin.name)
        yield chunk


class ShardStream(Stream):
    """A shard's address space. `size` counts only what lies below `INDIRECT`."""

    is_copy = False  # not the very file that was scanned, though its size and sampled blocks agree

    def __init__(
        self, origin: Origin, find: FindExtent, inflated_size: int | None, companions: Companions
    ) -> None:
        self.origin, self.find, self.companions = origin, find, companions
        self.name, self.inflated_size = origin.name, inflated_size
        self.size = origin.size if inflated_size is None else inflated_size
        self._first_extent = INDIRECT if inflated_size is None else 0
        self._opened: list[tuple[int, Stream]] = []

    def local_path(self) -> str:
        """For a library that cannot read from a stream. Raises if the file has changed."""
        if not isinstance(self.origin, LocalFile | LocalFolder) or self.inflated_size is not None:
            cause = "its format is read only from a local file system, and not compressed"
            raise ShardError(cause, shard=self.name, remedy="Download or unpack the shard first.")
        self.origin.check()
        return self.origin.name

    def stored_offset(self, offset: int) -> int:
        """Where the member that starts at `offset` lies in the archive."""
        return offset if offset < INDIRECT else self.find(offset).offset

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        return self.origin.quick_reader() if self.inflated_size is None else super().quick_reader()

    def is_warm(self, offset: int) -> bool:
        return offset >= self._first_extent or self.origin.is_warm(offset)

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if max(offsets, default=0) < self._first_extent:
            self.origin.prefetch(offsets, sizes)
        elif self.origin.is_remote:
            ranges = {r for span in zip(offsets, sizes, strict=True) for r in self._stored(*span)}
            self.origin.prefetch([start for start, _ in ranges], [size for _, size in ranges])

    def read(self, offset: int, size: int) -> bytes:
        if offset < self._first_extent:
            return self.origin.read(offset, size)
        return super().read(offset, size)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        if max(offsets, default=0) < self._first_extent:
            return self.origin.read_many(offsets, sizes)
        if self.origin.is_remote:
            self.prefetch(offsets, sizes)
        order = sorted(compress(range(len(sizes)), sizes), key=offsets.__getitem__)
        ascending, pieces, first = [offsets[at] for at in order], [b""] * len(sizes), 0
        while first < len(order):  # each extent is asked once, for all that starts in it
            start, stream = self._locate(ascending[first], sizes[order[first]])
            stop, end = bisect_left(ascending, start + stream.size, first), start + stream.size
            own, first = order[first:stop], stop
            inner, wanted = [offsets[at] - start for at in own], [sizes[at] for at in own]
            if inner[-1] + max(wanted) <= stream.size:
                found = stream.read_many(inner, wanted)
            else:
                found = self._read_past(stream, end, inner, wanted)
            for at, piece in zip(own, found, strict=True):
                pieces[at] = piece
        self.origin.check()
        return pieces

    def _read_past(
        self, stream: Stream, end: int, offsets: list[int], sizes: list[int]
    ) -> list[bytes]:
        """For ranges that start in an extent's stream, and may go on past its `end`."""
        steps = [min(size, stream.size - at) for at, size in zip(offsets, sizes, strict=True)]
        found = zip(stream.read_many(offsets, steps), sizes, strict=True)
        return [b"".join([piece, *self._across(end, size - len(piece))]) for piece, size in found]

    def _across(self, offset: int, size: int) -> Iterator[bytes]:
        """A range in as many pieces as it has extents."""
        while size:
            start, stream = self._locate(offset, size)
            step = min(size, start + stream.size - offset)
            yield stream.read(offset - start, step)
            offset, size = offset + step, size - step

    def _stored(self, offset: int, size: int) -> Iterator[tuple[int, int]]:
        """The ranges of the origin that are inflated in memory to read this one."""
        if offset < self._first_extent:
            yield offset, size
        elif size and (offset < INDIRECT or self.inflated_size is None):
            if (opened := self._opened_at(offset)) and not isinstance(opened[1], MemoryCopy):
                return
            extent = self.find(offset)
            if not (extent.is_cached or extent.method == SPARSE):
                yield extent.offset, extent.length

    def _locate(self, offset: int, size: int) -> tuple[int, Stream]:
        """The stream that has the byte at `offset`, with its own start."""
        if offset < self._first_extent:
            self._require_before(offset, self.origin.size)
            return 0, self.origin
        if item := self._opened_at(offset):
            return item
        extent = self.find(offset)
        self._require_before(offset, extent.start + extent.size)
        is_whole = INDIRECT <= offset == extent.start and size == extent.size
        if is_whole and extent.is_cached:  # no cache would make all of a member cheaper
            return offset, MemoryCopy(self.name, size, lambda: self._inflate(extent), keep=False)
        item, opened = (extent.start, self._open(extent)), self._opened
        # Replaced rather than changed, so other threads need no lock.
        is_full = len(opened) >= _OPEN_EXTENTS
        self._opened = [item] if is_full else sorted([*opened, item], key=itemgetter(0))
        return item

    def _opened_at(self, offset: int) -> tuple[int, Stream] | None:
        opened = self._opened
        after = bisect_right(opened, offset, key=itemgetter(0))
        is_inside = after and offset < opened[after - 1][0] + opened[after - 1][1].size
        return opened[after - 1] if is_inside else None

    def _require_before(self, offset: int, end: int) -> None:
        if offset >= end:
            raise damaged(self.name, offset, "truncated: the shard ends here")

    def _open(self, extent: Extent) -> Stream:
        if extent.method == SPARSE:
            return _Sparse(self, extent)
        if extent.method == FILE:
            if not isinstance(self.origin, LocalFolder):
                raise stale(self.name, "the shard was a directory and is now a file")
            return self.origin.open_file(to_text(extent.detail), extent.size)
        if extent.is_cached:
            key = _cache_key(self.origin, extent.start)
            return DiskCopy(self.name, extent.size, lambda: self._inflate(extent), key)
        return MemoryCopy(self.name, extent.size, lambda: self._inflate(extent))

    def _inflate(self, extent: Extent) -> Iterator[bytes]:
        source = self.origin if extent.start < INDIRECT else self
        if extent.method == GZIP_BLOCK:
            yield from compression.inflate_block(source, extent.offset, extent.detail, extent.size)
            return
        codec = "zstd" if extent.method == ZSTD_FRAME else extent.method
        missing, checksum = extent.size, 0
        for chunk in compression.inflate(source, codec, extent.offset, extent.length):
            missing -= len(chunk)
            if missing < 0:
                break
            checksum = zlib.crc32(chunk, checksum) if extent.detail else 0
            yield chunk
        if missing:
            raise damaged(self.name, extent.offset, "compressed data has the wrong length")
        if extent.detail and checksum != int.from_bytes(extent.detail, "little"):
            raise damaged(self.name, extent.offset, "compressed data fails its CRC")


class _Sparse(Stream):
    """A sparse member: its stored runs, with zeros between them."""

    def __init__(self, archive: Stream, extent: Extent) -> None:
        self.name, self.size, self._archive = archive.name, extent.size, archive
        self._runs = []
        stored_at = extent.offset
        for start, size in RUN.iter_unpack(extent.detail):
            self._runs.append((start, start + size, stored_at))
            stored_at += size

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return list(map(self._read, offsets, sizes))

    def _read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        for run in range(bisect_right(self._runs, offset, key=lambda r: r[1]), len(self._runs)):
            start, end, stored_at = self._runs[run]
            if start >= offset + size:
                break
            low, high = max(start, offset), min(end, offset + size)
            data[low - offset : high - offset] = self._archive.read(
                stored_at + low - start, high - low
            )
        return bytes(data)


class InnerFile(Origin):
    """An archive within another, which checks every read and lends it its time and version."""

    def __init__(
        self, name: str, outer: ShardStream, start: int, size: int, known: Stamp | None = None
    ) -> None:
        self.name, self.size, self._outer, self._start = name, size, outer, start
        self.is_remote = outer.origin.is_remote
        _, mtime_ns, version, _ = outer.origin.stamp
        if known and known[:3] == (size, mtime_ns, version):
            self.stamp = known
        else:
            self.stamp = Stamp(size, mtime_ns, version, fingerprint(self.read_many, size))

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        if any(at + size > self.size for at, size in zip(offsets, sizes, strict=True)):
            raise stale(self.name, "the shard is shorter than its index says")
        return self._outer.read_many([self._start + at for at in offsets], sizes)

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        if self._start >= INDIRECT:
            return super().quick_reader()
        read_into = self._outer.quick_reader()
        return lambda buffer, at: read_into(buffer[: max(0, self.size - at)], self._start + at)

    def is_warm(self, offset: int) -> bool:
        return self._outer.is_warm(self._start + offset)

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        self._outer.prefetch([self._start + at for at in offsets], sizes)

    def check(self) -> None:
        self._outer.origin.check()

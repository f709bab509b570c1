"""Cutting a compressed shard into the extents that it is read by."""

from collections.abc import Iterable, Iterator

from indexer import limits
from indexer.errors import ShardError, reason
from indexer.storage import codecs, gzip_blocks
from indexer.storage.cache import Cache
from indexer.storage.extents import GZIP_BLOCK, ZSTD_FRAME, Extent, cache_key
from indexer.storage.stream import Origin
from indexer.units import format_size


def peek(origin: Origin, codec: str, size: int) -> bytes:
    """The first bytes of the inflated shard."""
    head = b""
    for chunk in codecs.inflate(origin, codec, 0, origin.size):
        head += chunk[:size]
        if len(head) >= size:
            break
    return head[:size]


def whole_stream(origin: Origin, codec: str) -> list[Extent]:
    """One extent. Learning its size takes a pass, which fills the cache on the way."""

    def chunks() -> Iterator[bytes]:
        return _bounded(origin, codecs.inflate(origin, codec, 0, origin.size))

    try:
        size = Cache().ensure(cache_key(origin, 0), chunks()).stat().st_size
    except OSError:
        size = sum(map(len, chunks()))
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
    size = sum(map(len, _bounded(origin, codecs.inflate(origin, "gzip", 0, origin.size))))
    try:
        points = gzip_blocks.seek_points(origin)
    except OSError as error:
        raise ShardError(f"{origin.name}: cannot find gzip seek points: {reason(error)}") from None
    ends = [*points[1:], gzip_blocks.SeekPoint(size, origin.size, b"")]
    return [
        Extent(start, end.start - start, GZIP_BLOCK, offset, end.offset - offset, state)
        for (start, offset, state), end in zip(points, ends, strict=True)
    ]


def _zstd_frames(origin: Origin) -> list[Extent]:
    feed = codecs.Feed(origin, 0, origin.size)
    frames, start = [], 0
    for frame in feed.frames("zstd"):
        offset = feed.position
        if size := sum(map(len, _bounded(origin, frame, start))):
            frames.append(Extent(start, size, ZSTD_FRAME, offset, feed.position - offset))
            start += size
    return frames


def _bounded(origin: Origin, chunks: Iterable[bytes], total: int = 0) -> Iterator[bytes]:
    for chunk in chunks:
        total += len(chunk)
        if total > limits.INFLATED_BYTES:
            limit = format_size(limits.INFLATED_BYTES)
            raise ShardError(f"{origin.name}: inflates to more than the limit of {limit}")
        yield chunk

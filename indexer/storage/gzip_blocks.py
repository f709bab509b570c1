"""Entering a gzip stream midway.

indexed_gzip finds the seek points. Reading uses zlib directly, because indexed_gzip loads all
of a shard's points (3% of its size) before it can use one.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from indexer.errors import damaged
from indexer.storage.codecs import Feed, Zlib
from indexer.storage.stream import Stream

_SPACING = 1 << 20
_MOST_POINTS = 8192
_EXPORT_HEADER = struct.Struct("<5sBBQQIII")
_EXPORT_POINT = struct.Struct("<QQBB")
_TRAILER_BYTES = 8


class SeekPoint(NamedTuple):
    start: int  # in the inflated stream
    offset: int  # in the file
    state: bytes  # what `inflate_block` needs; empty at the start of the file


def seek_points(stream: Stream) -> list[SeekPoint]:
    """Points about a megabyte apart, in a stream that is known to be sound."""
    import indexed_gzip

    exported = io.BytesIO()
    spacing = max(_SPACING, stream.size // _MOST_POINTS)
    with indexed_gzip.IndexedGzipFile(fileobj=_File(stream), spacing=spacing) as file:
        file.build_full_index()
        file.export_index(fileobj=exported)
    exported.seek(0)
    *_, size, _, window_size, count = _EXPORT_HEADER.unpack(exported.read(_EXPORT_HEADER.size))
    points = [SeekPoint(0, 0, b"")]
    for offset, start, bits, has_window in list(
        _EXPORT_POINT.iter_unpack(exported.read(count * _EXPORT_POINT.size))
    ):
        window = exported.read(window_size) if has_window else b""
        if points[-1].start + spacing // 2 <= start < size:
            points.append(
                SeekPoint(start, offset - bool(bits), bytes([bits]) + zlib.compress(window))
            )
    return points


def inflate_block(stream: Stream, offset: int, state: bytes, size: int) -> Iterator[bytes]:
    """The `size` bytes that follow a seek point."""
    for chunk in _resume(stream, offset, state):
        yield chunk[:size]
        size -= len(chunk)
        if size <= 0:
            return
    raise damaged(stream.name, offset, "compressed data has the wrong length")


def _resume(stream: Stream, offset: int, state: bytes) -> Iterator[bytes]:
    feed = Feed(stream, offset, stream.size - offset)
    if state:
        bits, window = state[0], zlib.decompress(state[1:])
        yield from feed.inflate(Zlib(-15, window), _prime(feed.take(1)[0], bits) if bits else b"")
        feed.take(_TRAILER_BYTES)
    for member in feed.frames("gzip"):
        yield from member


def _pack_bits(*fields: tuple[int, int]) -> tuple[int, int]:
    value = length = 0
    for field, width in fields:
        value |= field << length
        length += width
    return value, length


# A deflate block that holds nothing and is an odd number of bits long.
_EMPTY_BLOCK = _pack_bits(
    (0b100, 3),  # not the last block; it brings its own codes
    (0, 10),  # 257 literal codes and 1 distance code
    (15, 4),  # 19 code-length codes, of which only "run of zeros" and "1" exist
    *((int(position in (2, 17)), 3) for position in range(19)),
    *((1, 1), (138 - 11, 7), (1, 1), (118 - 11, 7)),  # no literal has a code
    (0, 2),  # the end mark and the distance have one-bit codes
    (0, 1),  # the end mark
)


def _prime(byte: int, bits: int) -> bytes:
    """Input that ends with the top `bits` of `byte`, standing in for zlib's `inflatePrime`.

    Deflate blocks start anywhere within a byte, so empty blocks fill the space before this one.
    """
    blocks = next(count for count in range(8) if (count * _EMPTY_BLOCK[1] + bits) % 8 == 0)
    value, length = _pack_bits(*[_EMPTY_BLOCK] * blocks, (byte >> (8 - bits), bits))
    return value.to_bytes(length // 8, "little")


class _File(io.RawIOBase):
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

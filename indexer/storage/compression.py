"""Decompression: every method behind one generator that never holds more than a chunk.

A gzip stream can also be entered midway. indexed_gzip finds the seek points. Reading uses zlib
directly, because indexed_gzip loads all of a shard's points (3% of its size) before it uses one.
"""

import bz2
import importlib
import io
import lzma
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from indexer import limits
from indexer.errors import TdfsError, damaged
from indexer.storage.stream import Stream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 20
_INPUT_CHUNK = 64 << 10
_LZMA_MEMORY = 1 << 31
_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError, EOFError, ValueError)

_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz"}
_WITHOUT_MAGIC = {".br": "brotli", ".snappy": "snappy"}

_SPACING = 1 << 20
_MOST_POINTS = 8192
_EXPORT_HEADER = struct.Struct("<5sBBQQIII")
_EXPORT_POINT = struct.Struct("<QQBB")
_TRAILER_BYTES = 8


def sniff(head: bytes, name: str) -> str | None:
    """The codec of a file that starts with `head`."""
    if head[:3] == b"BZh" and head[4:10] == b"1AY&SY":
        return "bz2"
    if head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5:  # a skippable frame, as pzstd writes
        return "zstd"
    for magic, codec in _MAGICS.items():
        if head.startswith(magic):
            return codec
    return next((codec for end, codec in _WITHOUT_MAGIC.items() if name.endswith(end)), None)


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class Zlib:
    """Gives zlib the interface of the other standard decompressors."""

    def __init__(self, window_bits: int, window: bytes = b"") -> None:
        self._inner = zlib.decompressobj(window_bits, window)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = len(output) < max_length
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return output


class _Brotli:
    unused_data = b""

    def __init__(self, module: ModuleType) -> None:
        self._inner, self._error = module.Decompressor(), module.error
        self.needs_input = True
        self.eof = False

    def decompress(self, data: bytes, max_length: int) -> bytes:
        try:
            output: bytes = self._inner.process(data, output_buffer_limit=max_length)
        except self._error as error:
            raise ValueError(error) from None
        self.needs_input = not output and self._inner.can_accept_more_data()
        self.eof = self._inner.is_finished()
        return output


_STANDARD: dict[str, Callable[[], Decompressor]] = {
    "gzip": lambda: Zlib(31),
    "deflate": lambda: Zlib(-15),
    "bz2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=_LZMA_MEMORY),
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}


class Feed:
    """A range of compressed bytes, handed to one decompressor after another."""

    def __init__(self, stream: Stream, offset: int, length: int) -> None:
        self._stream = stream
        self.position, self._end = offset, offset + length

    def inflate(self, decompressor: Decompressor, data: bytes = b"") -> Iterator[bytes]:
        """Run `decompressor` to the end of its frame, giving it `data` first."""
        while not decompressor.eof:
            if decompressor.needs_input and not data:
                data = self.take(_INPUT_CHUNK)
                if not data:
                    raise damaged(self._stream.name, self._end, "truncated compressed data")
            try:
                chunk = decompressor.decompress(data, CHUNK)
            except _ERRORS as error:
                cause = f"damaged compressed data before this point ({error})"
                raise damaged(self._stream.name, self.position, cause) from None
            data = b""
            if chunk:
                yield chunk
        self.position -= len(decompressor.unused_data)

    def frames(self, codec: str) -> Iterator[Iterator[bytes]]:
        """The rest of the range as frames joined with `cat`. Exhaust each before the next."""
        while self._skip_padding():
            yield self.inflate(_STANDARD[codec]())

    def take(self, size: int) -> bytes:
        data = self._stream.read(self.position, max(0, min(size, self._end - self.position)))
        self.position += len(data)
        return data

    def _skip_padding(self) -> bool:
        while data := self.take(512):
            if rest := data.lstrip(b"\0"):
                self.position -= len(rest)
                return True
        return False


def inflate(stream: Stream, codec: str, offset: int, length: int) -> Iterator[bytes]:
    """The decompressed content of a range, in chunks."""
    feed = Feed(stream, offset, length)
    if codec == "snappy":
        yield from _inflate_snappy(stream, offset, length)
    elif codec == "brotli":
        yield from feed.inflate(_Brotli(_extra(stream, "brotli", "brotli")))
    elif codec == "zip-lzma":
        # Zip's prefix holds the same properties as a .lzma file's, which then states a size.
        yield from feed.inflate(_STANDARD["xz"](), feed.take(9)[4:] + b"\xff" * 8)
    elif codec == "deflate":
        yield from feed.inflate(_STANDARD[codec]())
    else:
        for frame in feed.frames(codec):
            yield from frame


def _inflate_snappy(stream: Stream, offset: int, length: int) -> Iterator[bytes]:
    cramjam = _extra(stream, "cramjam", "snappy")
    if length > limits.FIELD_BYTES:
        raise damaged(stream.name, offset, "too large to be snappy data")
    compressed = stream.read(offset, length)
    try:
        if cramjam.snappy.decompress_raw_len(compressed) > 32 * length:  # snappy's best is 21:1
            raise damaged(stream.name, offset, "damaged snappy data (impossible length)")
        inflated = memoryview(cramjam.snappy.decompress_raw(compressed))
    except cramjam.DecompressionError as error:
        raise damaged(stream.name, offset, f"damaged snappy data ({error})") from None
    for start in range(0, len(inflated), CHUNK):
        yield bytes(inflated[start : start + CHUNK])


def _extra(stream: Stream, module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise TdfsError(
            f"{stream.name}: reading {extra} needs the `{extra}` extra of tdfs: "
            f"pip install {module}"
        ) from None


class SeekPoint(NamedTuple):
    start: int  # in the inflated stream
    offset: int  # in the file
    state: bytes  # what `inflate_block` needs; empty at the start of the file


def seek_points(stream: Stream) -> list[SeekPoint]:
    """Points about a megabyte apart, in a stream that is known to be sound."""
    import indexed_gzip

    exported = io.BytesIO()
    spacing = max(_SPACING, stream.size // _MOST_POINTS)
    with indexed_gzip.IndexedGzipFile(fileobj=_FileObject(stream), spacing=spacing) as file:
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


class _FileObject(io.RawIOBase):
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

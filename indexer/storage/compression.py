"""Decompression: every method behind one generator, `inflate`, that holds a chunk at a time.

A zstd stream can be entered at any frame, and a gzip stream at a seek point. indexed_gzip finds
the points. Reading uses zlib directly, because indexed_gzip loads all of a shard's points (3% of
its size) before it uses one.
"""

import bz2
import io
import lzma
import struct
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

from indexer.errors import ShardError, TdfsError, damaged
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES
from indexer.storage.stream import Stream, StreamFile

CHUNK = 1 << 20
_INPUT_CHUNK = 64 << 10
_LARGEST_WINDOW = 1 << 31  # the most that `zstd --long` uses; xz may take as much memory
_ERRORS = (zlib.error, lzma.LZMAError, OSError, EOFError, ValueError)

_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz"}
_WITHOUT_MAGIC = {".br": "brotli", ".snappy": "snappy"}


def sniff(head: bytes, name: str) -> str | None:
    """The codec of a file that starts with `head`."""
    if head[:3] == b"BZh" and head[4:10] == b"1AY&SY":
        return "bz2"
    if _is_skippable_frame(head):
        return "zstd"
    for magic, codec in _MAGICS.items():
        if head.startswith(magic):
            return codec
    return next((codec for end, codec in _WITHOUT_MAGIC.items() if name.endswith(end)), None)


def inflate(stream: Stream, codec: str, offset: int, length: int) -> Iterator[bytes]:
    """The decompressed content of a range, in chunks."""
    feed = Feed(stream, offset, length)
    if codec == "snappy":
        yield from _inflate_snappy(stream, offset, length)
    elif codec == "brotli":
        yield from feed.inflate(_Brotli(import_extra("brotli", "brotli", shard=stream.name)))
    elif codec == "deflate64":
        yield from feed.inflate(
            _Deflate64(import_extra("inflate64", "deflate64", shard=stream.name))
        )
    elif codec == "zip-lzma":
        # Zip's prefix holds the same properties as a .lzma file's, which then states a size.
        yield from feed.inflate(_STANDARD["xz"](), feed.take(9)[4:] + b"\xff" * 8)
    elif codec == "deflate":
        yield from feed.inflate(_STANDARD[codec]())
    else:
        for frame in feed.frames(codec):
            yield from frame


class _Decompressor(Protocol):
    """The interface of the standard library's bz2 and lzma, for one frame."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zlib:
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


class _Deflate64:
    """inflate64 cannot bound its output, so it is given little input at a time."""

    unused_data = b""
    _STEP = 2 << 10  # which inflates to 60 MB at the very most

    def __init__(self, module: ModuleType) -> None:
        self._inner, self._pending = module.Inflater(), b""
        self.needs_input = True
        self.eof = False

    def decompress(self, data: bytes, max_length: int) -> bytes:
        pending = self._pending + data
        output: bytes = self._inner.inflate(pending[: self._STEP])
        self._pending = pending[self._STEP :]
        self.needs_input, self.eof = not self._pending, self._inner.eof
        return output


_STANDARD: dict[str, Callable[[], _Decompressor]] = {
    "gzip": lambda: _Zlib(31),
    "zlib": lambda: _Zlib(15),
    "deflate": lambda: _Zlib(-15),
    "bz2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=_LARGEST_WINDOW),
}


class Feed:
    """A range of compressed bytes, handed to one decompressor after another.

    Once a frame has been read, `position` is exactly where it ends.
    """

    def __init__(self, stream: Stream, offset: int, length: int) -> None:
        self._stream = stream
        self.position, self._end = offset, offset + length

    def frames(self, codec: str) -> Iterator[Iterator[bytes]]:
        """The rest of the range as frames joined with `cat`. Exhaust each before the next."""
        while self._skip_padding():
            yield self._inflate_zstd() if codec == "zstd" else self.inflate(_STANDARD[codec]())

    def inflate(self, decompressor: _Decompressor, data: bytes = b"") -> Iterator[bytes]:
        """Run `decompressor` to the end of its frame, giving it `data` first."""
        while not decompressor.eof:
            if decompressor.needs_input and not data:
                data = self._take_more()
            try:
                chunk = decompressor.decompress(data, CHUNK)
            except _ERRORS as error:
                raise self._damaged(error) from None
            data = b""
            if chunk:
                yield chunk
        self.position -= len(decompressor.unused_data)

    def take(self, size: int) -> bytes:
        data = self._stream.read(self.position, max(0, min(size, self._end - self.position)))
        self.position += len(data)
        return data

    def _inflate_zstd(self) -> Iterator[bytes]:
        """Only zstandard's stream reader bounds its output, and it tells neither where a frame
        ended nor whether it did. So it is given exactly one whole frame."""
        import zstandard

        pieces = self._zstd_frame(zstandard.frame_header_size)
        source: Any = SimpleNamespace(read=lambda _size: next(pieces, b""))
        reader = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW).stream_reader(source)
        try:
            while chunk := reader.read(CHUNK):
                yield chunk
        except zstandard.ZstdError as error:
            raise self._damaged(error) from None

    def _zstd_frame(self, header_size: Callable[[bytes], int]) -> Iterator[bytes]:
        """The stored bytes of the next frame, found by the headers of its blocks (RFC 8878)."""
        data = self._take_more()
        if len(data) < 8:  # no frame is so short; zstandard says whether one could start so
            yield data
            data += self._take_more()
        is_last = _is_skippable_frame(data)
        end = 8 + int.from_bytes(data[4:8], "little") if is_last else header_size(data)
        checksum_size = 4 if data[4] & 0b100 else 0
        while not is_last or end > len(data):
            if is_last or end + 3 > len(data):
                piece, data = data[:end], data[end:]
                if piece:
                    yield piece
                end, data = end - len(piece), data + self._take_more()
            else:
                block = int.from_bytes(data[end : end + 3], "little")
                is_last, is_one_byte_repeated = bool(block & 1), block >> 1 & 3 == 1
                end += 3 + (1 if is_one_byte_repeated else block >> 3) + is_last * checksum_size
        self.position -= len(data) - end
        yield data[:end]

    def _take_more(self) -> bytes:
        if data := self.take(_INPUT_CHUNK):
            return data
        raise damaged(self._stream.name, self._end, "truncated compressed data")

    def _skip_padding(self) -> bool:
        while data := self.take(512):
            if rest := data.lstrip(b"\0"):
                self.position -= len(rest)
                return True
        return False

    def _damaged(self, error: Exception) -> TdfsError:
        cause = f"damaged compressed data before this point ({error})"
        return damaged(self._stream.name, self.position, cause)


def _is_skippable_frame(head: bytes) -> bool:
    """Such a zstd frame holds no content. pzstd starts with one, and a seek table is one."""
    return head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5


def _inflate_snappy(stream: Stream, offset: int, length: int) -> Iterator[bytes]:
    cramjam = import_extra("cramjam", "snappy", shard=stream.name)
    if length > MAX_FIELD_BYTES:
        raise ShardError("snappy data of over 4 GiB is not read", shard=stream.name)
    compressed = stream.read(offset, length)
    try:
        if cramjam.snappy.decompress_raw_len(compressed) > 32 * length:  # snappy's best is 21:1
            raise damaged(stream.name, offset, "damaged snappy data (impossible length)")
        inflated = memoryview(cramjam.snappy.decompress_raw(compressed))
    except cramjam.DecompressionError as error:
        raise damaged(stream.name, offset, f"damaged snappy data ({error})") from None
    for start in range(0, len(inflated), CHUNK):
        yield bytes(inflated[start : start + CHUNK])


# Entering a gzip stream midway.

_SPACING = 1 << 20
_MOST_POINTS = 8192
_EXPORT_HEADER = struct.Struct("<5sBBQQIII")  # of the file that indexed_gzip exports
_EXPORT_POINT = struct.Struct("<QQBB")
_TRAILER_BYTES = 8


class SeekPoint(NamedTuple):
    """A place in a gzip stream from which decompression can start."""

    start: int  # in the inflated stream
    offset: int  # in the file
    state: bytes  # what `inflate_block` needs; empty at the start of the file


def seek_points(stream: Stream) -> list[SeekPoint]:
    """Points about a megabyte apart, in a stream that is known to be intact."""
    import indexed_gzip

    exported = io.BytesIO()
    spacing = max(_SPACING, stream.size // _MOST_POINTS)
    with indexed_gzip.IndexedGzipFile(fileobj=StreamFile(stream), spacing=spacing) as file:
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
        yield from feed.inflate(_Zlib(-15, window), _prime(feed.take(1)[0], bits) if bits else b"")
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

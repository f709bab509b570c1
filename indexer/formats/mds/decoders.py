"""What the bytes of an MDS column mean. Its field's `dtype` is its MDS encoding."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, peek, read_all
from indexer.decoders.arrays import NpyFile, length_of
from indexer.decoders.base import DecodeOptions, Decoder, Files, Shape, files_by_type
from indexer.decoders.media import Bytes, ImageFile
from indexer.decoders.serialised import Pickle
from indexer.decoders.text import Json, TextColumn
from indexer.schema import Field, Kind

_KINDS = ("uint", "int", "float")
SCALARS = {"int": "int64"} | {
    f"{kind}{bits}": f"{kind}{bits}"
    for kind in _KINDS
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_LONGEST_ARRAY_HEADER = 2 + 8 * 63
_NO_PALETTE = "MDS's `pil` encoding does not save palettes, so colour numbers are given as grey"


class MdsColumns(Bytes):
    """A column whose encoding is unknown stays bytes."""

    name = Kind.MDS
    kinds = (Kind.MDS,)

    def for_field(self, field: Field) -> Decoder:
        is_array = field.dtype.startswith("ndarray:")
        return _BY_ENCODING.get("ndarray" if is_array else field.dtype, self)

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return field.dtype, None


class _Array(Decoder):
    gives = "array"
    measures = ("length",)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> NDArray[Any]:
        header = _array_header(field.dtype, value, len(value))
        return np.frombuffer(value, header.dtype, offset=header.length).reshape(header.shape)

    def decode_all(self, values: Sequence[bytes], field: Field) -> NDArray[Any] | None:
        header = fixed_header(field.dtype)
        if not header or set(map(len, values)) != {header.size}:
            return None
        whole = np.frombuffer(bytearray().join(values), header.dtype)
        return whole.reshape(len(values), *header.shape)

    def measure(self, name: str, stored: Content, field: Field) -> int:
        head = peek(stored, 0, _LONGEST_ARRAY_HEADER)
        return length_of(_array_header(field.dtype, head, stored.size).shape)

    def files(self, stored: Content, field: Field) -> Files:
        head = peek(stored, 0, _LONGEST_ARRAY_HEADER)
        try:
            dtype, shape, length = _array_header(field.dtype, head, stored.size)
        except ValueError:  # the writer lets bytes into any column
            return {".bin": stored}
        if field.dtype in SCALARS:
            return files_by_type(np.frombuffer(head, dtype)[0])
        return {".npy": NpyFile(stored, dtype.name, shape, skip=length)}


class _NumberAsText(Decoder):
    extensions = ("txt",)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        if field.dtype == "str_int":
            number = int(value)
            return np.int64(number) if -(1 << 63) <= number < 1 << 63 else number
        return (np.float64 if field.dtype == "str_float" else Decimal)(value.decode())


class _Image(ImageFile):
    def extension(self, stored: Content, field: Field) -> str:
        return "jpg" if field.dtype == "jpeg" else "png"


class _Pixels(Decoder):
    """The `pil` encoding: an image's size, its mode and its raw pixels."""

    gives = "image"
    measures = ("width", "height")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        from PIL import Image

        from indexer.decoders.images import OpenImage

        width, height, mode_length = struct.unpack_from("<III", value)
        mode, pixels = value[12 : 12 + mode_length].decode(), value[12 + mode_length :]
        if width * height > 8 * len(pixels):
            raise ValueError(f"{len(pixels)} bytes are too few for {width} x {height} pixels")
        if mode == "P" and options.images in ("rgb", "open"):
            mode = "L"
            options.warn(field, _NO_PALETTE)
        return OpenImage(Image.frombytes(mode, (width, height), pixels), field, options).as_wanted()

    def measure(self, name: str, stored: Content, field: Field) -> int:
        return int(struct.unpack("<II", peek(stored, 0, 8))[self.measures.index(name)])

    def files(self, stored: Content, field: Field) -> Files:
        return {".bin": stored}


class _Images(Decoder):
    """Their count, their sizes, and then the images."""

    gives = "image"

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> list[Any]:
        decode = _BY_ENCODING[self._encoding].decode
        return [decode(raw, item, options) for item, raw in self.items(value, field)]

    def items(self, stored: Content | bytes, field: Field) -> list[tuple[Field, Any]]:
        raw, start = read_all(stored), 4 if field.dtype.startswith("list") else 0
        (count,) = struct.unpack_from("<I", raw, start)
        sizes = struct.unpack_from(f"<{count}I", raw, start + 4)
        bounds = list(accumulate(sizes, initial=start + 4 + 4 * count))
        if bounds[-1] != len(raw):
            raise ValueError("the sizes of the listed images do not add up")
        item = field._replace(dtype=self._encoding)
        return [(item, raw[start:end]) for start, end in pairwise(bounds)]

    def files(self, stored: Content, field: Field) -> Files:
        return {".bin": stored}


_BY_ENCODING: dict[str, Decoder] = {
    "str": TextColumn(),
    **dict.fromkeys(("str_int", "str_float", "str_decimal"), _NumberAsText()),
    **dict.fromkeys(("ndarray", *SCALARS), _Array()),
    "json": Json(),
    "pkl": Pickle(),
    **dict.fromkeys(("jpeg", "png"), _Image()),
    "pil": _Pixels(),
    **dict.fromkeys(("list[jpeg]", "jpeg_array", "jpegarray"), _Images("jpeg")),
    "list[png]": _Images("png"),
    "list[pil]": _Images("pil"),
}


class ArrayHeader(NamedTuple):
    """What the bytes of one array hold."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    length: int  # bytes before the values

    @property
    def size(self) -> int:
        return self.length + prod(self.shape) * self.dtype.itemsize


@lru_cache(256)
def fixed_header(encoding: str) -> ArrayHeader | None:
    """The header of every value, if the encoding leaves nothing for the bytes to say."""
    with suppress(LookupError, ValueError):
        return _parse(encoding, b"")
    return None


def _array_header(encoding: str, head: bytes, size: int) -> ArrayHeader:
    """Describe an array or scalar of `size` bytes. Raises `ValueError` if they are not one."""
    try:
        header = _parse(encoding, head)
    except (LookupError, struct.error):
        raise ValueError(f"not a value of the MDS encoding {encoding}") from None
    if header.size != size:
        raise ValueError(f"{size} bytes do not make {header.dtype} {list(header.shape)}")
    return header


def _parse(encoding: str, head: bytes) -> ArrayHeader:
    if encoding in SCALARS:
        return ArrayHeader(np.dtype(SCALARS[encoding]), (), 0)
    _, dtype, dims = (encoding + "::").split(":")[:3]
    position = 0
    if not dtype:
        dtype, position = f"{_KINDS[head[0] & 3]}{head[0] & ~3}", 1
    if dims:
        shape = tuple(map(int, dims.split(",")))
    else:
        dims_format = f"<{head[position] >> 2}{'BHIQ'[head[position] & 3]}"
        shape = struct.unpack_from(dims_format, head, position + 1)
        position += 1 + struct.calcsize(dims_format)
    return ArrayHeader(np.dtype(SCALARS[dtype]), shape, position)

"""Field bytes as plain Python and NumPy values, for every kind that needs no torch or pickle."""

import gzip
import io
import json
import struct
import zipfile
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import limits
from indexer.codecs import extensions, mds_values
from indexer.codecs.dtypes import to_array
from indexer.layout import Encoding, Field

Parse: TypeAlias = Callable[[bytes], Any]

_LONGEST_NPY_HEADER = 64 << 10  # NumPy refuses far shorter ones
_TEN_MAGIC = b"~TenBin~"


def extension(field: Field) -> str:
    """What says how an archive member is decoded: the last dotted part, before any `.gz`."""
    return field.name[-1].removesuffix(".gz").rpartition(".")[2]


def is_gzipped(field: Field) -> bool:
    return field.encoding is Encoding.FILE and field.name[-1].endswith(".gz")


def gunzip(raw: bytes) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(raw)) as file:
        inflated = io.BytesIO()
        while chunk := file.read(1 << 20):
            if inflated.write(chunk) and inflated.tell() > limits.FIELD_BYTES:
                raise ValueError(f"inflates past the limit of {limits.FIELD_BYTES} bytes")
    return inflated.getvalue()


def parser(field: Field) -> Parse | None:
    """How to parse the field's bytes, once `gunzip` has had them if it is gzipped."""
    if field.encoding is Encoding.FILE:
        return _BY_EXTENSION.get(extension(field))
    if field.encoding is Encoding.JSON:
        return json.loads
    if field.encoding is Encoding.TENSOR:
        return lambda raw: to_array(raw, field.dtype).reshape(field.shape)
    if field.encoding is not Encoding.MDS:
        return None
    if mds_values.is_array(field.dtype) or mds_values.is_scalar(field.dtype):
        return lambda raw: _mds_array(field.dtype, raw)
    return _BY_MDS_ENCODING.get(field.dtype)


def _utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 text (byte {error.start})") from None


def _text(raw: bytes) -> str:
    return _utf8(raw).removeprefix("\ufeff").replace("\r\n", "\n")


def _json(raw: bytes) -> Any:
    return json.loads(_utf8(raw).removeprefix("\ufeff"))


def _integer(raw: bytes) -> np.int64:
    return np.int64(int(_text(raw)))


def _npy(raw: bytes) -> NDArray[Any]:
    # Not `np.load`, which allocates whatever the header asks for, and parses it every time.
    length_end = 10 if raw[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(raw[8:length_end], "little")
    shape, is_fortran, dtype = _npy_header(raw[: min(start, _LONGEST_NPY_HEADER)])
    if dtype.hasobject:
        raise PickleNeededError
    values = np.frombuffer(raw, dtype, prod(shape), start)
    return values.reshape(shape, order="F" if is_fortran else "C")


@lru_cache(256)
def _npy_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(head)
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    if version == (3, 0):  # as version 2, which has no UTF-8, but knows escapes
        text = head[12:].decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(struct.pack("<I", len(text)) + text)
    return np.lib.format.read_array_header_2_0(file)


class PickleNeededError(ValueError):
    """An array holds Python objects."""


def _npz(raw: bytes) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.FIELD_BYTES:
            raise ValueError(f"inflates past the limit of {limits.FIELD_BYTES} bytes")
        return {name.removesuffix(".npy"): _npy(archive.read(name)) for name in archive.namelist()}


def _ten(raw: bytes) -> list[NDArray[Any]]:
    chunks, position = [], 0
    while position < len(raw):
        magic, length = struct.unpack_from("<8sq", raw, position)
        if magic != _TEN_MAGIC or not 0 <= length <= len(raw) - position - 16:
            raise ValueError(f"damaged .ten chunk at byte {position}")
        chunks.append(raw[position + 16 : position + 16 + length])
        position += 16 + length + -length % 64
    arrays = []
    for header, data in zip(chunks[::2], chunks[1::2], strict=True):
        dtype, _, rank = struct.unpack_from("<8s8sq", header)
        shape = struct.unpack_from(f"<{rank}q", header, 24)
        arrays.append(np.frombuffer(data, dtype.rstrip(b"\0").decode()).reshape(shape))
    return arrays


def _msgpack(raw: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(raw, strict_map_key=False)


def _cbor(raw: bytes) -> Any:
    import cbor2

    return cbor2.loads(raw)


def _mds_array(encoding: str, raw: bytes) -> NDArray[Any]:
    header = mds_values.array_header(encoding, raw, len(raw))
    return np.frombuffer(raw, header.dtype, offset=header.length).reshape(header.shape)


_BY_EXTENSION: dict[str, Parse] = {
    **dict.fromkeys(extensions.TEXT, _text),
    **dict.fromkeys(extensions.INTEGER, _integer),
    **dict.fromkeys(extensions.JSON, _json),
    **dict.fromkeys(extensions.TENBIN, _ten),
    **dict.fromkeys(extensions.MSGPACK, _msgpack),
    "npy": _npy,
    "npz": _npz,
    "cbor": _cbor,
}

_BY_MDS_ENCODING: dict[str, Parse] = {
    "str": _utf8,
    "json": _json,
    "str_int": lambda raw: np.int64(n) if -(1 << 63) <= (n := int(raw)) < 1 << 63 else n,
    "str_float": lambda raw: np.float64(raw.decode()),
    "str_decimal": lambda raw: Decimal(raw.decode()),
}

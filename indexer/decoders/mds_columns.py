"""What the bytes of an MDS column mean, for the encodings that hold numbers or lists."""

import struct
from contextlib import suppress
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_KINDS = ("uint", "int", "float")
SCALARS = {"int": "int64"} | {
    f"{kind}{bits}": f"{kind}{bits}"
    for kind in _KINDS
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
LONGEST_ARRAY_HEADER = 2 + 8 * 63


class ArrayHeader(NamedTuple):
    """What the bytes of one array hold."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    length: int  # bytes before the values

    @property
    def size(self) -> int:
        return self.length + prod(self.shape) * self.dtype.itemsize


def read_array(encoding: str, raw: bytes) -> NDArray[Any]:
    header = array_header(encoding, raw, len(raw))
    return np.frombuffer(raw, header.dtype, offset=header.length).reshape(header.shape)


def read_whole_number(raw: bytes) -> np.int64 | int:
    number = int(raw)
    return np.int64(number) if -(1 << 63) <= number < 1 << 63 else number


def array_header(encoding: str, head: bytes, size: int) -> ArrayHeader:
    """Describe an array or scalar of `size` bytes. Raises `ValueError` if they are not one."""
    try:
        header = _parse(encoding, head)
    except (LookupError, struct.error):
        raise ValueError(f"not a value of the MDS encoding {encoding}") from None
    if header.size != size:
        raise ValueError(f"{size} bytes do not make {header.dtype} {list(header.shape)}")
    return header


def fixed_header(encoding: str) -> ArrayHeader | None:
    """The header of every value, if the encoding leaves nothing for the bytes to say."""
    with suppress(LookupError, ValueError):
        return _parse(encoding, b"")
    return None


def split_list(encoding: str, raw: bytes) -> list[bytes]:
    start = 4 if encoding.startswith("list") else 0
    (count,) = struct.unpack_from("<I", raw, start)
    sizes = struct.unpack_from(f"<{count}I", raw, start + 4)
    bounds = list(accumulate(sizes, initial=start + 4 + 4 * count))
    if bounds[-1] != len(raw):
        raise ValueError("the sizes of the listed images do not add up")
    return [raw[start:end] for start, end in pairwise(bounds)]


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

"""What the bytes of a cell mean: one value in a row of Parquet, Arrow or TFRecord.

A cell's `dtype` is its kind, which is one of these:

    str, bytes      its text or bytes
    float32, ...    raw numbers of `shape`, whose first dimension may be `ANY_LENGTH`
    .jpg, ...       a file with that extension
    images          several image files: their count, their sizes, and then the files
    date32[], ...   one Arrow value of fixed width, named as `scalar_kind` does
    value           any other Python value, as `pack_value` writes it
    values:int64, ...  a feature of a TFRecord; see `features.py`
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, Excerpt, peek
from indexer.decoders.dtypes import ITEM_SIZES
from indexer.decoders.mds_columns import ArrayHeader
from indexer.decoders.signatures import SIGNATURE_BYTES, extension_by_content
from indexer.decoders.values import Shape
from indexer.extras import import_extra
from indexer.schema import Field

TEXT, BYTES, IMAGES, VALUE = "str", "bytes", "images", "value"
ANY_LENGTH = -1

_SCALAR, _PAIR = 1, 2  # msgpack's extension codes


def shape_of(field: Field, size: int) -> Shape:
    """Of the numbers in a cell of `size` bytes."""
    if field.shape[:1] != (ANY_LENGTH,):
        return field.shape
    return size // (prod(field.shape[1:]) * ITEM_SIZES[field.dtype]), *field.shape[1:]


def fixed_header(field: Field) -> ArrayHeader | None:
    is_fixed = ANY_LENGTH not in field.shape
    return ArrayHeader(np.dtype(field.dtype), field.shape, 0) if is_fixed else None


def read_numbers(field: Field, raw: bytes) -> NDArray[Any]:
    return np.frombuffer(raw, field.dtype).reshape(field.shape)


def pack_images(files: list[bytes]) -> bytes:
    return b"".join([struct.pack(f"<{1 + len(files)}I", len(files), *map(len, files)), *files])


def image_files(stored: Content) -> list[tuple[str, Content]]:
    """Each with its extension."""
    (count,) = struct.unpack("<I", peek(stored, 0, 4))
    sizes = struct.unpack(f"<{count}I", peek(stored, 4, 4 * count))
    starts = accumulate(sizes, initial=4 + 4 * count)
    found = [Excerpt(stored, start, size) for start, size in zip(starts, sizes, strict=False)]
    return [(extension_by_content(peek(one, 0, SIGNATURE_BYTES)) or "img", one) for one in found]


def scalar_kind(factory: str, *arguments: object) -> str:
    """The kind for the type that pyarrow's function of this name makes of these arguments."""
    return f"{factory}[{','.join(str(one) for one in arguments if one is not None)}]"


@lru_cache
def scalar_reader(kind: str) -> Callable[[bytes], Any]:
    pa = import_extra("pyarrow", "parquet")
    factory, _, listed = kind.removesuffix("]").partition("[")
    arguments = [int(a) if factory.startswith("decimal") else a for a in listed.split(",") if a]
    arrow_type = getattr(pa, factory)(*arguments)
    return lambda raw: pa.Array.from_buffers(arrow_type, 1, [None, pa.py_buffer(raw)])[0].as_py()


def pack_value(value: Any) -> bytes:
    """For lists and dicts of plain values, `packed_scalar`s and `packed_pair`s."""
    import msgpack

    packed: bytes = msgpack.packb(value, default=float)  # an older pyarrow gives NumPy's float16
    return packed


def packed_scalar(kind: str, raw: bytes) -> Any:
    return _extension(_SCALAR, kind, raw)


def packed_pair(key: Any, item: Any) -> Any:
    """An entry of a map, which pyarrow gives as a tuple."""
    return _extension(_PAIR, key, item)


def read_value(raw: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(raw, ext_hook=_read_extension)


def _extension(code: int, first: Any, second: Any) -> Any:
    import msgpack

    return msgpack.ExtType(code, pack_value([first, second]))


def _read_extension(code: int, data: bytes) -> Any:
    first, second = read_value(data)
    return scalar_reader(first)(second) if code == _SCALAR else (first, second)

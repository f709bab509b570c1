"""A sample as a row of MDS: a flat list of named values, each in one of streaming's encodings."""

import json
import pickle
import struct
from decimal import Decimal
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer import KEY_FIELD, MAX_MDS_HEADER_BYTES, Field, Kind
from indexer.limits import MAX_TENSOR_DIMS
from tdfs.writing.encoders import ENCODERS, IMAGE_FORMATS, extension_for
from tdfs.writing.flatten import is_pillow, to_json, to_tensor
from tdfs.writing.target import (
    ALLOW_PICKLE,
    BYTES,
    MDS,
    RefusedSampleError,
    Sample,
    Settings,
    blaming,
    leaves,
)

Columns: TypeAlias = tuple[tuple[str, str], ...]  # names and encodings, in the order of the names

MAX_SHARD_BYTES = (1 << 32) - 1  # offsets have 32 bits

_IMAGE_WORDS = ("img", "image")  # extensions that are as likely to be meant as plain words
_DTYPE_CODES = {
    f"{kind}{bits}": bits + number
    for number, kind in enumerate(["uint", "int", "float"])
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


class MdsRow(NamedTuple):
    """A sample as the bytes of a shard."""

    columns: Columns
    parts: tuple[bytes, ...]  # the lengths that the columns leave open, then each value
    size: int


def mds_row(sample: Sample, settings: Settings) -> MdsRow:
    values = leaves(sample.values, "MDS", settings.warn)
    if sample.key is not None:
        values.insert(0, (Field((KEY_FIELD,), Kind.VALUE), sample.key))
    encoded: dict[str, tuple[str, bytes]] = {}
    for field, value in values:
        with blaming(field.path):
            if (name := ".".join(field.name)) in encoded:
                raise ValueError(
                    f"two fields would be the column {name!r}; rename one, or write a .tdz"
                )
            encode = _numbers if field.kind in (Kind.TENSOR, Kind.NUMBERS) else _other
            encoded[name] = encode(field, value, sample.is_copy, settings)
    names = sorted(encoded)
    columns = tuple((name, encoded[name][0]) for name in names)
    data = [encoded[name][1] for name in names]
    sizes = zip(_sizes(columns), data, strict=True)
    lengths = [len(part) for size, part in sizes if size is None]
    size = 4 * len(lengths) + sum(map(len, data))
    if header_bytes(columns, 1) + size > MAX_SHARD_BYTES:
        largest = max(names, key=lambda name: len(encoded[name][1]))
        raise RefusedSampleError("an MDS shard cannot reach 4 GiB; write a tar", field=largest)
    return MdsRow(columns, (struct.pack(f"<{len(lengths)}I", *lengths), *data), size)


def description(columns: Columns, compression: str | None) -> bytes:
    """What a shard says of itself, between its table of offsets and its rows."""
    described = {
        "column_encodings": [encoding for _, encoding in columns],
        "column_names": [name for name, _ in columns],
        "column_sizes": _sizes(columns),
        "compression": compression,
        "format": "mds",
        "hashes": [],
        "size_limit": None,
        "version": 2,
    }
    return json.dumps(described).encode()


def header_bytes(columns: Columns, rows: int) -> int:
    """The most that comes before the rows of a shard."""
    return 4 * (rows + 2) + _description_bytes(columns)


@lru_cache(64)
def _description_bytes(columns: Columns) -> int:
    size = len(description(columns, "zstd"))
    if size > MAX_MDS_HEADER_BYTES:
        raise RefusedSampleError("the list of its fields is over the limit of 1 MiB")
    return size


@lru_cache(64)
def _sizes(columns: Columns) -> list[int | None]:
    return [_fixed_size(encoding) for _, encoding in columns]


def _fixed_size(encoding: str) -> int | None:
    """The size of every value, or None if each row says how long its own is."""
    name, dtype, dims = f"{encoding}::".split(":")[:3]
    if name == "ndarray" and dtype and dims:
        return np.dtype(dtype).itemsize * prod(map(int, dims.split(",")))
    dtype = "int64" if name == "int" else name
    return np.dtype(dtype).itemsize if dtype in _DTYPE_CODES else None


def _numbers(field: Field, array: Any, is_copy: bool, settings: Settings) -> tuple[str, bytes]:
    """The encoding that gives the value back, and its bytes."""
    dtype, shape = field.dtype, field.shape
    if len(shape) > MAX_TENSOR_DIMS:
        raise ValueError(f"it has more than {MAX_TENSOR_DIMS} dimensions")
    if dtype in _DTYPE_CODES:
        if not shape:
            return "int" if dtype == "int64" else dtype, array.tobytes()
        dims = np.array(shape, np.min_scalar_type(max(shape)))
        codes = [_DTYPE_CODES[dtype], 4 * len(shape) + dims.itemsize.bit_length() - 1]
        return "ndarray", b"".join([bytes(codes), dims.tobytes(), array.tobytes()])
    is_plain = field.kind == Kind.NUMBERS and not is_copy
    if dtype == "bool" and not shape and (is_copy or is_plain):
        if is_copy:  # whoever packs cannot cast it
            settings.warn("MDS has no bool dtype, so single booleans are stored as JSON")
        return "json", to_json(bool(array))
    remedy = "Write a .tdz" if is_copy else "Convert it, write a .tdz"
    _require_pickle(settings, f"MDS has no dtype {dtype}. {remedy}, or")
    return "pkl", pickle.dumps(array[()] if is_plain else to_tensor(field, array))


def _other(field: Field, value: Any, is_copy: bool, settings: Settings) -> tuple[str, bytes]:
    if field.kind == MDS:
        if field.dtype == "pkl":
            _require_pickle(settings, "it is a pickle. To keep it,")
        return field.dtype, value
    if isinstance(value, str):
        return "str", value.encode()
    if isinstance(value, Decimal):
        return "str_decimal", str(value).encode()
    if isinstance(value, BYTES):
        extension = field.name[-1].rpartition(".")[2].lower()
        is_image = not is_copy and extension in IMAGE_FORMATS and extension not in _IMAGE_WORDS
        return image_encoding(extension) if is_image else "bytes", bytes(value)
    if is_pillow(value):
        return "png", ENCODERS[extension_for(field, value)](value)
    try:
        return "json", to_json(value)
    except TypeError as error:
        _require_pickle(settings, f"{error}, so MDS would have to pickle it. Convert it, or")
    return "pkl", pickle.dumps(value)


def _require_pickle(settings: Settings, refusal: str) -> None:
    if not settings.allow_pickle:
        raise TypeError(f"{refusal} pass {ALLOW_PICKLE}.")


def image_encoding(extension: str) -> str:
    """Readers open an image by its content, so these two encodings serve for every format."""
    return "jpeg" if IMAGE_FORMATS[extension] == "JPEG" else "png"


def image_list(extension: str, files: list[bytes]) -> tuple[str, bytes]:
    """It starts with four bytes that streaming does not use."""
    sizes = struct.pack(f"<{2 + len(files)}I", 0, len(files), *map(len, files))
    return f"list[{image_encoding(extension)}]", b"".join([sizes, *files])

"""Writing a `.mds` or a `.mds.zst`, whose rows are named values in streaming's encodings.

A shard starts with the offsets of all its rows, so they wait in a scratch file until the last.
"""

import json
import os
import pickle
import struct
import tempfile
from array import array
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from math import prod
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

import numpy as np

from indexer import MAX_MDS_HEADER_BYTES
from indexer.limits import MAX_TENSOR_DIMS
from indexer.names import NEW_EPISODE
from indexer.schema import KEY_FIELD, Field, Kind
from tdfs.writing.base import (
    ALLOW_PICKLE,
    BYTES,
    MDS,
    FormatWriter,
    RefusedSampleError,
    Sample,
    Settings,
    leaves,
    refusing,
)
from tdfs.writing.encoders import ENCODERS, IMAGE_FORMATS, extension_for
from tdfs.writing.flatten import is_pillow, to_json, to_tensor
from tdfs.writing.output import Output, ZstdOutput

Columns: TypeAlias = tuple[tuple[str, str], ...]  # names and encodings, in the order of the names

MAX_SHARD_BYTES = (1 << 32) - 1  # offsets have 32 bits

_IMAGE_WORDS = ("img", "image")  # extensions that are as likely to be meant as plain words
_DTYPE_CODES = {
    f"{kind}{bits}": bits + number
    for number, kind in enumerate(["uint", "int", "float"])
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_WRITTEN_AS = {"int64": "int", "str_int": "int", "str_float": "float64", "pil": "png"}
_SAME_COLUMNS = (
    "In MDS all samples have the same fields, of the same kinds; a tar or a .tdz lets them differ."
)


class MdsRow(NamedTuple):
    """A sample as the bytes of a shard."""

    columns: Columns
    parts: tuple[bytes, ...]  # the lengths that the columns leave open, then each value
    size: int


def _row(sample: Sample, settings: Settings) -> MdsRow:
    values = leaves(sample.values, "MDS", settings.warn)
    if sample.key is not None:
        values.insert(0, (Field((KEY_FIELD,), Kind.VALUE), sample.key))
    encoded: dict[str, tuple[str, bytes]] = {}
    for field, value in values:
        with refusing(field.path):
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
    if _header_bytes(columns, 1) + size > MAX_SHARD_BYTES:
        largest = max(names, key=lambda name: len(encoded[name][1]))
        raise RefusedSampleError("an MDS shard cannot reach 4 GiB; write a tar", field=largest)
    return MdsRow(columns, (struct.pack(f"<{len(lengths)}I", *lengths), *data), size)


def _description(columns: Columns, compression: str | None, **more: bool) -> bytes:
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
    return json.dumps(described | more).encode()


def _header_bytes(columns: Columns, rows: int) -> int:
    """The most that comes before the rows of a shard."""
    return 4 * (rows + 2) + _description_bytes(columns)


@lru_cache(64)
def _description_bytes(columns: Columns) -> int:
    size = len(_description(columns, "zstd"))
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


class MdsWriter(FormatWriter[MdsRow]):
    most_bytes = MAX_SHARD_BYTES

    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self._scratch = tempfile.TemporaryFile(dir=os.path.dirname(file.name))  # noqa: SIM115
        self._rows = (ZstdOutput if settings.is_compressed else Output)(self._scratch)
        self._bounds = array("q", [0])  # of the rows, from the start of the first
        self._columns: Columns = ()  # those of the first sample of the series

    def follow(self, previous: Self) -> None:
        self._columns = previous._columns

    @staticmethod
    def encode(sample: Sample, settings: Settings) -> MdsRow:
        return _row(sample, settings)

    def fits(self, sample: MdsRow, max_bytes: int) -> bool:
        # Checked here too, so that no shard ends for a refused sample.
        self._require_columns(sample.columns, self._columns)
        size = self._size_with(sample.columns, 1, sample.size)
        return size <= self.most_bytes and self._rows.has_room(size - self._bounds[-1], max_bytes)

    def add(self, sample: MdsRow) -> None:
        self._require_columns(sample.columns, self._columns)
        self._require_room(sample.columns, 1, sample.size)
        for part in sample.parts:
            self._rows.write(part)
        self._bounds.append(self._bounds[-1] + sample.size)
        self._columns = self._columns or sample.columns

    def check(self, batch: Sequence[MdsRow]) -> None:
        size = 0
        for row, sample in enumerate(batch):
            size += sample.size
            try:
                self._require_columns(sample.columns, self._columns or batch[0].columns)
                if self._settings.is_one_shard:
                    self._require_room(sample.columns, row + 1, size)
            except RefusedSampleError as error:
                error.row = row
                raise

    def mark(self) -> Callable[[], None]:
        bounds, cut_scratch = len(self._bounds), self._rows.mark()

        def take_back() -> None:
            cut_scratch()
            del self._bounds[bounds:]

        return take_back

    def finish(self, is_new_episode: bool) -> None:
        compression = "zstd" if self._settings.is_compressed else None
        mark = {NEW_EPISODE: True} if is_new_episode else {}
        described, rows = _description(self._columns, compression, **mark), len(self._bounds) - 1
        offsets = np.array(self._bounds) + 4 * (rows + 2) + len(described)
        whole = type(self._rows)(self._file)
        whole.write(rows.to_bytes(4, "little") + offsets.astype("<u4").tobytes() + described)
        whole.append(self._rows)
        whole.finish()

    def close(self) -> None:
        self._scratch.close()

    def _size_with(self, columns: Columns, rows: int, size: int) -> int:
        """Of the shard before compression, with more rows that have this size together."""
        header = _header_bytes(self._columns or columns, len(self._bounds) - 1 + rows)
        return header + self._bounds[-1] + size

    def _require_columns(self, columns: Columns, first: Columns) -> None:
        if columns != first:
            _require_alike(columns, first, "the first sample")
            earlier = self._settings.earlier_columns
            _require_alike(_as_written(columns), _as_written(earlier), "the shard before")

    def _require_room(self, columns: Columns, rows: int, size: int) -> None:
        if self._size_with(columns, rows, size) > self.most_bytes:
            remedy = (
                "Put a number in the name, such as %05d."
                if self._settings.is_one_shard
                else "Keep shorter runs together, or write a tar."
            )
            raise RefusedSampleError("an MDS shard cannot reach 4 GiB", remedy=remedy)


def _require_alike(columns: Columns, earlier: Columns, model: str) -> None:
    """Shards could each have their own columns, but no loader could batch their samples."""
    if columns == earlier or not earlier:
        return
    here, before = dict(columns), dict(earlier)
    for name in sorted(here | before):
        is_in_both = name in here and name in before
        if not is_in_both and any(other.startswith(f"{name}.") for other in here | before):
            cause = f"it holds more than JSON, and so is several columns, only here or in {model}"
        elif name not in here:
            cause = f"it is missing or null, but {model} has it"
        elif name not in before:
            cause = f"{model} lacks it"
        elif here[name].replace("jpeg", "png") != before[name].replace("jpeg", "png"):
            cause = f"it is stored as {here[name]}, but as {before[name]} in {model}"
        else:
            continue
        raise RefusedSampleError(cause, field=name, remedy=_SAME_COLUMNS)


def _as_written(columns: Columns) -> Columns:
    """With the encodings that tdfs gives to the values of those that only streaming writes."""
    return tuple(
        (name, "ndarray" if kind.startswith("ndarray:") else _WRITTEN_AS.get(kind, kind))
        for name, kind in columns
    )

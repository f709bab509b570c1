"""A sample as a row of MDS: a flat list of named values, each in one of streaming's encodings."""

import codecs
import json
import pickle
import struct
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer import (
    FILE_CODECS,
    KEY_FIELD,
    MAX_MDS_HEADER_BYTES,
    MAX_TENSOR_DIMS,
    Branch,
    Field,
    FileBytes,
    Kind,
    Opaque,
    RawNestedTensor,
    RawTensor,
    Stack,
    codec_of,
    extension_for,
    from_stored,
    mds_column_size,
    to_json,
    write_mds_numbers,
)
from tdfs.writing.target import ALLOW_PICKLE, RefusedSampleError, Sample, Settings, blaming
from tdfs.writing.typed import SAVER, as_tensor, check_depth, decoded, typed

Columns: TypeAlias = tuple[tuple[str, str], ...]  # names and encodings, in the order of the names

MAX_SHARD_BYTES = (1 << 32) - 1  # offsets have 32 bits

_IMAGE_WORDS = ("img", "image")  # extensions that are as likely to be meant as plain words


class MdsValue(NamedTuple):
    """One value as a column stores it."""

    encoding: str
    data: bytes


class MdsRow(NamedTuple):
    """A sample as the bytes of a shard."""

    columns: Columns
    parts: tuple[bytes, ...]  # the lengths that the columns leave open, then each value
    size: int


def mds_row(sample: Sample, settings: Settings) -> MdsRow:
    values = {} if sample.key is None else {KEY_FIELD: _key(sample.key)}
    for path, value in _Flattener(settings, sample.is_copy).values((), sample.content):
        if (name := ".".join(path)) in values:
            cause = f"two fields would be the column {name!r}; rename one, or write a .tdz"
            raise RefusedSampleError(cause, field="/".join(path))
        values[name] = value
    names = sorted(values)
    columns = tuple((name, values[name].encoding) for name in names)
    data = [values[name].data for name in names]
    sizes = zip(_sizes(columns), data, strict=True)
    lengths = [len(part) for size, part in sizes if size is None]
    size = 4 * len(lengths) + sum(map(len, data))
    if header_bytes(columns, 1) + size > MAX_SHARD_BYTES:
        largest = max(names, key=lambda name: len(values[name].data))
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
    return [mds_column_size(encoding) for _, encoding in columns]


def _key(key: str) -> MdsValue:
    with blaming((KEY_FIELD,)):
        return MdsValue("str", key.encode())


class _Flattener:
    """Finds the values in a sample, and chooses for each the encoding that gives it back."""

    def __init__(self, settings: Settings, is_copy: bool) -> None:
        self._settings, self._is_copy = settings, is_copy

    def values(
        self, path: tuple[str, ...], value: Any
    ) -> Iterator[tuple[tuple[str, ...], MdsValue]]:
        with blaming(path):
            check_depth(path)
            known = value if isinstance(value, MdsValue) else typed(value)
            match self._opened(known) if isinstance(known, FileBytes) else known:
                case MdsValue("pkl") if not self._settings.allow_pickle:
                    raise ValueError(f"it is a pickle. To keep it, pass {ALLOW_PICKLE}.")
                case MdsValue() as stored:
                    yield path, stored
                case Branch() as node:
                    for key, child in self._children(node).items():
                        yield from self.values((*path, key), child)
                case RawTensor() as tensor:
                    yield path, self._numbers(tensor, value)
                case Opaque(plain):
                    yield path, self._other(path, plain)
                case Stack():
                    raise TypeError("MDS cannot hold a lazy stack; write a .tdz")
                case RawNestedTensor():
                    raise TypeError("MDS cannot hold a nested tensor; write a .tdz")

    def _children(self, node: Branch) -> dict[str, Any]:
        if not node.children:
            raise ValueError("it has no fields, so MDS would have no trace of it; write a .tdz")
        if node.batch:
            self._settings.warn(
                "MDS keeps no batch sizes or dimension names: each TensorDict is one sample, "
                "and is read back with the batch size []"
            )
        return node.children

    def _opened(self, file: FileBytes) -> Any:
        """A file stays its bytes if MDS has an encoding for them, and is decoded if not."""
        field = Field((f".{file.extension.lower()}",), Kind.FILE)
        codec = codec_of(field)
        if codec.holds_images:
            return _image(file.extension, from_stored(field, bytes)(file.data))
        if codec is FILE_CODECS["pkl"]:
            return MdsValue("pkl", from_stored(field, bytes)(file.data))
        if codec is FILE_CODECS["json"]:
            text = from_stored(field, bytes)(file.data).removeprefix(codecs.BOM_UTF8)
            json.loads(text.decode())  # or streaming would fail on it later
            return MdsValue("json", text)
        return decoded(field, file.data, self._settings.allow_pickle)

    def _numbers(self, tensor: RawTensor, given: Any) -> MdsValue:
        if len(tensor.shape) > MAX_TENSOR_DIMS:
            raise ValueError(f"it has more than {MAX_TENSOR_DIMS} dimensions")
        if numbers := write_mds_numbers(tensor.dtype, tensor.shape, tensor.data):
            return MdsValue(*numbers)
        is_flag = (tensor.dtype, tensor.shape) == ("bool", ())
        if is_flag and (self._is_copy or isinstance(given, bool | np.bool_)):
            if self._is_copy:  # whoever packs cannot cast it
                self._settings.warn("MDS has no bool dtype, so single booleans are stored as JSON")
            return MdsValue("json", to_json(bool(tensor.array())))
        is_plain = isinstance(given, np.ndarray | np.generic | complex)
        remedy = "Write a .tdz" if self._is_copy else "Convert it, write a .tdz"
        self._require_pickle(f"MDS has no dtype {tensor.dtype}. {remedy}")
        return MdsValue("pkl", pickle.dumps(given if is_plain else as_tensor(tensor)))

    def _other(self, path: tuple[str, ...], value: Any) -> MdsValue:
        if isinstance(value, str):
            return MdsValue("str", value.encode())
        if isinstance(value, Decimal):
            return MdsValue("str_decimal", str(value).encode())
        if isinstance(value, bytes | bytearray | memoryview):
            extension = path[-1].rpartition(".")[2].lower()
            is_named = not self._is_copy and extension not in _IMAGE_WORDS
            if is_named and extension in FILE_CODECS and FILE_CODECS[extension].holds_images:
                return _image(extension, bytes(value))
            return MdsValue("bytes", bytes(value))
        if (codec := FILE_CODECS[extension_for(Opaque(value))]).holds_images:
            return MdsValue("png", codec.encode(value, SAVER))
        try:
            return MdsValue("json", to_json(value))
        except TypeError as error:
            self._require_pickle(f"{error}, so MDS would have to pickle it. Convert it")
        return MdsValue("pkl", pickle.dumps(value))

    def _require_pickle(self, refusal: str) -> None:
        if not self._settings.allow_pickle:
            raise TypeError(f"{refusal}, or pass {ALLOW_PICKLE}.")


def image_list(extension: str, files: list[bytes]) -> MdsValue:
    """It starts with four bytes that streaming does not use."""
    sizes = struct.pack(f"<{2 + len(files)}I", 0, len(files), *map(len, files))
    return MdsValue(f"list[{_image(extension, b'').encoding}]", b"".join([sizes, *files]))


def _image(extension: str, data: bytes) -> MdsValue:
    """Readers open an image by its content, so these two encodings serve for every format."""
    codec = codec_of(Field((f".{extension.lower()}",), Kind.FILE))
    return MdsValue("jpeg" if codec is FILE_CODECS["jpg"] else "png", data)

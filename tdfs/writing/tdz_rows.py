"""Samples and dense batches as rows of a `.tdz`, and whether rows can be stored by column."""

import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.limits import MAX_FIELD_BYTES, MAX_METADATA_BYTES, MAX_PATH_BYTES, MAX_TENSOR_DIMS
from indexer.names import escape_key
from indexer.schema import KEY_FIELD, Field, Kind
from tdfs.writing.base import ALLOW_PICKLE, BYTES, NESTED, FieldPath, Sample, refusing
from tdfs.writing.encoders import rgb_pixels
from tdfs.writing.flatten import is_pillow, tensor_bytes, to_json, typed

# Each row's bytes: a matrix, which may be the user's own tensor, or else a list of JSON texts.
Cells: TypeAlias = NDArray[np.uint8] | list[bytes]

LEAF_SUFFIX, META = ".memmap", "meta.json"
_RESERVED_KEYS = ("shape", "device", "_type")  # which tensordict's metadata uses for itself
JSON, _PICKLE = "json", "pickle"  # the kinds of non-tensor data once it is bytes

MAX_JSON_BYTES = MAX_METADATA_BYTES // 2


class Row(NamedTuple):
    """A sample's fields with their bytes. Parents come before children, and keys are sorted."""

    fields: tuple[Field, ...]
    data: tuple[bytes, ...]
    rank: int  # of its batch size


def row_of(sample: Sample, *, allow_pickle: bool) -> Row:
    values = sample.values
    if sample.key is not None and not any(f.kind == Kind.STACK and not f.path for f, _ in values):
        values = [*values, (Field((KEY_FIELD,), Kind.VALUE), sample.key)]
    stored, data = {}, {}
    for field, value in values:
        with refusing(field.path):
            stored[field.path], data[field.path] = _cell(field, value, allow_pickle)
    fields = _in_order(tuple(stored.values()))
    rank = next(at + len(f.shape) for at, f in enumerate(fields) if f.kind == Kind.NODE)
    return Row(fields, tuple(data.get(field.path, b"") for field in fields), rank)


def _cell(field: Field, value: Any, allow_pickle: bool) -> tuple[Field, bytes]:
    if is_pillow(value):
        field, value = typed(field.path, rgb_pixels(value))
    if field.kind == Kind.VALUE:
        field, value = _serialised(field, value, allow_pickle)
    elif field.kind in (Kind.TENSOR, Kind.NUMBERS):
        if len(field.shape) >= MAX_TENSOR_DIMS:
            raise ValueError(f"it has {MAX_TENSOR_DIMS} dimensions or more")
        field, value = Field(field.path, Kind.TENSOR, field.dtype, field.shape), value.tobytes()
    limit = MAX_JSON_BYTES if field.kind == JSON else MAX_FIELD_BYTES
    if len(value or b"") > limit:
        raise ValueError(f"it is over the limit of {limit} bytes")
    return field, value or b""


def _serialised(field: Field, value: Any, allow_pickle: bool) -> tuple[Field, bytes]:
    """Non-tensor data as tensordict saves it."""
    try:
        return field._replace(kind=JSON), to_json(value)
    except TypeError as error:
        if not allow_pickle:
            is_bytes = isinstance(value, BYTES)
            remedy = "Make it a tensor, write a tar or .mds" if is_bytes else "Convert it"
            raise TypeError(
                f"{error}, so a .tdz would have to pickle it. {remedy}, or pass {ALLOW_PICKLE}."
            ) from None
    return field._replace(kind=_PICKLE), pickle.dumps(value if field.shape else {"data": value})


@lru_cache(1024)
def _in_order(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """With a TensorDict for each parent that a flat format leaves unsaid, and all names checked."""
    parents = {(), *(field.path[:depth] for field in fields for depth in range(len(field.path)))}
    by_path = {path: Field(path, Kind.NODE) for path in parents} | {f.path: f for f in fields}
    for field in by_path.values():
        if field.path and isinstance(key := field.path[-1], str):
            with refusing(field.path):
                _check_key(key, field, by_path)
    return tuple(by_path[path] for path in sorted(by_path))


def _check_key(key: str, field: Field, by_path: dict[FieldPath, Field]) -> None:
    parent = field.path[:-1]
    if key in _RESERVED_KEYS or (key == "_names" and by_path[parent].dim_names):
        raise ValueError("tensordict keeps this name for its own metadata; rename the field")
    is_folder = field.kind not in (Kind.TENSOR, NESTED)
    stem = key.removesuffix(LEAF_SUFFIX)
    if (is_folder and (key == META or (stem != key and (*parent, stem) in by_path))) or (
        field.kind == NESTED and (*parent, f"{key}.shape") in by_path
    ):
        raise ValueError("a .tdz needs this name for another file; rename the field")
    if len("/".join(escape_key(str(step)) for step in field.path).encode()) > MAX_PATH_BYTES // 2:
        raise ValueError(f"its name is over the limit of {MAX_PATH_BYTES // 2} bytes")


@dataclass(frozen=True)
class ColumnLayout:
    """What some rows have in common. Columns are known by their position in `fields`."""

    fields: tuple[Field, ...]  # of the first row
    ragged: frozenset[int]  # tensors that differ in shape, and so become nested tensors
    list_lengths: dict[int, int]  # non-tensor columns that hold lists of one length alone
    json_bytes: int

    @classmethod
    def of(cls, row: Row) -> "ColumnLayout | None":
        if not _can_stack(row.fields):
            return None
        lengths = {
            position: length
            for position, field in enumerate(row.fields)
            if field.kind == JSON and not field.shape
            if (length := _list_length(row.data[position])) is not None
        }
        return cls(row.fields, frozenset(), lengths, _json_bytes(row))

    def with_row(self, row: Row) -> "ColumnLayout | None":
        ragged = frozenset() if row.fields == self.fields else _ragged(self.fields, row.fields)
        json_bytes = self.json_bytes + _json_bytes(row)
        if ragged is None or json_bytes > MAX_JSON_BYTES:
            return None
        lengths = {at: n for at, n in self.list_lengths.items() if _list_length(row.data[at]) == n}
        return replace(
            self, ragged=self.ragged | ragged, list_lengths=lengths, json_bytes=json_bytes
        )

    @property
    def is_loadable(self) -> bool:
        """tensordict takes a column of equally long lists for another batch dimension."""
        return not self.list_lengths


@lru_cache(1024)
def _can_stack(fields: tuple[Field, ...]) -> bool:
    batches = _batches(fields)
    return all(
        field.kind in (Kind.NODE, Kind.TENSOR)
        or (field.kind == JSON and field.shape == batches.get(field.path[:-1]))
        for field in fields
    )


@lru_cache(1024)
def _ragged(first: tuple[Field, ...], other: tuple[Field, ...]) -> frozenset[int] | None:
    """The columns that differ, if a nested tensor can hold each."""
    if len(first) != len(other):
        return None
    batches, paths = _batches(first), {field.path for field in first}
    differing = [at for at, field in enumerate(first) if field != other[at]]
    for one, another in ((first[at], other[at]) for at in differing):
        if (
            one.kind != Kind.TENSOR
            or one._replace(shape=another.shape) != another
            or len(one.shape) != len(another.shape)
            or 0 in one.shape + another.shape
            or batches[one.path[:-1]]
            or (*one.path[:-1], f"{one.path[-1]}.shape") in paths  # the name of its shape table
        ):
            return None
    return frozenset(differing)


def _batches(fields: tuple[Field, ...]) -> dict[FieldPath, tuple[int, ...]]:
    return {field.path: field.shape for field in fields if field.kind == Kind.NODE}


def _list_length(text: bytes) -> int | None:
    return len(json.loads(text)) if text.startswith(b"[") else None


def _json_bytes(row: Row) -> int:
    cells = zip(row.fields, row.data, strict=True)
    return sum(len(data) + 1 for field, data in cells if field.kind == JSON)


class DenseRows(Sequence[Row]):
    """Rows that all have the fields of the first, kept by column and never taken apart."""

    def __init__(self, first: Row, columns: list[Cells]) -> None:
        self.fields, self.columns, self._rank = first.fields, columns, first.rank
        self.tensor_bytes = sum(c.shape[1] for c in columns if not isinstance(c, list))  # of a row
        texts = [column for column in columns if isinstance(column, list)]
        self.json_columns = len(texts)
        self._json_ends = np.zeros(len(self) + 1, np.int64)
        for column in texts:
            self._json_ends[1:] += np.cumsum(list(map(len, column)))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        return Row(self.fields, tuple(bytes(column[row]) for column in self.columns), self._rank)

    def json_bytes(self, rows: range) -> int:
        return int(self._json_ends[rows.stop] - self._json_ends[rows.start])


def dense_rows(batch: Any, first: Row) -> DenseRows | None:
    """None if the rows may differ in more than their values, or if one may be refused."""
    values = dict(_entries(batch, ()))
    if values.keys() != {field.path for field in first.fields}:
        return None
    columns = []
    for field in first.fields:
        cells = _dense_cells(field, values[field.path], len(batch))
        if cells is None:
            return None
        columns.append(cells)
    return DenseRows(first, columns)


def _entries(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    import tensordict

    if tensordict.is_tensorclass(value) and not tensordict.utils.is_non_tensor(value):
        value = value.to_tensordict(retain_none=False)
    yield path, value
    if isinstance(value, tensordict.TensorDict):
        for key, child in value.items():
            yield from _entries(child, (*path, key))


def _dense_cells(field: Field, value: Any, rows: int) -> Cells | None:
    import tensordict
    import torch

    if field.kind == Kind.NODE and isinstance(value, tensordict.TensorDict):
        return np.empty((rows, 0), np.uint8)
    if field.kind == JSON and tensordict.utils.is_non_tensor(value):
        return _texts(field, value, rows)
    if field.kind != Kind.TENSOR or not isinstance(value, torch.Tensor):
        return None
    if value.is_nested or value.layout is not torch.strided or value.shape != (rows, *field.shape):
        return None
    return tensor_bytes(value).reshape(rows, -1)


def _texts(field: Field, value: Any, rows: int) -> list[bytes] | None:
    import tensordict

    is_stack = isinstance(value, tensordict.NonTensorStack)
    texts = []
    try:
        for member, data in (typed((), one) for one in (value.unbind(0) if is_stack else [value])):
            if member.kind != Kind.VALUE or member.shape != field.shape:
                return None
            if field.path == (KEY_FIELD,) and not isinstance(data, str):
                return None
            texts.append(to_json(data))
    except (TypeError, ValueError, RecursionError):
        return None  # taken row by row, the value is pickled, or refused by name
    if max(map(len, texts)) > MAX_JSON_BYTES:
        return None
    return texts if is_stack else texts * rows

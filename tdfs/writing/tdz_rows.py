"""A sample as a row of a `.tdz`, and whether rows can be stored by column."""

import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from indexer import (
    FILE_CODECS,
    KEY_FIELD,
    LEAF_SUFFIX,
    MAX_FIELD_BYTES,
    MAX_METADATA_BYTES,
    MAX_PATH_BYTES,
    MAX_TENSOR_DIMS,
    META,
    RESERVED_KEYS,
    Branch,
    Field,
    FileBytes,
    Kind,
    Opaque,
    RawNestedTensor,
    RawTensor,
    Stack,
    Typed,
    codec_of,
    escape_key,
    extension_for,
    from_stored,
    to_json,
)
from tdfs.writing.target import ALLOW_PICKLE, FieldPath, Sample, blaming
from tdfs.writing.typed import check_depth, decoded, typed

MAX_JSON_BYTES = MAX_METADATA_BYTES // 2


class Row(NamedTuple):
    """A sample's fields with their bytes. Parents come before children, and keys are sorted."""

    fields: tuple[Field, ...]
    data: tuple[bytes, ...]
    rank: int  # of its batch size


def row_of(sample: Sample, *, allow_pickle: bool) -> Row:
    content = sample.content
    if sample.key is not None and isinstance(content, Branch):
        children = {**content.children, KEY_FIELD: Opaque(sample.key)}
        content = Branch(children, content.batch, content.dim_names)
    fields, data = zip(*_cells((), content, allow_pickle), strict=True)
    return Row(fields, data, _rank(content))


def _rank(value: Branch | Stack) -> int:
    return len(value.batch) if isinstance(value, Branch) else 1 + _rank(value.members[0])


def _cells(path: FieldPath, value: Any, allow_pickle: bool) -> Iterator[tuple[Field, bytes]]:
    with blaming(path):
        check_depth(path)
        match _without_files(typed(value), allow_pickle):
            case Branch() as node:
                yield Field(path, Kind.NODE, "", node.batch, node.dim_names), b""
                for key in sorted(node.children):
                    cells = list(_cells((*path, key), node.children[key], allow_pickle))
                    with blaming((*path, key)):
                        _check_key(key, *cells[0], node)
                    yield from cells
            case Stack(members, dim, dim_name):
                yield Field(path, Kind.STACK, "", (dim,), (dim_name,)), b""
                for number, member in enumerate(members):
                    yield from _cells((*path, number), member, allow_pickle)
            case RawTensor(dtype, shape, data):
                if len(shape) >= MAX_TENSOR_DIMS:
                    raise ValueError(f"it has {MAX_TENSOR_DIMS} dimensions or more")
                yield Field(path, Kind.TENSOR, dtype, shape), data
            case RawNestedTensor(dtype, table, data):
                yield Field(path, Kind.NESTED, dtype, table), data
            case Opaque() as opaque:
                encoding, data = _non_tensor(opaque, allow_pickle)
                yield Field(path, encoding, "", opaque.batch), data


def _without_files(value: Typed, allow_pickle: bool) -> Typed:
    """Files and images become what the Dataset would decode from them."""
    if isinstance(value, Opaque) and (pixels := FILE_CODECS[extension_for(value)].pixels):
        return typed(pixels(value.value))
    if not isinstance(value, FileBytes):
        return value
    field = Field((f".{value.extension.lower()}",), Kind.FILE)
    if read_pixels := codec_of(field).pixels:
        return typed(from_stored(field, read_pixels)(value.data))
    return decoded(field, value.data, allow_pickle)


def _non_tensor(opaque: Opaque, allow_pickle: bool) -> tuple[str, bytes]:
    try:
        return Kind.JSON, to_json(opaque.value)
    except TypeError as error:
        if not allow_pickle:
            is_bytes = isinstance(opaque.value, bytes | bytearray | memoryview)
            remedy = "Make it a tensor, write a tar or .mds" if is_bytes else "Convert it"
            raise TypeError(
                f"{error}, so a .tdz would have to pickle it. {remedy}, or pass {ALLOW_PICKLE}."
            ) from None
    if opaque.batch:
        return Kind.PICKLE, pickle.dumps(opaque.value)
    return Kind.PICKLED_DATA, pickle.dumps({"data": opaque.value})


def _check_key(key: str, field: Field, data: bytes, parent: Branch) -> None:
    if key in RESERVED_KEYS or (key == "_names" and parent.dim_names):
        raise ValueError("tensordict keeps this name for its own metadata; rename the field")
    is_folder = field.kind not in (Kind.TENSOR, Kind.NESTED)
    stem = key.removesuffix(LEAF_SUFFIX)
    if (is_folder and (key == META or (stem != key and stem in parent.children))) or (
        field.kind == Kind.NESTED and f"{key}.shape" in parent.children
    ):
        raise ValueError("a .tdz needs this name for another file; rename the field")
    path = "/".join(escape_key(str(step)) for step in field.path)
    if len(path.encode()) > MAX_PATH_BYTES // 2:
        raise ValueError(f"its name is over the limit of {MAX_PATH_BYTES // 2} bytes")
    limit = MAX_JSON_BYTES if field.kind == Kind.JSON else MAX_FIELD_BYTES
    if len(data) > limit:
        raise ValueError(f"it is over the limit of {limit} bytes")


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
            if field.kind == Kind.JSON and not field.shape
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
        or (field.kind == Kind.JSON and field.shape == batches.get(field.path[:-1]))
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
    return sum(len(data) + 1 for field, data in cells if field.kind == Kind.JSON)

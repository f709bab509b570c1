"""Writing a `.tdz`.

Its layout depends on all its rows, so they wait in a scratch file until the last has come.
"""

import json
import os
import struct
import tempfile
import zipfile
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from indexer.names import NEW_EPISODE, escape_key
from indexer.schema import Field, Kind
from tdfs.writing.base import NESTED, ClashError, FieldPath, FormatWriter, Sample, Settings
from tdfs.writing.tdz_rows import (
    JSON,
    LEAF_SUFFIX,
    MAX_JSON_BYTES,
    META,
    ColumnLayout,
    DenseRows,
    Row,
    dense_rows,
    row_of,
)

Chunks: TypeAlias = Iterable[bytes | memoryview]

_CHUNK = 1 << 20
_MOST_IN_MEMORY = 256 << 20
_LEAST_WORTH_HOLDING = 64 << 10
_ALIGNMENT = 64  # of tensors in the file, so that tensordict can map them
_PADDING = struct.Struct("<HH")
_PADDING_ID = 0x6474
_LOCAL_HEADER = 30 + 20  # with its zip64 block
_CENTRAL_HEADER = 46 + 28
_END_RECORDS = 56 + 20 + 22
_LONGEST_ROW_FOLDER = "2147483647/"
_GROWTH_BY_STACKING = 32  # of a field's metadata, when it gains the dimension of the rows
_NEXT_TEXT = b"\n"  # between JSON values in the scratch file, none of which holds one
_LAZY_ROOT = Field((), Kind.STACK, "", (0,), (None,))
_STACKED_PICKLE = "pickle.pkl"
_MODULES = {
    "TensorDict": "_td",
    "LazyStackedTensorDict": "_lazy",
    "NonTensorStack": "tensorclass",
    "NonTensorData": "tensorclass",
}


class TdzWriter(FormatWriter[Row]):
    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        self._file = file
        self._scratch = _Scratch(os.path.dirname(file.name))
        # The scratch file is a series of blocks. A block has a cell for each field, with the
        # values of one row, or of many rows of a dense batch.
        self._block_rows = array("q")
        self._data_bytes = 0
        self._rows: list[tuple[Field, ...]] = []
        self._distinct: dict[tuple[Field, ...], tuple[Field, ...]] = {}
        self._columns: ColumnLayout | None = None
        self._rank = 0
        self._lazy_overhead = _overhead((_LAZY_ROOT,))

    @staticmethod
    def encode(sample: Sample, settings: Settings) -> Row:
        return row_of(sample, allow_pickle=settings.allow_pickle)

    @staticmethod
    def encode_batch(batch: Any, first: Row) -> DenseRows | None:
        return dense_rows(batch, first)

    def fits(self, sample: Row, max_bytes: int) -> bool:
        columns = self._columns_with(sample)
        if columns and columns.is_loadable:
            overhead = _overhead_by_column(columns, len(self._rows) + 1)
        else:
            overhead = self._lazy_overhead + _overhead(sample.fields)
        return self._data_bytes + sum(map(len, sample.data)) + overhead + _END_RECORDS <= max_bytes

    def add(self, sample: Row) -> None:
        self.check([sample])
        self._columns, self._rank = self._columns_with(sample), sample.rank
        self._add_block(sample.fields, sample.data, 1)
        self._data_bytes += sum(map(len, sample.data))

    def check(self, batch: Sequence[Row]) -> None:
        if self._rows and (rank := batch[0].rank) != self._rank:
            raise ClashError(
                f"its batch size has {rank} dimensions, but those before it in the shard "
                f"have {self._rank}. To write each row of a batch, use extend."
            )

    def add_following(self, batch: Sequence[Row], rows: range, max_bytes: int | None) -> int:
        columns = self._columns
        if not (isinstance(batch, DenseRows) and columns and columns.is_loadable):
            return 0

        def data_bytes(count: int) -> int:
            return count * batch.tensor_bytes + batch.json_bytes(rows[:count])

        def json_bytes(count: int) -> int:
            return columns.json_bytes + batch.json_bytes(rows[:count]) + count * batch.json_columns

        def is_too_many(count: int) -> bool:
            overhead = _overhead_by_column(columns, len(self._rows) + count) + _END_RECORDS
            size = self._data_bytes + data_bytes(count) + overhead
            return json_bytes(count) > MAX_JSON_BYTES or bool(max_bytes and size > max_bytes)

        count = bisect_left(range(1, len(rows) + 1), True, key=is_too_many)
        if count:
            parts = (column[rows.start : rows.start + count] for column in batch.columns)
            cells = (_NEXT_TEXT.join(p) if isinstance(p, list) else p.ravel().data for p in parts)
            self._add_block(batch.fields, cells, count)
            self._columns = replace(columns, json_bytes=json_bytes(count))
            self._data_bytes += data_bytes(count)
        return count

    def mark(self) -> Callable[[], None]:
        blocks, cells, rows = len(self._block_rows), len(self._scratch), len(self._rows)
        columns = self._columns

        def take_back() -> None:
            del self._block_rows[blocks:], self._rows[rows:]
            self._scratch.keep_first(cells)
            self._columns = columns

        return take_back

    def finish(self, is_new_episode: bool) -> None:
        self._scratch.flush()
        columns = self._columns
        files = self._by_column(columns) if columns and columns.is_loadable else self._by_row()
        with zipfile.ZipFile(self._file, "w") as archive:
            for path, chunks in files:
                with archive.open(self._member(path), "w", force_zip64=True) as member:
                    for chunk in chunks:
                        member.write(chunk)
            if is_new_episode:
                archive.filelist[-1].comment = NEW_EPISODE.encode()

    def close(self) -> None:
        self._scratch.close()

    def _columns_with(self, row: Row) -> ColumnLayout | None:
        if not self._rows:
            return ColumnLayout.of(row)
        return self._columns.with_row(row) if self._columns else None

    def _add_block(self, fields: tuple[Field, ...], cells: Chunks, rows: int) -> None:
        for data in cells:
            self._scratch.append(data, may_hold=rows > 1)
        self._block_rows.append(rows)
        self._rows += [self._distinct.setdefault(fields, fields)] * rows
        self._lazy_overhead += _overhead(fields) * rows

    def _by_row(self) -> Iterator[tuple[str, Chunks]]:
        yield from _saved_files([(_LAZY_ROOT, ())], "")
        first_cell, first_row = 0, 0
        for rows in self._block_rows:
            fields = self._rows[first_row]
            columns = [self._values(at, field, rows) for at, field in enumerate(fields, first_cell)]
            for number, values in enumerate(zip(*columns, strict=True), first_row):
                yield from _saved_files(zip(fields, values, strict=True), f"{number}/")
            first_cell, first_row = first_cell + len(fields), first_row + rows

    def _values(self, cell: int, field: Field, rows: int) -> Iterator[Chunks]:
        """Each row's part of a cell."""
        if field.kind == JSON:
            return ([text] for text in b"".join(self._scratch.read(cell)).split(_NEXT_TEXT))
        return (self._scratch.read(cell, row, rows) for row in range(rows))

    def _by_column(self, columns: ColumnLayout) -> Iterator[tuple[str, Chunks]]:
        return _saved_files((self._column(columns, at) for at in range(len(columns.fields))), "")

    def _column(self, columns: ColumnLayout, position: int) -> tuple[Field, Chunks]:
        field = columns.fields[position]
        cells = range(position, len(self._scratch), len(columns.fields))
        if position in columns.ragged:
            shapes = chain.from_iterable(row[position].shape for row in self._rows)
            field = field._replace(kind=NESTED, shape=(len(field.shape), *shapes))
        else:
            names = (None, *field.dim_names) if field.dim_names else ()
            field = field._replace(shape=(len(self._rows), *field.shape), dim_names=names)
        if field.kind == JSON:
            texts = (bytes(c).replace(_NEXT_TEXT, b",") for c in self._joined(cells, _NEXT_TEXT))
            return field, chain([b"["], texts, [b"]"])
        return field, self._joined(cells, b"")

    def _joined(self, cells: range, separator: bytes) -> Chunks:
        """Small pieces are gathered, since each chunk costs a call of `zipfile`."""
        gathered = bytearray()
        for cell in cells:
            if cell != cells[0]:
                gathered += separator
            for piece in self._scratch.read(cell):
                if len(gathered) + len(piece) < _CHUNK:
                    gathered += piece
                else:
                    yield from (bytes(gathered), piece)
                    gathered.clear()
        yield bytes(gathered)

    def _member(self, path: str) -> zipfile.ZipInfo:
        member = zipfile.ZipInfo(path)
        member.external_attr = 0o100644 << 16
        if path.endswith(LEAF_SUFFIX):
            header = _LOCAL_HEADER + len(path.encode()) + _PADDING.size
            padding = -(self._file.tell() + header) % _ALIGNMENT
            member.extra = _PADDING.pack(_PADDING_ID, padding) + bytes(padding)
        return member


class _Scratch:
    """Numbered cells of bytes, in a temporary file.

    Passing through the file is a third of the cost of writing a dense batch, so the first of
    their cells are held in memory instead.
    """

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._bounds = array("q", [0])  # of each cell in the file
        self._held: dict[int, memoryview] = {}
        self._room = _MOST_IN_MEMORY

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def append(self, data: bytes | memoryview, *, may_hold: bool) -> None:
        if may_hold and _LEAST_WORTH_HOLDING <= len(data) <= self._room:
            # NumPy asks for huge pages, which makes the copy several times as fast.
            self._held[len(self)] = np.frombuffer(data, np.uint8).copy().data
            self._room -= len(data)
            data = b""
        self._bounds.append(self._bounds[-1] + self._file.write(data))

    def keep_first(self, cells: int) -> None:
        """Forget the others. Only reading may follow."""
        del self._bounds[cells + 1 :]

    def flush(self) -> None:
        self._file.flush()

    def read(self, cell: int, part: int = 0, parts: int = 1) -> Iterator[bytes | memoryview]:
        """A cell, or one of its equal parts, in chunks."""
        held = self._held.get(cell)
        first, last = (0, len(held)) if held else self._bounds[cell : cell + 2]
        size = (last - first) // parts
        start, end = first + size * part, first + size * (part + 1)
        while start < end:
            most = min(end - start, _CHUNK)
            chunk = held[start:][:most] if held else os.pread(self._file.fileno(), most, start)
            if not chunk:
                raise OSError("the scratch file was cut short")
            start += len(chunk)
            yield chunk

    def close(self) -> None:
        self._held.clear()
        self._file.close()


@lru_cache(1024)
def _overhead(fields: tuple[Field, ...]) -> int:
    """The most that a row's files take beyond its cells."""
    files = _saved_files(((field, ()) for field in fields), _LONGEST_ROW_FOLDER)
    return sum(_member_overhead(path) + sum(map(len, chunks)) for path, chunks in files)


def _overhead_by_column(columns: ColumnLayout, rows: int) -> int:
    fields = columns.fields
    commas = rows * sum(field.kind == JSON for field in fields)
    shape_tables = sum(
        _overhead((fields[0], fields[at]._replace(path=("/".join(fields[at].name),))))
        + 8 * rows * len(fields[at].shape)
        for at in columns.ragged
    )
    return _overhead(fields) + _GROWTH_BY_STACKING * len(fields) + commas + shape_tables


def _member_overhead(path: str) -> int:
    """The name and any padding are in both of a member's headers."""
    padding = _PADDING.size + _ALIGNMENT if path.endswith(LEAF_SUFFIX) else 0
    return _LOCAL_HEADER + _CENTRAL_HEADER + 2 * (len(path.encode()) + padding)


def _saved_files(cells: Iterable[tuple[Field, Chunks]], top: str) -> Iterator[tuple[str, Chunks]]:
    """Path and content of the files that tensordict would save under `top`, parents first."""
    metas: dict[FieldPath, tuple[str, dict[str, Any]]] = {}
    for field, chunks in cells:
        path = top + "/".join(escape_key(str(step)) for step in field.path)
        if field.path and isinstance(key := field.path[-1], str):
            metas[field.path[:-1]][1][key] = _entry(field)
        if field.is_branch:
            metas[field.path] = f"{path}/" if field.path else top, _branch_meta(field)
        elif field.kind in (Kind.TENSOR, NESTED):
            yield from _tensor_files(path, field, chunks)
        else:
            yield from _non_tensor_files(f"{path}/", field, chunks)
    for folder, meta in metas.values():
        yield folder + META, [json.dumps(meta).encode()]


def _class_of(field: Field) -> str:
    if field.is_branch:
        return "TensorDict" if field.kind == Kind.NODE else "LazyStackedTensorDict"
    return "NonTensorStack" if field.shape else "NonTensorData"


def _type_meta(field: Field) -> dict[str, Any]:
    name = _class_of(field)
    return {"_type": f"<class 'tensordict.{_MODULES[name]}.{name}'>"}


def _entry(field: Field) -> dict[str, Any]:
    """What the parent's metadata says of the field."""
    if field.kind not in (Kind.TENSOR, NESTED):
        return {"type": _class_of(field)}
    shape, is_nested = field.shape, field.kind == NESTED
    if is_nested:
        shape = (len(shape) - 1) // shape[0], shape[0]
    dtype = f"torch.{field.dtype}"
    return {"device": "cpu", "shape": shape, "dtype": dtype, "is_nested": is_nested}


def _branch_meta(field: Field) -> dict[str, Any]:
    meta = _type_meta(field)
    if field.kind == Kind.STACK:
        return meta | {"stack_dim": field.shape[0], "stack_dim_name": field.dim_names[0]}
    names = {"_names": field.dim_names} if any(field.dim_names) else {}
    return meta | {"shape": field.shape, "device": "cpu", **names}


def _tensor_files(path: str, field: Field, chunks: Chunks) -> Iterator[tuple[str, Chunks]]:
    if field.kind == NESTED:
        table = field.shape[1:]
        yield f"{path}.shape{LEAF_SUFFIX}", [struct.pack(f"<{len(table)}q", *table)]
    if field.kind == NESTED or 0 not in field.shape:
        yield path + LEAF_SUFFIX, chunks


def _non_tensor_files(folder: str, field: Field, chunks: Chunks) -> Iterator[tuple[str, Chunks]]:
    meta = _type_meta(field)
    if field.shape:
        meta |= {"stack_dim": 0, "device": None}
    else:
        meta |= {"_metadata": None, "_is_non_tensor": True}
    if field.kind == JSON:
        opening = json.dumps(meta).removesuffix("}") + ', "data": '
        yield folder + META, chain([opening.encode()], chunks, [b"}"])
        return
    if field.shape:
        meta["data"] = _STACKED_PICKLE
    yield folder + META, [json.dumps(meta).encode()]
    yield folder + (_STACKED_PICKLE if field.shape else "other.pickle"), chunks

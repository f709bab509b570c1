"""Arrow IPC files and streams, whose values lie in the shard as they do in memory.

pyarrow reads a record batch only whole. So its header is read here, from FlatBuffers whose fields
are numbered in Arrow's Message.fbs and File.fbs, and pyarrow is given a body in which just the
wanted buffers have been filled in. Large values are left where they lie.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from indexer.errors import damaged
from indexer.formats.base import Scan
from indexer.formats.columnar import cached_arrays
from indexer.formats.columnar.file import DECODED_ITEM_BYTES, ColumnarFile, LeafSummary, ShardFile
from indexer.formats.columnar.leaves import Leaf, array_at, leaves_of, nodes_of
from indexer.schema import Integers, Kind
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream

_LARGE_VALUE = 128  # bytes on average; the cache has 24 for each in any case
_LIKELY_COMPRESSION = 4
_MEMORY_PER_NODE = 2 << 10
_STRINGS = ("string", "large_string", "binary", "large_binary")
_VIEWS = ("string_view", "binary_view")

_FILE_MARK = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"  # before a message's length, unless its writer is old
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3  # fields of a Message
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3  # types of header
_LENGTH, _NODES, _BUFFERS, _COMPRESSION, _VARIADIC_COUNTS = range(5)  # fields of a RecordBatch
_RECORD_BATCHES = 3  # a field of the Footer


class _Table:
    """The table that the pointer at `pointer` leads to. Nonsense raises `struct.error` or such."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)
        layout = self._start - self._unpack("<i", self._start)
        count = self._unpack("<H", layout) // 2 - 2
        self._places = dict(enumerate(struct.unpack_from(f"<{count}H", data, layout + 4)))

    def has(self, field: int) -> bool:
        return bool(self._places.get(field))

    def number(self, field: int, form: str) -> int:
        return self._unpack(form, self._start + self._places[field]) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._start + self._places[field])

    def matrix(self, field: int, width: int) -> Integers:
        """A vector of structs, each as long as `width` integers of 64 bits."""
        if not self.has(field):
            return np.zeros((0, width), np.int64)
        start = self._follow(self._start + self._places[field])
        count = width * self._unpack("<I", start)
        return np.frombuffer(self._data, "<i8", count, start + 4).reshape(-1, width)

    def _follow(self, pointer: int) -> int:
        return pointer + self._unpack("<I", pointer)

    def _unpack(self, form: str, offset: int) -> int:
        return int(struct.unpack_from(form, self._data, offset)[0])


class _Batch(NamedTuple):
    """Where the arrays of some rows lie."""

    rows: int
    body: int
    end: int
    nodes: Integers  # the length of each array, and how many nulls it has
    buffers: Integers  # the offset of each in the shard, and its size
    first_buffers: Integers  # the number of each node's first, and then how many there are
    is_compressed: bool  # or in another order of bytes

    def data_buffer(self, leaf: Leaf) -> int:
        """The number of the one that has a flat leaf's values."""
        return (
            self.first_buffers.item(leaf.content_node + 1 if leaf.is_file else leaf.nodes.stop) - 1
        )


class _SparseFile(ShardFile):
    """Within the body of `batch`, all but the `wanted` buffers read as zeros."""

    batch: _Batch | None = None
    wanted: Integers  # an offset and a size for each
    skips: Mapping[int, int] = {}  # a read at one of these offsets goes on to the other

    def read(self, size: int | None = -1) -> Any:
        while self._position in self.skips:
            self._position = self.skips[self._position]
        return super().read(size)

    def _read(self, offset: int, size: int) -> Any:
        if not (self.batch and self.batch.body < offset + size <= self.batch.end):
            return super()._read(offset, size)
        wanted = np.vstack([(0, self.batch.body), self.wanted])  # its header may come along
        starts = wanted[:, 0].clip(min=offset)
        sizes = wanted.sum(axis=1).clip(max=offset + size) - starts
        starts, sizes = starts[sizes > 0].tolist(), sizes[sizes > 0].tolist()
        data = np.zeros(size, np.uint8).data  # which takes memory only where it is filled
        for start, piece in zip(starts, self._stream.read_many(starts, sizes), strict=True):
            data[start - offset : start - offset + len(piece)] = piece
        return data


class ArrowFile(ColumnarFile):
    """A file's footer lists its batches. Finding a stream's takes a read for each."""

    label, locates_by_group = "Arrow", False

    def __init__(self, stream: ShardStream, scan: Scan | None = None) -> None:
        super().__init__(stream)
        self._is_file = stream.read_within(0, len(_FILE_MARK), "the first message") == _FILE_MARK
        with ShardFile(stream) as file:
            schema = self._reader(file, ensure_native_endian=False).schema
        self._is_native = schema.equals(pa.schema(list(schema)))  # in its order of bytes
        self.leaves, self._nodes = leaves_of(schema), nodes_of(schema)
        self._buffer_counts = np.array([_buffer_count(kind) for kind in self._nodes], np.int64)
        self._views = [at for at, kind in enumerate(self._nodes) if str(kind) in _VIEWS]
        self.held_bytes = _MEMORY_PER_NODE * len(self._nodes)
        if scan is None:
            found = self._in_footer() if self._is_file else list(self._walk())
            self._kept["batches"] = np.array(found, np.int64).reshape(-1, 2)
        self._ranges = (scan.arrays if scan else self._kept)["batches"]

    def summary(self) -> tuple[list[int], list[LeafSummary]]:
        nulls, sizes = np.zeros((2, len(self._nodes)), np.int64)
        group_rows, is_plain = [], True
        for batch in self._batches(self._ranges[:, 0].tolist()):
            group_rows.append(batch.rows)
            ends = np.append(0, batch.buffers[:, 1].cumsum())[batch.first_buffers]
            stored = np.diff(ends) * (_LIKELY_COMPRESSION if batch.is_compressed else 1)
            sizes += np.maximum(stored, DECODED_ITEM_BYTES * batch.nodes[:, 0])
            nulls += batch.nodes[:, 1]
            is_plain &= not batch.is_compressed
        return group_rows, [
            self._summary_of(leaf, sum(group_rows), int(sizes[leaf.nodes].sum()), nulls, is_plain)
            for leaf in self.leaves
        ]

    def read(
        self, leaves: Sequence[Leaf], in_place: Sequence[bool], group_rows: dict[int, int]
    ) -> Iterator[list[Any]]:
        batches = list(self._batches(self._ranges[list(group_rows), 0].tolist()))
        located = [leaf for leaf, flag in zip(leaves, in_place, strict=True) if flag]
        for batch, rows in zip(batches, group_rows.values(), strict=True):
            is_flat = all(self._lies_flat(leaf, batch.nodes[:, 1]) for leaf in located)
            if batch.rows != rows or not is_flat or (located and batch.is_compressed):
                raise self.not_as_indexed("record batches")
        places, columns = [leaf.places for leaf in leaves], None
        if any(batch.is_compressed for batch in batches):
            # Zeros cannot be decompressed, so pyarrow chooses, and copies, whole columns.
            wanted = [batch.buffers for batch in batches]
            columns = sorted({column for column, *_ in places})
            places = [(columns.index(column), *inner) for column, *inner in places]
        else:
            wanted = [self._wanted(batch, leaves, located) for batch in batches]
            if self.stream.origin.is_remote and wanted:
                self.stream.prefetch(*np.concatenate(wanted).T.tolist())
        with _SparseFile(self.stream) as file:
            reader = self._reader(file, included_fields=columns)
            for group, file.batch, file.wanted in zip(group_rows, batches, wanted, strict=True):
                found = (
                    reader.get_batch(group) if self._is_file else self._next(reader, file, group)
                )
                found.validate()
                yield [
                    self._locate(leaf, array_at(found, own), file.batch)
                    if flag
                    else _checked_copy(leaf, array_at(found, own))
                    for leaf, own, flag in zip(leaves, places, in_place, strict=True)
                ]

    def _reader(self, file: ShardFile, **options: Any) -> Any:
        open_reader = pa.ipc.open_file if self._is_file else pa.ipc.open_stream
        return open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False, **options))

    def _next(self, reader: Any, file: _SparseFile, group: int) -> Any:
        """A stream's reader meets only what lies between earlier batches: their dictionaries."""
        first = self._ranges[:, 0].searchsorted(file.tell())
        file.skips = dict(self._ranges[first:group].tolist())
        batch = reader.read_next_batch()
        if file.tell() != self._ranges[group, 1]:
            raise self.not_as_indexed("record batches")
        return batch

    def _in_footer(self) -> Integers:
        """Where each batch starts. Only a stream needs their ends."""
        end = self.stream.size - len(_FILE_MARK) - 4
        length = int.from_bytes(self.stream.read(end, 4), "little")
        footer = _Table(self.stream.read_within(end - length, length, "the footer"))
        return footer.matrix(_RECORD_BATCHES, 3)[:, [0, 0]]

    def _walk(self) -> Iterator[tuple[int, int]]:
        """Where each batch starts and ends."""
        offset = 0
        while offset < self.stream.size:
            message, _, end = _message(self.stream, offset)
            if not message:
                if end < self.stream.size:
                    self._oddities["Arrow streams with other data after their end, ignored"] = 1
                return
            if message.number(_HEADER_TYPE, "<B") == _RECORD_BATCH:
                yield offset, end
            offset = end
        self._oddities["Arrow streams with no end mark, which may have been cut short"] = 1

    def _batches(self, offsets: list[int]) -> Iterator[_Batch]:
        inside = [offset for offset in offsets if 0 <= offset < self.stream.size]
        self.stream.prefetch(inside, [1] * len(inside))
        for offset in offsets:
            message, body, end = _message(self.stream, offset)
            if not message or message.number(_HEADER_TYPE, "<B") != _RECORD_BATCH:
                raise damaged(self.stream.name, offset, "a record batch is missing")
            header, counts = message.table(_HEADER), self._buffer_counts.copy()
            counts[self._views] += header.matrix(_VARIADIC_COUNTS, 1)[:, 0]
            rows, nodes = header.number(_LENGTH, "<q"), header.matrix(_NODES, 2)
            buffers, first = header.matrix(_BUFFERS, 2), np.append(0, counts.cumsum())
            if (
                (len(nodes), len(buffers)) != (len(self._nodes), first[-1])
                or (nodes[:1, 0] != rows).any()
                or ((buffers < 0) | (buffers > end - body - buffers[:, ::-1])).any()
            ):
                raise damaged(self.stream.name, offset, "a record batch does not fit the schema")
            buffers = buffers + np.array([body, 0])
            is_compressed = header.has(_COMPRESSION) or not self._is_native
            yield _Batch(rows, body, end, nodes, buffers, first, is_compressed)

    def _wanted(self, batch: _Batch, leaves: Sequence[Leaf], located: list[Leaf]) -> Integers:
        """The buffers that pyarrow is to see."""
        first, is_wanted = batch.first_buffers, np.zeros(len(batch.buffers), bool)
        for leaf in leaves:
            is_wanted[first[leaf.nodes.start] : first[leaf.nodes.stop]] = True
            is_wanted[first[list(leaf.parents)]] = True  # a struct has only its bitmap
        for leaf in located:
            is_wanted[batch.data_buffer(leaf)] = False
        return batch.buffers[is_wanted]

    def _summary_of(
        self, leaf: Leaf, rows: int, size: int, nulls: Integers, is_plain: bool
    ) -> LeafSummary:
        present = rows - int(nulls[leaf.nodes.start])
        # A null in a struct may or may not be one in its children too. Some types hide theirs.
        others = [*leaf.parents, leaf.content_node] if leaf.is_file else list(leaf.parents)
        hides_nulls = pa.types.is_union(leaf.type) or pa.types.is_run_end_encoded(leaf.type)
        count = None if hides_nulls or nulls[others].any() else present
        is_large = size >= _LARGE_VALUE * present > 0
        elsewhere = nulls[leaf.content_node] - nulls[leaf.file_node("path")] if leaf.is_file else 0
        is_in_place = is_plain and is_large and self._lies_flat(leaf, nulls)
        return LeafSummary(count, size, is_in_place, int(elsewhere))

    def _lies_flat(self, leaf: Leaf, nulls: Integers) -> bool:
        """Whether each value is one run of bytes in a buffer."""
        if leaf.field.kind == Kind.NUMBERS:
            return (
                (pa.types.is_fixed_size_list(leaf.type) or _has_offsets(leaf.type))
                and all(pa.types.is_fixed_size_list(self._nodes[at]) for at in leaf.nodes[1:-1])
                and not leaf.is_permuted
                and leaf.field.dtype != "bool"
                and not nulls[leaf.nodes[1:]].any()
            )
        kind = self._nodes[leaf.content_node]
        is_string = str(kind) in _STRINGS or pa.types.is_fixed_size_binary(kind)
        return is_string and leaf.field.kind != Kind.VALUE

    def _locate(self, leaf: Leaf, array: Any, batch: _Batch) -> Any:
        content, paths = cached_arrays.parts_of_files(array) if leaf.is_file else (array, None)
        kind, field = self._nodes[leaf.content_node], leaf.field
        step = np.dtype(field.dtype).itemsize if field.kind == Kind.NUMBERS else 1
        if _has_offsets(kind):
            dtype = np.int64 if str(kind).startswith("large") else np.int32
            count = len(content) + 1 if len(content) else 0
            bounds = np.frombuffer(content.buffers()[1] or b"", dtype, count).astype(np.int64)
            bounds *= step * prod(field.shape[1:])
        else:
            step *= prod(field.shape) if field.shape else kind.byte_width
            bounds = np.arange(len(content) + 1) * step
        start, size = batch.buffers[batch.data_buffer(leaf)]
        if (np.diff(bounds, prepend=0, append=size) < 0).any():
            raise ValueError(f"the offsets of {'/'.join(field.name)!r} are out of order")
        numbers = np.column_stack([start + bounds[:-1], np.diff(bounds)])
        spans = cached_arrays.places_array(
            numbers, np.full(len(content), 2), cached_arrays.is_valid(content)
        )
        if paths is None:
            return spans
        paths.validate(full=True)
        return cached_arrays.files_array(spans, pa.concat_arrays([paths]))


def _message(stream: Stream, offset: int) -> tuple[_Table | None, int, int]:
    """With where its body starts and ends. The mark that ends a stream has no table."""
    head = stream.read_within(offset, min(8, max(4, stream.size - offset)), "a message")
    start = offset + (8 if head.startswith(_CONTINUATION) else 4)
    length = int.from_bytes(head[: start - offset][-4:], "little")
    if not length:
        return None, start, start
    message = _Table(stream.read_within(start, length, "a message"))
    expected = (_DICTIONARY, _RECORD_BATCH) if offset else (_SCHEMA,)
    if message.number(_HEADER_TYPE, "<B") not in expected:
        raise damaged(stream.name, offset, "a message is of no type that belongs here")
    end = start + length + message.number(_BODY_LENGTH, "<q")
    if not start + length <= end <= stream.size:
        raise damaged(stream.name, offset, "truncated: a message runs past the end")
    return message, start + length, end


def _checked_copy(leaf: Leaf, array: Any) -> Any:
    """pyarrow trusts every offset. A copy lets go of the batch's body."""
    array.validate(full=True)
    return pa.concat_arrays([cached_arrays.cached_form(leaf, array)])


def _has_offsets(kind: Any) -> bool:
    return str(kind) in _STRINGS or pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _buffer_count(kind: Any) -> int:
    """In memory every type has a place for a bitmap of nulls, but these store none."""
    has_none = (
        pa.types.is_null(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
    )
    return int(kind.num_buffers - has_none)

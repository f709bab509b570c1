"""Arrow IPC files and streams, whose values lie in the shard as they do in memory.

pyarrow reads a record batch only whole. So it is given a body in which just the buffers that are
wanted have been filled in, and large values are left where they lie.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from indexer.formats.base import Scan
from indexer.formats.columnar import arrays, messages
from indexer.formats.columnar.leaves import Leaf, array_at, nodes_of
from indexer.formats.columnar.messages import Message, RecordBatch
from indexer.formats.columnar.source import (
    DECODED_ITEM_BYTES,
    LeafSummary,
    ShardFile,
    Source,
    not_as_indexed,
)
from indexer.schema import ANY_LENGTH, Integers, Kind
from indexer.storage.extents import ShardStream

_LARGE_VALUE = 128  # bytes on average; the cache has 16 for each in any case
_LIKELY_COMPRESSION = 4
_MEMORY_PER_NODE = 2 << 10
_STRINGS = ("string", "large_string", "binary", "large_binary")


class _SparseFile(ShardFile):
    """Within the body of `batch`, all but the `wanted` buffers read as zeros."""

    batch: RecordBatch | None = None
    wanted: Integers  # an offset and a size for each

    def __init__(self, stream: ShardStream) -> None:
        super().__init__(stream)
        self.skips: dict[int, int] = {}  # a read at one of these offsets goes on to the other

    def read(self, size: int | None = -1) -> Any:
        while self._position in self.skips:
            self._position = self.skips.pop(self._position)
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


class _ArrowSource(Source):
    """Its groups are the record batches at `_offsets`."""

    _offsets: list[int]

    def __init__(self, stream: ShardStream) -> None:
        with ShardFile(stream) as file:
            schema = self._reader(file, ensure_native_endian=False).schema
        super().__init__(stream, schema)
        self._is_native = schema.equals(pa.schema(list(schema)))  # in its order of bytes
        self._nodes = nodes_of(schema)
        self._buffer_counts = np.array([_buffer_count(kind) for kind in self._nodes], np.int64)
        self._views = [at for at, kind in enumerate(self._nodes) if _is_view(kind)]
        self.held_bytes = _MEMORY_PER_NODE * len(self._nodes)

    @abstractmethod
    def _reader(self, file: ShardFile, **options: Any) -> Any: ...

    @abstractmethod
    def _record_batch(self, reader: Any, file: _SparseFile, group: int) -> Any:
        """Groups are asked for in ascending order."""

    def summary(self) -> tuple[list[int], list[LeafSummary]]:
        nulls, sizes = np.zeros((2, len(self._nodes)), np.int64)
        group_rows, is_plain = [], self._is_native
        for batch in self._batches(self._offsets):
            group_rows.append(batch.rows)
            ends = np.append(0, batch.buffers[:, 1].cumsum())[self._first_buffers(batch)]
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
        if max(group_rows, default=-1) >= len(self._offsets):
            raise not_as_indexed(self.stream, "record batches")
        batches = list(self._batches([self._offsets[group] for group in group_rows]))
        located = [leaf for leaf, flag in zip(leaves, in_place, strict=True) if flag]
        for batch, rows in zip(batches, group_rows.values(), strict=True):
            is_flat = all(self._lies_flat(leaf, batch.nodes[:, 1]) for leaf in located)
            if batch.rows != rows or not is_flat or (located and batch.is_compressed):
                raise not_as_indexed(self.stream, "record batches")
        places, columns = [leaf.places for leaf in leaves], None
        if self._is_native and not any(batch.is_compressed for batch in batches):
            wanted = [self._wanted(batch, leaves, located) for batch in batches]
            if self.stream.origin.is_remote and wanted:
                self.stream.prefetch(*np.concatenate(wanted).T.tolist())
        else:  # zeros cannot be decompressed, so pyarrow chooses, and copies, whole columns
            wanted = [batch.buffers for batch in batches]
            columns = sorted({column for column, *_ in places})
            places = [(columns.index(column), *inner) for column, *inner in places]
        with _SparseFile(self.stream) as file:
            reader = self._reader(file, included_fields=columns)
            for group, file.batch, file.wanted in zip(group_rows, batches, wanted, strict=True):
                found = self._record_batch(reader, file, group)
                found.validate()
                yield [
                    self._locate(leaf, array_at(found, own), file.batch)
                    if flag
                    else _checked_copy(leaf, array_at(found, own))
                    for leaf, own, flag in zip(leaves, places, in_place, strict=True)
                ]

    def _batches(self, offsets: list[int]) -> Iterator[RecordBatch]:
        for message in messages.read_all(self.stream, offsets):
            batch = message.as_record_batch()
            if len(batch.nodes) != len(self._nodes) or (batch.nodes[:1, 0] != batch.rows).any():
                raise ValueError(f"the record batch at {message.offset} does not fit the schema")
            yield batch

    def _first_buffers(self, batch: RecordBatch) -> Integers:
        """The number of each node's first buffer, and then the number of buffers."""
        counts = self._buffer_counts.copy()
        counts[self._views] += batch.extra_buffers
        if counts.sum() != len(batch.buffers):
            raise ValueError(f"the record batch at {batch.body} does not fit the schema")
        return np.append(0, counts.cumsum())

    def _wanted(self, batch: RecordBatch, leaves: Sequence[Leaf], located: list[Leaf]) -> Integers:
        """The buffers that pyarrow is to see."""
        first, is_wanted = self._first_buffers(batch), np.zeros(len(batch.buffers), bool)
        for leaf in leaves:
            is_wanted[first[leaf.nodes.start] : first[leaf.nodes.stop]] = True
            is_wanted[first[list(leaf.parents)]] = True  # a struct has only its bitmap
        for leaf in located:
            is_wanted[first[_data_node(leaf) + 1] - 1] = False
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
        """Whether each value is one run of bytes in the last buffer of its `_data_node`."""
        if leaf.field.kind == Kind.NUMBERS:
            return (
                (pa.types.is_fixed_size_list(leaf.type) or _has_offsets(leaf.type))
                and ANY_LENGTH not in leaf.field.shape[1:]
                and leaf.field.dtype != "bool"
                and not nulls[leaf.nodes[1:]].any()
            )
        kind = self._nodes[leaf.content_node]
        is_string = str(kind) in _STRINGS or pa.types.is_fixed_size_binary(kind)
        return is_string and leaf.field.kind != Kind.VALUE

    def _locate(self, leaf: Leaf, array: Any, batch: RecordBatch) -> Any:
        content, paths = arrays.parts_of_files(array) if leaf.is_file else (array, None)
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
        start, size = batch.buffers[self._first_buffers(batch)[_data_node(leaf) + 1] - 1]
        if (np.diff(bounds, prepend=0, append=size) < 0).any():
            raise ValueError(f"the offsets of {'/'.join(field.name)!r} are out of order")
        spans = arrays.spans_array(start + bounds[:-1], np.diff(bounds), arrays.is_valid(content))
        if paths is None:
            return spans
        paths.validate(full=True)
        return arrays.files_array(spans, pa.concat_arrays([paths]))


class ArrowFileSource(_ArrowSource):
    """Its footer leads to any batch."""

    def __init__(self, stream: ShardStream) -> None:
        super().__init__(stream)
        self._offsets = messages.offsets_in_footer(stream)

    def _reader(self, file: ShardFile, **options: Any) -> Any:
        return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False, **options))

    def _record_batch(self, reader: Any, file: _SparseFile, group: int) -> Any:
        return reader.get_batch(group)


class ArrowStreamSource(_ArrowSource):
    """Its batches come one after another, each after any dictionaries that it needs.

    Finding them takes a read for each, so the scan keeps their offsets.
    """

    def __init__(self, stream: ShardStream, scan: Scan | None) -> None:
        super().__init__(stream)
        self._oddities = Counter[str]()
        if scan is None:
            found = [(m.offset, m.end) for m in self._walk() if m.is_record_batch]
            self._ranges = np.array(found, np.int64).reshape(-1, 2)
        else:
            self._ranges = scan.arrays["batches"]
        self._offsets = self._ranges[:, 0].tolist()

    def scan(self) -> Scan:
        scan = super().scan()
        scan.arrays["batches"] = self._ranges
        scan.oddities.update(self._oddities)
        return scan

    def _reader(self, file: ShardFile, **options: Any) -> Any:
        return pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False, **options))

    def _record_batch(self, reader: Any, file: _SparseFile, group: int) -> Any:
        """The reader meets all that lies between earlier batches, which is their dictionaries."""
        first = self._ranges[:, 0].searchsorted(file.tell())
        file.skips = dict(self._ranges[first:group].tolist())
        batch = reader.read_next_batch()
        if file.tell() != self._ranges[group, 1]:
            raise not_as_indexed(self.stream, "record batches")
        return batch

    def _walk(self) -> Iterator[Message]:
        offset, size = 0, self.stream.size
        while offset < size:
            message = messages.read(self.stream, offset)
            offset = message.end
            if message.is_end_of_stream:
                if offset < size:
                    self._oddities["Arrow streams with other data after their end, ignored"] = 1
                return
            yield message
        self._oddities["Arrow streams with no end mark, which may have been cut short"] = 1


def _checked_copy(leaf: Leaf, array: Any) -> Any:
    """pyarrow trusts every offset. A copy lets go of the batch's body."""
    array.validate(full=True)
    return pa.concat_arrays([arrays.cached_form(leaf, array)])


def _data_node(leaf: Leaf) -> int:
    return leaf.content_node if leaf.is_file else leaf.nodes[-1]


def _has_offsets(kind: Any) -> bool:
    return str(kind) in _STRINGS or pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _is_view(kind: Any) -> bool:
    return str(kind) in ("string_view", "binary_view")


def _buffer_count(kind: Any) -> int:
    """In memory every type has a place for a bitmap of nulls, but these store none."""
    has_none = (
        pa.types.is_null(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
    )
    return int(kind.num_buffers) - has_none

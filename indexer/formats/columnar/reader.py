"""Reading rows of Parquet and Arrow from the disk cache, and filling it.

The chosen columns are cut into pieces of some megabytes. A piece is one entry of the cache, and one
record batch in Arrow's IPC format. It is whole groups of rows, or a part of one very large group.
"""

import json
import weakref
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, pairwise
from types import NoneType
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from indexer.batch import Column, Spans
from indexer.formats.base import Scan
from indexer.formats.columnar.arrays import Values, values_of
from indexer.formats.columnar.snappy import Segments, segments_in
from indexer.formats.columnar.source import Source
from indexer.names import to_bytes
from indexer.schema import Field, Integers, Kind
from indexer.storage.cache import Cache
from indexer.storage.extents import ShardStream
from indexer.storage.stream import at_once, in_turn

_T = TypeVar("_T")
_Take: TypeAlias = Callable[[Integers], list[Column]]

# Larger pieces would be slow to start, and smaller ones too many to keep open.
_PIECE_BYTES, _MOST_PIECE_ROWS = 32 << 20, 1 << 20
_PIECES_PER_REMOTE_SHARD, _SMALLEST_REMOTE_PIECE = 64, 256 << 10
_PLACE_BYTES = 24
_LARGEST_COPIED_PIECE = 16 << 10  # which is not worth a mapping
# What one process keeps open. The kernel allows about 65,000 mappings.
_MOST_MAPPINGS, _MOST_MEMORY, _MEMORY_PER_COLUMN = 16_384, 256 << 20, 2 << 10


class _Slot(Generic[_T]):
    """Holds something that can be made again, until a `_Pool` takes it away."""

    __slots__ = ("__weakref__", "value")

    def __init__(self) -> None:
        self.value: _T | None = None


class _Pool:
    """Empties the oldest slots when their shares add up to more than one. It needs no lock."""

    def __init__(self) -> None:
        self._filled: deque[tuple[weakref.ref[_Slot[Any]], float]] = deque()
        self._total = 0.0

    def fill(self, slot: _Slot[_T], value: _T, share: float) -> _T:
        self._total += share
        with suppress(IndexError):  # it is the only one
            while self._total > 1:
                oldest, its_share = self._filled.popleft()
                self._total -= its_share
                if emptied := oldest():
                    emptied.value = None
        slot.value = value
        self._filled.append((weakref.ref(slot), share))
        return value


_open_sources, _open_pieces = _Pool(), _Pool()


class _Shard:
    """What decoding needs. The file is looked into only for rows that the cache lacks."""

    def __init__(self, stream: ShardStream, scan: Scan, source_type: type[Source]) -> None:
        self.stream, self.group_starts = stream, scan.arrays["starts"].tolist()
        self._scan, self._source_type, self._source = scan, source_type, _Slot[Source]()

    def decode(
        self, fields: list[Field], in_place: list[bool], groups: range, lengths: list[int]
    ) -> Iterator[list[Any]]:
        """For each of so many rows in turn, an array for each field."""
        with self._source_type.named_errors(self.stream):  # the cache would hide an `OSError`
            if not (source := self._source.value):
                source = self._source_type(self.stream, self._scan)
                _open_sources.fill(self._source, source, source.held_bytes / _MOST_MEMORY)
            leaves, starts = {leaf.field: leaf for leaf in source.leaves}, self.group_starts
            if not leaves.keys() >= set(fields):
                raise source.not_as_indexed("columns")
            group_rows = {group: starts[group + 1] - starts[group] for group in groups}
            parts = source.read([leaves[field] for field in fields], in_place, group_rows)
            for arrays in _with_lengths(parts, lengths):
                self.stream.origin.check()
                yield arrays


class ColumnarReader:
    """One open shard."""

    def __init__(self, stream: ShardStream, scan: Scan, source_type: type[Source]) -> None:
        self._shard = _Shard(stream, scan, source_type)
        leaves = list(zip(scan.fields, scan.arrays["leaves"].tolist(), strict=False))
        self._in_place = {field for field, (_, is_in_place) in leaves if is_in_place}
        self._row_bytes = {field: _PLACE_BYTES if flag else size for field, (size, flag) in leaves}
        values = json.loads(scan.arrays["partitions"].tobytes())
        self._partitions = dict(zip(list(scan.fields)[len(leaves) :], values, strict=True))
        self._apart = self._in_place if source_type.locates_by_group else set()
        self._plans: dict[tuple[Field, ...], list[_Take]] = {}

    def take(self, rows: Integers, fields: Sequence[Field]) -> list[Column]:
        plan = self._plans.get(key := tuple(fields)) or self._plans.setdefault(key, self._plan(key))
        return [column for take in plan for column in take(rows)] if len(rows) else []

    def _plan(self, fields: tuple[Field, ...]) -> list[_Take]:
        shard, plan, together = self._shard, list[_Take](), []
        for field in fields:
            if field in self._partitions:
                plan.append(partial(_repeated, field, self._partitions[field]))
            elif field in self._apart:
                plan.append(_Pieces(shard, [field], [True], sorted(set(shard.group_starts))).take)
            else:
                together.append(field)
        if together:
            row_bytes = max(1, sum(map(self._row_bytes.__getitem__, together)))
            in_place = [field in self._in_place for field in together]
            starts = _cut(shard.group_starts, row_bytes, shard.stream)
            plan.append(_Pieces(shard, together, in_place, starts).take)
        return plan


class _Pieces:
    """The pieces of some fields that are cached together. `starts` ends with the number of rows."""

    def __init__(
        self, shard: _Shard, fields: list[Field], in_place: list[bool], starts: list[int]
    ) -> None:
        self._shard, self._fields, self._starts = shard, fields, starts
        self._in_place, self._group_starts = in_place, shard.group_starts
        self._slots = [_Slot[list[Values]]() for _ in self._starts[1:]]
        what = shard.stream.name, shard.stream.origin.stamp, fields, self._in_place
        self._key = f"columns {xxh3_128_hexdigest(repr(what).encode())}"

    def take(self, rows: Integers) -> list[Column]:
        starts, listed = self._starts, rows.tolist()
        number = bisect_right(starts, min(listed)) - 1 if len(starts) > 2 else 0
        piece, first = self._slots[number].value, starts[number]
        if not piece or (len(starts) > 2 and max(listed) >= starts[number + 1]):
            return self._row_by_row(listed)
        if first:
            listed = (rows := rows - first).tolist()
        columns, bits = [], None
        for field, (get, tensor, bitmap) in zip(self._fields, piece, strict=True):
            if tensor is None:
                columns += _columns(field, list(map(get, listed)), self._shard.stream)
            elif bitmap is None:
                columns.append(Column(field, tensor.take(rows, 0)))
            else:
                places, masks = bits = bits or (rows >> 3, (1 << (rows & 7)).astype(np.uint8))
                (having,) = (bitmap.take(places) & masks).nonzero()
                columns.append(Column(field, tensor.take(rows.take(having)), having))
        return columns

    def _row_by_row(self, rows: list[int]) -> list[Column]:
        """Its cost does not grow with the number of pieces, and it holds few of them at a time."""
        starts, by_piece = self._starts, dict[int, list[int]]()
        for position, row in enumerate(rows):
            by_piece.setdefault(bisect_right(starts, row) - 1, []).append(position)
        found: list[Any] = [None] * len(rows)

        def read(number: int, piece: list[Values]) -> None:
            for position in by_piece.get(number, ()):
                row = rows[position] - starts[number]
                found[position] = [values.get(row) for values in piece]

        def load(groups: range) -> None:
            for number, piece in self._load(groups):
                read(number, piece)

        missing = set[range]()
        for number in by_piece:
            if piece := self._slots[number].value:
                read(number, piece)
            else:
                missing.add(self._groups_of(number))
        stream = self._shard.stream
        if missing:
            (at_once if stream.origin.is_remote else in_turn)(load, list(missing))
        by_field = zip(self._fields, zip(*found, strict=True), strict=True)
        return [one for field, values in by_field for one in _columns(field, list(values), stream)]

    def _groups_of(self, piece: int) -> range:
        first = bisect_right(self._group_starts, self._starts[piece]) - 1
        return range(first, bisect_left(self._group_starts, self._starts[piece + 1]))

    def _load(self, groups: range) -> Iterator[tuple[int, list[Values]]]:
        """All the pieces of some groups, since a group can be decoded only from its start."""
        ends = (self._group_starts[group] for group in (groups.start, groups.stop))
        numbers = range(*(bisect_left(self._starts, row) for row in ends))
        lengths = [self._starts[number + 1] - self._starts[number] for number in numbers]
        parts = self._shard.decode(self._fields, self._in_place, groups, lengths)
        decoded = zip(numbers, parts, strict=True)

        def make(number: int) -> memoryview:
            return _serialised(next(arrays for found, arrays in decoded if found == number))

        for number in numbers:
            yield number, self._slots[number].value or self._open(number, partial(make, number))

    def _open(self, number: int, make: Callable[[], memoryview]) -> list[Values]:
        cache, (start, stop) = Cache(), self._starts[number : number + 2]
        data = cache.mapped(f"{self._key} {start} {stop}", make)
        is_mapped = not isinstance(data.obj, pa.Buffer) and len(data) > _LARGEST_COPIED_PIECE
        if len(data) <= _LARGEST_COPIED_PIECE:
            data = memoryview(data.tobytes())
        memory = _MEMORY_PER_COLUMN * len(self._fields) + (0 if is_mapped else len(data))
        share = memory / _MOST_MEMORY
        if is_mapped:  # and keeps its room on the disk after the cache has dropped it
            share = max(share, 1 / _MOST_MAPPINGS, len(data) / cache.limit)
        arrays = zip(pa.ipc.open_stream(data).read_next_batch().columns, self._fields, strict=True)
        piece = [values_of(array, field, self._shard.stream.name) for array, field in arrays]
        return _open_pieces.fill(self._slots[number], piece, share)


def _cut(group_starts: list[int], row_bytes: int, stream: ShardStream) -> list[int]:
    """The first row of each piece, and then the number of rows."""
    most = usual = min(_PIECE_BYTES // row_bytes + 1, _MOST_PIECE_ROWS)
    if stream.origin.is_remote:  # where the first row should not cost much of the file
        size = max(stream.size // _PIECES_PER_REMOTE_SHARD, _SMALLEST_REMOTE_PIECE)
        usual = min(most, size // row_bytes)
    starts = [0]
    for start, stop in pairwise(group_starts):
        if stop - start > 2 * most:
            starts += [*range(start, stop, most), stop]
        elif stop - starts[-1] > usual:
            starts.append(start)
    return sorted({*starts, group_starts[-1]})


def _with_lengths(parts: Iterator[list[Any]], lengths: list[int]) -> Iterator[list[Any]]:
    """The same rows in other cuts. The last comes only once `parts` has ended without an error."""
    rest: list[Any] = []
    for number, missing in enumerate(lengths, 1):
        taken = []
        while missing:
            part = rest if rest and len(rest[0]) else next(parts)
            taken.append([array[:missing] for array in part])
            rest = [array[missing:] for array in part]
            missing -= len(taken[-1][0])
        if number == len(lengths):
            deque(parts, maxlen=0)
        yield [pa.concat_arrays(arrays) for arrays in zip(*taken, strict=True)]


def _serialised(arrays: list[Any]) -> memoryview:
    batch = pa.RecordBatch.from_arrays(arrays, list(map(str, range(len(arrays)))))
    file = pa.BufferOutputStream()
    with pa.ipc.new_stream(file, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(file.getvalue())


def _repeated(field: Field, value: int | str, rows: Integers) -> list[Column]:
    if isinstance(value, str):
        return [Column(field, [to_bytes(value)] * len(rows))]
    return [Column(field, np.full(len(rows), value, np.int64))]


def _columns(field: Field, values: list[Any], stream: ShardStream) -> list[Column]:
    """From what a `Getter` gave for each row."""
    types = set(map(type, values))
    if len(types) == 1:
        return [] if NoneType in types else [Column(field, _gathered(field, values, stream))]
    columns = []
    for alike in types & {tuple}, types - {tuple, NoneType}:
        if alike:
            is_alike = [type(value) in alike for value in values]
            own = _gathered(field, list(compress(values, is_alike)), stream)
            columns.append(Column(field, own, np.flatnonzero(is_alike)))
    return columns


def _gathered(field: Field, values: list[Any], stream: ShardStream) -> Any:
    if type(values[0]) is tuple:
        if set(map(len, values)) == {2}:
            return Spans(*np.array(values).T)
        rows = list(map(segments_in, values))
        sizes = np.array([sum(segment[-1] for segment in row) for row in rows], np.int64)
        return Spans(sizes.cumsum() - sizes, sizes, Segments(stream, list(chain(*rows))))
    if field.kind != Kind.NUMBERS:
        return values
    shapes = {getattr(value, "shape", None) for value in values} if field.shape else {()}
    return np.array(values, field.dtype) if len(shapes) == 1 and None not in shapes else values

"""Reading rows of Parquet and Arrow from the disk cache, and filling it.

The chosen columns are cut into pieces of some megabytes. A piece is one entry of the cache, and one
record batch in Arrow's IPC format. It is whole groups of rows, or a part of one very large group.
"""

import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from types import NoneType
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from indexer.batch import Column, Spans
from indexer.formats.base import ReadRanges, RecordReader, Scan, json_in
from indexer.formats.columnar.cached_arrays import Values, deserialised, serialised, values_of
from indexer.formats.columnar.file import ColumnarFile
from indexer.formats.columnar.snappy import Fragments, Place, fragments_in
from indexer.names import to_bytes
from indexer.schema import Field, Integers, Kind
from indexer.storage.cache import Cache
from indexer.storage.extents import ShardStream
from indexer.storage.stream import thread_map

_T = TypeVar("_T")
_Found: TypeAlias = dict[Field, list[Any]]  # what a `Getter` gave for each row of a batch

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


_open_files, _open_pieces = _Pool(), _Pool()


class _Shard:
    """What decoding needs. The file is looked into only for rows that the cache lacks."""

    def __init__(self, stream: ShardStream, scan: Scan, file_type: type[ColumnarFile]) -> None:
        self.stream, self.group_starts = stream, scan.arrays["starts"].tolist()
        self._scan, self._file_type, self._file = scan, file_type, _Slot[ColumnarFile]()

    def decode(
        self, fields: list[Field], in_place: list[bool], groups: range, lengths: list[int]
    ) -> Iterator[list[Any]]:
        """For each of so many rows in turn, an array for each field."""
        with self._file_type.named_errors(self.stream):  # the cache would hide an `OSError`
            if not (file := self._file.value):
                file = self._file_type(self.stream, self._scan)
                _open_files.fill(self._file, file, file.held_bytes / _MOST_MEMORY)
            leaves, starts = {leaf.field: leaf for leaf in file.leaves}, self.group_starts
            if not leaves.keys() >= set(fields):
                raise file.not_as_indexed("columns")
            group_rows = {group: starts[group + 1] - starts[group] for group in groups}
            parts = file.read([leaves[field] for field in fields], in_place, group_rows)
            for arrays in _with_lengths(parts, lengths):
                self.stream.origin.check()
                yield arrays


class ColumnarReader(RecordReader):
    """One open shard."""

    def __init__(self, stream: ShardStream, scan: Scan, file_type: type[ColumnarFile]) -> None:
        super().__init__(stream)
        self._shard = _Shard(stream, scan, file_type)
        leaves = list(zip(scan.fields, scan.arrays["leaves"].tolist(), strict=False))
        self._in_place = {field for field, (_, is_in_place) in leaves if is_in_place}
        self._row_bytes = {field: _PLACE_BYTES if flag else size for field, (size, flag) in leaves}
        values = json_in(scan.arrays["partitions"])
        self._partitions = dict(zip(list(scan.fields)[len(leaves) :], values, strict=True))
        self._apart = self._in_place if file_type.locates_by_group else set()
        self._plans: dict[tuple[Field, ...], list[_Pieces | _Partition]] = {}

    def take(self, rows: Integers, fields: Sequence[Field]) -> list[Column]:
        parts = self._parts(tuple(fields)) if len(rows) else []
        return [column for part in parts for column in part.take(rows)]

    @classmethod
    def take_together(
        cls, readers: Sequence[Self], rows: Integers, fields: Sequence[Field], read: ReadRanges
    ) -> list[Column]:
        by_reader: dict[Self, list[int]] = defaultdict(list)
        fields, listed = tuple(fields), rows.tolist()
        for position, reader in enumerate(readers):
            by_reader[reader].append(position)
        if len(by_reader) == 1:
            columns = readers[0].take(rows, fields)
        else:
            found: _Found = defaultdict(lambda: [None] * len(rows))
            for reader, own in by_reader.items():
                for part in reader._parts(fields):
                    part.fill(found, own, listed)
            columns = _columns(found, lambda position: readers[position].stream)
        for reader in by_reader:
            reader.stream.origin.check()
        return columns

    def _parts(self, fields: tuple[Field, ...]) -> "list[_Pieces | _Partition]":
        if (parts := self._plans.get(fields)) is not None:
            return parts
        shard, chosen, parts, together = self._shard, set(fields), [], []
        for field in filter(chosen.__contains__, [*self._row_bytes, *self._partitions]):
            if field in self._partitions:
                parts.append(_Partition(field, self._partitions[field]))
            elif field in self._apart:
                parts.append(_Pieces(shard, [field], [True], sorted(set(shard.group_starts))))
            else:
                together.append(field)
        if together:
            row_bytes = max(1, sum(map(self._row_bytes.__getitem__, together)))
            in_place = [field in self._in_place for field in together]
            starts = _cut(shard.group_starts, row_bytes, shard.stream)
            parts.append(_Pieces(shard, together, in_place, starts))
        return self._plans.setdefault(fields, parts)


class _Partition:
    """A field that a folder's name gives to every row."""

    def __init__(self, field: Field, value: str) -> None:
        self._field, self._value = field, to_bytes(value) if field.kind == Kind.TEXT else int(value)

    def take(self, rows: Integers) -> list[Column]:
        return [Column(self._field, _stacked(self._field, [self._value] * len(rows)))]

    def fill(self, found: _Found, positions: Sequence[int], rows: list[int]) -> None:
        for position in positions:
            found[self._field][position] = self._value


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
        """Numbers come by NumPy if the rows are all in one open piece."""
        starts, listed = self._starts, rows.tolist()
        number = bisect_right(starts, min(listed)) - 1
        piece, columns, bits = self._slots[number].value, [], None
        found: _Found = defaultdict(lambda: [None] * len(rows))
        if not piece or max(listed) >= starts[number + 1]:
            self.fill(found, range(len(listed)), listed)
            return _columns(found, lambda _: self._shard.stream)
        listed = (rows := rows - starts[number]).tolist()
        for field, (get, tensor, bitmap) in zip(self._fields, piece, strict=True):
            if tensor is None:
                columns += _columns({field: list(map(get, listed))}, lambda _: self._shard.stream)
            elif bitmap is None:
                columns.append(Column(field, tensor.take(rows, 0)))
            else:
                places, masks = bits = bits or (rows >> 3, (1 << (rows & 7)).astype(np.uint8))
                (having,) = (bitmap.take(places) & masks).nonzero()
                if len(having):
                    columns.append(Column(field, tensor.take(rows.take(having)), having))
        return columns

    def fill(self, found: _Found, positions: Sequence[int], rows: list[int]) -> None:
        """For some positions of a batch that has these rows. It holds few pieces at a time."""
        starts, lists = self._starts, [found[field] for field in self._fields]
        by_piece: dict[int, Any] = {0: positions}
        if len(starts) > 2:
            by_piece = defaultdict(list)
            for position in positions:
                by_piece[bisect_right(starts, rows[position]) - 1].append(position)

        def read(number: int, piece: list[Values]) -> None:
            own, start = by_piece.get(number, ()), starts[number]
            for values, (get, _, _) in zip(lists, piece, strict=True):
                for position in own:
                    values[position] = get(rows[position] - start)

        def load(groups: range) -> None:
            for number, piece in self._load(groups):
                read(number, piece)

        missing = set[range]()
        for number in by_piece:
            if piece := self._slots[number].value:
                read(number, piece)
            else:
                missing.add(self._groups_of(number))
        if missing:
            thread_map(load, list(missing), when=self._shard.stream.origin.is_remote)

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
            return serialised(next(arrays for found, arrays in decoded if found == number))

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
        arrays = zip(deserialised(data), self._fields, strict=True)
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


def _columns(found: _Found, stream_at: Callable[[int], ShardStream]) -> list[Column]:
    columns = []
    for field, values in found.items():
        if {tuple, NoneType}.isdisjoint(map(type, values)):
            columns.append(Column(field, _stacked(field, values)))
            continue
        present, spans = list[int](), list[int]()
        by_stream = defaultdict[ShardStream, list[int]](list)
        for position, value in enumerate(values):
            if type(value) is tuple:
                (spans if len(value) == 2 else by_stream[stream_at(position)]).append(position)
            elif value is not None:
                present.append(position)
        forms: list[tuple[Callable[[list[Any]], Any], list[int]]] = [
            (partial(_stacked, field), present),
            (_as_spans, spans),
            *((partial(_in_fragments, stream), own) for stream, own in by_stream.items()),
        ]
        for form, own in forms:
            if own:
                columns.append(Column(field, form([values[at] for at in own]), np.array(own)))
    return columns


def _as_spans(places: list[Place]) -> Spans:
    return Spans(*np.array(places).T)


def _in_fragments(stream: ShardStream, places: list[Place]) -> Spans:
    rows = list(map(fragments_in, places))
    sizes = np.array([sum(fragment[-1] for fragment in row) for row in rows], np.int64)
    return Spans(sizes.cumsum() - sizes, sizes, Fragments(stream, list(chain(*rows))))


def _stacked(field: Field, values: list[Any]) -> Any:
    """As one array, if they are numbers of one shape."""
    if field.kind != Kind.NUMBERS:
        return values
    shapes = {getattr(value, "shape", None) for value in values} if field.shape else {()}
    return np.array(values, field.dtype) if len(shapes) == 1 and None not in shapes else values

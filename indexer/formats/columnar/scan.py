"""From the groups of a Parquet or Arrow file to records, with one group in memory at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from indexer.decoders import cells
from indexer.errors import DamagedShardError, ShardError
from indexer.formats.base import ScanStream
from indexer.formats.columnar.flatten import MISSING, CellKind, Cells, cells_of
from indexer.formats.columnar.leaves import Leaf, leaves_of
from indexer.formats.columnar.partitions import partitions_of
from indexer.formats.columnar.runs import Runs
from indexer.formats.columnar.source import RowGroup, RowSource
from indexer.formats.offset_tables import Grid, OffsetScan, Records
from indexer.limits import MAX_SHARD_ROWS
from indexer.oddities import Oddity
from indexer.records import Part
from indexer.schema import Field, Integers, Kind
from indexer.storage.extents import INLINE

_MOST_INLINE = 4 << 20
_INLINE_SHARE = 0.02  # of a shard's size, for all its leaves together


class _Column(NamedTuple):
    """One leaf of the whole shard."""

    parts: list[Part]
    which: Integers  # each row's place in `parts`, or MISSING
    offsets: Integers
    sizes: Integers

    @property
    def is_evenly_spaced(self) -> bool:
        is_alike = self.which[0] != MISSING and (self.which == self.which[0]).all()
        is_even = (self.sizes == self.sizes[0]).all() and (
            np.diff(self.offsets) == self.stride
        ).all()
        return bool(is_alike and is_even and not self.parts[self.which[0]].header)

    @property
    def stride(self) -> int:
        return int(np.diff(self.offsets[:2]).sum())


class _Survey:
    """What the groups so far have shown of one leaf."""

    def __init__(self, number: int, leaf: Leaf, most_inline: int) -> None:
        self.leaf, self._runs = leaf, Runs(number, most_inline)
        self._variants: dict[tuple[CellKind, int], int] = {}  # with the length of its header
        self._which: list[Integers] = []
        self._sizes: list[Integers] = []

    def add(self, group: RowGroup) -> int:
        """Says how many rows it found."""
        found = [cells_of(self.leaf, array) for array in group.arrays(self.leaf)]
        in_place = group.locate(self.leaf, found)
        self._runs.add(group.offset, found, in_place)
        self._which += [self._places(some, in_place.header if in_place else 0) for some in found]
        self._sizes += [some.sizes for some in found]
        return sum(len(some.sizes) for some in found)

    def column(self, stream: ScanStream) -> _Column:
        which, sizes = np.concatenate(self._which), np.concatenate(self._sizes)
        parts = [
            Part(Field(self.leaf.name, Kind.CELL, *kind), header=header)
            for kind, header in self._variants
        ]
        parts, which = _with_empty_lists_shaped(parts, which)
        present = sizes[which != MISSING]
        if len(parts) == 1 and len(present) > 1 and (present == present[0]).all():
            parts = [_of_fixed_length(parts[0], int(present[0]))]
        return _Column(parts, which, self._runs.addresses(stream), sizes)

    def _places(self, found: Cells, header: int) -> Integers:
        places = np.full(len(found.kinds) + 1, MISSING)
        for used in np.flatnonzero(np.bincount(found.which + 1)[1:]):
            variant = found.kinds[used], header
            places[used] = self._variants.setdefault(variant, len(self._variants))
        return places[found.which]


def scan_rows(stream: ScanStream, source: RowSource) -> OffsetScan:
    leaves = leaves_of(source.schema)
    most_inline = min(_MOST_INLINE, int(_INLINE_SHARE * stream.size) // max(1, len(leaves)))
    surveys = [_Survey(number, leaf, most_inline) for number, leaf in enumerate(leaves)]
    contents = OffsetScan(base_mtime=stream.origin.stamp.mtime_ns // 10**9)
    for number, group in enumerate(source.groups()):
        contents.samples += group.rows
        if not 0 <= group.rows <= contents.samples <= MAX_SHARD_ROWS:
            raise ShardError(f"more rows than the limit of {MAX_SHARD_ROWS:,}", shard=stream.name)
        for survey in surveys:
            if (rows := survey.add(group)) != group.rows:
                cause = f"{'/'.join(survey.leaf.name)!r} has {rows} rows of {group.rows}"
                raise DamagedShardError(f"in group {number}, {cause}", shard=stream.name)
    contents.oddities.update(source.oddities())
    if contents.samples:
        columns = {survey.leaf: survey.column(stream) for survey in surveys}
        _add_notes(contents, columns)
        stored = [column for column in columns.values() if column.parts]
        named = _partition_columns(stream, contents.samples, set(source.schema.names))
        _add_columns(contents, [*stored, *named])
    return contents


def _with_empty_lists_shaped(parts: list[Part], which: Integers) -> tuple[list[Part], Integers]:
    """No boxes are `[0, 4]` and not `[0, 0]`, if all the other rows are `[n, 4]`."""
    shapes = [part.field.shape for part in parts if part.field]
    full = [shape for shape in shapes if shape[:1] != (0,)]
    if len(parts) == 2 and len(full) == 1 and full[0][:1] == (cells.ANY_LENGTH,):
        return [parts[shapes.index(full[0])]], np.minimum(which, 0)
    return parts, which


def _partition_columns(stream: ScanStream, rows: int, taken: set[str]) -> Iterator[_Column]:
    for name, kind, data in partitions_of(stream.name):
        if name not in taken:
            offset = stream.add_extent(len(data), INLINE, 0, 0, data)
            part = Part(Field((name,), Kind.CELL, kind))
            yield _Column([part], *(np.full(rows, value) for value in (0, offset, len(data))))


def _of_fixed_length(part: Part, size: int) -> Part:
    """Lists that are all as long are one tensor, though the schema does not promise it."""
    assert part.field
    return part._replace(field=part.field._replace(shape=cells.shape_of(part.field, size)))


def _add_notes(contents: OffsetScan, columns: dict[Leaf, _Column]) -> None:
    for leaf, column in columns.items():
        if leaf.classes:
            contents.classes[leaf.name] = leaf.classes
        for place, part in enumerate(column.parts if leaf.media else ()):
            if part.field and part.field.dtype == cells.TEXT:
                contents.oddities[Oddity.FILES_ELSEWHERE] += int((column.which == place).sum())


def _add_columns(contents: OffsetScan, columns: list[_Column]) -> None:
    even = [column for column in columns if column.is_evenly_spaced]
    others = [column for column in columns if not column.is_evenly_spaced]
    if even:
        layout = contents.add_layout(tuple(column.parts[column.which[0]] for column in even))
        sizes = [int(column.sizes[0]) for column in even]
        contents.grid = Grid(
            layout,
            [int(column.offsets[0]) for column in even],
            [column.stride for column in even],
            sizes,
        )
        contents.samples_by_layout[layout] = contents.samples
    if others or not even:
        contents.add_records(_records(contents, others))


def _records(contents: OffsetScan, columns: list[_Column]) -> Records:
    is_present = np.zeros((contents.samples, len(columns)), bool)
    spans = np.zeros((contents.samples, len(columns), 2), np.int64)
    for at, column in enumerate(columns):
        is_present[:, at] = column.which != MISSING
        spans[:, at, 0], spans[:, at, 1] = column.offsets, column.sizes
    examples, kinds = _kinds_of_row(columns, contents.samples)
    layouts = [contents.add_layout(tuple(_parts_of(columns, row))) for row in examples.tolist()]
    return Records(0, np.array(layouts)[kinds], is_present.sum(axis=1), spans[is_present])


def _kinds_of_row(columns: list[_Column], rows: int) -> tuple[Integers, Integers]:
    """One row for each set of parts, and each row's place among those."""
    examples, kinds = np.zeros(1, np.int64), np.zeros(rows, np.int64)
    for parts, which, *_ in columns:
        if (which != which[0]).any():
            both = kinds * (len(parts) + 1) + which + 1
            _, examples, kinds = np.unique(both, return_index=True, return_inverse=True)
    return examples, kinds


def _parts_of(columns: list[_Column], row: int) -> Iterator[Part]:
    return (parts[which[row]] for parts, which, *_ in columns if which[row] != MISSING)

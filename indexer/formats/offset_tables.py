"""Formats whose scan finds a span for every value, as that of an archive does.

The index keeps such a scan as SQL tables, so one query places a batch that is spread over any
number of shards.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from indexer.batch import Column, Spans, positions_by_value
from indexer.formats.base import Format, Reader, Scan, ScanStream
from indexer.options import BuildOptions
from indexer.records import Layout, Link, Record, layout_id
from indexer.schema import Field, Integers
from indexer.storage.extents import ShardStream


class Grid(NamedTuple):
    """Fields that every row of a shard has at evenly spaced offsets, so they need no records."""

    layout: int
    starts: list[int]
    strides: list[int]
    sizes: list[int]


class Records(NamedTuple):
    """Consecutive records of `counts` parts each. The last four are for members of archives."""

    first_row: int
    layouts: Integers
    counts: Integers
    spans: Integers  # an offset and a size for each part
    keys: list[str] | None = None  # a key and a part's suffix make the part's path
    aliases: list[str | None] | None = None  # a sample's key, where it is not that
    mtimes: Integers | None = None  # of each part, less the shard's `base_mtime`
    links: dict[int, dict[int, Link]] | None = None  # by record, then by position in its layout


class InnerArchive(NamedTuple):
    """A member that is a shard of its own."""

    path: str
    row: int  # of its record in the outer shard
    offset: int
    size: int


class Ring(NamedTuple):
    """How the rows of a replay buffer run in time."""

    ndim: int  # above 1, a row is one moment of several environments
    oldest: int  # the row at the write cursor, if the buffer has wrapped round


@dataclass
class OffsetScan(Scan):
    """Where every value of a shard lies. Rows from `samples` on are members in no sample."""

    members: int = 0
    records: list[Records] = field(default_factory=list)
    grid: Grid | None = None
    layouts: dict[int, Layout] = field(default_factory=dict)
    samples_by_layout: Counter[int] = field(default_factory=Counter)
    base_mtime: int = 0
    inner: list[InnerArchive] = field(default_factory=list)
    ring: Ring | None = None

    def add_layout(self, layout: Layout) -> int:
        identifier = layout_id(layout)
        self.layouts[identifier] = layout
        return identifier

    def add_records(self, records: Records) -> None:
        sample_layouts = records.layouts[: max(0, self.samples - records.first_row)]
        self.samples_by_layout.update(sample_layouts.tolist())
        self.records.append(records)


def by_count(counts: Integers) -> list[tuple[Integers, Integers]]:
    """For each count: the records that have it, and a matrix of their parts' positions."""
    if len(counts) and counts.min() == counts.max():
        return [(np.arange(len(counts)), np.arange(counts.sum()).reshape(len(counts), -1))]
    starts = np.cumsum(counts) - counts
    groups = []
    for count in np.unique(counts):
        chosen = np.flatnonzero(counts == count)
        groups.append((chosen, starts[chosen, None] + np.arange(count)))
    return groups


class OffsetFormat(Format):
    """A format whose scan is an `OffsetScan`."""

    samples_have_headers = True  # if not, a copied shard has all its headers checked at once

    @abstractmethod
    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan | None: ...

    @abstractmethod
    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        """Whether the shard's own headers still put the record's parts where the index does."""

    def open(self, stream: ShardStream, scan: Scan) -> Reader:
        """For a scan that is not in an index yet."""
        assert isinstance(scan, OffsetScan)
        return _OffsetReader(scan)


class _OffsetReader:
    def __init__(self, scan: OffsetScan) -> None:
        self._scan = scan
        self._records = next((run for run in scan.records if not run.first_row), None)
        counts = self._records.counts if self._records else np.zeros(0, np.int64)
        self._first_spans = counts.cumsum() - counts

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        wanted, layouts = set(fields), self._scan.layouts
        if grid := self._scan.grid:
            for part, start, stride, size in zip(layouts[grid.layout], *grid[1:], strict=True):
                if part.field and part.field in wanted:
                    yield Column(part.field, Spans(start + stride * rows, np.full(len(rows), size)))
        if records := self._records:
            for layout, positions in positions_by_value(records.layouts[rows]):
                for place, part in enumerate(layouts[layout]):
                    if part.field and part.field in wanted:
                        spans = records.spans[self._first_spans[rows[positions]] + place]
                        yield Column(part.field, Spans(*spans.T), positions)


def stored_members(stream: ShardStream, record: Record) -> Iterator[tuple[str, int, int, int]]:
    """Path, offset in the archive, size and header length of each member with a record's bytes."""
    for position, part in enumerate(record.layout):
        offset, size = record.spans[2 * position : 2 * position + 2]
        link = record.links.get(position)
        path = link.member if link else record.key + part.suffix
        if path and part.header:
            yield path, stream.stored_offset(offset), size, part.header

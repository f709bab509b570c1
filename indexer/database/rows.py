"""The rows of an index as Python sees them. `schema.sql` says what each column holds."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from indexer.database import scans, spans
from indexer.formats.base import Scan
from indexer.formats.offset_tables import InnerArchive, OffsetScan, Records, Ring
from indexer.formats.registry import format_named
from indexer.names import folder_hash, stored_keys
from indexer.records import Layout, seal
from indexer.schema import Field
from indexer.storage.extents import Extent
from indexer.storage.joined import PartStamps, stamps_from_json
from indexer.storage.stream import Stamp

APPLICATION_ID = int.from_bytes(b"tdfs", "big")
FORMAT_VERSION = 3
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1


class ShardRow(NamedTuple):
    """A shard's entry in the index."""

    name: str
    location: str
    format: str = ""
    samples: int = 0
    members: int = 0
    size: int = 0
    mtime_ns: int = 0
    version: str = ""
    fingerprint: bytes = b""
    inflated_size: int | None = None
    base_mtime: int = 0
    has_sample_records: int = 0
    grid_layout: int | None = None
    grid: str | None = None
    oddities: str = "{}"
    error: str | None = None
    is_copy: int = 0
    value_kinds: str = "[]"
    split_parts: str = "{}"
    inside: str | None = None
    ring: str | None = None
    declared_split: str | None = None
    has_keys: int = 0
    has_reader: int = 0
    scan: int | None = None
    is_reproducible: int = 1
    awaits_scan: int = 0

    @property
    def as_ring(self) -> Ring | None:
        """How its rows run in time, if it is a replay buffer."""
        return Ring(*json.loads(self.ring)) if self.ring else None

    @property
    def part_stamps(self) -> PartStamps:
        return {} if self.split_parts == "{}" else stamps_from_json(self.split_parts)

    @property
    def as_member(self) -> InnerArchive | None:
        """Where it is in the shard that holds it, if one does."""
        return InnerArchive(*json.loads(self.inside)) if self.inside else None

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns, self.version, self.fingerprint)

    def oddity_counts(self) -> Counter[str]:
        return Counter(json.loads(self.oddities))

    def with_oddities(self, counts: Counter[str]) -> "ShardRow":
        return self._replace(oddities=json.dumps(counts))


SHARD_COLUMNS = ", ".join(ShardRow._fields)


class TableFile(NamedTuple):
    """One file of a table. A table from memory has one with no location."""

    location: str
    version: str
    rows: int = 0


class Attached(NamedTuple):
    """What an index knows of a table besides its rows."""

    source: str | None  # a path, a URL or a glob; None for a table from memory
    on: str
    prefix: str
    files: Sequence[TableFile]
    columns: Sequence[str] = ()  # stored as c0, c1 and so on
    dropped: Sequence[str] = ()
    kinds: Sequence[Mapping[str, Any]] = ()  # of each column's values
    has_paths: bool = False  # whether any `on` value has a dot, and so may be a member's path
    shards: Sequence[str] | None = None  # after a merge, the locations of those that it is for
    id: int = -1

    @property
    def label(self) -> str:
        return self.source or "the table in memory"

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def names(self) -> dict[str, int]:
        """The place of each column, by its name in the `samples` view."""
        named = {self.prefix + column: at for at, column in enumerate(self.columns)}
        return {name: at for name, at in named.items() if name not in self.dropped}

    def relocated(self, move: Callable[[str], str]) -> "Attached":
        return self._replace(
            source=self.source and move(self.source),
            files=[f._replace(location=f.location and move(f.location)) for f in self.files],
            shards=None if self.shards is None else list(map(move, self.shards)),
        )

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> "Attached":
        table = cls(**json.loads(text))
        return table._replace(files=[TableFile(*file) for file in table.files])


class ValueKind(StrEnum):
    """What a column's values are counted by, since SQL compares the kinds in different ways."""

    NUMBER = "number"
    LARGE_INTEGER = "large integer"
    NUMERIC_TEXT = "numeric text"
    TEXT = "text"
    UNREADABLE = "unreadable"  # NULL, because the header that it should come from is bad


def stored_integer(number: int) -> int | float | str:
    """SQLite's integers are signed, so those from 2**63 are text, padded to sort as numbers do."""
    if number >= 1 << 63:
        return f"{number:020}"
    return number if number >= -(1 << 63) else float(number)


def extent_seal(extent: Sequence[Any]) -> int:
    return seal([*extent[:-1], seal(extent[-1])])


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


@dataclass
class Scanned:
    """A shard's rows, ready to insert. They are made where the shard is scanned, in parallel."""

    row: ShardRow
    fields: list[Field] = field(default_factory=list)  # that any of its own samples has
    records: list[tuple[int, dict[str, Sequence[Any]]]] = field(default_factory=list)
    layouts: dict[int, Layout] = field(default_factory=dict)
    samples_by_layout: Counter[int] = field(default_factory=Counter)
    extents: list[Extent] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    column_values: list[list[Any]] = field(default_factory=list)
    digests: bytes | None = None
    inner: list["Scanned"] = field(default_factory=list)  # the shards in it, at any depth

    @classmethod
    def of(cls, row: ShardRow, scan: Scan, extents: list[Extent]) -> "Scanned":
        blobs = scans.to_blobs(scan)
        if isinstance(scan, OffsetScan):
            offsets, used = scan, (scan.layouts[layout] for layout in +scan.samples_by_layout)
            fields = list({part.field: 0 for layout in used for part in layout if part.field})
        else:
            offsets = OffsetScan(scan.samples, base_mtime=row.mtime_ns // 10**9)
            fields = scans.fields_in_use(scan)
        if scan.keys:
            offsets = _with_keys(offsets, scan.keys)
        grid = offsets.grid
        row = row.with_oddities(scan.oddities)._replace(
            samples=scan.samples,
            members=offsets.members,
            base_mtime=offsets.base_mtime,
            has_sample_records=int(any(r.first_row < scan.samples for r in offsets.records)),
            grid_layout=grid.layout if grid else None,
            grid=json.dumps([grid.starts, grid.strides, grid.sizes]) if grid else None,
            ring=json.dumps(offsets.ring) if offsets.ring else None,
            has_keys=int(bool(scan.keys) or format_named(row.format).has_keys),
            has_reader=int(not isinstance(scan, OffsetScan)),
            scan=scans.seal_of({name: seal(blob) for name, blob in blobs.items()}),
        )
        records = [(run.first_row, _record_columns(run)) for run in offsets.records]
        return cls(row, fields, records, offsets.layouts, offsets.samples_by_layout, extents, blobs)


def _with_keys(scan: OffsetScan, keys: list[str]) -> OffsetScan:
    """Samples that have no records get some with no parts, to hold their keys."""
    scan = replace(scan, records=list(scan.records), layouts=dict(scan.layouts))
    if not scan.records or scan.records[0].first_row:
        bare = scan.add_layout(())
        layouts, counts = np.full(scan.samples, bare), np.zeros(scan.samples, np.int64)
        scan.records.insert(0, Records(0, layouts, counts, np.zeros((0, 2), np.int64)))
        scan.samples_by_layout = scan.samples_by_layout + Counter({bare: scan.samples})
    paths, aliases = stored_keys(keys)
    scan.records[0] = scan.records[0]._replace(keys=paths, aliases=aliases)
    return scan


def _record_columns(records: Records) -> dict[str, Sequence[Any]]:
    """By column of the `records` table, less those that are NULL throughout."""
    ends = records.counts.cumsum()
    totals = np.concatenate([[0], records.spans[:, 1].cumsum()])
    columns: dict[str, Sequence[Any]] = {
        "layout": records.layouts.tolist(),
        "spans": spans.sealed_texts(records),
        "size": (totals[ends] - totals[ends - records.counts]).tolist(),
    }
    if records.keys:
        columns |= {"key": records.keys, "folder": _folder_hashes(records.keys)}
    if records.aliases:
        columns["alias"] = records.aliases
    if records.mtimes is not None:
        columns["mtimes"] = spans.packed_runs(records.mtimes, records.counts)
    if links := records.links:
        columns["links"] = [json.dumps(links[r]) if r in links else None for r in range(len(ends))]
    return columns


def _folder_hashes(keys: list[str]) -> list[int]:
    if "/" not in "".join(keys):
        return [folder_hash("")] * len(keys)
    folders = [key.rpartition("/")[0] for key in keys]  # `folder_of`, without a call for each
    hashes = {folder: folder_hash(folder) for folder in set(folders)}
    return list(map(hashes.__getitem__, folders))

"""The rows of an index as Python sees them. `schema.sql` says what each column holds."""

import io
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from indexer.database import spans
from indexer.formats.base import Scan
from indexer.formats.offset_tables import InnerArchive, OffsetScan, Records, Ring
from indexer.names import folder_hash, stored_keys
from indexer.oddities import Oddity
from indexer.records import Layout, Part
from indexer.schema import Field, Kind
from indexer.storage.extents import Extent
from indexer.storage.joined import PartStamps, stamps_from_json
from indexer.storage.stream import Stamp

APPLICATION_ID = int.from_bytes(b"tdfs", "big")
FORMAT_VERSION = 2
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1

# Format 1 stored the sentences themselves.
_FORMAT_1_ODDITIES = {
    "shards with no samples": Oddity.NO_SAMPLES,
    "shards that are inflated into the disk cache when read (see `tdfs cache`)": (
        Oddity.INFLATED_INTO_CACHE
    ),
    "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)": (
        Oddity.HASHES_IN_DOUBT
    ),
    "tars with no end mark, which may have been cut short": Oddity.NO_END_MARK,
    "tars joined onto another with cat, read as well": Oddity.JOINED_TARS,
    "tars with other data after their end, ignored": Oddity.DATA_AFTER_END,
    "hard links to a missing member, left out": Oddity.BROKEN_HARD_LINKS,
    "symbolic links to no file of their shard, in no sample": Oddity.BROKEN_SYMLINKS,
    "files under __MACOSX/ or __meta__/, in no sample": Oddity.METADATA_FILES,
    "dot files, in no sample": Oddity.DOT_FILES,
    "files with no dot in their name, in no sample": Oddity.DOTLESS_FILES,
    "samples whose members are not adjacent": Oddity.SCATTERED_SAMPLES,
    "samples that repeat a key of their shard": Oddity.REPEATED_KEYS,
    "keys that tensordict saved without their dtype and shape": Oddity.LOST_KEYS,
}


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
    # Format 1 has none of the rest.
    scanner: int = 1
    is_copy: int = 0
    value_kinds: str = "[]"
    split_parts: str = "{}"
    inside: str | None = None
    ring: str | None = None

    @property
    def is_reproducible(self) -> bool:
        return self.scanner > 1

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

    def oddity_counts(self) -> Counter[Oddity]:
        stored = json.loads(self.oddities).items()
        return Counter({_FORMAT_1_ODDITIES.get(name) or Oddity[name]: n for name, n in stored})

    def with_oddities(self, counts: Counter[Oddity]) -> "ShardRow":
        return self._replace(oddities=json.dumps({kind.name: n for kind, n in counts.items()}))


SHARD_COLUMNS = ", ".join(ShardRow._fields)
FORMAT_1_SHARD_COLUMNS = ", ".join(ShardRow._fields[: ShardRow._fields.index("scanner")])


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


def row_seal(values: Sequence[Any]) -> int:
    """A checksum of a row whose damage could lead to the wrong bytes."""
    return zlib.crc32(json.dumps(values, default=bytes.hex).encode())


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


@dataclass
class Scanned:
    """A shard's rows, ready to insert. They are made where the shard is scanned, in parallel."""

    row: ShardRow
    records: list[tuple[int, dict[str, Sequence[Any]]]] = field(default_factory=list)
    layouts: dict[int, Layout] = field(default_factory=dict)
    samples_by_layout: Counter[int] = field(default_factory=Counter)
    extents: list[Extent] = field(default_factory=list)
    column_values: list[list[Any]] = field(default_factory=list)
    digests: bytes | None = None
    inner: list["Scanned"] = field(default_factory=list)  # the shards in it, at any depth

    @property
    def fields(self) -> list[Field]:
        """Those that any of its own samples has."""
        layouts = (self.layouts[layout] for layout in +self.samples_by_layout)
        return [part.field for layout in layouts for part in layout if part.field]

    @classmethod
    def of(cls, row: ShardRow, contents: Scan, extents: list[Extent]) -> "Scanned":
        if not isinstance(contents, OffsetScan):
            extents = [_packed_scan(contents), *extents]
            contents = _as_offset_scan(contents, row)
        elif contents.keys:
            contents = _with_keys(contents, contents.keys)
        grid = contents.grid
        row = row.with_oddities(contents.oddities)._replace(
            scanner=FORMAT_VERSION,
            samples=contents.samples,
            members=contents.members,
            base_mtime=contents.base_mtime,
            has_sample_records=int(any(r.first_row < contents.samples for r in contents.records)),
            grid_layout=grid.layout if grid else None,
            grid=json.dumps([grid.starts, grid.strides, grid.sizes]) if grid else None,
            ring=json.dumps(contents.ring) if contents.ring else None,
        )
        records = [(run.first_row, _record_columns(run)) for run in contents.records]
        return cls(row, records, contents.layouts, contents.samples_by_layout, extents)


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


def _packed_scan(scan: Scan) -> Extent:
    counts = json.dumps([(json.dumps(field), count) for field, count in scan.fields.items()])
    arrays: dict[str, Any] = {**scan.arrays, "": np.frombuffer(counts.encode(), np.uint8)}
    np.savez(file := io.BytesIO(), **arrays)
    return Extent(-1, 0, "scan", 0, 0, file.getvalue())


def _as_offset_scan(scan: Scan, row: ShardRow) -> OffsetScan:
    """Its fields count as layouts of one part, and its keys are records with no parts."""
    tables = OffsetScan(scan.samples, oddities=scan.oddities, base_mtime=row.mtime_ns // 10**9)
    for found, count in scan.fields.items():
        layout = tables.add_layout((Part(found),))
        tables.samples_by_layout[layout] = scan.samples if count is None else count
    for name, classes in scan.classes.items():
        tables.add_layout((Part(Field(name, Kind.CLASSES, "", (), classes)),))
    if scan.keys:
        layouts, counts = np.full(scan.samples, tables.add_layout(())), np.zeros(scan.samples, int)
        tables.add_records(
            Records(0, layouts, counts, np.zeros((0, 2), np.int64), *stored_keys(scan.keys))
        )
    return tables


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

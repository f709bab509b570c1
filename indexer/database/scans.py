"""A shard's `Scan` as the index keeps it: an entry, any records, and named blobs.

Each blob is made so that shards which are alike have the same one.
"""

import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from indexer.database.records import record_columns
from indexer.database.rows import ShardRow
from indexer.formats.base import Scan
from indexer.formats.offset_tables import OffsetScan, Records
from indexer.formats.registry import format_named
from indexer.names import stored_keys
from indexer.records import Layout, seal
from indexer.schema import Field
from indexer.storage.extents import Extent

FIELDS = "fields"  # JSON: a list of them
MISSING = "missing"  # JSON: for each field, how many samples lack it; null if that is unknown
CLASSES = "classes"  # JSON: each label's name, with the names of its numbers
ARRAY = "array "  # and then its name; as `np.save` writes it
HASHES = "hashes"  # no part of a scan, since `--hash` may accept new ones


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
        blobs, fields = _to_blobs(scan), fields_in_use(scan)
        no_offsets = OffsetScan(scan.samples, base_mtime=row.mtime_ns // 10**9)
        offsets = scan if isinstance(scan, OffsetScan) else no_offsets
        if scan.keys:
            offsets = _with_keys(offsets, scan.keys)
        grid = offsets.grid
        row = row.with_oddities(scan.oddities)._replace(
            samples=scan.samples,
            row_bytes=scan.row_bytes,
            members=offsets.members,
            base_mtime=offsets.base_mtime,
            has_sample_records=int(any(r.first_row < scan.samples for r in offsets.records)),
            grid_layout=grid.layout if grid else None,
            grid=json.dumps([grid.starts, grid.strides, grid.sizes]) if grid else None,
            ring=json.dumps(offsets.ring) if offsets.ring else None,
            has_keys=int(bool(scan.keys) or format_named(row.format).has_keys),
            has_reader=int(not isinstance(scan, OffsetScan)),
            scan=seal_of({name: seal(blob) for name, blob in blobs.items()}),
        )
        records = [(run.first_row, record_columns(run)) for run in offsets.records]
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


def _to_blobs(scan: Scan) -> dict[str, bytes]:
    described: dict[str, object] = {CLASSES: list(scan.classes.items())} if scan.classes else {}
    if not isinstance(scan, OffsetScan):
        counts = scan.fields.values()
        described[FIELDS] = list(scan.fields)
        described[MISSING] = [None if n is None else int(scan.samples - n) for n in counts]
    blobs = {name: json.dumps(value).encode() for name, value in described.items()}
    for name, array in scan.arrays.items():
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        blobs[ARRAY + name] = file.getvalue()
    return blobs


def from_blobs(samples: int, fields: list[Field], blobs: Mapping[str, bytes]) -> Scan:
    """Without its keys, classes and oddities. `fields` are those of the blob `FIELDS`."""
    counts = (None if n is None else samples - n for n in json.loads(blobs[MISSING]))
    return Scan(samples, dict(zip(fields, counts, strict=True)), arrays=arrays_in(blobs))


def arrays_in(blobs: Mapping[str, bytes]) -> dict[str, Any]:
    return {
        name.removeprefix(ARRAY): np.load(io.BytesIO(blob))
        for name, blob in blobs.items()
        if name.startswith(ARRAY)
    }


def seal_of(blob_ids: Mapping[str, int]) -> int | None:
    """What a shard's entry holds, so that its own seal covers all of its scan."""
    of_scan = sorted(pair for pair in blob_ids.items() if pair[0] != HASHES)
    return seal(of_scan) if of_scan else None


def fields_in_use(scan: Scan) -> list[Field]:
    if isinstance(scan, OffsetScan):
        used = (scan.layouts[layout] for layout in +scan.samples_by_layout)
        return list(dict.fromkeys(part.field for layout in used for part in layout if part.field))
    return [field for field, count in scan.fields.items() if scan.samples and count != 0]

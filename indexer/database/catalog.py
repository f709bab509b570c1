"""What one build of an index says. Nothing here touches a shard."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexer.cached import cached_property
from indexer.database import scans
from indexer.database.columns import ColumnTable, column_tables
from indexer.database.connection import Database
from indexer.database.records import OffsetTables
from indexer.database.rows import EVERY_ROW, Attached, ShardRow, ValueKind
from indexer.database.scans import Scanned
from indexer.errors import ShardError
from indexer.formats.base import SPLIT_ROWS, Scan
from indexer.formats.registry import format_named
from indexer.options import BuildOptions
from indexer.records import layout_id
from indexer.schema import Field, FieldName, Integers
from indexer.storage import locations

_CACHED_FIELD_LISTS = 64


class KindCount(NamedTuple):
    """How many of a column's values are of one kind, with the first of them and its shard."""

    samples: int
    example: str
    shard: str


class Catalog(OffsetTables):
    """One build of an index: its shards and their records, and its options, fields and columns.

    `upgrade.open_catalog` opens an index of any format, and gives it a `copy` if it needs one.
    """

    def __init__(
        self,
        path: str | Path,
        build_id: str | None = None,
        folder: str | None = None,
        copy: Path | None = None,
    ) -> None:
        super().__init__(Database(Path(path), build_id, copy), folder)
        self._field_lists: dict[int, list[Field]] = {}  # by blob

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, (str(self.path), self.build_id, self.given_folder, self.database.copy)

    def close(self) -> None:
        self.database.close()
        if segments := vars(self).get("segments"):
            segments.close()

    @cached_property
    def options(self) -> BuildOptions:
        with self.database.parsing("its options"):
            return BuildOptions(**json.loads(self.setting("options")))

    def has_keys(self, row: ShardRow) -> bool:
        """Whether a shard's samples have keys of their own, rather than SHARD/ROW."""
        return bool(row.has_keys or self.options.key_field)

    @cached_property
    def splits(self) -> list[str]:
        query = "SELECT DISTINCT declared_split FROM shard_files WHERE declared_split IS NOT NULL"
        names = {name for (name,) in self.database.rows(query)}
        return sorted(names.union(split for _, _, split in self.split_runs))

    @cached_property
    def split_runs(self) -> list[tuple[int, int, str]]:
        """The bounds of the samples that a shard itself puts in a split, in order."""
        return sorted(
            (start, stop, name)
            for shard, name, bounds in self.scan_arrays(SPLIT_ROWS)
            for start, stop in (self.starts[shard] + bounds).tolist()
        )

    def scan_arrays(self, prefix: str) -> Iterator[tuple[int, str, Integers]]:
        """Of all shards, those whose names start so: the shard, the rest of the name, the array."""
        query = """SELECT f.position, substr(b.name, length(?1) + 1), b.blob FROM shard_blobs b
            JOIN shard_files f ON f.id = b.shard WHERE b.name GLOB ?1 || '*'"""
        for shard, name, blob in self.database.rows(query, scans.ARRAY + prefix):
            yield shard, name, np.load(io.BytesIO(self.blob(blob, shard)))

    # Fields and scans

    @cached_property
    def fields(self) -> dict[Field, int]:
        """How many samples have each field."""
        totals: Counter[Field] = Counter()
        for field, samples in self._scanned_fields.items():
            totals[self._reconciled.get(field, field)] += samples
        return dict(totals)

    @cached_property
    def classes(self) -> dict[FieldName, dict[tuple[str, ...], str]]:
        """For a label, each list of names that no other shard's goes on from, with a shard."""
        query = """SELECT blob, min(f.name) FROM shard_blobs b JOIN shard_files f ON f.id = b.shard
            WHERE b.name = ? GROUP BY blob"""
        found: dict[FieldName, dict[tuple[str, ...], str]] = {}
        for identifier, shard in self.database.rows(query, scans.CLASSES):
            for name, classes in json.loads(self.blob(identifier)):
                found.setdefault(tuple(name), {})[tuple(classes)] = shard
        for lists in found.values():
            for shorter, longer in pairwise(sorted(lists)):
                if longer[: len(shorter)] == shorter:
                    del lists[shorter]
        return dict(sorted(found.items()))

    def scan(self, shard: int) -> Scan:
        """Of a shard that has a reader, with its fields as the whole index gives them."""
        row, ids = self.shard(shard), self.blob_ids(shard)
        if row.awaits_scan:
            raise ShardError(
                "an older tdfs indexed it, and it could not be scanned again when the index opened",
                shard=self.location(row),
                remedy="Open the index again where the shard can be read; if it moved, give root=.",
            )
        if scans.seal_of(ids) != row.scan:
            raise self.database.damaged(f"the scan of {row.name} fails its checksum")
        own = ids.keys() - {scans.FIELDS, scans.CLASSES, scans.HASHES}
        blobs = {name: self.blob(ids[name], shard) for name in sorted(own)}
        return scans.from_blobs(row.samples, self._field_list(ids[scans.FIELDS]), blobs)

    def hashes(self, shard: int) -> bytes | None:
        identifier = self.blob_ids(shard).get(scans.HASHES)
        return None if identifier is None else self.blob(identifier, shard)

    def fields_of(self, shard: int) -> set[Field]:
        if self.arrays.has_reader[shard]:
            return set(scans.fields_in_use(self.scan(shard)))
        layouts = self.sample_layouts(shard).values()
        return {part.field for layout in layouts for part in layout if part.field}

    def agrees_with(self, shard: int, scanned: Scanned) -> bool:
        """Whether a new scan of a shard puts every sample and member where the index does."""
        rows = self.shard(shard), scanned.row
        then, now = ((row.samples, row.grid_layout, row.grid, row.scan) for row in rows)
        query = "SELECT layout, spans, key FROM records WHERE id BETWEEN ? AND ? ORDER BY id"
        records = [
            record
            for _, columns in scanned.records
            for record in zip(
                columns["layout"],
                columns["spans"],
                columns.get("key") or [None] * len(columns["spans"]),
                strict=True,
            )
        ]
        stored = self.of_records(query, shard, EVERY_ROW)
        if self.options.key_field and not scanned.row.has_keys:
            # Such keys are values, which a scan does not read, and may have records to themselves.
            samples, bare = stored[: scanned.row.samples], layout_id(())
            stored[: len(samples)] = [(*found[:2], None) for found in samples if found[0] != bare]
        return then == now and records == stored

    @cached_property
    def _scanned_fields(self) -> dict[Field, int]:
        rows = self.database.rows("SELECT field, samples FROM field_totals")
        return {self.parse_field(text): samples for text, samples in rows}

    @cached_property
    def _reconciled(self) -> Mapping[Field, Field]:
        found: dict[Field, Field] = {}
        by_format = self._fields_by_format()
        for name, own in by_format.items():
            others = set[Field]().union(*(f for other, f in by_format.items() if other != name))
            changes = format_named(name).reconcile(own).items()
            found |= {field: new for field, new in changes if field not in others}
        return found

    def _fields_by_format(self) -> dict[str, Collection[Field]]:
        """Of the shards that have readers."""
        query = "SELECT DISTINCT format, has_reader FROM shard_files WHERE samples"
        if len(formats := self.database.rows(query)) == 1:
            return {name: self._scanned_fields for name, has_reader in formats if has_reader}
        query = """SELECT DISTINCT f.format, b.blob FROM shard_blobs b
            JOIN shard_files f ON f.id = b.shard WHERE b.name = ? AND f.samples"""
        found = defaultdict[str, set[Field]](set)
        for name, blob in self.database.rows(query, scans.FIELDS):
            found[name].update(self.parse_field(json.dumps(f)) for f in json.loads(self.blob(blob)))
        return {name: own & self._scanned_fields.keys() for name, own in found.items()}

    def _field_list(self, blob: int) -> list[Field]:
        fields = self._field_lists.get(blob)
        if fields is None:
            if len(self._field_lists) >= _CACHED_FIELD_LISTS:
                self._field_lists.clear()
            scanned = (self.parse_field(json.dumps(one)) for one in json.loads(self.blob(blob)))
            fields = self._field_lists[blob] = [self._reconciled.get(f, f) for f in scanned]
        return fields

    # Columns

    @cached_property
    def tables(self) -> list[Attached]:
        """The attached ones, with whole locations."""
        rows = self.database.rows("SELECT description FROM attached_tables ORDER BY position")
        whole = partial(locations.join, self.folder)
        with self.database.parsing("a table's description"):
            return [Attached.from_json(text).relocated(whole) for (text,) in rows]

    @cached_property
    def column_tables(self) -> list[ColumnTable]:
        return column_tables(self.options, self.tables)

    @cached_property
    def columns(self) -> dict[str, str]:
        """Those that the `samples` view has besides its own, each with where it comes from."""
        attached = {name: table.label for table in self.tables for name in table.names}
        return self.options.stored_columns | attached

    def matched_samples(self, table: Attached, shard: int) -> int:
        query = f"SELECT count(*) FROM matches_{table.id} WHERE id BETWEEN ? AND ?"
        return int(self.database.rows(query, *self.id_range(shard))[0][0])

    def column_values(self, shard: int, column: int) -> list[Any]:
        """Of one of `options.stored_columns`, as they are stored."""
        query = f"SELECT c{column} FROM column_values WHERE id BETWEEN ? AND ? ORDER BY id"
        return [value for (value,) in self.of_records(query, shard, EVERY_ROW)]

    def empty_columns(self) -> list[str]:
        """The columns that are NULL for every sample."""
        query = "SELECT 1 FROM column_values WHERE c{} IS NOT NULL LIMIT 1"
        numbered = enumerate(self.options.stored_columns)
        return [
            name
            for number, name in numbered
            if not any(segment.rows(query.format(number)) for segment in self.each_segment())
        ]

    @cached_property
    def value_kinds(self) -> dict[str, dict[ValueKind, KindCount]]:
        """What each column holds, as far as the shards' entries say."""
        names = self.options.stored_columns
        counts = [
            (name, kinds, row.name)
            for row in (self.shards() if names else ())
            for name, kinds in zip(names, json.loads(row.value_kinds), strict=False)
        ]
        counts += [
            (name, t.kinds[at], t.label) for t in self.tables for name, at in t.names.items()
        ]
        totals: dict[str, dict[ValueKind, KindCount]] = {name: {} for name in self.columns}
        for name, kinds, place in counts:
            for kind, (samples, example) in kinds.items():
                known = totals[name].get(kind, KindCount(0, example, place))
                totals[name][ValueKind(kind)] = known._replace(samples=known.samples + samples)
        return totals

"""The next build of an index: shards that were scanned, shards of earlier builds, and tables."""

import json
import os
import sqlite3
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from indexer.database import scans
from indexer.database.catalog import Catalog
from indexer.database.connection import Database
from indexer.database.key_join import TableWriter
from indexer.database.rows import ROW_BITS, ROW_MASK, Attached, ShardRow, sample_ids
from indexer.database.scans import Scanned
from indexer.database.segments import SegmentRow, Segments, folder_for_segments, link_or_copy
from indexer.database.writer import IndexWriter, gated, insert
from indexer.options import BuildOptions
from indexer.storage.locations import as_local, is_local

WriteFailure = sqlite3.Error

_CHECKPOINT_SECONDS = 1.0
_RECORD_COLUMNS = "layout, spans, key, alias, folder, size, mtimes, links"
_RARE_COLUMNS = ("alias", "links")
_BY_SHARD = {
    "layout_uses": "layout, samples",
    "extents": "start, size, method, offset, length, detail, seal",
    "shard_blobs": "name, blob",
}
_PARTS = """INSERT OR IGNORE INTO main.parts SELECT * FROM donor.parts
    WHERE layout IN (SELECT layout FROM donor.layout_uses WHERE shard = ?)"""
_BLOBS = """INSERT OR IGNORE INTO main.blobs SELECT * FROM donor.blobs
    WHERE id IN (SELECT blob FROM donor.shard_blobs WHERE shard = ? AND {})"""
_DESCRIPTIONS = f"name IN {(scans.FIELDS, scans.MISSING, scans.CLASSES)}"


class Draft(IndexWriter):
    """Call `start` or `start_from`, add every shard in order, then the tables, and `finish`.

    It commits every second, so that the next build can take over from one that was killed.
    """

    def __init__(self, path: Path, index: Path, options: BuildOptions, build_id: str) -> None:
        super().__init__(path, options, build_id)
        self._index = index
        self.segments = Segments([], index.parent) if options.segment_samples else None
        self._first_ids: dict[str, int] = {}  # of the segments, by build
        self.shards: list[tuple[int, ShardRow]] = []  # with their ids
        self._next_id = self._first_new_id = self._next_table = 0
        self._kept_tables: set[int] = set()
        self._base: Catalog | None = None
        self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
        self.has_checkpoint = False

    @gated()
    def start_from(self, base: Catalog, kept: Collection[int]) -> None:
        """As a copy of a build's file, where the rows of the `kept` shards stay as they are."""
        self.start_as_copy(base.database)
        self._base = base
        self._next_id = self._first_new_id = int(base.arrays.ids.max(initial=-1)) + 1
        self._next_table = max((table.id for table in base.tables), default=-1) + 1
        self.db.execute("DELETE FROM attached_tables")
        by_id = [f"matches_{table.id}" for table in base.tables]
        if base.segments:
            used = {base.segments.place_of(base.id_of(number)) for number in kept}
            for place in sorted(used):
                self._add_segment(base.segments.all[place].row)
            self._next_id = self._first_new_id = sum(base.segments.all[-1].row[:2])
        else:
            by_id += ["records", "column_values"]
            if not self.options.has_columns_of(base.options):
                self.db.execute("DROP TABLE column_values")
                self.create_column_values()
        for number in set(range(base.shard_count)).difference(kept):
            for table in by_id:
                self.rows(f"DELETE FROM {table} WHERE id BETWEEN ? AND ?", *base.id_range(number))
            for table in _BY_SHARD:
                self.rows(f"DELETE FROM {table} WHERE shard = ?", base.id_of(number))

    @gated()
    def add_scan(self, scan: Scanned) -> None:
        shard = self._new_id()
        for first_row, columns in scan.records:
            self._add_records((shard << ROW_BITS) + first_row, columns)
        parts = [
            (layout, position, part.field and json.dumps(part.field), *part[1:])
            for layout, parts in scan.layouts.items()
            for position, part in enumerate(parts)
        ]
        if parts:
            names = "layout", "position", "field", "suffix", "mode", "header"
            by_column = dict(zip(names, zip(*parts, strict=True), strict=True))
            insert(self.db, "INSERT OR IGNORE INTO parts", by_column)
        uses = [(shard, layout, scan.samples_by_layout[layout]) for layout in scan.layouts]
        self.db.executemany("INSERT INTO layout_uses VALUES (?, ?, ?)", uses)
        self.add_extents(shard, scan.extents)
        hashes = {} if scan.digests is None else {scans.HASHES: scan.digests}
        self.add_blobs(shard, scan.blobs | hashes)
        self._add_shard(shard, scan.row, scan.column_values)

    @gated()
    def copy_shard(
        self, donor: Catalog, number: int, row: ShardRow, values: Sequence[list[Any]] = ()
    ) -> None:
        """Take a shard's rows from another build, without reading the shard.

        `values` are for all the columns, and are needed if the donor has other ones.
        """
        shard = donor.id_of(number)
        if donor is not self._base:
            segment = donor.segment_of(number)
            theirs = shard - (segment.shift >> ROW_BITS)
            with self.reading(segment):
                shard = self._link(segment) + theirs if self.segments else self._new_id()
                has_values = self.options.has_columns_of(donor.options)
                self._copy_rows(theirs, shard, has_values)
        self._add_shard(shard, row, values)

    @gated()
    def checkpoint(self) -> None:
        """Commits if it is time to. Never call it between a shard and those inside it."""
        if time.monotonic() > self._checkpoint_at:
            self.commit()
            self.db.execute("BEGIN")
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            self.has_checkpoint = True

    @gated()
    def new_table(self, columns: Sequence[str] = ()) -> TableWriter:
        writer = TableWriter(self, self._next_table)
        self._next_table += 1
        writer.create(columns)
        return writer

    def keep_table(self, table: Attached, donor: Catalog) -> tuple[Attached, TableWriter]:
        """One that another build has. Call it inside the `fork_gate`."""
        if donor is self._base and not table.to:  # whose column may have changed
            self._kept_tables.add(table.id)
            return table, TableWriter(self, table.id)
        writer = self.new_table(table.columns)
        writer.copy(donor.database, table, range(1, table.rows + 1))
        writer.index_values()
        return table._replace(id=writer.id), writer

    def shards_new_to(self, table: Attached) -> list[tuple[int, ShardRow]]:
        """Those whose samples have yet to be matched with its rows."""
        first_id = self._first_new_id if table.id in self._kept_tables else 0
        return [(shard, row) for shard, row in self.shards if shard >= first_id]

    @gated()
    def set_tables(self, tables: Sequence[Attached]) -> None:
        self.rows("DROP TABLE IF EXISTS main.names")  # which matching them may have needed
        for table in self._base.tables if self._base else ():
            if table.id not in self._kept_tables:
                TableWriter(self, table.id).drop()
        for position, table in enumerate(tables):
            described = table.id, position, table.relocated(self._relative).to_json()
            self.rows("INSERT INTO main.attached_tables VALUES (?, ?, ?)", *described)

    def _link(self, segment: Database) -> int:
        """Makes the donor's file a segment, and gives the first of its ids."""
        if segment.build_id not in self._first_ids:
            path = folder_for_segments(self._index) / f"{segment.build_id}.sqlite"
            files = self.rows("SELECT file FROM pragma_database_list WHERE name = 'donor'")
            link_or_copy(Path(files[0][0]), path)
            ((ids,),) = self.rows("SELECT max(id) + 1 FROM donor.shard_files")
            file, size = f"{path.parent.name}/{path.name}", path.stat().st_size
            self._add_segment(SegmentRow(self._next_id, ids, file, segment.build_id, size))
            self._next_id += ids
        return self._first_ids[segment.build_id]

    def _add_segment(self, row: SegmentRow) -> None:
        assert self.segments
        self.segments.add(row)
        self._first_ids[row.build] = row.first_id
        self.rows("INSERT INTO main.segments VALUES (?, ?, ?, ?, ?)", *row)

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def _add_shard(self, shard: int, row: ShardRow, values: Sequence[list[Any]]) -> None:
        if values:
            ids = sample_ids(shard, len(values[0]))
            columns = dict(zip(self.value_columns, values, strict=True))
            insert(self.db, "INSERT INTO column_values", {"id": ids, **columns})
        self.add_entry(shard, row._replace(location=self._relative(row.location)))
        self.shards.append((shard, row))

    def _add_records(self, first_id: int, columns: dict[str, Sequence[Any]]) -> None:
        """Binding values is most of the cost, so those that SQLite can supply are left out.

        A row with no id gets the one after the highest, and a new shard's ids are the highest.
        """
        first = {name: values[:1] for name, values in columns.items()}
        # Aliases and links are mostly those of members in no sample, which come last.
        rare = [columns[name] for name in _RARE_COLUMNS if name in columns]
        cut = max(1, min([len(columns["layout"]), *map(_first_value, rare)]))
        for some in (
            {"id": [first_id] * len(first["layout"]), **first},
            {name: values[1:cut] for name, values in columns.items() if name not in _RARE_COLUMNS},
            {name: values[cut:] for name, values in columns.items()},
        ):
            insert(self.db, "INSERT INTO records", some)

    def _copy_rows(self, theirs: int, shard: int, has_values: bool) -> None:
        """A manifest takes only what is small, and says something of the whole index."""
        by_id = {"records": _RECORD_COLUMNS}
        if self.value_columns and has_values:
            by_id["column_values"] = ", ".join(self.value_columns)
        for table, columns in () if self.segments else by_id.items():
            self.rows(
                f"INSERT INTO main.{table} SELECT id + ?, {columns} FROM donor.{table} "
                "WHERE id BETWEEN ? AND ?",
                *((shard - theirs) << ROW_BITS, theirs << ROW_BITS, theirs << ROW_BITS | ROW_MASK),
            )
        for table, columns in _BY_SHARD.items():
            if table != "extents" or not self.segments:
                select = f"SELECT ?, {columns} FROM donor.{table} WHERE shard = ?"
                self.rows(f"INSERT INTO main.{table} {select}", shard, theirs)
        self.rows(_PARTS, theirs)
        self.rows(_BLOBS.format(_DESCRIPTIONS if self.segments else "1"), theirs)

    def _relative(self, location: str) -> str:
        is_path = is_local(location)
        return as_local(os.path.relpath(location, self._index.parent)) if is_path else location


def _first_value(column: Sequence[Any]) -> int:
    return next((row for row, value in enumerate(column) if value is not None), len(column))

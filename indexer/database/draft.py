"""Writing an index, one shard after another, in a file that no reader can see yet."""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from indexer.database.catalog import Catalog
from indexer.database.connection import Database, text_parameter, uri
from indexer.database.rows import (
    APPLICATION_ID,
    FORMAT_VERSION,
    ROW_BITS,
    ROW_MASK,
    SHARD_COLUMNS,
    Options,
    Scanned,
    ShardRow,
    quoted,
    row_seal,
)
from indexer.errors import StaleIndexError
from indexer.layout import Field
from indexer.storage.locations import as_local, is_local

WriteFailure = sqlite3.Error

_ROWS_PER_STATEMENT = 200  # five times as fast as `executemany`
_MOST_PARAMETERS = 32_766
_CHECKPOINT_SECONDS = 1.0
_NAME_COLUMNS = {"key", "alias", "suffix", "name", "location", "error"}
_RECORD_COLUMNS = "layout, spans, key, alias, folder, size, mtimes, links"

_FINISH = """
CREATE INDEX records_by_key ON records (folder, key) WHERE folder IS NOT NULL;
CREATE INDEX records_by_folder ON records (folder) WHERE folder <> 0;
CREATE UNIQUE INDEX shards_by_name ON shard_files (name);
CREATE INDEX shards_by_first_sample ON shard_files (first_sample);
INSERT INTO field_totals
    SELECT field, sum(samples) FROM layout_uses JOIN parts USING (layout)
    WHERE field IS NOT NULL AND samples > 0 GROUP BY field;
"""

# Rows of a grid have no records, so the view counts them out.
_SAMPLES_VIEW = f"""
CREATE VIEW samples AS
WITH RECURSIVE grid_rows (shard, row, samples) AS (
    SELECT id, 0, samples FROM shard_files WHERE samples > 0 AND NOT has_sample_records
    UNION ALL
    SELECT shard, row + 1, samples FROM grid_rows WHERE row + 1 < samples
)
SELECT
    s.first_sample + (r.id & {ROW_MASK}) AS number,
    s.name AS shard,
    r.id & {ROW_MASK} AS row,
    coalesce(r.alias, r.key, s.name || '/' || (r.id & {ROW_MASK})) AS key,
    r.size + s.grid_size AS size
    {{columns}}
FROM shard_files AS s
CROSS JOIN records AS r ON r.id >= s.id << {ROW_BITS} AND r.id < (s.id << {ROW_BITS}) + s.samples
LEFT JOIN column_values AS c ON c.id = r.id
UNION ALL
SELECT s.first_sample + g.row, s.name, g.row, s.name || '/' || g.row, s.grid_size {{columns}}
FROM grid_rows AS g
CROSS JOIN shard_files AS s ON s.id = g.shard
LEFT JOIN column_values AS c ON c.id = s.id << {ROW_BITS} | g.row
"""


class Draft:
    """Commits every second, so that the next build can take over from one that was killed."""

    def __init__(self, path: Path, index_folder: Path, options: Options, build_id: str) -> None:
        self._index_folder, self._options = index_folder, options
        self._value_columns = [f"c{number}" for number in range(len(options.columns))]
        self._sample_counts: list[int] = []
        self._total_samples = 0
        self._attached: Database | None = None
        self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
        self.has_checkpoint = False
        value_table = ", ".join(["id INTEGER PRIMARY KEY", *self._value_columns])
        self._db = sqlite3.connect(uri(path, "nolock=1"), uri=True, isolation_level=None)
        self._db.executescript(f"""
            PRAGMA synchronous = OFF;
            PRAGMA cache_size = -16384;
            BEGIN;
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT_VERSION};
            {resources.files("indexer.database").joinpath("schema.sql").read_text()}
            CREATE TABLE column_values ({value_table});
        """)
        self.set(build=build_id, options=options.to_json())

    def set(self, **settings: Any) -> None:
        self._db.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())

    def add_scan(self, scan: Scanned) -> None:
        shard = len(self._sample_counts)
        base = shard << ROW_BITS
        for first_row, columns in scan.records:
            ids = range(base + first_row, base + first_row + len(columns["layout"]))
            self._insert("INSERT INTO records", {"id": ids, **columns})
        parts = [
            (layout, position, part.field and json.dumps(part.field), *part[1:])
            for layout, parts in scan.layouts.items()
            for position, part in enumerate(parts)
        ]
        self._insert_rows(
            "INSERT OR IGNORE INTO parts", "layout position field suffix mode header", parts
        )
        uses = [(shard, layout, scan.samples_by_layout[layout]) for layout in scan.layouts]
        self._insert_rows("INSERT INTO layout_uses", "shard layout samples", uses)
        extents = [(shard, *extent, row_seal(extent)) for extent in scan.extents]
        self._db.executemany("INSERT INTO extents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", extents)
        if scan.column_values:
            values = dict(zip(self._value_columns, scan.column_values, strict=True))
            ids = range(base, base + scan.row.samples)
            self._insert("INSERT INTO column_values", {"id": ids, **values})
        if scan.digests is not None:
            self._db.execute("INSERT INTO hashes VALUES (?, ?)", (shard, scan.digests))
        self._add_shard(scan.row)

    def copy_shard(self, donor: Catalog, donor_shard: int, row: ShardRow) -> None:
        """Take a shard's rows from another index, without reading the shard."""
        self._attach(donor.database)
        shard = len(self._sample_counts)
        shift = (shard - donor_shard) << ROW_BITS
        by_id = {"records": _RECORD_COLUMNS, "column_values": ", ".join(self._value_columns)}
        for table, columns in by_id.items():
            if columns:
                self._db.execute(
                    f"INSERT INTO {table} SELECT id + ?, {columns} FROM donor.{table} "
                    "WHERE id BETWEEN ? AND ?",
                    (shift, *donor.id_range(donor_shard)),
                )
        by_shard = {
            "layout_uses": "layout, samples",
            "extents": "start, size, method, offset, length, detail, seal",
            "hashes": "digests",
        }
        for table, columns in by_shard.items():
            self._db.execute(
                f"INSERT INTO {table} SELECT ?, {columns} FROM donor.{table} WHERE shard = ?",
                (shard, donor_shard),
            )
        self._db.execute(
            "INSERT OR IGNORE INTO parts SELECT * FROM donor.parts "
            "WHERE layout IN (SELECT layout FROM donor.layout_uses WHERE shard = ?)",
            (donor_shard,),
        )
        self._add_shard(row)

    def fields(self) -> list[Field]:
        """Those that any sample so far has."""
        rows = self._db.execute(
            "SELECT DISTINCT field FROM layout_uses JOIN parts USING (layout) "
            "WHERE field IS NOT NULL AND samples > 0 ORDER BY field"
        )
        return [Field.from_json(text) for (text,) in rows]

    def finish(self) -> None:
        self.set(counts_seal=row_seal(self._sample_counts))
        for statement in _FINISH.split(";"):
            self._db.execute(statement)
        named = zip(self._value_columns, self._options.columns, strict=True)
        columns = "".join(f", c.{column} AS {quoted(name)}" for column, name in named)
        self._db.execute(_SAMPLES_VIEW.format(columns=columns))
        self._db.execute("COMMIT")

    def close(self) -> None:
        self._db.close()

    def _add_shard(self, row: ShardRow) -> None:
        if is_local(row.location):
            row = row._replace(location=as_local(os.path.relpath(row.location, self._index_folder)))
        grid_size = sum(json.loads(row.grid)[2]) if row.grid else 0
        self._insert_rows(
            "INSERT INTO shard_files",
            f"id first_sample grid_size seal {SHARD_COLUMNS.replace(',', '')}",
            [(len(self._sample_counts), self._total_samples, grid_size, row_seal(row), *row)],
        )
        self._sample_counts.append(row.samples)
        self._total_samples += row.samples
        if time.monotonic() > self._checkpoint_at:
            self._db.execute("COMMIT")
            self._db.execute("BEGIN")
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            self.has_checkpoint = True

    def _attach(self, donor: Database) -> None:
        if donor is self._attached:
            return
        self._db.execute("COMMIT")
        for path in filter(Path.exists, donor.paths()):
            if self._db.execute(
                "SELECT 1 FROM pragma_database_list WHERE name = 'donor'"
            ).fetchall():
                self._db.execute("DETACH donor")
            self._db.execute("ATTACH ? AS donor", (uri(path),))
            builds = self._db.execute("SELECT value FROM donor.settings WHERE name = 'build'")
            if builds.fetchall() == [(donor.build_id,)]:
                self._attached = donor
                self._db.execute("BEGIN")
                return
        raise StaleIndexError(f"{donor.path}: the index was replaced while it was being read")

    def _insert_rows(self, statement: str, names: str, rows: list[tuple[Any, ...]]) -> None:
        if rows:
            self._insert(statement, dict(zip(names.split(), zip(*rows, strict=True), strict=True)))

    def _insert(self, statement: str, columns: dict[str, Sequence[Any]]) -> None:
        marks = []
        for name, values in columns.items():
            is_raw = name in _NAME_COLUMNS and not "".join(filter(None, values)).isascii()
            if is_raw:
                columns[name] = [value and text_parameter(value) for value in values]
            marks.append("CAST(? AS TEXT)" if is_raw else "?")
        width = len(columns)
        flat: list[Any] = [None] * sum(map(len, columns.values()))
        for position, values in enumerate(columns.values()):
            flat[position::width] = values
        step = min(_ROWS_PER_STATEMENT, _MOST_PARAMETERS // width) * width
        head, row = f"{statement} ({', '.join(columns)}) VALUES ", f"({', '.join(marks)})"
        whole = len(flat) - len(flat) % step
        if whole:
            chunks = (flat[start : start + step] for start in range(0, whole, step))
            self._db.executemany(head + ", ".join([row] * (step // width)), chunks)
        rest = (flat[start : start + width] for start in range(whole, len(flat), width))
        self._db.executemany(head + row, rest)

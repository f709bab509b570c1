"""Writing an index, one shard after another, in a file that no reader can see yet."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib import resources
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from indexer.database.attached import Attached, TableWriter
from indexer.database.catalog import Catalog
from indexer.database.connection import commits_made, file_checksum, text_parameter, uri
from indexer.database.forking import STEPS_BETWEEN_PAUSES, fork_gate, pause_for_forks
from indexer.database.packed import pack
from indexer.database.rows import (
    APPLICATION_ID,
    FORMAT_VERSION,
    ROW_BITS,
    SHARD_COLUMNS,
    Scanned,
    ShardRow,
    row_seal,
)
from indexer.database.samples_view import samples_view
from indexer.names import to_text
from indexer.options import BuildOptions
from indexer.schema import Field
from indexer.storage.locations import as_local, is_local

_P = ParamSpec("_P")
_T = TypeVar("_T")

WriteFailure = sqlite3.Error

_ROWS_PER_STATEMENT = 200  # five times as fast as `executemany`
_MOST_PARAMETERS = 32_766
_CHECKPOINT_SECONDS = 1.0
_NAME_COLUMNS = {"key", "alias", "suffix", "name", "location", "error"}
_RECORD_COLUMNS = "layout, spans, key, alias, folder, size, mtimes, links"
_RARE_COLUMNS = ("alias", "links")
_BY_SHARD = {
    "layout_uses": "layout, samples",
    "extents": "start, size, method, offset, length, detail, seal",
    "hashes": "digests",
}
_FINISH = """
CREATE INDEX IF NOT EXISTS records_by_key ON records (folder, key) WHERE folder IS NOT NULL;
CREATE INDEX IF NOT EXISTS records_by_folder ON records (folder) WHERE folder <> 0;
CREATE UNIQUE INDEX IF NOT EXISTS shards_by_name ON shard_files (name);
CREATE INDEX IF NOT EXISTS shards_by_first_sample ON shard_files (first_sample);
DELETE FROM parts WHERE layout NOT IN (SELECT layout FROM layout_uses);
INSERT INTO field_totals
    SELECT field, sum(samples) FROM layout_uses JOIN parts USING (layout)
    WHERE field IS NOT NULL AND samples > 0 GROUP BY field
"""


def _gated(method: Callable[_P, _T]) -> Callable[_P, _T]:
    @wraps(method)
    def gated(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        with fork_gate():
            return method(*arguments, **keywords)

    return gated


def _first_value(column: Sequence[Any]) -> int:
    return next((row for row, value in enumerate(column) if value is not None), len(column))


class Draft:
    """The next build. Call `start` or `start_from`, add every shard in order, then the
    tables, and `finish`.

    It commits every second, so that the next build can take over from one that was killed.
    """

    def __init__(
        self, path: Path, index_folder: Path, options: BuildOptions, build_id: str
    ) -> None:
        self._path, self._index_folder = path, index_folder
        self._options, self._build_id = options, build_id
        self._value_columns = [f"c{number}" for number in range(len(options.stored_columns))]
        self._ids: list[int] = []
        self._rows: list[ShardRow] = []
        self.samples = self._next_id = self._first_new_id = self._next_table = 0
        self._kept_tables: set[int] = set()
        self._base: Catalog | None = None
        self._attached: Catalog | None = None
        self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
        self.has_checkpoint = False

    @_gated
    def start(self) -> None:
        self._connect()
        self._db.executescript(f"""
            BEGIN;
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT_VERSION};
            {resources.files("indexer.database").joinpath("schema.sql").read_text()}
        """)
        self._create_column_values()
        self._describe_build()

    @_gated
    def start_from(self, base: Catalog, kept: Collection[int]) -> None:
        """As a copy of a build's file, where the rows of the `kept` shards stay as they are."""
        with self._path.open("wb") as file:
            base.database.check_whole(copy=file.write)
        self._base = base
        self._next_id = self._first_new_id = int(base.ids.max(initial=-1)) + 1
        self._next_table = max((table.id for table in base.tables), default=-1) + 1
        self._connect()
        self._db.executescript("""
            BEGIN;
            DELETE FROM settings; DELETE FROM checksum;
            DELETE FROM shard_files; DELETE FROM field_totals; DELETE FROM attached_tables;
            DROP VIEW samples;
        """)
        if not self._has_columns_of(base):
            self._db.execute("DROP TABLE column_values")
            self._db.execute("DELETE FROM packed_values")
            self._create_column_values()
        for number in set(range(base.shard_count)).difference(kept):
            for table in ("records", "column_values"):
                self._db.execute(
                    f"DELETE FROM {table} WHERE id BETWEEN ? AND ?", base.id_range(number)
                )
            for attached in base.tables:
                self._writer(attached.id).unmatch(*base.id_range(number))
            for table in [*_BY_SHARD, "packed_values"]:
                self._db.execute(f"DELETE FROM {table} WHERE shard = ?", [base.id_of(number)])
        self._describe_build()

    @_gated
    def set(self, **settings: Any) -> None:
        self._set(**settings)

    @_gated
    def add_scan(self, scan: Scanned) -> None:
        shard = self._new_id()
        base = shard << ROW_BITS
        for first_row, columns in scan.records:
            self._add_records(base + first_row, columns)
        as_json = cache(json.dumps)  # a table with many nulls has many layouts of the same fields
        parts = [
            (layout, position, part.field and as_json(part.field), *part[1:])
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
        self._add_values(shard, scan.column_values)
        if scan.digests is not None:
            self._db.execute("INSERT INTO hashes VALUES (?, ?)", (shard, scan.digests))
        self._add_shard(shard, scan.row)

    @_gated
    def copy_shard(
        self, donor: Catalog, number: int, row: ShardRow, values: Sequence[list[Any]] = ()
    ) -> None:
        """Take a shard's rows from another index, of any format, without reading the shard.

        `values` are for all the columns, and are needed if the donor has other ones.
        """
        shard = donor.id_of(number) if donor is self._base else self._new_id()
        try:
            if donor is not self._base:
                self._copy_rows(donor, number, shard)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise donor.database.damaged(error) from None
            raise
        self._add_values(shard, values)
        self._add_shard(shard, row)

    @_gated
    def checkpoint(self) -> None:
        """Commits if it is time to. Never call it between a shard and those inside it."""
        if time.monotonic() > self._checkpoint_at:
            self._commit()
            self._db.execute("BEGIN")
            self._checkpoint_at = time.monotonic() + _CHECKPOINT_SECONDS
            self.has_checkpoint = True

    @_gated
    def new_table(self, columns: Sequence[str] = ()) -> TableWriter:
        writer = self._writer(self._next_table)
        self._next_table += 1
        writer.create(columns)
        return writer

    def keep_table(self, table: Attached, donor: Catalog | None) -> tuple[Attached, TableWriter]:
        """One that another index has. Call it inside the `fork_gate`."""
        assert donor
        if donor is self._base:
            self._kept_tables.add(table.id)
            return table, self._writer(table.id)
        writer = self.new_table(table.columns)
        self.attach(donor)
        writer.copy(table, 1, sum(file.rows for file in table.files))
        with self.sorting_here():
            writer.index_values()
        return table._replace(id=writer.id), writer

    @_gated
    def set_tables(self, tables: Sequence[tuple[Attached, TableWriter]]) -> None:
        """Matches their rows with the samples new to them, and makes the `samples` view."""
        for table in self._base.tables if self._base else ():
            if table.id not in self._kept_tables:
                self._writer(table.id).drop()
        for position, (table, writer) in enumerate(tables):
            first_id = self._first_new_id if table.id in self._kept_tables else 0
            own = None if table.shards is None else set(table.shards)
            for shard, row in zip(self._ids, self._rows, strict=True):
                if shard >= first_id and (own is None or row.location in own):
                    writer.match(table, shard, row)
            described = table.id, position, table.relocated(self._relative).to_json()
            self._db.execute("INSERT INTO main.attached_tables VALUES (?, ?, ?)", described)
        view = samples_view(self._options, [table for table, _ in tables])
        self._db.execute(f"CREATE VIEW samples AS {view}")

    @_gated
    def fields(self) -> list[Field]:
        """Those that any sample so far has."""
        rows = self._db.execute(
            "SELECT DISTINCT field FROM layout_uses JOIN parts USING (layout) "
            "WHERE field IS NOT NULL AND samples > 0 ORDER BY field"
        )
        return [Field.from_json(text) for (text,) in rows]

    @_gated
    def finish(self) -> None:
        with self.sorting_here():
            for statement in _FINISH.split(";"):
                self._db.execute(statement)
        self._commit()
        with self._path.open("rb") as file:
            row = file_checksum(self._db, file.fileno()), commits_made(file.fileno()) + 1
        self._db.execute("INSERT INTO main.checksum VALUES (?, ?)", row)

    @_gated
    def close(self) -> None:
        with suppress(AttributeError):  # it failed before it had started
            self._db.close()

    def attach(self, donor: Catalog) -> None:
        """Makes its tables readable as `donor.TABLE`. Call it inside the `fork_gate`."""
        if donor is self._attached:
            return
        self._commit()
        for path in filter(Path.exists, donor.database.paths()):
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
        raise donor.database.gone()

    @contextmanager
    def sorting_here(self) -> Iterator[None]:
        """Sorting spills to disk, and TMPDIR may be far smaller than the index's own disk."""
        folder = str(self._path.parent).replace("'", "''")
        with suppress(UnicodeEncodeError):  # SQL cannot name it, so TMPDIR has to do
            self._db.execute(f"PRAGMA temp_store_directory = '{folder}'")
        try:
            yield
        finally:
            self._db.execute("PRAGMA temp_store_directory = ''")

    def _connect(self) -> None:
        self._db = sqlite3.connect(uri(self._path, "nolock=1"), uri=True, isolation_level=None)
        self._db.text_factory = to_text
        self._db.set_progress_handler(pause_for_forks, STEPS_BETWEEN_PAUSES)
        self._db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -16384")

    def _describe_build(self) -> None:
        # The inode outlives the rename, and tells the index from a copy of it.
        home = str(self._path.stat().st_ino)
        self._set(build=self._build_id, options=self._options.to_json(), home=home)

    def _set(self, **settings: Any) -> None:
        self._db.executemany("INSERT OR REPLACE INTO main.settings VALUES (?, ?)", settings.items())

    def _commit(self) -> None:
        self._set(counts_seal=row_seal([row.samples for row in self._rows] + self._ids))
        self._db.execute("COMMIT")

    def _create_column_values(self) -> None:
        columns = ", ".join(["id INTEGER PRIMARY KEY", *self._value_columns])
        self._db.execute(f"CREATE TABLE column_values ({columns})")

    def _has_columns_of(self, other: Catalog) -> bool:
        return self._options.has_columns_of(other.options)

    def _add_records(self, first_id: int, columns: dict[str, Sequence[Any]]) -> None:
        """Binding values is most of the cost, so those that SQLite can supply are left out.

        A row with no id gets the one after the highest, and a new shard's ids are the highest.
        """
        first = {name: values[:1] for name, values in columns.items()}
        self._insert("INSERT INTO records", {"id": [first_id] * len(first["layout"]), **first})
        # Aliases and links are mostly those of members in no sample, which come last.
        rare = [columns[name] for name in _RARE_COLUMNS if name in columns]
        count = len(columns["layout"])
        cut = max(1, min([count, *(_first_value(v) for v in rare)]))
        usual = {name: v[1:cut] for name, v in columns.items() if name not in _RARE_COLUMNS}
        self._insert("INSERT INTO records", usual)
        self._insert("INSERT INTO records", {name: v[cut:] for name, v in columns.items()})

    def _add_values(self, shard: int, values: Sequence[list[Any]]) -> None:
        if values:
            ids = range(shard << ROW_BITS, (shard << ROW_BITS) + len(values[0]))
            columns = dict(zip(self._value_columns, values, strict=True))
            self._insert("INSERT INTO column_values", {"id": ids, **columns})
            packed = [(shard, column, pack(cells)) for column, cells in enumerate(values)]
            self._db.executemany("INSERT INTO main.packed_values VALUES (?, ?, ?)", packed)

    def _writer(self, table_id: int) -> TableWriter:
        return TableWriter(self._db, table_id, self._insert)

    def _relative(self, location: str) -> str:
        is_path = is_local(location)
        return as_local(os.path.relpath(location, self._index_folder)) if is_path else location

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def _add_shard(self, shard: int, row: ShardRow) -> None:
        stored = row._replace(location=self._relative(row.location))
        grid_size = sum(json.loads(row.grid)[2]) if row.grid else 0
        self._insert_rows(
            "INSERT INTO shard_files",
            f"id position first_sample grid_size seal {SHARD_COLUMNS.replace(',', '')}",
            [(shard, len(self._ids), self.samples, grid_size, row_seal(stored), *stored)],
        )
        self._ids.append(shard)
        self._rows.append(row)
        self.samples += row.samples

    def _copy_rows(self, donor: Catalog, number: int, shard: int) -> None:
        self.attach(donor)
        theirs = donor.id_of(number)
        by_id = {
            "records": _RECORD_COLUMNS,
            "column_values": ", ".join(self._value_columns) if self._has_columns_of(donor) else "",
        }
        for table, columns in by_id.items():
            if columns:
                self._db.execute(
                    f"INSERT INTO {table} SELECT id + ?, {columns} FROM donor.{table} "
                    "WHERE id BETWEEN ? AND ?",
                    ((shard - theirs) << ROW_BITS, *donor.id_range(number)),
                )
        is_packed = self._has_columns_of(donor) and donor.database.version > 1
        by_shard = _BY_SHARD | ({"packed_values": "column, data"} if is_packed else {})
        for table, columns in by_shard.items():
            self._db.execute(
                f"INSERT INTO {table} SELECT ?, {columns} FROM donor.{table} WHERE shard = ?",
                (shard, theirs),
            )
        self._db.execute(
            "INSERT OR IGNORE INTO parts SELECT * FROM donor.parts "
            "WHERE layout IN (SELECT layout FROM donor.layout_uses WHERE shard = ?)",
            (theirs,),
        )
        donor.setting("build")  # raises if its file has been overwritten meanwhile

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

"""Writing the file of an index, which no reader can see yet."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

from indexer.database import scans
from indexer.database.columns import BUILT_IN_COLUMNS, column_tables, samples_view, update_cache
from indexer.database.connection import (
    APPLICATION_ID,
    FORMAT_VERSION,
    STEPS_BETWEEN_PAUSES,
    Database,
    attach_as,
    commits_made,
    file_checksum,
    fork_gate,
    pause_for_forks,
    text_parameter,
    uri,
)
from indexer.database.rows import Attached, ShardRow, extent_seal
from indexer.database.segments import Segments
from indexer.names import to_text
from indexer.options import BuildOptions
from indexer.records import seal
from indexer.schema import Field
from indexer.storage.extents import Extent

_ROWS_PER_STATEMENT = 200  # five times as fast as `executemany`
_MOST_PARAMETERS = 32_766
_NAME_COLUMNS = {"key", "alias", "suffix", "name", "location", "error", "value"}
_INDEX_RECORDS = """
CREATE INDEX IF NOT EXISTS main.records_by_key ON records (folder, key) WHERE folder IS NOT NULL;
CREATE INDEX IF NOT EXISTS main.records_by_folder ON records (folder) WHERE folder <> 0;
"""
_FINISH = """
CREATE UNIQUE INDEX IF NOT EXISTS main.shards_by_name ON shard_files (name);
DELETE FROM parts WHERE layout NOT IN (SELECT layout FROM layout_uses);
DELETE FROM blobs WHERE id NOT IN (SELECT blob FROM shard_blobs)
"""
_FIELDS_OF_RECORDS = """
SELECT field, sum(samples) FROM layout_uses JOIN parts USING (layout)
WHERE field IS NOT NULL AND samples > 0 GROUP BY field
"""
_FIELDS_OF_SCANS = f"""
SELECT f.blob, (SELECT data FROM blobs WHERE id = m.blob), sum(s.samples), count(*)
FROM shard_files AS s
JOIN shard_blobs AS f ON f.shard = s.id AND f.name = '{scans.FIELDS}'
JOIN shard_blobs AS m ON m.shard = s.id AND m.name = '{scans.MISSING}'
GROUP BY f.blob, m.blob
"""


@contextmanager
def gated() -> Iterator[None]:
    with fork_gate():
        yield


class IndexWriter:
    """Call `start` or `start_as_copy`, add every shard's entry in order, and `finish`.

    Call the methods that are not `gated` inside the `fork_gate`.
    """

    db: sqlite3.Connection

    def __init__(self, path: Path, options: BuildOptions, build_id: str) -> None:
        self.path, self.options, self.build_id = path, options, build_id
        self.value_columns = [f"c{number}" for number in range(len(options.stored_columns))]
        self.samples = self._shards = 0
        self.tables: list[Attached] = []  # that have been written
        self.segments: Segments | None = None  # if it is a manifest
        self._databases: dict[str, Database] = {}

    @gated()
    def start(self) -> None:
        self._connect()
        self.db.executescript(f"""
            BEGIN;
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT_VERSION};
            {resources.files("indexer.database").joinpath("schema.sql").read_text()}
        """)
        if self.segments:
            self.db.execute("DROP VIEW members")
            self.db.execute("DROP TABLE records")
        else:
            self.create_column_values()
        self._describe_build()

    def start_as_copy(self, base: Database) -> None:
        """With all the rows of another build, but for its settings and its shards' entries."""
        with self.path.open("wb") as file:
            base.check_intact(copy=file.write)
        self._connect()
        self.db.executescript("""
            BEGIN;
            DELETE FROM settings; DELETE FROM checksum;
            DELETE FROM shard_files; DELETE FROM field_totals;
            DELETE FROM segments; DROP VIEW IF EXISTS samples;
        """)
        self._describe_build()

    @gated()
    def set(self, **settings: Any) -> None:
        self.db.executemany("INSERT OR REPLACE INTO main.settings VALUES (?, ?)", settings.items())

    @gated()
    def fields(self) -> list[Field]:
        """Those that any sample so far has."""
        return [Field.from_json(text) for text, _ in self._field_totals()]

    @gated()
    def finish(self, *, is_intact: bool = True) -> None:
        """Derives what follows from the rest. A file that is not intact gets no checksum."""
        described = self.rows("SELECT description FROM main.attached_tables ORDER BY position")
        tables = column_tables(self.options, [Attached.from_json(text) for (text,) in described])
        names = [*BUILT_IN_COLUMNS, *(name for table in tables for name in table.places)]
        with self.sorting_here():
            for statement in (_INDEX_RECORDS * (not self.segments) + _FINISH).split(";"):
                self.db.execute(statement)
            self.db.executemany("INSERT INTO main.field_totals VALUES (?, ?)", self._field_totals())
            if self.segments:
                tables = tables[1:]  # each segment has the arrays of its own columns
            else:
                self.db.execute(f"CREATE VIEW main.samples AS {samples_view(tables, names)}")
            self.db.text_factory = str  # which is quicker, and the text in a column is all UTF-8
            update_cache(lambda sql, *values: self.db.execute(sql, values), tables)
        self.commit()
        if is_intact:
            with self.path.open("rb") as file:
                row = file_checksum(self.db, file.fileno()), commits_made(file.fileno()) + 1
            self.db.execute("INSERT INTO main.checksum VALUES (?, ?)", row)

    @gated()
    def close(self) -> None:
        with suppress(AttributeError):  # it failed before it had started
            self.db.close()

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        return self.db.execute(sql, parameters).fetchall()

    def commit(self) -> None:
        self.set(samples=self.samples)
        self.db.execute("COMMIT")

    def create_column_values(self) -> None:
        columns = ", ".join(["id INTEGER PRIMARY KEY", *self.value_columns])
        self.db.execute(f"CREATE TABLE column_values ({columns})")

    def add_entry(self, shard: int, row: ShardRow) -> None:
        grid_size = sum(json.loads(row.grid)[2]) if row.grid else 0
        values = row._asdict() | {
            "id": shard,
            "position": self._shards,
            "first_sample": self.samples,
            "grid_size": None if row.has_reader else grid_size,
            "seal": seal([shard, *row]),
        }
        insert(self.db, "INSERT INTO shard_files", {name: [v] for name, v in values.items()})
        self._shards += 1
        self.samples += row.samples

    def add_extents(self, shard: int, extents: Iterable[Extent]) -> None:
        rows = [(shard, *extent, extent_seal(extent)) for extent in extents]
        self.db.executemany("INSERT INTO main.extents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def add_blobs(self, shard: int, blobs: Mapping[str, bytes]) -> None:
        for name, data in blobs.items():
            identifier = seal(data)
            self.rows("INSERT OR IGNORE INTO main.blobs VALUES (?, ?)", identifier, data)
            self.rows("INSERT INTO main.shard_blobs VALUES (?, ?, ?)", shard, name, identifier)

    def _attach(self, donor: Database, name: str) -> None:
        """Makes its tables readable as `NAME.TABLE`."""
        if donor is not self._databases.get(name):
            self.commit()
            self._databases.pop(name, None)
            attach_as(self.db, name, donor)
            self._databases[name] = donor
            self.db.execute("BEGIN")

    def tables_of(self, shard_id: int) -> tuple[str, int]:
        """The schema with a shard's records and blobs, and how much lower their ids are there."""
        if not self.segments:
            return "main", 0
        self._attach(segment := self.segments.all[self.segments.place_of(shard_id)], "segment")
        return "segment", segment.shift

    @contextmanager
    def reading(self, donor: Database) -> Iterator[None]:
        """Makes an earlier build readable as `donor.TABLE`, and blames it for its own damage."""
        try:
            self._attach(donor, "donor")
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise donor.damaged(error) from None
            raise
        donor.rows("SELECT 1")  # raises if its file has been overwritten meanwhile

    @contextmanager
    def sorting_here(self) -> Iterator[None]:
        """Sorting spills to disk, and TMPDIR may be far smaller than the index's own disk."""
        folder = str(self.path.parent).replace("'", "''")
        with suppress(UnicodeEncodeError):  # SQL cannot name it, so TMPDIR has to do
            self.db.execute(f"PRAGMA temp_store_directory = '{folder}'")
        try:
            yield
        finally:
            self.db.execute("PRAGMA temp_store_directory = ''")

    def _connect(self) -> None:
        self.db = sqlite3.connect(uri(self.path, "nolock=1"), uri=True, isolation_level=None)
        self.db.text_factory = to_text
        self.db.set_progress_handler(pause_for_forks, STEPS_BETWEEN_PAUSES)
        self.db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -16384")

    def _describe_build(self) -> None:
        # The inode outlives the rename, and tells the index from a copy of it.
        inode = str(self.path.stat().st_ino)
        self.set(build=self.build_id, options=self.options.to_json(), home=inode)

    def _field_totals(self) -> list[tuple[str, int]]:
        """Each field as JSON, with how many samples have it."""
        totals = Counter(dict(self.rows(_FIELDS_OF_RECORDS)))
        last, fields = None, []
        for blob, missing, samples, shards in self.db.execute(_FIELDS_OF_SCANS):
            if blob != last:
                ((data,),) = self.rows("SELECT data FROM main.blobs WHERE id = ?", blob)
                last, fields = blob, list(map(json.dumps, json.loads(data)))
            for field, lacking in zip(fields, json.loads(missing), strict=True):
                totals[field] += samples - shards * (lacking or 0)
        return sorted((+totals).items())


def insert(db: sqlite3.Connection, statement: str, columns: Mapping[str, Sequence[Any]]) -> None:
    """Many rows, by column. Names that are not UTF-8 keep their bytes."""
    width, marks = len(columns), []
    flat: list[Any] = [None] * sum(map(len, columns.values()))
    for position, (name, values) in enumerate(columns.items()):
        is_raw = name in _NAME_COLUMNS and not "".join(filter(None, values)).isascii()
        flat[position::width] = [v and text_parameter(v) for v in values] if is_raw else values
        marks.append("CAST(? AS TEXT)" if is_raw else "?")
    step = min(_ROWS_PER_STATEMENT, _MOST_PARAMETERS // width) * width
    head, row = f"{statement} ({', '.join(columns)}) VALUES ", f"({', '.join(marks)})"
    whole = len(flat) - len(flat) % step
    if whole:
        chunks = (flat[start : start + step] for start in range(0, whole, step))
        db.executemany(head + ", ".join([row] * (step // width)), chunks)
    db.executemany(head + row, (flat[at : at + width] for at in range(whole, len(flat), width)))

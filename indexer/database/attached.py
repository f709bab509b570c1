"""Attached tables, as an index stores them.

Table N keeps all its rows in `attached_N`, whether or not they have a sample, so that shards which
come later find theirs without the file. `matches_N` says which row each sample has.
`packed_N` holds both again as arrays: each column by its first row, and the matches by shard.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.database.connection import text_parameter
from indexer.database.packed import pack, pack_integers
from indexer.database.rows import ROW_BITS, ROW_MASK, ShardRow
from indexer.database.spans import numbers_in
from indexer.errors import QueryError

MATCHES = -1  # in place of a column of `packed_N`
_ROWS_PER_PART = 8192
_RECORDS = "FROM records AS r {} WHERE r.id BETWEEN :first AND :last"
_BY_KEY = "SELECT r.id, t.row " + _RECORDS.format(
    "CROSS JOIN {rows} AS t ON t.value = "
    f"coalesce(r.alias, r.key, CAST(:shard AS TEXT) || '/' || (r.id & {ROW_MASK}))"
)
# A part with no suffix has its member's whole path among the links.
_BY_PATH = "SELECT r.id, t.row " + _RECORDS.format(
    "CROSS JOIN parts AS p ON p.layout = r.layout CROSS JOIN {rows} AS t ON t.value = "
    "iif(p.suffix <> '', r.key || p.suffix, json_extract(r.links, '$.\"' || p.position || '\"[1]'))"
)
_BY_ROW = f"""
SELECT * FROM (
    WITH RECURSIVE r (id) AS (SELECT :first UNION ALL SELECT id + 1 FROM r WHERE id < :last)
    SELECT r.id, t.row FROM r
    CROSS JOIN {{rows}} AS t ON t.value = CAST(:shard AS TEXT) || '/' || (r.id & {ROW_MASK})
)
"""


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


def value_sql(table: Attached, column: int, record_id: str) -> str:
    row = f"SELECT row FROM matches_{table.id} WHERE id = {record_id}"
    return f"(SELECT c{column} FROM attached_{table.id} WHERE row = ({row}))"


class TableWriter:
    """The rows and matches of one table in a draft. Use it only inside the `fork_gate`."""

    def __init__(
        self, database: sqlite3.Connection, table_id: int, insert: Callable[..., None]
    ) -> None:
        self.id, self._db, self._insert = table_id, database, insert
        self._rows, self._matches = f"attached_{table_id}", f"matches_{table_id}"
        self._packed, self._count = f"packed_{table_id}", 0
        self.columns: list[str] = []
        self.lone_samples: list[tuple[ShardRow, int]] = []  # of the shards that it was matched with
        self._matched_samples = 0

    @cached_property
    def has_sample(self) -> NDArray[np.bool_]:
        """For each row that was added. Ask only after the last."""
        return np.zeros(self._count, bool)

    def create(self, columns: Iterable[str] = ()) -> None:
        import sqlite_utils

        tools = sqlite_utils.Database(self._db, execute_plugins=False)
        tools.create_table(self._rows, {"row": int, "value": str}, pk="row")
        tools.create_table(self._matches, {"id": int, "row": int}, pk="id")
        packed = {"column": int, "part": int, "data": bytes}
        tools.create_table(self._packed, packed, pk=("column", "part"))
        for column in columns:
            self._place(column)

    def drop(self) -> None:
        for table in (self._rows, self._matches, self._packed):
            self._db.execute(f"DROP TABLE main.{table}")

    def add(self, values: Sequence[str | None], columns: Mapping[str, Sequence[Any]]) -> None:
        """Rows are numbered from 1, in the order that they come."""
        stored = {f"c{self._place(column)}": cells for column, cells in columns.items()}
        self._insert(f"INSERT INTO main.{self._rows}", {"value": values, **stored})
        self._pack({self._place(column): cells for column, cells in columns.items()}, len(values))

    def copy(self, theirs: Attached, first: int, count: int) -> int:
        """Rows of the attached donor's table, less those whose value is here. Says how many."""
        ours = "".join(f", c{self._place(column)}" for column in theirs.columns)
        their = "".join(f", c{at}" for at in range(len(theirs.columns)))
        copied = self._db.execute(
            f"INSERT OR IGNORE INTO main.{self._rows} (value{ours}) "
            f"SELECT value{their} FROM donor.attached_{theirs.id} WHERE row BETWEEN ? AND ?",
            (first, first + count - 1),
        ).rowcount
        query = f"SELECT * FROM main.{self._rows} WHERE row > ? ORDER BY row LIMIT {_ROWS_PER_PART}"
        while rows := self._db.execute(query, [self._count]).fetchall():
            self._pack(dict(enumerate(list(zip(*rows, strict=True))[2:])), len(rows))
        return copied

    def index_values(self) -> tuple[str, int, int] | None:
        """Fails if a value is repeated, and then gives it with two of its rows."""
        try:
            self._db.execute(
                f"CREATE UNIQUE INDEX main.{self._rows}_values ON {self._rows} (value)"
            )
        except sqlite3.IntegrityError:
            repeated: tuple[str, int, int] = self._db.execute(
                f"SELECT value, min(row), max(row) FROM main.{self._rows} WHERE value IS NOT NULL "
                "GROUP BY value HAVING count(*) > 1 LIMIT 1"
            ).fetchall()[0]
            return repeated
        return None

    def match(self, table: Attached, shard_id: int, shard: ShardRow) -> None:
        """Gives each sample of a shard its row."""
        if not shard.samples:
            return
        ways = [_BY_KEY, *[_BY_PATH] * table.has_paths] if shard.has_sample_records else [_BY_ROW]
        pairs = " UNION ".join(ways).format(rows=f"main.{self._rows}")
        first = shard_id << ROW_BITS
        named = {
            "first": first,
            "last": first + shard.samples - 1,
            "shard": text_parameter(shard.name),
        }
        try:
            count = self._db.execute(f"INSERT INTO main.{self._matches} {pairs}", named).rowcount
        except sqlite3.IntegrityError:
            ((one, other),) = self._db.execute(
                f"SELECT min(t.value), max(t.value) FROM ({pairs}) AS m "
                f"JOIN main.{self._rows} AS t USING (row) "
                "GROUP BY m.id HAVING count(*) > 1 LIMIT 1",
                named,
            ).fetchall()
            cause = f"the rows for {one!r} and {other!r} both belong to one sample of {shard.name}"
            raise QueryError(f"{table.label}: {cause}") from None
        self._matched_samples += count
        if count < shard.samples:
            self.lone_samples.append((shard, shard.samples - count))
        ((found,),) = self._db.execute(
            f"SELECT group_concat((id - :first) || ',' || row) FROM main.{self._matches} "
            "WHERE id BETWEEN :first AND :last",
            named,
        ).fetchall()
        if found:
            rows, matched = np.zeros(shard.samples, np.int64), numbers_in(found)
            rows[matched[::2]] = matched[1::2]
            self._add_packed(MATCHES, shard_id, pack_integers(rows))
            if self._count:  # a table that stays as it is has no rows added to it
                self.has_sample[matched[1::2] - 1] = True

    def unmatch(self, first: int, last: int) -> None:
        self._db.execute(
            f"DELETE FROM main.{self._matches} WHERE id BETWEEN ? AND ?", (first, last)
        )
        packed = f"DELETE FROM main.{self._packed} WHERE column = ? AND part = ?"
        self._db.execute(packed, (MATCHES, first >> ROW_BITS))

    def matched(self) -> tuple[int, int]:
        """How many samples have a row, and how many rows have a sample."""
        return self._matched_samples, int(self.has_sample.sum())

    def examples(self) -> tuple[str | None, str | None]:
        """An `on` value, and a sample's key."""
        value, key = self._db.execute(
            f"SELECT (SELECT value FROM main.{self._rows} WHERE value IS NOT NULL ORDER BY row), "
            "(SELECT key FROM main.samples)"
        ).fetchall()[0]
        return value, key

    def _pack(self, columns: Mapping[int, Sequence[Any]], count: int) -> None:
        for column, cells in columns.items() if count else ():
            self._add_packed(column, self._count + 1, pack(cells))
        self._count += count

    def _add_packed(self, column: int, part: int, data: bytes | None) -> None:
        self._db.execute(f"INSERT INTO main.{self._packed} VALUES (?, ?, ?)", (column, part, data))

    def _place(self, column: str) -> int:
        if column not in self.columns:
            # With no declared type, each value keeps its own.
            self._db.execute(f"ALTER TABLE main.{self._rows} ADD COLUMN c{len(self.columns)}")
            self.columns.append(column)
        return self.columns.index(column)

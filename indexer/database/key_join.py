"""The one join by key: a table's rows, each with a `value`, against the keys of the samples.

Attaching a table, joining two datasets and excluding keys are all this. SQLite compares the keys
themselves, so no hash ever stands in for one, and keeps on disk what does not fit in memory.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from indexer.database.catalog import Catalog
from indexer.database.connection import text_parameter
from indexer.database.query import explaining, own_connection
from indexer.database.rows import ROW_BITS, ROW_MASK, ShardRow
from indexer.database.spans import numbers_in
from indexer.database.writer import insert
from indexer.schema import Integers

_SAMPLES_PER_QUERY = 1 << 16
_SHARD_AND_ROW = f"CAST(:shard AS TEXT) || '/' || (r.id & {ROW_MASK})"
_RECORDS = "SELECT r.id, t.row FROM main.records AS r {} WHERE r.id BETWEEN :first AND :last"
_BY_KEY = _RECORDS.format(
    f"CROSS JOIN {{table}} AS t ON t.value = coalesce(r.alias, r.key, {_SHARD_AND_ROW})"
)
# A part with no suffix has its member's whole path among the links.
_BY_PATH = _RECORDS.format(
    "CROSS JOIN main.parts AS p ON p.layout = r.layout CROSS JOIN {table} AS t ON t.value = "
    "iif(p.suffix <> '', r.key || p.suffix, json_extract(r.links, '$.\"' || p.position || '\"[1]'))"
)
_BY_ROW = f"""
SELECT * FROM (
    WITH RECURSIVE r (id) AS (SELECT :first UNION ALL SELECT id + 1 FROM r WHERE id < :last)
    SELECT r.id, t.row FROM r CROSS JOIN {{table}} AS t ON t.value = {_SHARD_AND_ROW}
)
"""


class Repeat(NamedTuple):
    """A value that two rows have. Rows count from 1."""

    value: str
    first_row: int
    last_row: int


class RepeatedKeyError(Exception):
    """Its argument is the `Repeat`."""


class KeyedRows:
    """An SQL table with the columns `row` and `value`. Use it only inside the `fork_gate`."""

    def __init__(self, db: sqlite3.Connection, schema: str, name: str) -> None:
        self._db, self.name, self.table = db, name, f"{schema}.{name}"

    def index_values(self) -> Repeat | None:
        """Fails if a value is repeated, and then gives it."""
        try:
            self._db.execute(f"CREATE UNIQUE INDEX {self.table}_values ON {self.name} (value)")
        except sqlite3.IntegrityError:
            repeats = self._db.execute(
                f"SELECT value, min(row), max(row) FROM {self.table} WHERE value IS NOT NULL "
                "GROUP BY value HAVING count(*) > 1 LIMIT 1"
            )
            return Repeat(*repeats.fetchall()[0])
        return None

    def pairs(
        self, shard_id: int, shard: ShardRow, rows: range, *, by_path: bool = False
    ) -> tuple[str, dict[str, Any]]:
        """A SELECT of `id` and `row` for each of these samples that has a row, with its parameters.

        With `by_path`, the path of any of a sample's members also names it.
        """
        ways = [_BY_KEY, *[_BY_PATH] * by_path] if shard.has_sample_records else [_BY_ROW]
        first, last = (shard_id << ROW_BITS | row for row in (rows[0], rows[-1]))
        parameters = {"first": first, "last": last, "shard": text_parameter(shard.name)}
        return " UNION ".join(ways).format(table=self.table), parameters


def samples_with_keys(
    catalog: Catalog, keys: Iterable[Sequence[str]]
) -> Iterator[tuple[Integers, Integers]]:
    """The numbers of the samples that have any of the keys, and the place of each one's key.

    The keys come in pieces. Raises `RepeatedKeyError` if one comes twice.
    """
    with own_connection(catalog) as connection:
        db, guard = connection.sqlite, partial(explaining, catalog, connection)
        with guard():
            db.execute("CREATE TEMP TABLE keys (row INTEGER PRIMARY KEY, value TEXT)")
        for some in keys:
            with guard():
                insert(db, "INSERT INTO temp.keys", {"value": some})
        table = KeyedRows(db, "temp", "keys")
        with guard():
            if repeat := table.index_values():
                raise RepeatedKeyError(repeat)
        for number, shard in enumerate(catalog.shards()):
            for first in range(0, shard.samples, _SAMPLES_PER_QUERY):
                rows = range(first, min(first + _SAMPLES_PER_QUERY, shard.samples))
                pairs, parameters = table.pairs(catalog.id_of(number), shard, rows)
                query = f"SELECT group_concat(id & {ROW_MASK}), group_concat(row) FROM ({pairs})"
                with guard():
                    ((own, theirs),) = db.execute(query, parameters).fetchall()
                if own:
                    yield catalog.starts[number] + numbers_in(own), numbers_in(theirs) - 1

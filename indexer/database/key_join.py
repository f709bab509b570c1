"""The one join by key: a table's rows, each with a `value`, against the keys of the samples.

Attaching a table, joining two datasets and excluding keys are all this. SQLite compares the keys
themselves, so no hash ever stands in for one, and keeps on disk what does not fit in memory.

Attached table N keeps all its rows in `attached_N`, whether or not they have a sample, so that
shards which come later find theirs without the file. `matches_N` binds each sample to its row.
"""

import marshal
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer.batch import in_chunks
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.database.columns import (
    BUILT_IN_COLUMNS,
    Readable,
    Rows,
    built_in_values,
    column_tables,
    declared_values,
)
from indexer.database.connection import Database, attach_as, text_parameter
from indexer.database.query import explaining, own_connection
from indexer.database.records import numbers_in
from indexer.database.rows import (
    ROW_BITS,
    ROW_MASK,
    Attached,
    ShardRow,
    restored_integer,
    sample_ids,
)
from indexer.database.scans import arrays_in
from indexer.database.writer import IndexWriter, insert
from indexer.errors import QueryError
from indexer.formats.files import rows_and_paths
from indexer.names import Split, as_key, folder_of, split_path
from indexer.schema import Integers

_SAMPLES_PER_QUERY = 1 << 16
_SHARD_AND_ROW = f"CAST(:shard AS TEXT) || '/' || (r.id & {ROW_MASK})"
_RECORDS = """SELECT r.id + :shift AS id, t.row FROM {{schema}}.records AS r {}
    WHERE r.id BETWEEN :first - :shift AND :last - :shift"""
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


class RepeatedKeyError(Exception):
    """Its arguments are a value, and the first and last row that have it, counted from 1."""


def _index_values(db: sqlite3.Connection, schema: str, table: str) -> None:
    """Of a table with the columns `row` and `value`."""
    try:
        db.execute(f"CREATE UNIQUE INDEX {schema}.{table}_values ON {table} (value)")
    except sqlite3.IntegrityError:
        repeats = db.execute(
            f"SELECT value, min(row), max(row) FROM {schema}.{table} WHERE value IS NOT NULL "
            "GROUP BY value HAVING count(*) > 1 LIMIT 1"
        )
        raise RepeatedKeyError(*repeats.fetchall()[0]) from None


def _pairs(
    table: str,
    stored_in: tuple[str, int],
    shard_id: int,
    shard: ShardRow,
    rows: range,
    *,
    by_path: bool = False,
) -> tuple[str, dict[str, Any]]:
    """A SELECT of `id` and `row` for each of these samples that has a row, with its parameters.

    `stored_in` is the schema that has their records, and how much lower their ids are there.
    With `by_path`, the path of any of a sample's members also names it.
    """
    ways = [_BY_KEY, *[_BY_PATH] * by_path] if shard.has_sample_records else [_BY_ROW]
    first, last = (shard_id << ROW_BITS | row for row in (rows[0], rows[-1]))
    schema, shift = stored_in
    named = {"first": first, "last": last, "shard": text_parameter(shard.name), "shift": shift}
    return " UNION ".join(ways).format(table=table, schema=schema), named


def checksum_of(rows: Rows, table: Attached) -> str:
    digest, step = xxhash.xxh3_64(), _SAMPLES_PER_QUERY // (len(table.columns) + 1)
    query = f"SELECT * FROM main.attached_{table.id} WHERE row >= ? ORDER BY row LIMIT {step}"
    for first in range(1, table.rows + 1, step):
        # Later versions of marshal vary with references.
        digest.update(marshal.dumps(list(rows(query, first)), 2))
    return digest.hexdigest()


class TableWriter:
    """The rows and matches of one table. Use it only inside the `fork_gate`.

    Attributes:
        matched_in: How many samples have found a row, by the location of their shard.
        lone_samples: How many have found none, in each shard that it was matched with.
    """

    def __init__(self, index: IndexWriter, table_id: int) -> None:
        self.id, self._index, self._db = table_id, index, index.db
        self._rows, self._matches = f"attached_{table_id}", f"matches_{table_id}"
        self.columns: list[str] = []
        self._count = 0
        self.matched_in: dict[str, int] = {}
        self.lone_samples: list[tuple[ShardRow, int]] = []

    @cached_property
    def has_sample(self) -> NDArray[np.bool_]:
        """For each row that was added. Ask only after the last."""
        return np.zeros(self._count, bool)

    def create(self, columns: Iterable[str] = ()) -> None:
        import sqlite_utils

        tools = sqlite_utils.Database(self._db, execute_plugins=False)
        tools.create_table(self._rows, {"row": int, "value": str}, pk="row")
        tools.create_table(self._matches, {"id": int, "row": int}, pk="id")
        for column in columns:
            self._place(column)

    def drop(self) -> None:
        for table in (self._rows, self._matches):
            self._db.execute(f"DROP TABLE main.{table}")

    def add(self, values: Sequence[str | None], columns: Mapping[str, Sequence[Any]]) -> None:
        """Rows are numbered from 1, in the order that they come."""
        stored = {f"c{self._place(column)}": cells for column, cells in columns.items()}
        insert(self._db, f"INSERT INTO main.{self._rows}", {"value": values, **stored})
        self._count += len(values)

    def copy(
        self,
        donor: Database,
        theirs: Attached,
        rows: range,
        columns: Mapping[str, int] | None = None,
        shards: Mapping[str, str | None] = {},
    ) -> int:
        """Rows of another build's table, less those whose value is here. Says how many.

        `columns` has their place for each of ours, and `shards` new names for those in SHARD/ROW.
        """

        def renamed(value: str | None) -> str | None:
            shard, _, row = (value or "").rpartition("/")
            return value if shard not in shards else shards[shard] and f"{shards[shard]}/{row}"

        columns = columns or {column: at for at, column in enumerate(theirs.columns)}
        ours = "".join(f", c{self._place(column)}" for column in columns)
        their = "".join(f", c{at}" for at in columns.values())
        self._db.create_function("renamed", 1, renamed)
        value = "value" if all(old == new for old, new in shards.items()) else "renamed(value)"
        with self._index.reading(donor):
            copied = self._db.execute(
                f"INSERT OR IGNORE INTO main.{self._rows} (value{ours}) SELECT {value}{their} "
                f"FROM donor.attached_{theirs.id} WHERE row >= ? AND row < ?",
                (rows.start, rows.stop),
            ).rowcount
        self._count += copied
        return copied

    def index_values(self) -> None:
        """Raises `RepeatedKeyError` if a value is repeated."""
        with self._index.sorting_here():
            _index_values(self._db, "main", self._rows)

    def match(self, table: Attached, shard_id: int, shard: ShardRow) -> int:
        """Gives each sample of a shard its row. Says how many have one."""
        pairs, named = self._pairs_in(f"main.{self._rows}", table, shard_id, shard)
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
        self.matched_in[shard.location] = count
        if count < shard.samples:
            self.lone_samples.append((shard, shard.samples - count))
        if count and self._count:  # a table that stays as it is has no rows added to it
            query = f"SELECT group_concat(row) FROM main.{self._matches} WHERE id BETWEEN ? AND ?"
            ((found,),) = self._index.rows(query, named["first"], named["last"])
            self.has_sample[numbers_in(found) - 1] = True
        return count

    def lost_value(
        self, donor: Database, theirs: Attached, shards: Iterable[tuple[int, ShardRow]]
    ) -> tuple[str, bool] | None:
        """The key of a sample that had a value there and lacks it here, and if it has a row."""
        ours = {column: f"n.c{at}" for at, column in enumerate(self.columns)}
        new = {at: ours.get(theirs.columns[at], "NULL") for at in theirs.names.values()}
        old = "".join(f", coalesce(o.c{at}, {cell})" for at, cell in new.items())
        rows, found = self._index.rows, []
        with self._index.reading(donor), self._index.sorting_here():
            rows(
                "CREATE TABLE main.lost AS SELECT o.row, o.value, n.row NOTNULL AS has_row "
                f"FROM donor.attached_{theirs.id} AS o LEFT JOIN main.{self._rows} AS n "
                f"USING (value) WHERE (0{old}) IS NOT ({', '.join(['0', *new.values()])}) "
                f"AND +o.row IN (SELECT row FROM donor.matches_{theirs.id})"
            )
            _index_values(self._db, "main", "lost")
        for shard_id, shard in shards if rows("SELECT 1 FROM main.lost LIMIT 1") else ():
            pairs, named = self._pairs_in("main.lost", theirs, shard_id, shard)
            query = f"SELECT value, has_row FROM main.lost WHERE row = (SELECT row FROM ({pairs}))"
            if found := self._db.execute(query, named).fetchall():
                break
        rows("DROP TABLE main.lost")
        return found[0] if found else None

    def newly_shared(self, donor: Database, theirs: Attached, first_shard: int) -> str | None:
        """The key of a row that had a sample there, and has more here, from that shard on."""
        with self._index.reading(donor), self._index.sorting_here():
            found = self._index.rows(
                f"""
                WITH shared AS (
                    SELECT o.row, o.value, m.samples FROM (
                        SELECT row, count(*) AS samples FROM main.{self._matches}
                        WHERE row IN (SELECT row FROM main.{self._matches} WHERE id >= ?)
                        GROUP BY row HAVING samples > 1
                    ) AS m CROSS JOIN main.{self._rows} AS n ON n.row = m.row
                    CROSS JOIN donor.attached_{theirs.id} AS o ON o.value = n.value
                )
                SELECT value FROM shared JOIN donor.matches_{theirs.id} USING (row)
                GROUP BY row HAVING count(*) < samples LIMIT 1
                """,
                first_shard << ROW_BITS,
            )
        return found[0][0] if found else None

    def folders_that_fit(self, rows: int) -> set[str]:
        """Those under which a value of the first so many rows names a sample, or its file."""
        query = f"SELECT value FROM main.{self._rows} WHERE row <= ? AND value NOTNULL"
        values = [value for (value,) in self._index.rows(query, rows)]
        stems = {split_path(value, dot)[0] for value in values for dot in get_args(Split)}
        stems.update(values)
        firsts = self._index.segments.first_ids if self._index.segments else [0]
        query = "SELECT key FROM {}.records WHERE typeof(key) = 'text'"
        keys = chain.from_iterable(
            self._db.execute(query.format(self._index.tables_of(first)[0])) for first in firsts
        )
        cuts = ((key, slash.end()) for (key,) in keys for slash in re.finditer("/", key))
        return {key[:cut] for key, cut in cuts if key[cut:] in stems}

    def examples(self) -> tuple[str | None, str | None]:
        """An `on` value, and a sample's key."""
        index = self._index
        ((value, first),) = index.rows(
            f"SELECT (SELECT value FROM main.{self._rows} WHERE value IS NOT NULL ORDER BY row), "
            f"(SELECT id << {ROW_BITS} FROM main.shard_files WHERE samples)"
        )
        return value, built_in_values(Readable(index.rows, index.segments), "key", [first or 0])[0]

    def _pairs_in(
        self, rows: str, table: Attached, shard_id: int, shard: ShardRow
    ) -> tuple[str, dict[str, Any]]:
        """As `_pairs`, for all the samples of a shard, matched in the way that the table asks."""
        pairs = partial(_pairs, rows, self._index.tables_of(shard_id), shard_id)
        every_row = range(shard.samples)
        if table.to:
            names = self._column_values(table, sample_ids(shard_id, shard.samples))
        elif table.is_by_row:
            return pairs(shard._replace(has_sample_records=0), every_row)
        elif shard.is_loose and table.has_paths:
            names = self._paths(shard_id, shard)
        else:
            return pairs(shard, every_row, by_path=table.has_paths)
        self._db.execute("CREATE TABLE IF NOT EXISTS main.names (id INTEGER, value TEXT)")
        self._db.execute("DELETE FROM main.names")
        while some := list(islice(names, _SAMPLES_PER_QUERY)):
            own_ids, values = zip(*some, strict=True)
            insert(self._db, "INSERT INTO main.names", {"id": own_ids, "value": values})
        by_key, named = pairs(shard, every_row)
        by_name = f"SELECT n.id, t.row FROM main.names AS n CROSS JOIN {rows} AS t USING (value)"
        return by_name if table.to else f"{by_name} UNION {by_key}", named

    def _column_values(self, table: Attached, ids: range) -> Iterator[tuple[int, str | None]]:
        index = Readable(self._index.rows, self._index.segments)
        tables = column_tables(self._index.options, self._index.tables)
        known = [*BUILT_IN_COLUMNS, *(name for own in tables for name in own.places)]
        if not (name := next((own for own in known if own.lower() == table.to.lower()), None)):
            cause = "which the index would no longer have"
            raise QueryError(f"{table.label}: it is matched by the column {table.to!r}, {cause}")
        for some in in_chunks(ids, _SAMPLES_PER_QUERY):
            if name in BUILT_IN_COLUMNS:
                values = built_in_values(index, name, list(some))
            else:
                values = declared_values(index, tables, [name], some)[name]
            yield from zip(some, map(as_key, map(restored_integer, values)), strict=True)

    def _paths(self, shard_id: int, shard: ShardRow) -> Iterator[tuple[int, str | None]]:
        """Of loose files: from the top of the source, and whole."""
        schema, shift = self._index.tables_of(shard_id)
        query = f"SELECT name, data FROM {schema}.shard_blobs JOIN {schema}.blobs ON id = blob"
        own = shard_id - (shift >> ROW_BITS)
        arrays = arrays_in(dict(self._index.rows(f"{query} WHERE shard = ?", own)))
        folders = {shard.name.rstrip("*"), f"{folder_of(shard.location)}/"}
        for row, path in rows_and_paths(arrays):
            yield from ((shard_id << ROW_BITS | row, folder + path) for folder in folders)

    def _place(self, column: str) -> int:
        if column not in self.columns:
            # With no declared type, each value keeps its own.
            self._db.execute(f"ALTER TABLE main.{self._rows} ADD COLUMN c{len(self.columns)}")
            self.columns.append(column)
        return self.columns.index(column)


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
        with guard():
            _index_values(db, "temp", "keys")
        segment, schema = catalog.database, "segment" if catalog.segments else "main"
        for number, shard in enumerate(catalog.shards()):
            if catalog.segment_of(number) is not segment:
                with guard():
                    attach_as(db, schema, segment := catalog.segment_of(number))
            for rows in in_chunks(range(shard.samples), _SAMPLES_PER_QUERY):
                pairs, parameters = _pairs(
                    "temp.keys", (schema, segment.shift), catalog.id_of(number), shard, rows
                )
                query = f"SELECT group_concat(id & {ROW_MASK}), group_concat(row) FROM ({pairs})"
                with guard():
                    ((own, theirs),) = db.execute(query, parameters).fetchall()
                if own:
                    yield catalog.starts[number] + numbers_in(own), numbers_in(theirs) - 1

"""Where the columns are kept, and the SQL that reads them: for some samples, or as a view."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from indexer.database.rows import ROW_BITS, ROW_MASK, Attached, quoted
from indexer.options import BuildOptions

Rows: TypeAlias = Callable[..., list[Any]]  # runs a query with its parameters

# For the shard `s`, the record `r` if the sample has one, and the sample's id.
_BUILT_IN = {
    "number": f"s.first_sample + ({{id}} & {ROW_MASK})",
    "shard": "s.name",
    "row": f"{{id}} & {ROW_MASK}",
    "key": f"coalesce({{key}}, s.name || '/' || ({{id}} & {ROW_MASK}))",
    "size": "{size} + s.grid_size",
}
BUILT_IN_COLUMNS = tuple(_BUILT_IN)

# Every connection parses the stored view, so each column is in it once, and in few words.
_VIEW = f"""
WITH RECURSIVE counted (id, last) AS (
    SELECT id << {ROW_BITS}, (id << {ROW_BITS}) + samples - 1
    FROM shard_files WHERE samples > 0 AND NOT has_sample_records
    UNION ALL
    SELECT id + 1, last FROM counted WHERE id < last
)
SELECT {{columns}} FROM (
    SELECT {{of_records}} FROM shard_files AS s CROSS JOIN records AS r
    ON r.id >= s.id << {ROW_BITS} AND r.id < (s.id << {ROW_BITS}) + s.samples
    UNION ALL
    SELECT {{of_the_rest}} FROM counted AS c CROSS JOIN shard_files AS s
    ON s.id = c.id >> {ROW_BITS}
)
"""


class ColumnTable(NamedTuple):
    """An SQL table that holds columns: those that come from fields, or an attached table's."""

    name: str
    matches: str | None  # the table that has each sample's row in it, unless it is by samples' ids
    places: Mapping[str, int]  # by name; they are stored as c0, c1 and so on
    origins: Mapping[str, str]  # what each holds, in words that outlast a change of name or place

    def read(self, rows: Rows, names: Sequence[str], ids: Sequence[int]) -> list[Any]:
        """A row of these columns for each of these samples."""
        select = "SELECT " + ", ".join(f"c{self.places[name]}" for name in names)
        by_id = self.matches or self.name
        join = f"LEFT JOIN {self.name} USING (row)" if self.matches else ""
        if isinstance(ids, range):  # a quarter quicker, if none of them lacks a row
            between = f"WHERE id BETWEEN {ids[0]} AND {ids[-1]}"
            if rows(f"SELECT count(*) FROM {by_id} {between}") == [(len(ids),)]:
                return rows(f"{select} FROM {by_id} {join} {between} ORDER BY id")
        wanted = f"json_each(?) AS wanted LEFT JOIN {by_id} AS m ON m.id = wanted.value"
        return rows(f"{select} FROM {wanted} {join}", str(list(ids)))


def column_tables(options: BuildOptions, attached: Sequence[Attached]) -> list[ColumnTable]:
    """Several have the same name if merged indexes each brought one, for their own shards."""
    specs = options.stored_columns
    places = {name: at for at, name in enumerate(specs)}
    tables = [ColumnTable("column_values", None, places, specs)]
    for table in attached:
        places = table.names
        origins = {name: f"c{at}" for name, at in places.items()}
        tables.append(ColumnTable(f"attached_{table.id}", f"matches_{table.id}", places, origins))
    return tables


def origin_of(name: str, tables: Sequence[ColumnTable]) -> str:
    return json.dumps([[t.name, t.origins[name]] for t in tables if name in t.places])


def declared_values(
    rows: Rows, tables: Sequence[ColumnTable], names: Sequence[str], ids: Sequence[int]
) -> dict[str, list[Any]]:
    """The values of the samples with these ids, as they are stored."""
    values: dict[str, list[Any]] = {}
    for table in tables:
        if own := [name for name in names if name in table.places]:
            found = table.read(rows, own, ids)
            for at, name in enumerate(own):
                column = list(map(itemgetter(at), found))
                if name in values:
                    pairs = zip(values[name], column, strict=True)
                    column = [later if first is None else first for first, later in pairs]
                values[name] = column
    return values


def built_in_values(rows: Rows, name: str, ids: Sequence[int]) -> list[Any]:
    """As `declared_values`. The size of a sample that has a reader is None."""
    value = _BUILT_IN[name].format(
        id="wanted.value", key="r.alias, r.key", size="coalesce(r.size, 0)"
    )
    query = (
        f"SELECT {value} FROM json_each(?) AS wanted "
        f"LEFT JOIN shard_files AS s ON s.id = wanted.value >> {ROW_BITS} "
        "LEFT JOIN records AS r ON r.id = wanted.value"
    )
    return [value for (value,) in rows(query, str(ids))]


def samples_view(
    tables: Sequence[ColumnTable], names: Sequence[str], computed: Mapping[str, str] = {}
) -> str:
    """The SELECT of the view `samples`, with these of its columns.

    `computed` has SQL for more, over the built-in ones. Each replaces any column of its name.
    """
    used = {*names, *re.findall(r"\w+", " ".join(computed.values()))}
    inner = {name: sql for name, sql in _BUILT_IN.items() if name in used}

    def value(table: ColumnTable, name: str) -> str:
        # Given a join, SQLite would index `label = 3` on the fly, and walk that for each shard.
        matched = f"(SELECT row FROM {table.matches} WHERE id = {{id}})"
        inner[table.name] = matched if table.matches else "+{id}"
        return f"(SELECT c{table.places[name]} FROM {table.name} WHERE rowid = {table.name})"

    def of_samples(**sql: str) -> str:
        return ", ".join(f"{own.format(**sql)} AS {name}" for name, own in inner.items())

    columns = {
        name: _first_of([value(table, name) for table in tables if name in table.places] or [name])
        for name in names
    }
    spellings = {name.lower(): name for name in columns}
    columns |= {spellings.get(name.lower(), name): sql for name, sql in computed.items()}
    return _VIEW.format(
        columns=",".join(f"\n    {sql} AS {quoted(name)}" for name, sql in columns.items()),
        of_records=of_samples(id="r.id", key="r.alias, r.key", size="r.size"),
        of_the_rest=of_samples(id="c.id", key="NULL", size="0"),
    )


def _first_of(values: list[str]) -> str:
    """As a tree, since a function takes at most 127 arguments."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return f"coalesce({_first_of(values[:half])}, {_first_of(values[half:])})"

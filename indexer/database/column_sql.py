"""Where the columns are kept, and the SQL that reads them: for some samples, or as a view."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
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

_VIEW = f"""
WITH RECURSIVE counted (id, last) AS (
    SELECT id << {ROW_BITS}, (id << {ROW_BITS}) + samples - 1
    FROM shard_files WHERE samples > 0 AND NOT has_sample_records
    UNION ALL
    SELECT id + 1, last FROM counted WHERE id < last
)
SELECT {{of_records}}
FROM shard_files AS s
CROSS JOIN records AS r ON r.id >= s.id << {ROW_BITS} AND r.id < (s.id << {ROW_BITS}) + s.samples
UNION ALL
SELECT {{of_the_rest}}
FROM counted AS c CROSS JOIN shard_files AS s ON s.id = c.id >> {ROW_BITS}
"""


class ColumnTable(NamedTuple):
    """An SQL table that holds columns: those that come from fields, or an attached table's."""

    id: int | None  # of an attached table
    places: Mapping[str, int]  # by name; they are stored as c0, c1 and so on
    origins: Mapping[str, str]  # what each holds, in words that outlast a change of name or place

    def value(self, name: str, sample: str) -> str:
        """SQL for one value, given SQL for the sample's id."""
        if self.id is None:
            return f"(SELECT c{self.places[name]} FROM column_values WHERE id = {sample})"
        row = f"SELECT row FROM matches_{self.id} WHERE id = {sample}"
        return f"(SELECT c{self.places[name]} FROM attached_{self.id} WHERE row = ({row}))"

    def joined(self, sample: str) -> str:
        """SQL that joins a sample's row as `v`, which is quicker for several columns."""
        if self.id is None:
            return f"LEFT JOIN column_values AS v ON v.id = {sample}"
        return (
            f"LEFT JOIN matches_{self.id} AS m ON m.id = {sample} "
            f"LEFT JOIN attached_{self.id} AS v ON v.row = m.row"
        )


def column_tables(options: BuildOptions, attached: Sequence[Attached]) -> list[ColumnTable]:
    """Several have the same name if merged indexes each brought one, for their own shards."""
    specs = options.stored_columns
    tables = [ColumnTable(None, {name: at for at, name in enumerate(specs)}, specs)]
    for table in attached:
        places = table.names
        origins = {name: f"attached_{table.id}.c{at}" for name, at in places.items()}
        tables.append(ColumnTable(table.id, places, origins))
    return tables


def origin_of(name: str, tables: Sequence[ColumnTable]) -> str:
    return json.dumps([[table.id, table.origins[name]] for table in tables if name in table.places])


def declared_values(
    rows: Rows, tables: Sequence[ColumnTable], names: Sequence[str], ids: Sequence[int]
) -> dict[str, list[Any]]:
    """The values of the samples with these ids, of which there is at least one, as stored."""
    values: dict[str, list[Any]] = {}
    for table in tables:
        if own := [name for name in names if name in table.places]:
            columns = ", ".join(f"v.c{table.places[name]}" for name in own)
            query = f"SELECT {columns} FROM json_each(?) AS wanted {table.joined('wanted.value')}"
            for name, found in zip(own, _by_column(rows(query, str(ids))), strict=True):
                if name in values:
                    pairs = zip(values[name], found, strict=True)
                    values[name] = [later if first is None else first for first, later in pairs]
                else:
                    values[name] = found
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
    tables: Sequence[ColumnTable],
    wanted: Collection[str] | None = None,
    computed: Mapping[str, str] = {},
) -> str:
    """The SELECT of the view `samples`, with all its columns or those that are `wanted`.

    `computed` has SQL for more, in which `{key}` and so on stand for the built-in ones. Each takes
    the place of any column of its name.
    """

    def columns(sample: str, key: str, size: str) -> str:
        built_in = {n: sql.format(id=sample, key=key, size=size) for n, sql in _BUILT_IN.items()}
        # Given a join, SQLite would index `label = 3` on the fly, and walk that for each shard.
        sources: dict[str, list[str]] = {}
        for table in tables:
            for name in table.places:
                sources.setdefault(name, []).append(table.value(name, sample))
        values = built_in | {name: _first_of(sql) for name, sql in sources.items()}
        values = {name: sql for name, sql in values.items() if wanted is None or name in wanted}
        spellings = {name.lower(): name for name in values}
        for name, sql in computed.items():
            values[spellings.get(name.lower(), name)] = sql.format(**built_in)
        return ",".join(f"\n    {sql} AS {quoted(name)}" for name, sql in values.items())

    return _VIEW.format(
        of_records=columns("r.id", "r.alias, r.key", "r.size"),
        of_the_rest=columns("c.id", "NULL", "0"),
    )


def _by_column(rows: list[tuple[Any, ...]]) -> list[list[Any]]:
    return [[row[at] for row in rows] for at in range(len(rows[0]))]


def _first_of(values: list[str]) -> str:
    """As a tree, since a function takes at most 127 arguments."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return f"coalesce({_first_of(values[:half])}, {_first_of(values[half:])})"

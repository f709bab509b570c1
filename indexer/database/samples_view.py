"""The public view `samples`, whose columns differ from index to index."""

from collections.abc import Sequence

from indexer.database.attached import Attached, value_sql
from indexer.database.rows import ROW_BITS, ROW_MASK, quoted
from indexer.options import BuildOptions

# Rows of a grid have no records, so the view counts them out.
_SELECT = f"""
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
    {{of_records}}
FROM shard_files AS s
CROSS JOIN records AS r ON r.id >= s.id << {ROW_BITS} AND r.id < (s.id << {ROW_BITS}) + s.samples
UNION ALL
SELECT s.first_sample + g.row, s.name, g.row, s.name || '/' || g.row, s.grid_size {{of_grids}}
FROM grid_rows AS g
CROSS JOIN shard_files AS s ON s.id = g.shard
"""


def value_sources(
    options: BuildOptions, tables: Sequence[Attached], record_id: str
) -> dict[str, list[str]]:
    """SQL for each column's value. Merged indexes may each bring a table with the same column."""
    # Given a join, SQLite would index `label = 3` on the fly, and walk that for each shard.
    values = {
        name: [f"(SELECT c{number} FROM column_values WHERE id = {record_id})"]
        for number, name in enumerate(options.stored_columns)
    }
    for table in tables:
        for name, column in table.names.items():
            values.setdefault(name, []).append(value_sql(table, column, record_id))
    return values


def samples_view(options: BuildOptions, tables: Sequence[Attached] = ()) -> str:
    def columns(record_id: str) -> str:
        values = value_sources(options, tables, record_id)
        return "".join(f",\n    {_first_of(sql)} AS {quoted(name)}" for name, sql in values.items())

    grid_id = f"s.id << {ROW_BITS} | g.row"
    return _SELECT.format(of_records=columns("r.id"), of_grids=columns(grid_id))


def _first_of(values: list[str]) -> str:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return f"coalesce({_first_of(values[:half])}, {_first_of(values[half:])})"

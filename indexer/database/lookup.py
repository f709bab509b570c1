"""A column's values for one batch. The `samples` view can only be scanned from end to end."""

from typing import Any

from indexer.database.catalog import Catalog
from indexer.database.rows import ROW_BITS, ROW_MASK
from indexer.database.samples_view import value_sources
from indexer.schema import Integers

_ID = "wanted.value"
_OWN = {
    "number": f"s.first_sample + ({_ID} & {ROW_MASK})",
    "shard": "s.name",
    "row": f"{_ID} & {ROW_MASK}",
    "key": f"coalesce(r.alias, r.key, s.name || '/' || ({_ID} & {ROW_MASK}))",
    "size": "coalesce(r.size, 0) + s.grid_size",
}
_FROM = f"""
FROM json_each(?) AS wanted
CROSS JOIN shard_files AS s ON s.id = {_ID} >> {ROW_BITS}
LEFT JOIN records AS r ON r.id = {_ID}
"""


def column_names(catalog: Catalog) -> list[str]:
    """Every column of the `samples` view."""
    return [*_OWN, *catalog.columns]


def look_up(catalog: Catalog, name: str, numbers: Integers) -> list[Any]:
    """For one of `column_names`. A sample with no value has None."""
    shards, rows = catalog.place(numbers)
    ids = catalog.ids[shards] << ROW_BITS | rows
    query = f"SELECT {', '.join(_sources(catalog, name))} {_FROM}"
    found = catalog.database.rows(query, str(ids.tolist()))
    if len(found) != len(ids):
        raise catalog.database.damaged("a shard has no entry")
    return [next((value for value in row if value is not None), None) for row in found]


def _sources(catalog: Catalog, name: str) -> list[str]:
    if name in _OWN:
        return [_OWN[name]]
    return value_sources(catalog.options, catalog.tables, _ID)[name]

"""Reading a whole column from its packed copy."""

from collections.abc import Iterator

import numpy as np

from indexer.database.attached import MATCHES, Attached
from indexer.database.catalog import Catalog
from indexer.database.packed import Packed, Tag, unpack
from indexer.schema import Integers

_CHUNK = 1 << 12  # samples at a time, so that one huge shard takes little memory


def packed_column(catalog: Catalog, name: str) -> Iterator[tuple[Integers, Packed]] | None:
    """Sample numbers with their values, or None if only SQL has them. Any other sample has NULL."""
    if catalog.database.version == 1:
        return None
    tables = [(table, table.names[name]) for table in catalog.tables if name in table.names]
    if tables:
        gaps = "SELECT 1 FROM packed_{} WHERE column = ? AND data IS NULL LIMIT 1"
        if any(catalog.database.rows(gaps.format(table.id), at) for table, at in tables):
            return None
        return (chunk for table, at in tables for chunk in _of_table(catalog, table, at))
    if name not in catalog.options.stored_columns:
        return None
    column = list(catalog.options.stored_columns).index(name)
    query = "SELECT shard FROM packed_values WHERE column = ? AND data IS NOT NULL"
    packed = [shard for (shard,) in catalog.database.rows(query, column)]
    if not np.isin(catalog.ids[np.diff(catalog.starts) > 0], packed).all():
        return None
    return _by_shard(
        catalog, "SELECT data FROM packed_values WHERE column = ? AND shard = ?", column
    )


def _by_shard(catalog: Catalog, query: str, column: int) -> Iterator[tuple[Integers, Packed]]:
    for number in np.flatnonzero(np.diff(catalog.starts)).tolist():
        for (data,) in catalog.database.rows(query, column, catalog.id_of(number)):
            (start, stop), values = catalog.starts[number : number + 2], _read(catalog, data)
            if stop - start != len(values.tags):
                raise catalog.database.damaged("a packed column does not fit its shard")
            for first in range(start, stop, _CHUNK):
                numbers = np.arange(first, min(first + _CHUNK, stop))
                yield numbers, values.at(numbers - start)


def _of_table(catalog: Catalog, table: Attached, column: int) -> Iterator[tuple[Integers, Packed]]:
    size = sum(file.rows for file in table.files) + 1  # row 0 is for samples that have none
    tags, bits, places = np.zeros(size, np.uint8), np.zeros(size, np.int64), dict[str, int]()
    query = f"SELECT data FROM packed_{table.id} WHERE column = ? AND part = ?"
    parts = catalog.database.rows(f"SELECT part FROM packed_{table.id} WHERE column = ?", column)
    for (first,) in parts:
        values = _read(catalog, catalog.database.rows(query, column, first)[0][0])
        renumbered = np.array([places.setdefault(text, len(places)) for text in values.texts], int)
        is_text = values.tags == Tag.TEXT
        values.bits[is_text] = renumbered[values.bits[is_text]]
        rows = slice(first, first + len(values.tags))
        tags[rows], bits[rows] = values.tags, values.bits
    whole = Packed(tags, bits, list(places))
    for numbers, matches in _by_shard(catalog, query, MATCHES):
        has_row = matches.bits > 0
        yield numbers[has_row], whole.at(matches.bits[has_row])


def _read(catalog: Catalog, data: bytes) -> Packed:
    try:
        return unpack(data)
    except (ValueError, TypeError):
        raise catalog.database.damaged("a packed column is unreadable") from None

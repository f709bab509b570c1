"""From the index's records and grids to spans, each checked against its seal and its layout."""

import json
from bisect import bisect_right
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from indexer.database import spans
from indexer.database.rows import ROW_BITS
from indexer.records import Layout, Link, Record
from indexer.schema import Integers

if TYPE_CHECKING:
    from indexer.database.catalog import Catalog

RECORD_COLUMNS = "id, key, layout, CAST(spans AS BLOB), mtimes, links"  # for `parse_record`
# One row of text crosses into Python, however large the batch.
_SPANS = """
SELECT group_concat(layout), group_concat(spans), {keys}
FROM json_each(?) AS wanted CROSS JOIN records ON records.id = wanted.value
"""
_SPANS_AND_KEYS = _SPANS.format(keys="json_group_array(coalesce(alias, records.key))")
_SPANS_ALONE = _SPANS.format(keys="NULL")
# sqlite3 builds the columns' names anew for each query, which short ones make quicker.
_ONE = "SELECT layout l, CAST(spans AS BLOB) s, coalesce(alias, key) k FROM records WHERE id = ?"


class Placed(NamedTuple):
    """Samples of one layout, with a row of the matrices for each and a column for each part."""

    layout: Layout
    positions: Integers  # among the samples that were asked for, ascending
    offsets: Integers
    sizes: Integers


class Grids(NamedTuple):
    """The starts, strides and sizes of the shards that use one layout, loaded as they are read."""

    shards: Integers
    table: Integers
    missing: set[int]


def placed_spans(
    catalog: "Catalog", shards: Integers, rows: Integers, *, with_keys: bool
) -> tuple[list[Placed], list[str | None]]:
    """For a batch: one query, and NumPy for the rest."""
    if grid := catalog.only_grid:
        places = _grid_spans(catalog, grid, shards, rows)
        return [Placed(catalog.layout(grid), np.arange(len(rows)), *places)], [None] * len(rows)
    layouts, numbers, keys = _stored_spans(catalog, shards, rows, with_keys)
    grids = catalog.arrays.grid_layouts[shards]
    if _is_constant(grids) and _is_constant(layouts):
        _require_length(catalog, numbers, len(rows) * _width(catalog, int(layouts[0])))
        stored, everyone = numbers.reshape(len(rows), -1), np.arange(len(rows))
        return [_placed(catalog, int(grids[0]), layouts, shards, rows, everyone, stored)], keys
    alike: dict[tuple[int, int], list[int]] = {}
    for position, kind in enumerate(zip(grids.tolist(), layouts.tolist(), strict=True)):
        alike.setdefault(kind, []).append(position)
    widths = {layout: _width(catalog, layout) for _, layout in alike}
    ends = np.cumsum(list(map(widths.__getitem__, layouts.tolist())))
    _require_length(catalog, numbers, ends[-1])
    placed = []
    for (grid, layout), positions in alike.items():
        own = np.array(positions)
        stored = numbers[ends[own, None] + np.arange(-widths[layout], 0)]
        placed.append(_placed(catalog, grid, layouts[own], shards[own], rows[own], own, stored))
    return placed, keys


def sample_record(
    catalog: "Catalog", number: int
) -> tuple[int, int, int, list[int], str | None] | None:
    """The shard, row, layout, spans and key of one sample, without NumPy.

    None if it has a grid, or a record that is damaged: `placed_spans` deals with both.
    """
    ids, starts, grid_layouts = catalog.plain_arrays
    shard = bisect_right(starts, number) - 1
    if grid_layouts[shard]:
        return None
    row = number - starts[shard]
    found = catalog.database.rows(_ONE, ids[shard] << ROW_BITS | row)
    try:
        ((layout, text, key),) = found
        return shard, row, layout, spans.unsealed(text, row, layout), key
    except (ValueError, TypeError, AttributeError):
        return None


def parse_record(
    catalog: "Catalog",
    identifier: int,
    key: str | None,
    layout: int,
    text: bytes,
    mtimes: int | str | None,
    links: str | None,
) -> Record:
    shard, row = catalog.shard_and_row(identifier)
    try:
        numbers = spans.unsealed(text, row, layout)
        times = spans.unpacked_run(mtimes, len(numbers) // 2)
        linked = {int(at): Link(*to) for at, to in json.loads(links).items()} if links else {}
    except (ValueError, TypeError, AttributeError):
        raise catalog.database.damaged(f"record {identifier} fails its checksum") from None
    return Record(shard, row, key or "", catalog.layout(layout), numbers, times, linked)


def _stored_spans(
    catalog: "Catalog", shards: Integers, rows: Integers, with_keys: bool
) -> tuple[Integers, Integers, list[str | None]]:
    """Each sample's layout, or 0 if it has no record; all their numbers; and their keys."""
    layouts = np.zeros(len(rows), np.int64)
    keys: list[str | None] = [None] * len(rows)
    (recorded,) = catalog.arrays.has_records[shards].nonzero()
    if not len(recorded):
        return layouts, layouts[:0], keys
    ids = catalog.arrays.ids[shards[recorded]] << ROW_BITS | rows[recorded]
    query = _SPANS_AND_KEYS if with_keys else _SPANS_ALONE
    ((layout_text, span_text, key_text),) = catalog.database.rows(query, str(ids.tolist()))
    try:
        layouts[recorded] = spans.numbers_in(layout_text).reshape(len(ids))
        if with_keys and len(recorded) == len(rows):
            keys = json.loads(key_text)
        elif with_keys:
            for position, key in zip(recorded.tolist(), json.loads(key_text), strict=True):
                keys[position] = key
        return layouts, spans.numbers_in(span_text), keys
    except (ValueError, TypeError):
        raise catalog.database.damaged("records are missing or unreadable") from None


def _placed(
    catalog: "Catalog",
    grid: int,
    layouts: Integers,
    shards: Integers,
    rows: Integers,
    positions: Integers,
    stored: Integers,
) -> Placed:
    """For samples with one grid and one layout. `stored` has a row of numbers for each."""
    parts: Layout = ()
    blocks = []
    if grid:
        parts += catalog.layout(grid)
        blocks.append(_grid_spans(catalog, grid, shards, rows))
    if layout := int(layouts[0]):
        parts += catalog.layout(layout)
        if (spans.seals(rows, layouts, stored[:, :-1]) != stored[:, -1]).any():
            raise catalog.database.damaged("a record fails its checksum")
        blocks.append((stored[:, :-1:2], stored[:, 1::2]))
    if not blocks:
        raise catalog.database.damaged("a shard's samples have no fields")
    if len(blocks) == 1:
        return Placed(parts, positions, *blocks[0])
    return Placed(parts, positions, *map(np.hstack, zip(*blocks, strict=True)))


def _grid_spans(
    catalog: "Catalog", layout: int, shards: Integers, rows: Integers
) -> tuple[Integers, Integers]:
    grids = catalog.grids.get(layout)
    if grids is None:
        users = np.flatnonzero(catalog.arrays.grid_layouts == layout)
        table = np.zeros((3, len(users), len(catalog.layout(layout))), np.int64)
        grids = catalog.grids.setdefault(layout, Grids(users, table, set(users.tolist())))
    for shard in grids.missing.intersection(shards.tolist()) if grids.missing else ():
        row = catalog.shard(shard)
        if row.grid_layout != layout or not row.grid:
            raise catalog.database.damaged("a shard's grid does not fit its layout")
        grids.table[:, grids.shards.searchsorted(shard)] = json.loads(row.grid)
        grids.missing.discard(shard)
    places = shards if catalog.only_grid else grids.shards.searchsorted(shards)
    starts, strides, sizes = grids.table.take(places, axis=1)
    return starts + strides * rows[:, None], sizes


def _width(catalog: "Catalog", layout: int) -> int:
    """Of a record: an offset and a size for each part, and a seal."""
    return 2 * len(catalog.layout(layout)) + 1 if layout else 0


def _require_length(catalog: "Catalog", numbers: Integers, expected: int) -> None:
    if len(numbers) != expected:
        raise catalog.database.damaged("a record does not fit its layout")


def _is_constant(values: Integers) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)

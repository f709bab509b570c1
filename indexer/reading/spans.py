"""Where the chosen fields of a batch of samples lie, from one query."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from indexer.layout import Encoding, Field, FieldName, Integers, Layout, seals
from indexer.reading.catalog import Catalog
from indexer.tables import ROW_BITS

Selection: TypeAlias = frozenset[FieldName] | None

# One row of text crosses into Python, however large the batch.
_QUERY = """
SELECT group_concat(layout), group_concat(spans), {keys}
FROM json_each(?) AS wanted CROSS JOIN records ON records.id = wanted.value
"""
_WITH_KEYS = _QUERY.format(keys="json_group_array(coalesce(alias, records.key))")
_WITHOUT_KEYS = _QUERY.format(keys="NULL")


class Spans(NamedTuple):
    """Samples with the same fields: a row of the matrices for each, a column for each field."""

    fields: tuple[Field, ...]
    positions: Integers  # in the batch, ascending
    offsets: Integers
    sizes: Integers


class BatchSpans:
    def __init__(self, catalog: Catalog, shards: Integers, rows: Integers, with_keys: bool) -> None:
        self._catalog, self._shards, self._rows = catalog, shards, rows
        self._layouts = np.zeros(len(rows), np.int64)
        self._numbers = np.zeros(0, np.int64)
        self.keys: list[str | None] = [None] * len(rows)
        recorded = np.flatnonzero(catalog.arrays.has_records[shards])
        if len(recorded):
            self._query(recorded, with_keys)

    def groups(self, selection: Selection) -> list[Spans]:
        by_fields: dict[tuple[Field, ...], list[Spans]] = {}
        for spans in self._by_layout(selection):
            by_fields.setdefault(spans.fields, []).append(spans)
        return [alike[0] if len(alike) == 1 else _merge(alike) for alike in by_fields.values()]

    def _query(self, recorded: Integers, with_keys: bool) -> None:
        ids = self._shards[recorded] << ROW_BITS | self._rows[recorded]
        query = _WITH_KEYS if with_keys else _WITHOUT_KEYS
        ((layouts, numbers, keys),) = self._catalog.database.rows(query, str(ids.tolist()))
        try:
            self._layouts[recorded] = np.fromstring(layouts, np.int64, sep=",").reshape(len(ids))
            self._numbers = np.fromstring(numbers, np.int64, sep=",")
            if with_keys and len(recorded) == len(self.keys):
                self.keys = json.loads(keys)
            elif with_keys:
                for position, key in zip(recorded.tolist(), json.loads(keys), strict=True):
                    self.keys[position] = key
        except (ValueError, TypeError):
            raise self._catalog.database.damaged("records are missing or unreadable") from None

    def _by_layout(self, selection: Selection) -> Iterator[Spans]:
        grids = self._catalog.arrays.grid_layouts[self._shards]
        if (grids == grids[0]).all() and (self._layouts == self._layouts[0]).all():
            kinds = {(int(grids[0]), int(self._layouts[0])): np.arange(len(grids))}
        else:
            listed: dict[tuple[int, int], list[int]] = {}
            for position, kind in enumerate(
                zip(grids.tolist(), self._layouts.tolist(), strict=True)
            ):
                listed.setdefault(kind, []).append(position)
            kinds = {kind: np.array(positions) for kind, positions in listed.items()}
        widths = np.zeros(len(grids), np.int64)
        for (_, layout), positions in kinds.items():
            widths[positions] = 2 * len(self._catalog.layout(layout)) + 1 if layout else 0
        ends = widths.cumsum()
        if ends[-1] != len(self._numbers):
            raise self._catalog.database.damaged("a record does not fit its layout")
        for (grid, layout), positions in kinds.items():
            parts: Layout = ()
            blocks = []
            if grid:
                parts += self._catalog.layout(grid)
                blocks.append(self._grid_spans(positions, grid))
            if layout:
                parts += self._catalog.layout(layout)
                blocks.append(self._record_spans(positions, ends, int(widths[positions[0]])))
            if not blocks:
                raise self._catalog.database.damaged("a shard's samples have no fields")
            offsets, sizes = (
                blocks[0] if len(blocks) == 1 else map(np.hstack, zip(*blocks, strict=True))
            )
            fields, picks = _select(parts, selection)
            yield Spans(fields, positions, offsets[:, picks], sizes[:, picks])

    def _grid_spans(self, positions: Integers, layout: int) -> tuple[Integers, Integers]:
        owners = self._shards[positions]
        numbers = sorted(set(owners.tolist()))
        shards = list(map(self._catalog.shard, numbers))
        if any(shard.row.grid_layout != layout for shard in shards):
            raise self._catalog.database.damaged("a shard's grid does not fit its layout")
        grids = np.array([shard.grid for shard in shards])[np.searchsorted(numbers, owners)]
        return grids[:, 0] + grids[:, 1] * self._rows[positions, None], grids[:, 2]

    def _record_spans(
        self, positions: Integers, ends: Integers, width: int
    ) -> tuple[Integers, Integers]:
        matrix = self._numbers[ends[positions, None] + np.arange(-width, 0)]
        expected = seals(self._rows[positions], self._layouts[positions], matrix[:, :-1])
        if (expected != matrix[:, -1]).any():
            raise self._catalog.database.damaged("a record fails its checksum")
        return matrix[:, :-1:2], matrix[:, 1::2]


@lru_cache(4096)
def _select(layout: Layout, selection: Selection) -> tuple[tuple[Field, ...], Integers]:
    """The chosen fields of a layout, and their positions in it."""
    chosen = [
        (part.field, position)
        for position, part in enumerate(layout)
        if part.field and (selection is None or _is_selected(part.field, selection))
    ]
    if all(field.encoding is Encoding.FILE for field, _ in chosen):
        chosen.sort()  # so that the order of members in an archive does not split a batch
    return tuple(field for field, _ in chosen), np.array([at for _, at in chosen], np.int64)


def _is_selected(field: Field, selection: frozenset[FieldName]) -> bool:
    name = field.name
    if not field.is_branch:
        return name in selection
    return not name or any(chosen[: len(name)] == name for chosen in selection)


def _merge(alike: list[Spans]) -> Spans:
    fields, *matrices = zip(*alike, strict=True)
    positions, offsets, sizes = map(np.concatenate, matrices)
    order = positions.argsort()
    return Spans(fields[0], positions[order], offsets[order], sizes[order])

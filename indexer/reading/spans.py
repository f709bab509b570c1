"""Where the chosen fields of a batch of samples lie, from one query."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.rows import ROW_BITS
from indexer.layout import Encoding, Field, FieldName, Integers, Layout, seals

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
        (recorded,) = catalog.arrays.has_records[shards].nonzero()
        if len(recorded):
            self._query(recorded, with_keys)

    def groups(self, selection: Selection) -> list[Spans]:
        grids = self._catalog.arrays.grid_layouts[self._shards]
        if _is_constant(grids) and _is_constant(self._layouts):
            self._check_total(len(grids) * self._width(int(self._layouts[0])))
            records = self._numbers.reshape(len(grids), -1)
            return [self._spans(int(grids[0]), np.arange(len(grids)), records, selection)]
        by_fields: dict[tuple[Field, ...], list[Spans]] = {}
        for spans in self._by_layout(grids, selection):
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

    def _by_layout(self, grids: Integers, selection: Selection) -> Iterator[Spans]:
        layouts = self._layouts.tolist()
        kinds: dict[tuple[int, int], list[int]] = {}
        for position, kind in enumerate(zip(grids.tolist(), layouts, strict=True)):
            kinds.setdefault(kind, []).append(position)
        widths = {layout: self._width(layout) for _, layout in kinds}
        ends = np.cumsum(list(map(widths.__getitem__, layouts)))
        self._check_total(ends[-1])
        for (grid, layout), positions in kinds.items():
            records = self._numbers[ends[positions, None] + np.arange(-widths[layout], 0)]
            yield self._spans(grid, np.array(positions), records, selection)

    def _spans(
        self, grid: int, positions: Integers, records: Integers, selection: Selection
    ) -> Spans:
        """For samples with one grid and one layout. `records` has a row of numbers for each."""
        layout, rows = int(self._layouts[positions[0]]), self._rows[positions]
        parts: Layout = ()
        blocks = []
        if grid:
            parts += self._catalog.layout(grid)
            blocks.append(self._catalog.grids(grid).spans(self._shards[positions], rows))
        if layout:
            parts += self._catalog.layout(layout)
            if (seals(rows, self._layouts[positions], records[:, :-1]) != records[:, -1]).any():
                raise self._catalog.database.damaged("a record fails its checksum")
            blocks.append((records[:, :-1:2], records[:, 1::2]))
        if not blocks:
            raise self._catalog.database.damaged("a shard's samples have no fields")
        offsets, sizes = (
            blocks[0] if len(blocks) == 1 else map(np.hstack, zip(*blocks, strict=True))
        )
        fields, picks = _select(parts, selection)
        if picks is not None:
            offsets, sizes = offsets[:, picks], sizes[:, picks]
        return Spans(fields, positions, offsets, sizes)

    def _width(self, layout: int) -> int:
        """Of a record: an offset and a size for each part, and a seal."""
        return 2 * len(self._catalog.layout(layout)) + 1 if layout else 0

    def _check_total(self, expected: int) -> None:
        if expected != len(self._numbers):
            raise self._catalog.database.damaged("a record does not fit its layout")


def _is_constant(values: Integers) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)


@lru_cache(4096)
def _select(layout: Layout, selection: Selection) -> tuple[tuple[Field, ...], Integers | None]:
    """The chosen fields of a layout, and their positions in it unless they are all of it."""
    chosen = [
        (part.field, position)
        for position, part in enumerate(layout)
        if part.field and (selection is None or _is_selected(part.field, selection))
    ]
    if all(field.encoding is Encoding.FILE for field, _ in chosen):
        chosen.sort()  # so that the order of members in an archive does not split a batch
    fields, picks = tuple(field for field, _ in chosen), [at for _, at in chosen]
    return fields, None if picks == list(range(len(layout))) else np.array(picks, np.int64)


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

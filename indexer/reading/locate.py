"""The first stage of a batch: from sample numbers to the spans of their chosen fields.

The index has those of archives. Any other shard's reader is asked, and may give values instead.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from indexer.batch import Column, Spans, positions_by_value
from indexer.database.catalog import Catalog
from indexer.reading.shards import OpenShards
from indexer.records import Layout
from indexer.schema import Field, Integers, Kind, Selection, is_selected


class SpanGroup(NamedTuple):
    """Samples with the same fields: a row of the matrices for each, a column for each field."""

    fields: tuple[Field, ...]
    positions: Integers  # in the batch, ascending
    offsets: Integers
    sizes: Integers


class Located(NamedTuple):
    """Where the bytes of a batch are."""

    shards: Integers
    rows: Integers
    keys: list[str | None]  # None for a sample that is known by shard and row; empty if all are
    groups: list[SpanGroup]
    taken: Sequence[Column] = ()  # from readers: values, or spans in streams of their own

    def sizes(self) -> Integers:
        """The stored bytes of each sample."""
        sizes = np.zeros(len(self.rows), np.int64)
        for group in self.groups:
            sizes[group.positions] = group.sizes.sum(axis=1)
        return sizes


def locate(
    source: OpenShards,
    numbers: Integers,
    selection: Selection,
    *,
    with_keys: bool,
    places: Integers | None = None,
) -> Located:
    """Asks the index once for the shards that it has offsets of, and each other shard's reader.

    With `places`, a reader of whole episodes gives one step of each.
    """
    catalog = source.catalog
    shards, rows = catalog.place(numbers)
    if not len(numbers):
        return Located(shards, rows, [], [])
    if not catalog.has_readers:
        return Located(shards, rows, *_from_index(catalog, shards, rows, selection, with_keys))
    keys: list[str | None] = []
    groups, taken = [], []
    if catalog.has_only_readers:
        columns = _from_readers(source, shards, rows, selection, places)
    else:
        has_reader = catalog.arrays.has_reader[shards]
        # The index also has the keys of rows that a reader gives.
        (indexed,) = np.nonzero(catalog.arrays.has_records[shards] | (has_reader == 0))
        if len(indexed):
            own, found = _from_index(catalog, shards[indexed], rows[indexed], selection, with_keys)
            groups += [group._replace(positions=indexed[group.positions]) for group in found]
            keys = [None] * len(rows)
            for position, key in zip(indexed.tolist(), own, strict=True):
                keys[position] = key
        (read,) = has_reader.nonzero()
        steps = None if places is None else places[read]
        columns = _at(read, _from_readers(source, shards[read], rows[read], selection, steps))
    for column in columns:
        field, spans, positions = column
        if isinstance(spans, Spans) and spans.stream is None:
            at = np.arange(len(rows)) if positions is None else positions
            groups.append(SpanGroup((field,), at, spans.offsets[:, None], spans.sizes[:, None]))
        else:
            taken.append(column)
    return Located(shards, rows, keys, merged_groups(groups), taken)


def _from_readers(
    source: OpenShards,
    shards: Integers,
    rows: Integers,
    selection: Selection,
    places: Integers | None,
) -> list[Column]:
    """A field may come as several columns."""
    together = source.take_together(shards, rows, selection) if len(rows) else []
    if together is not None:
        return together

    def take(run: tuple[int, Integers]) -> list[Column]:
        shard, own = run
        return _at(
            own, source[shard].take(rows[own], selection, None if places is None else places[own])
        )

    return list(chain(*source.each(take, list(positions_by_value(shards)))))


def _at(positions: Integers, columns: list[Column]) -> list[Column]:
    """Columns of some samples, as columns of the batch in which they have these positions."""
    return [
        Column(field, values, positions if having is None else positions[having])
        for field, values, having in columns
    ]


def _from_index(
    catalog: Catalog, shards: Integers, rows: Integers, selection: Selection, with_keys: bool
) -> tuple[list[str | None], list[SpanGroup]]:
    placed, keys = catalog.spans(shards, rows, with_keys=with_keys)
    groups = []
    for layout, positions, offsets, sizes in placed:
        fields, picks = chosen_parts(layout, selection)
        if picks is not None:
            offsets, sizes = offsets[:, picks], sizes[:, picks]
        groups.append(SpanGroup(fields, positions, offsets, sizes))
    return keys, groups if len(groups) == 1 else merged_groups(groups)


def merged_groups(groups: list[SpanGroup]) -> list[SpanGroup]:
    """One group for each set of fields, however the layouts differ besides."""
    by_fields: dict[tuple[Field, ...], list[SpanGroup]] = {}
    for group in groups:
        by_fields.setdefault(group.fields, []).append(group)
    return [alike[0] if len(alike) == 1 else _joined(alike) for alike in by_fields.values()]


def _joined(alike: list[SpanGroup]) -> SpanGroup:
    fields, *matrices = zip(*alike, strict=True)
    positions, offsets, sizes = map(np.concatenate, matrices)
    order = positions.argsort()
    return SpanGroup(fields[0], positions[order], offsets[order], sizes[order])


@lru_cache(4096)
def chosen_parts(layout: Layout, selection: Selection) -> tuple[tuple[Field, ...], Integers | None]:
    """The chosen fields of a layout, and their positions in it unless they are all of it."""
    chosen = [
        (part.field, position)
        for position, part in enumerate(layout)
        if part.field and is_selected(part.field, selection)
    ]
    if all(field.kind == Kind.FILE for field, _ in chosen):
        chosen.sort()  # so that the order of members in an archive does not split a batch
    fields, picks = tuple(field for field, _ in chosen), [at for _, at in chosen]
    return fields, None if picks == list(range(len(layout))) else np.array(picks, np.int64)

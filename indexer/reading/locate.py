"""The first stage of a batch: from sample numbers to the spans of their chosen fields.

The index has those of archives. Any other shard's reader is asked, and may give values instead.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from indexer.batch import Column, Spans, chunks_by_size, in_chunks, positions_by_value
from indexer.database.catalog import Catalog
from indexer.decoders.media import CameraFrame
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


def locate(
    opened: OpenShards,
    numbers: Integers,
    selection: Selection,
    *,
    with_keys: bool = False,
    places: Integers | None = None,
) -> Located:
    """Asks the index once for the shards that it has offsets of, and each other shard's reader.

    With `places`, a reader of whole episodes gives one step of each.
    """
    catalog = opened.catalog
    shards, rows = catalog.place(numbers)
    if not len(numbers):
        return Located(shards, rows, [], [])
    if not catalog.has_readers:
        return Located(shards, rows, *_from_index(catalog, shards, rows, selection, with_keys))
    keys: list[str | None] = []
    groups, taken = [], []
    if catalog.has_only_readers:
        columns = _from_readers(opened, shards, rows, selection, places)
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
        columns = _at(read, _from_readers(opened, shards[read], rows[read], selection, steps))
    for column in columns:
        field, spans, positions = column
        if isinstance(spans, Spans) and spans.stream is None:
            at = np.arange(len(rows)) if positions is None else positions
            groups.append(SpanGroup((field,), at, spans.offsets[:, None], spans.sizes[:, None]))
        else:
            taken.append(column)
    return Located(shards, rows, keys, merged_groups(groups), taken)


def _from_readers(
    opened: OpenShards,
    shards: Integers,
    rows: Integers,
    selection: Selection,
    places: Integers | None,
) -> list[Column]:
    """A field may come as several columns."""
    together = opened.take_together(shards, rows, selection) if len(rows) else []
    if together is not None:
        return together

    def take(run: tuple[int, Integers]) -> list[Column]:
        shard, own = run
        return _at(
            own, opened[shard].take(rows[own], selection, None if places is None else places[own])
        )

    return list(chain(*opened.each(take, list(positions_by_value(shards)))))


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


# How many bytes samples take as they are stored

_ROWS_PER_PIECE, _BYTES_PER_PIECE = 4096, 4 << 20


def exact_sizes(opened: OpenShards, numbers: Integers, selection: Selection = None) -> Integers:
    pieces = in_pieces(opened, numbers, selection)
    return np.concatenate([numbers[:0], *(_sizes(opened, piece, selection) for piece in pieces)])


def likely_sizes(opened: OpenShards, numbers: Integers, selection: Selection) -> Integers:
    """Only its reader knows the size of a table's row, so the shard's mean stands in."""
    arrays, (shards, _) = opened.catalog.arrays, opened.catalog.place(numbers)
    sizes = arrays.mean_sizes[shards]
    (in_index,) = np.nonzero(arrays.has_reader[shards] == 0)
    sizes[in_index] = _sizes(opened, numbers[in_index], selection)
    return sizes


def in_pieces(opened: OpenShards, numbers: Integers, selection: Selection) -> Iterator[Integers]:
    for some in in_chunks(numbers, _ROWS_PER_PIECE):
        sizes = likely_sizes(opened, some, selection)
        yield from map(some.__getitem__, chunks_by_size(sizes, _BYTES_PER_PIECE))


def _sizes(opened: OpenShards, numbers: Integers, selection: Selection) -> Integers:
    located = locate(opened, numbers, selection)
    sizes = np.zeros(len(numbers), np.int64)
    for group in located.groups:
        sizes[group.positions] = group.sizes.sum(axis=1)
    for column in located.taken:
        having = slice(None) if column.positions is None else column.positions
        sizes[having] += _stored_sizes(column)
    return sizes


def _stored_sizes(column: Column) -> Integers:
    if isinstance(column.values, Spans):
        return column.values.sizes
    return np.fromiter(map(_size_of, column.values), np.int64, len(column.values))


def _size_of(value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes
    if isinstance(value, CameraFrame):
        return 0
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(value if isinstance(value, bytes) else str(value).encode(errors="replace"))

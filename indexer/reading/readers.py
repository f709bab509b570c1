"""Asking the readers of a batch's shards for their rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from indexer.batch import Column, Spans, positions_by_value
from indexer.reading.shards import OpenShards
from indexer.schema import Integers, Selection
from indexer.storage.stream import at_once, in_turn


def take_rows(
    source: OpenShards, shards: Integers, rows: Integers, positions: Integers, selection: Selection
) -> list[Column]:
    """For the samples at some positions of a batch. Each column comes from one shard."""

    def take(run: tuple[int, Integers]) -> Iterator[Column]:
        number, own = run[0], positions[run[1]]
        for field, values, having in source[number].take(rows[own], selection):
            yield Column(field, values, own if having is None else own[having])

    each = at_once if source.is_remote else in_turn
    taken = each(lambda run: list(take(run)), list(positions_by_value(shards[positions])))
    return [column for columns in taken for column in columns]


def stored_sizes(column: Column) -> Integers:
    if isinstance(column.values, Spans):
        return column.values.sizes
    return np.fromiter(map(_size_of, column.values), np.int64, len(column.values))


def _size_of(value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(value if isinstance(value, bytes) else str(value).encode(errors="replace"))

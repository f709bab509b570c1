"""How many bytes samples take as they are stored, and reading many of them a few at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from indexer.batch import Column, Spans
from indexer.decoders.media import CameraFrame
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.schema import Integers, Selection

_ROWS_PER_PIECE, _BYTES_PER_PIECE = 4096, 4 << 20


def exact_sizes(source: OpenShards, numbers: Integers, selection: Selection = None) -> Integers:
    pieces = in_pieces(source, numbers, selection)
    return np.concatenate([numbers[:0], *(_sizes(source, piece, selection) for piece in pieces)])


def likely_sizes(source: OpenShards, numbers: Integers, selection: Selection) -> Integers:
    """Only its reader knows the size of a table's row, so the shard's mean stands in."""
    arrays, (shards, _) = source.catalog.arrays, source.catalog.place(numbers)
    sizes = arrays.mean_sizes[shards]
    (in_index,) = np.nonzero(arrays.has_reader[shards] == 0)
    sizes[in_index] = _sizes(source, numbers[in_index], selection)
    return sizes


def in_pieces(source: OpenShards, numbers: Integers, selection: Selection) -> Iterator[Integers]:
    for first in range(0, len(numbers), _ROWS_PER_PIECE):
        some = numbers[first : first + _ROWS_PER_PIECE]
        ends = likely_sizes(source, some, selection).cumsum()
        cuts = np.flatnonzero(np.diff(ends // _BYTES_PER_PIECE)) + 1
        yield from (some[a:b] for a, b in pairwise([0, *cuts.tolist(), len(some)]))


def _sizes(source: OpenShards, numbers: Integers, selection: Selection) -> Integers:
    located = locate(source, numbers, selection, with_keys=False)
    sizes = located.sizes()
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

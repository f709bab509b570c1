"""Reading a batch of samples, by column."""

from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import limits
from indexer.database.catalog import Catalog
from indexer.errors import ShardError
from indexer.layout import Encoding, Field, Integers
from indexer.reading.fetch import Fetcher
from indexer.reading.spans import BatchSpans, Selection, Spans
from indexer.storage.threads import at_once, in_turn

# A tensor field is a matrix with a row of bytes for each sample.
Column: TypeAlias = Sequence[bytes] | NDArray[np.uint8]


class Group(NamedTuple):
    """The samples of a batch that have the same fields."""

    fields: tuple[Field, ...]
    positions: list[int]  # in the batch, ascending
    columns: list[Column]


class Batch:
    def __init__(
        self, catalog: Catalog, numbers: Integers, selection: Selection, *, with_keys: bool = True
    ) -> None:
        self._catalog = catalog
        self.shards, self.rows = catalog.place(numbers)
        spans = BatchSpans(catalog, self.shards, self.rows, with_keys)
        self.keys = spans.keys  # None for a sample that is known by shard and row
        each = at_once if catalog.is_remote else in_turn
        self.groups = each(self._read, spans.groups(selection)) if len(numbers) else []

    def sizes(self) -> Integers:
        """The bytes of each sample that are tar, zip or MDS fields."""
        sizes = np.zeros(len(self.rows), np.int64)
        for fields, positions, columns in self.groups:
            for column in compress(columns, (field.is_flat for field in fields)):
                sizes[positions] += list(map(len, column))
        return sizes

    def part(self, start: int, stop: int) -> "Batch":
        part, chosen = copy(self), slice(start, stop)
        part.shards, part.rows, part.keys = (
            self.shards[chosen],
            self.rows[chosen],
            self.keys[chosen],
        )
        part.groups = []
        for fields, positions, columns in self.groups:
            own = slice(bisect_left(positions, start), bisect_left(positions, stop))
            if shifted := [position - start for position in positions[own]]:
                part.groups.append(Group(fields, shifted, [column[own] for column in columns]))
        return part

    def describe(self, position: int, field: Field) -> str:
        """Shard, key and field, to start an error message with."""
        return f"{self.describe_sample(position)}, field {'/'.join(field.name)!r}"

    def describe_sample(self, position: int) -> str:
        shard = self._catalog.shard(int(self.shards[position]))
        key = self.keys[position]
        sample = f"row {self.rows[position]}" if key is None else f"sample {key!r}"
        return f"{shard.location}: {sample}"

    def _read(self, spans: Spans) -> Group:
        tensors, shared, rest = _kinds_of_column(spans.fields)
        self._refuse_unreadable(spans, shared)
        chosen = spans.positions if len(spans.positions) < len(self.rows) else slice(None)
        reader = Fetcher(self._catalog, self.shards[chosen], self.rows[chosen], spans)
        columns: list[Column] = [()] * len(spans.fields)
        read: list[Column] = [
            *reader.matrices(tensors),
            *map(reader.shared, shared),
            *reader.pieces(rest),
        ]
        for position, column in zip(tensors + shared + rest, read, strict=True):
            columns[position] = column
        return Group(spans.fields, spans.positions.tolist(), columns)

    def _refuse_unreadable(self, spans: Spans, shared: list[int]) -> None:
        for field in map(spans.fields.__getitem__, shared):
            if field.encoding is Encoding.LOST:
                where = self.describe(int(spans.positions[0]), field)
                raise ShardError(
                    f"{where} cannot be read: {field.dtype}. Leave it out with fields=."
                )
        if spans.sizes.max(initial=0) > limits.FIELD_BYTES:
            sample, column = np.argwhere(spans.sizes > limits.FIELD_BYTES)[0]
            raise ShardError(
                f"{self.describe(int(spans.positions[sample]), spans.fields[column])} is over the "
                f"limit of {limits.FIELD_BYTES} bytes. Read it through the mount or `tdfs cat`."
            )


@lru_cache(1024)
def _kinds_of_column(fields: tuple[Field, ...]) -> tuple[list[int], list[int], list[int]]:
    """Positions of tensors, of values that rows may share, and of the rest. Branches have none."""
    tensors: list[int] = []
    shared: list[int] = []
    rest: list[int] = []
    for position, field in enumerate(fields):
        if field.encoding is Encoding.TENSOR:
            tensors.append(position)
        elif not field.is_branch:
            (rest if field.is_flat else shared).append(position)
    return tensors, shared, rest

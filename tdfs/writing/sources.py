"""Samples to pack, read from indexed shards."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from indexer.database.catalog import Catalog
from indexer.layout import Integers
from indexer.reading.batch import Batch
from indexer.reading.selection import KEY_FIELD, select
from indexer.reading.spans import BatchSpans
from indexer.reading.subsets import matching
from tdfs.writing.errors import RefusedSampleError
from tdfs.writing.stored import StoredSamples
from tdfs.writing.values import Sample

_BYTES_PER_READ = 16 << 20


class SampleSource(Protocol):
    def __len__(self) -> int: ...

    def read(self, positions: Integers) -> Iterator[Sample]:
        """The samples at these positions, in this order, with only a few in memory at once."""

    def describe(self, number: int) -> str:
        """Where the sample with this number is, to start an error message with."""

    def left_out(self) -> list[str]:
        """What the source holds besides its samples."""


class ShardSource:
    def __init__(
        self, catalog: Catalog, stored: StoredSamples, *, where: str | None, fields: list[str]
    ) -> None:
        self._catalog, self._stored = catalog, stored
        self._subset = None if where is None else matching(catalog, where)
        self._selection = select(catalog.fields, [*fields, KEY_FIELD] if fields else None)

    def __len__(self) -> int:
        return len(self._catalog if self._subset is None else self._subset)

    def read(self, positions: Integers) -> Iterator[Sample]:
        numbers = positions if self._subset is None else self._subset[positions]
        reads = self._sizes(numbers).cumsum() // _BYTES_PER_READ
        for part in np.split(numbers, np.flatnonzero(np.diff(reads)) + 1):
            yield from self._samples(part)

    def describe(self, number: int) -> str:
        return Batch(self._catalog, np.array([number]), frozenset()).describe_sample(0)

    def left_out(self) -> list[str]:
        oddities: Counter[str] = Counter()
        for row in self._catalog.database.shard_rows().values():
            oddities.update(json.loads(row.oddities))
        return [
            f"{what}: {count:,}"
            for what, count in oddities.items()
            if what.endswith(("in no sample", "left out"))
        ]

    def _sizes(self, numbers: Integers) -> Integers:
        sizes = np.zeros(len(numbers), np.int64)
        spans = BatchSpans(self._catalog, *self._catalog.place(numbers), with_keys=False)
        for group in spans.groups(self._selection):
            sizes[group.positions] = group.sizes.sum(axis=1)
        return sizes

    def _samples(self, numbers: Integers) -> Iterator[Sample]:
        batch = Batch(self._catalog, numbers, self._selection)
        places = {at: (group, n) for group in batch.groups for n, at in enumerate(group.positions)}
        for position, number in enumerate(numbers.tolist()):
            group, n = places[position]
            data = [bytes(column[n]) if len(column) else b"" for column in group.columns]
            key, row = batch.keys[position], int(batch.rows[position])
            try:
                yield self._stored.sample(group.fields, data, key=key, number=number, row=row)
            except RefusedSampleError as error:
                raise RefusedSampleError(f"{self.describe(number)}: {error}") from None

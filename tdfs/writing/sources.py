"""Samples to pack, read from indexed shards."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from indexer.errors import describe_place
from indexer.layout import KEY_FIELD, Integers
from indexer.reading.fetch import fetch
from indexer.reading.locate import locate, select_fields
from indexer.reading.shards import OpenShards
from indexer.reading.subsets import matching
from indexer.reading.summary import total_oddities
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
        self, shards: OpenShards, stored: StoredSamples, *, where: str | None, fields: list[str]
    ) -> None:
        catalog = shards.catalog
        self._shards, self._catalog, self._stored = shards, catalog, stored
        self._subset = None if where is None else matching(catalog, where)
        self._selection = select_fields(catalog.fields, [*fields, KEY_FIELD] if fields else None)

    def __len__(self) -> int:
        return len(self._catalog if self._subset is None else self._subset)

    def read(self, positions: Integers) -> Iterator[Sample]:
        numbers = positions if self._subset is None else self._subset[positions]
        reads = (
            locate(self._catalog, numbers, self._selection, with_keys=False).sizes().cumsum()
            // _BYTES_PER_READ
        )
        for part in np.split(numbers, np.flatnonzero(np.diff(reads)) + 1):
            yield from self._samples(part)

    def describe(self, number: int) -> str:
        located = locate(self._catalog, np.array([number]), frozenset())
        return describe_place(**fetch(self._shards, located).place(0))

    def left_out(self) -> list[str]:
        counts = total_oddities(self._catalog.shards()).items()
        return [f"{kind.value}: {count:,}" for kind, count in counts if kind.is_outside_samples]

    def _samples(self, numbers: Integers) -> Iterator[Sample]:
        batch = fetch(self._shards, locate(self._catalog, numbers, self._selection))
        places = {at: (group, n) for group in batch.groups for n, at in enumerate(group.positions)}
        for position, number in enumerate(numbers.tolist()):
            group, n = places[position]
            data = [bytes(column[n]) if len(column) else b"" for column in group.columns]
            key, row = batch.keys[position], int(batch.rows[position])
            try:
                yield self._stored.sample(group.fields, data, key=key, number=number, row=row)
            except RefusedSampleError as error:
                raise RefusedSampleError(f"{self.describe(number)}: {error}") from None

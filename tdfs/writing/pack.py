"""Copying a source's samples into new shards."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from indexer import (
    KEY_FIELD,
    Branch,
    Field,
    FieldName,
    Integers,
    Opaque,
    OpenShards,
    Permutation,
    PickleNeededError,
    Stack,
    Typed,
    ValueMaker,
    codec_of,
    describe_place,
    fetch,
    locate,
    matching,
    select_fields,
    total_oddities,
)
from tdfs.data.naming import check_distinct, nested_names
from tdfs.writing.folder import Pattern
from tdfs.writing.series import ShardSeries
from tdfs.writing.target import ClashError, FieldPath, RefusedSampleError, Sample, blaming

_SAMPLES_PER_STEP = 1024
_BYTES_PER_READ = 16 << 20
_PICKLE_REMEDY = "Pass --allow-pickle if you trust the shard, or choose other fields with --field."


class SampleSource(Protocol):
    """What can be packed."""

    def __len__(self) -> int: ...

    def read(self, positions: Integers) -> Iterator[Sample]:
        """The samples at these positions, in this order, with only a few in memory at once."""

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        """The error again, saying where the sample with this number is."""

    def left_out(self) -> list[str]:
        """What the source holds besides its samples."""


def pack(
    source: SampleSource,
    series: ShardSeries,
    *,
    seed: int | None,
    progress: Callable[[int, int], None],
) -> None:
    total = len(source)
    order = None if seed is None else Permutation(total, "pack", seed)
    try:
        for start in range(0, total, _SAMPLES_PER_STEP):
            progress(start, total)
            positions = np.arange(start, min(start + _SAMPLES_PER_STEP, total))
            for sample in source.read(positions if order is None else order[positions]):
                try:
                    _add(series, sample)
                except RefusedSampleError as error:
                    raise source.blame(sample.number, error) from None
        series.finish()
    except BaseException:
        series.abandon()
        raise


def shard_in_the_way(shards: OpenShards, pattern: Pattern) -> str | None:
    """A shard of the source that has one of the pattern's names, by whatever path."""
    taken = set(map(os.path.realpath, pattern.existing()))
    locations = map(shards.location, shards.catalog.shards() if taken else ())
    return next((path for path in locations if os.path.realpath(path) in taken), None)


def _add(series: ShardSeries, sample: Sample) -> None:
    try:
        series.add(sample)
    except ClashError:
        if not series.pattern.is_numbered:
            raise
        series.settings.warn(
            "some shards end early, since the next sample could not be told from an earlier one "
            "by its key, was not in the same dot folder, or had another number of batch dimensions"
        )
        series.end_shard()
        series.add(sample)


class StoredSamples:
    """Makes stored fields and their bytes into samples that can be written again.

    With `nested`, dotted fields are renamed as the Dataset would rename them.
    """

    def __init__(self, *, nested: bool, allow_pickle: bool) -> None:
        self._nested, self._maker = nested, ValueMaker(allow_pickle)

    def sample(
        self,
        fields: tuple[Field, ...],
        data: Iterable[bytes],
        *,
        key: str | None,
        number: int,
        row: int = 0,
    ) -> Sample:
        renamed = _nested_names(fields) if self._nested else {}
        branches: dict[FieldPath, Any] = {(): Branch()}
        for field, raw in zip(fields, data, strict=True):
            with blaming(field.path):
                try:
                    value = codec_of(field).copy(field, raw, row, self._maker)
                except PickleNeededError as error:
                    raise ValueError(f"{error}. {_PICKLE_REMEDY}") from None
            _attach(branches, renamed.get(field.name, field.path), value)
        content = branches[()]
        kept = content.children.get(KEY_FIELD) if isinstance(content, Branch) else None
        if isinstance(kept, Opaque) and isinstance(kept.value, str):
            key = content.children.pop(KEY_FIELD).value
        return Sample(content, key, number, is_copy=True)


def _attach(branches: dict[FieldPath, Any], path: FieldPath, value: Typed) -> None:
    if isinstance(value, Branch | Stack):
        branches[path] = value
    if not path:
        return
    if path[:-1] not in branches:
        _attach(branches, path[:-1], Branch())
    parent = branches[path[:-1]]
    if isinstance(path[-1], int):
        parent.members.append(value)
    else:
        parent.children[path[-1]] = value


@lru_cache(1024)
def _nested_names(fields: tuple[Field, ...]) -> dict[FieldName, FieldName]:
    names = nested_names(fields)
    check_distinct(names)
    return names


class ShardSource:
    """Samples to pack, read from indexed shards."""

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
        sizes = locate(self._catalog, numbers, self._selection, with_keys=False).sizes()
        reads = sizes.cumsum() // _BYTES_PER_READ
        for part in np.split(numbers, np.flatnonzero(np.diff(reads)) + 1):
            yield from self._samples(part)

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        located = locate(self._catalog, np.array([number]), frozenset())
        place = fetch(self._shards, located).place(0)
        return error.about(describe_place(**place), shard=place["shard"], key=place["key"])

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
                raise self.blame(number, error) from None

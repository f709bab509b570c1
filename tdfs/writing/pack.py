"""Copying a source's samples into new shards."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import Any, Protocol

import numpy as np

from indexer import (
    KEY_FIELD,
    Branch,
    Field,
    FieldName,
    Integers,
    Kind,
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
from tdfs.writing.forms import Forms
from tdfs.writing.mds_rows import MdsValue
from tdfs.writing.runs import Runs, in_reads, value_reader
from tdfs.writing.series import ShardSeries
from tdfs.writing.target import ClashError, FieldPath, RefusedSampleError, Sample, blaming

_SAMPLES_PER_STEP = 1024
_PICKLE_REMEDY = "Pass --allow-pickle if you trust the shard."
_FIELD_REMEDY = "To leave the field out, choose the others with --field."


class SampleSource(Protocol):
    """What can be packed."""

    def __len__(self) -> int: ...

    def read(self, positions: Integers) -> Iterator[Sample]:
        """The samples at these positions, in this order, with only a few in memory at once.

        A refusal has been through `blame`.
        """

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        """The error again, saying where the sample with this number is."""

    def undotted(self, key: str) -> str:
        """The key for a tar, whose readers end a key at a dot. The same if it must not change."""

    def left_out(self) -> list[str]:
        """What the source holds besides its samples."""


def pack(
    source: SampleSource,
    series: ShardSeries,
    *,
    seed: int | None,
    progress: Callable[[int, int], None],
    together: Iterable[Any] | None = None,
) -> None:
    """`together` has a value for each sample, and no run of equal ones is parted."""
    total, number = len(source), 0
    ends_keys_at_dots = ".tar" in series.pattern.suffix and series.settings.split == "first"

    def samples_from(first: int) -> Iterator[Sample]:
        nonlocal number
        for start in range(first, total, _SAMPLES_PER_STEP):
            progress(start, total)
            positions = np.arange(start, min(start + _SAMPLES_PER_STEP, total))
            for sample in source.read(positions if order is None else order[positions]):
                number = sample.number
                yield _for_tar(sample, source, series) if ends_keys_at_dots else sample

    try:
        order: Runs | Permutation | None
        if together is None:
            order = None if seed is None else Permutation(total, "pack", seed)
            for sample in samples_from(0):
                _add(series, sample)
        else:
            order = Runs(together, seed)
            _add_runs(series, order, samples_from)
        series.finish()
    except BaseException as error:
        series.abandon()
        # A refusal from the source names its sample already.
        if isinstance(error, RefusedSampleError) and error.key is None and error.shard is None:
            raise source.blame(number, error) from None
        raise


def _for_tar(sample: Sample, source: SampleSource, series: ShardSeries) -> Sample:
    if sample.key is None or (key := source.undotted(sample.key)) == sample.key:
        return sample
    series.settings.warn("a tar's readers end a key at a dot, so dots in keys are replaced with _")
    return sample._replace(key=key)


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")


def _add_runs(
    series: ShardSeries, runs: Runs, samples_from: Callable[[int], Iterator[Sample]]
) -> None:
    """A run that overflows a shard is read again for the next, so that none is held in memory."""
    samples = samples_from(0)
    for start, stop in pairwise(map(int, runs.bounds)):
        while not series.add_together(islice(samples, stop - start), stop - start):
            samples = samples_from(start)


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
        series.warn_of_clash()
        series.end_shard()
        series.add(sample)


class StoredSamples:
    """Makes stored fields and their bytes into samples that can be written again.

    With `nested`, dotted fields are renamed as the Dataset would rename them.
    With `keeps_mds`, the values of MDS columns are handed on as they are stored.
    """

    def __init__(self, *, nested: bool, allow_pickle: bool, keeps_mds: bool = False) -> None:
        self._nested, self._maker, self._keeps_mds = nested, ValueMaker(allow_pickle), keeps_mds
        self.forms = Forms()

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
            _attach(branches, renamed.get(field.name, field.path), self._value(field, raw, row))
        content = branches[()]
        kept = content.children.get(KEY_FIELD) if isinstance(content, Branch) else None
        if isinstance(kept, Opaque) and isinstance(kept.value, str):
            key = content.children.pop(KEY_FIELD).value
        return Sample(content, key, number, is_copy=True)

    def _value(self, field: Field, raw: bytes, row: int) -> Typed | MdsValue:
        if self._keeps_mds and field.kind == Kind.MDS and field.path != (KEY_FIELD,):
            return MdsValue(field.dtype, raw)
        with blaming(field.path):
            try:
                settled = self.forms.copy(field, raw, for_mds=self._keeps_mds)
                return settled or codec_of(field).copy(field, raw, row, self._maker)
            except PickleNeededError as error:
                raise ValueError(f"{error}. {_PICKLE_REMEDY}") from None


def _attach(branches: dict[FieldPath, Any], path: FieldPath, value: Typed | MdsValue) -> None:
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
        self._has_forms = False

    def __len__(self) -> int:
        return len(self._catalog if self._subset is None else self._subset)

    def read(self, positions: Integers) -> Iterator[Sample]:
        if not self._has_forms:
            self._settle_forms()
        numbers = positions if self._subset is None else self._subset[positions]
        sizes = locate(self._catalog, numbers, self._selection, with_keys=False).sizes()
        for part in in_reads(numbers, sizes):
            yield from self._samples(part)

    def values(self, name: str) -> Iterator[Any]:
        """Each sample's value in a column or a field."""
        return chain.from_iterable(map(value_reader(self._shards, name), self._steps()))

    def undotted(self, key: str) -> str:
        options = self._catalog.options
        if not (options.key_field or options.key) or (new := _without_dots(key)) == key:
            return key
        if self._shared_key is not None:
            raise RefusedSampleError(
                "a tar's readers end a key at a dot, and with _ for each dot two keys would both "
                f"be {self._shared_key!r}. Write a .tdz or .mds, or index with other keys."
            )
        return new

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        located = locate(self._catalog, np.array([number]), frozenset())
        place = fetch(self._shards, located).place(0)
        remedy = "" if error.field in (None, KEY_FIELD) else _FIELD_REMEDY
        return error.about(
            describe_place(**place), shard=place["shard"], key=place["key"], remedy=remedy
        )

    def left_out(self) -> list[str]:
        counts = total_oddities(self._catalog.shards()).items()
        return [f"{kind.value}: {count:,}" for kind, count in counts if kind.is_outside_samples]

    def _steps(self) -> Iterator[Integers]:
        """The numbers of all the samples, a few at a time."""
        for start in range(0, len(self), _SAMPLES_PER_STEP):
            step = np.arange(start, min(start + _SAMPLES_PER_STEP, len(self)))
            yield step if self._subset is None else self._subset[step]

    def _keys(self) -> Iterator[str]:
        for step in self._steps():
            yield from filter(
                None, fetch(self._shards, locate(self._catalog, step, frozenset())).keys
            )

    @cached_property
    def _shared_key(self) -> str | None:
        """One that two keys become without their dots. Hashes spare holding every key."""
        hashes = np.sort(np.fromiter(map(hash, map(_without_dots, self._keys())), np.int64))
        repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        originals: dict[str, str] = {}
        for key in self._keys() if repeated else ():
            new = _without_dots(key)
            if hash(new) in repeated and originals.setdefault(new, key) != key:
                return new
        return None

    def _settle_forms(self) -> None:
        """Reads each field that needs a form only as far as it takes to know it."""
        forms, selection = self._stored.forms, self._selection
        fields = [f for f in self._catalog.fields if selection is None or f.name in selection]

        def unsettled() -> frozenset[FieldName]:
            fields[:] = filter(forms.is_open, fields)
            return frozenset(field.name for field in fields)

        self._has_forms = True
        for step in self._steps():
            if not (names := unsettled()):
                return
            sizes = locate(self._catalog, step, names, with_keys=False).sizes()
            for part in filter(len, in_reads(step, sizes)):
                located = locate(self._catalog, part, unsettled(), with_keys=False)
                groups = fetch(self._shards, located).groups
                for group in sorted(groups, key=lambda group: group.positions[0]):
                    for field, column in zip(group.fields, group.columns, strict=True):
                        for raw in column:
                            forms.learn(field, bytes(raw))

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

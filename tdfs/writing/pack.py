"""`tdfs pack`: copying the samples of indexed shards, or loose files, into new shards."""

import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from indexer import Snapshot, SortedEntries
from indexer.cached import cached_property
from indexer.errors import QueryError, SourceError, describe_place, reason
from indexer.limits import MAX_FIELD_BYTES, MAX_PATH_DEPTH
from indexer.names import Split, split_in, split_path, to_bytes
from indexer.schema import KEY_FIELD, Field, FieldName, Integers, Kind
from tdfs.permutation import Permutation
from tdfs.writing.base import ClashError, FieldValues, RefusedSampleError, Sample
from tdfs.writing.copiers import Copier
from tdfs.writing.series import ShardSeries

_SAMPLES_PER_STEP = 1024
_EPISODE = Field(("episode",), Kind.NUMBERS, "int64")
_FIELD_REMEDY = "To leave the field out, choose the others with --field."
_DIGITS = re.compile(r"[0-9]+")


class IndexedSamples:
    """The samples of an index that meet a condition, with some of their fields or all."""

    def __init__(
        self,
        snapshot: Snapshot,
        copier: Copier,
        *,
        where: str | None,
        fields: list[str],
        for_tar: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._snapshot, self._copier, self._warn = snapshot, copier, cache(warn)
        options = snapshot.options
        is_keyed = bool(options.key_field or options.key)
        self._replaces_dots = for_tar and is_keyed and options.split == "first"
        self._subset = None if where is None else snapshot.columns.where(where)
        self._selection = snapshot.schema.select([*fields, KEY_FIELD] if fields else None)
        snapshot.schema.check_classes(self._selection)
        self._has_extensions = False
        # Episodes that only the source's format marks would be lost without a field for them.
        is_named = any(field.name == _EPISODE.name for field in snapshot.schema.fields)
        is_needed = not is_named and snapshot.timeline.declared
        self._episode_starts = np.unique(snapshot.timeline.breaks()) if is_needed else None

    def __len__(self) -> int:
        return len(self._snapshot if self._subset is None else self._subset)

    def read(self, positions: Integers) -> Iterator[Sample]:
        """In this order, with only a few in memory at once."""
        if not self._has_extensions:
            self._learn_extensions()
            self._has_extensions = True
        for values, number, row in self._stored(self.numbers(positions), self._selection):
            if self._episode_starts is not None:
                episode = self._episode_starts.searchsorted(number, "right") - 1
                values = [*values, (_EPISODE, np.int64(episode))]
            try:
                sample = self._copier.sample(values, number, row)
                yield self._undotted(sample) if self._replaces_dots else sample
            except RefusedSampleError as error:
                raise self.with_place(number, error) from None

    def numbers(self, positions: Integers) -> Integers:
        return positions if self._subset is None else self._subset[positions]

    def values(self, name: str) -> Iterator[Any]:
        """Each sample's value in a column, or in a field if no column has the name."""
        schema, columns = self._snapshot.schema, self._snapshot.columns
        if name in columns.names:
            return chain.from_iterable(columns.at(name, step) for step in self._steps())
        try:
            selection = schema.select([name]) or frozenset()
        except QueryError as error:
            known = ", ".join(columns.names)
            raise QueryError(f"{name!r} is not among the columns ({known}), and {error}") from None
        if len({f.name for f in schema.fields if f.name in selection and not f.is_branch}) != 1:
            raise QueryError(f"{name!r} is a group of fields; name one of them, as in next/episode")
        return self._field_values(selection)

    def with_place(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        """The error again, saying where the sample with this number is."""
        place = self._snapshot.error_place(number)
        remedy = "" if error.field in (None, KEY_FIELD) else _FIELD_REMEDY
        return error.about(
            describe_place(**place), shard=place["shard"], key=place["key"], remedy=remedy
        )

    def left_out(self) -> list[str]:
        """What the source holds besides its samples."""
        counts = self._snapshot.summary().outside_samples
        return [f"{words}: {count:,}" for words, count in counts.items()]

    def splits(self) -> list[str]:
        """The source's splits that its samples are in."""
        snapshot, subset = self._snapshot, self._subset
        return [s for s in snapshot.splits if subset is None or len(subset & snapshot.in_split(s))]

    def _undotted(self, sample: Sample) -> Sample:
        if sample.key is None or (key := _without_dots(sample.key)) == sample.key:
            return sample
        if self._shared_key is not None:
            raise RefusedSampleError(
                "a tar's readers end a key at a dot, and with _ for each dot two keys would both "
                f"be {self._shared_key!r}. Write a .tdz or .mds, or index with other keys."
            )
        self._warn("a tar's readers end a key at a dot, so dots in keys are replaced with _")
        return sample._replace(key=key)

    def _steps(self) -> Iterator[Integers]:
        """The numbers of all the samples, a few at a time."""
        for start in range(0, len(self), _SAMPLES_PER_STEP):
            yield self.numbers(np.arange(start, min(start + _SAMPLES_PER_STEP, len(self))))

    def _stored(
        self, numbers: Integers, selection: frozenset[FieldName] | None
    ) -> Iterator[tuple[FieldValues, int, int]]:
        """Each sample's values, with its number and its row in its shard."""
        for some, batch in self._snapshot.scan(numbers, selection):
            rows = self._snapshot.place(some)[1]
            yield from zip(batch.samples(), some.tolist(), rows.tolist(), strict=True)

    def _field_values(self, selection: frozenset[FieldName]) -> Iterator[Any]:
        copier = Copier()
        for step in self._steps():
            for values, number, row in self._stored(step, selection):
                own = [(f, data) for f, data in values if not f.is_branch and f.kind != Kind.KEY]
                try:
                    yield _single(*copier.values(*own[0], row)[0]) if own else None
                except RefusedSampleError as error:
                    place = describe_place(**self._snapshot.error_place(number))
                    raise QueryError(f"{place}: {error}") from None

    def _keys(self) -> Iterator[str]:
        for step in self._steps():
            for field, keys, _ in self._snapshot.read(step, frozenset()).columns:
                yield from keys if field.kind == Kind.KEY else ()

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

    def _learn_extensions(self) -> None:
        """Reads each field that needs one only as far as it takes to know it."""
        copier, selection = self._copier, self._selection
        fields = [
            field
            for field in self._snapshot.schema.fields
            if copier.lacks_extension(field) and (selection is None or field.name in selection)
        ]
        for step in self._steps() if fields else ():
            for _, batch in self._snapshot.scan(step, frozenset(field.name for field in fields)):
                copier.learn(batch)
                if not (fields := list(filter(copier.lacks_extension, fields))):
                    return


def _single(field: Field, value: Any) -> Any:
    if field.kind in (Kind.TENSOR, Kind.NUMBERS) and value.size == 1:
        return value.item()
    is_scalar = not field.shape and isinstance(value, str | bytes | int | float | None)
    if is_scalar and field.kind in (Kind.VALUE, Kind.FILE):
        return value
    cause = "samples can be kept together only by a single number or text"
    raise RefusedSampleError(cause, field="/".join(field.name))


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")


class FolderSamples:
    """Files that are grouped as a tar's would be, with their keys in natural order.

    `output` is the folder that the shards go to, which is not packed.
    """

    def __init__(self, folder: Path, copier: Copier, *, split: Split, output: Path) -> None:
        self._folder, self._copier, self._output = folder, copier, output
        self._left_out: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._splits: set[str] = set()
        try:
            names = (split_path(path, split) for path in self._walk("", (folder.resolve(),)))
            files = SortedEntries((_natural_rank(key), key, suffix) for key, suffix in names)
            self._samples = SortedEntries(
                (rank, key, sorted(suffix for _, _, suffix in group))
                for (rank, key), group in groupby(files, itemgetter(0, 1))
            )
        except OSError as error:
            raise SourceError(f"{error.filename or folder}: cannot list: {reason(error)}") from None

    def __len__(self) -> int:
        return len(self._samples)

    def numbers(self, positions: Integers) -> Integers:
        return positions

    def read(self, positions: Integers) -> Iterator[Sample]:
        for number in positions.tolist():
            _, key, suffixes = self._samples[number]
            files = [
                (Field((suffix[1:],), Kind.FILE), _read(self._folder / f"{key}{suffix}"))
                for suffix in suffixes
            ]
            try:
                yield self._copier.sample(files, number)._replace(key=key)
            except RefusedSampleError as error:
                raise self.with_place(number, error) from None

    def with_place(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        _, key, _ = self._samples[number]
        return error.about(f"{self._folder}: sample {key!r}", shard=None, key=key)

    def left_out(self) -> list[str]:
        return [
            f"{what}: {count:,}, such as {self._examples[what]}"
            for what, count in self._left_out.items()
        ]

    def splits(self) -> list[str]:
        return sorted(self._splits)

    def _walk(self, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        with os.scandir(self._folder / prefix) as entries:
            for entry in entries:
                path = prefix + entry.name
                real = Path(entry).resolve() if entry.is_dir() else None
                if real == self._output:
                    continue
                if cause := _why_left_out(entry, prefix, real, ancestors):
                    self._left_out[cause] += 1
                    self._examples[cause] = min(path, self._examples.get(cause, path))
                elif path.count("/") >= MAX_PATH_DEPTH:
                    raise SourceError(
                        f"{self._folder}: the path {path} is deeper than the limit of "
                        f"{MAX_PATH_DEPTH} names"
                    )
                elif real:
                    yield from self._walk(f"{path}/", (*ancestors, real))
                else:
                    self._splits.update(filter(None, [split_in(path)]))
                    yield path


def _why_left_out(
    entry: os.DirEntry[str], prefix: str, real_folder: Path | None, ancestors: tuple[Path, ...]
) -> str | None:
    if entry.name.startswith("."):
        return "dot files and dot folders"
    if real_folder:
        if entry.name == "__MACOSX" or (not prefix and re.fullmatch("__.*__", entry.name)):
            return "folders named __MACOSX or __NAME__"
        leads_up = any(ancestor.is_relative_to(real_folder) for ancestor in ancestors)
        return "links to a folder above them" if leads_up else None
    if not entry.is_file():
        return "broken links and special files"
    return None if "." in entry.name else "files with no dot in their name"


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FIELD_BYTES:
            raise SourceError(f"{path}: it is over the limit of {MAX_FIELD_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path}: cannot read: {reason(error)}") from None


def _natural_rank(key: str) -> bytes:
    """Sorts as bytes: a number's length comes before its digits, and the key itself breaks ties."""

    def with_length(match: re.Match[str]) -> str:
        digits = match[0].lstrip("0")
        return f"{len(digits):03}{digits}"

    return to_bytes(_DIGITS.sub(with_length, key).replace("/", "\0") + "\0\0" + key)


def pack(
    source: FolderSamples | IndexedSamples,
    series: ShardSeries,
    *,
    seed: int | None,
    progress: Callable[[int, int], None],
    together: Iterable[Any] | None = None,
) -> Callable[[Integers], Integers]:
    """Gives the source's numbers for places in the output.

    `together` has a value for each sample, and no run of equal ones is parted.
    """
    total, number = len(source), 0

    def samples_from(first: int) -> Iterator[Sample]:
        nonlocal number
        for start in range(first, total, _SAMPLES_PER_STEP):
            progress(start, total)
            positions = np.arange(start, min(start + _SAMPLES_PER_STEP, total))
            for sample in source.read(positions if order is None else order[positions]):
                number = sample.number
                yield sample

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
            raise source.with_place(number, error) from None
        raise
    return lambda places: source.numbers(places if order is None else order[places])


class Runs:
    """Where each run of equal values starts in the source, and where in the output."""

    def __init__(self, values: Iterable[Any], seed: int | None) -> None:
        """A sample with no value, or with NaN, is a run by itself."""
        starts, previous, total = array("q"), None, 0
        for total, value in enumerate(values, 1):
            if value is None or value != previous:
                starts.append(total - 1)
            previous = value
        order = np.arange(len(starts))
        if seed is not None:
            order = Permutation(len(starts), "pack", seed)[order]
        self._starts = np.array(starts)[order]
        self.bounds = np.concatenate([[0], np.diff(starts, append=total)[order].cumsum()])

    def __getitem__(self, positions: Integers) -> Integers:
        """From places in the output to places in the source."""
        runs = self.bounds.searchsorted(positions, "right") - 1
        places: Integers = self._starts[runs] + positions - self.bounds[runs]
        return places


def _add_runs(
    series: ShardSeries, runs: Runs, samples_from: Callable[[int], Iterator[Sample]]
) -> None:
    """A run that overflows a shard is read again for the next, so that none is held in memory."""
    samples = samples_from(0)
    for start, stop in pairwise(map(int, runs.bounds)):
        while not series.add_together(islice(samples, stop - start), stop - start):
            samples = samples_from(start)


def _add(series: ShardSeries, sample: Sample) -> None:
    try:
        series.add(sample)
    except ClashError:
        if not series.pattern.is_numbered:
            raise
        series.warn_of_clash()
        series.end_shard()
        series.add(sample)

"""`Snapshot`: all that can be read through one build of an index."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from indexer.batch import Batch
from indexer.cached import cached_property
from indexer.database.rows import ShardRow
from indexer.options import BuildOptions
from indexer.reading import by_key, keys, subsets
from indexer.reading.columns import Columns
from indexer.reading.fetch import fetch, leave_unread
from indexer.reading.locate import SpanGroup, exact_sizes, in_pieces, likely_sizes, locate
from indexer.reading.members import Members
from indexer.reading.passes import digest_of, remembered_subsets
from indexer.reading.shards import OpenShards
from indexer.reading.single import SingleFetcher
from indexer.reading.subsets import Subset
from indexer.reading.summary import Summary, summarise
from indexer.reading.timeline import Timeline, one_step_each
from indexer.schema import Field, FieldName, Integers, Schema, Selection

_T = TypeVar("_T")
_R = TypeVar("_R")


class Snapshot:
    """One build of an index, with its shards. Safe to share between threads, to fork and to pickle.

    Samples and shards are known by their numbers, which are their places in the dataset's order.

    Attributes:
        columns: The values that SQL sees.
        members: The files of archives, by path.
    """

    def __init__(self, shards: OpenShards) -> None:
        self._shards, self._catalog = shards, shards.catalog
        self.columns = Columns(shards, partial(exact_sizes, shards))
        self.members = Members(shards)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._shards,)

    def __len__(self) -> int:
        return len(self._catalog)

    def __bool__(self) -> bool:
        return True  # an index with no samples is still an index

    @property
    def path(self) -> Path:
        return self._catalog.path

    @property
    def build_id(self) -> str:
        return self._catalog.build_id

    @property
    def options(self) -> BuildOptions:
        return self._catalog.options

    @cached_property
    def schema(self) -> Schema:
        return Schema(self._catalog.fields, self._catalog.classes)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self._shards)

    def summary(self) -> Summary:
        return summarise(self._catalog)

    # Shards

    @property
    def is_remote(self) -> bool:
        """Whether any shard is behind a URL."""
        return self._shards.is_remote

    @property
    def starts(self) -> Integers:
        """The number of each shard's first sample, and then the number of samples."""
        return self._catalog.starts

    def shards(self) -> list[ShardRow]:
        """All of them in order, with those that were skipped."""
        return self._catalog.shards()

    def shard(self, number: int) -> ShardRow:
        return self._shards[number].row

    def location(self, shard: ShardRow) -> str:
        """Its path or URL, as it is now."""
        return self._shards.location(shard)

    def has_keys(self, shard: ShardRow) -> bool:
        """Whether its samples have keys of their own, rather than SHARD/ROW."""
        return self._catalog.has_keys(shard)

    def fields_of(self, shard: int) -> set[Field]:
        """Those that any of a shard's samples has."""
        return self._catalog.fields_of(shard)

    def each(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """For calls that read shards. Remote ones wait together."""
        return self._shards.each(function, items)

    def found_once(self, shard: int, question: str, find: Callable[[], Integers]) -> Integers:
        """What `find` gives for this version of a shard, which the disk cache keeps."""
        return self._shards[shard].found_once(question, find)

    def version_of(self, shard: int) -> str:
        """For the key of anything that is worked out from a shard's samples."""
        return self._shards[shard].version()

    # Finding samples

    def place(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample."""
        return self._catalog.place(numbers)

    def locate(self, number: SupportsIndex) -> keys.Location:
        return keys.location_of(self._shards, number)

    def find(self, key: str, shard: str | None = None) -> keys.Location:
        """The one sample with a key. Raises `SampleKeyError` if there is none, or several."""
        return keys.sample_with_key(self._shards, key, shard)

    def find_all(self, key: str, shard: str | None = None) -> list[keys.Location]:
        return keys.samples_with_key(self._shards, key, shard)

    def with_keys(self, wanted: Sequence[str]) -> tuple[Subset, list[str]]:
        """The samples that have any of the keys, and the keys that no sample has."""
        return by_key.with_keys(self._catalog, wanted)

    def partners(
        self, subset: Subset | None, right: "Snapshot", right_subset: Subset | None
    ) -> Integers:
        """For each sample of this whole index, the place of its key in the right subset, or -1."""
        right_keys = (some for _, some in right.columns.chunks("key", right_subset))
        return by_key.partners(self._catalog, subset, right._catalog, right_subset, right_keys)

    def numbers_of(self, earlier: "Snapshot", *, rewritten_rows: bool) -> Integers:
        """The number here of each sample of an earlier build, or -1."""
        return keys.numbers_of(earlier._catalog, self._catalog, rewritten_rows)

    def error_place(self, number: int, field: Field | None = None) -> dict[str, Any]:
        """The keywords that tell a `TdfsError` which shard, sample and field it is about."""
        return keys.error_place(self._shards, number, field)

    @property
    def splits(self) -> list[str]:
        """Those that the source declares, by a manifest or in its shards' paths."""
        return list(self._catalog.splits)

    def in_split(self, name: str) -> Subset:
        is_in = np.array([row.declared_split == name for row in self.shards()], bool)
        mask = np.repeat(is_in, np.diff(self.starts))
        runs = self._catalog.split_runs  # which come before what a path says
        for start, stop, split in sorted(runs, key=lambda run: run[2] == name):
            mask[start:stop] = split == name
        return Subset.of_mask(mask)

    def having(self, choices: Sequence[frozenset[FieldName]]) -> Subset:
        """The samples that have at least one field of each choice."""
        return subsets.having(self._shards, choices)

    def partition(
        self,
        fractions: Sequence[float],
        *seed: int,
        by: Iterable[tuple[Integers, Sequence[Any]]] | None = None,
        by_column: tuple[str, Subset | None] | None = None,
    ) -> list[Subset]:
        """Deals samples into parts by a hash: of their names, or of the values in `by`.

        `by_column` says which column of which samples those are, so that the parts can be kept.
        """
        catalog, question = self._catalog, ("partition", list(fractions), seed)
        if by is None:
            return remembered_subsets(
                catalog, question, lambda: subsets.partition(catalog, fractions, *seed)
            )
        named = by_column and (*question, by_column[0], digest_of(by_column[1]))
        return remembered_subsets(
            catalog, named, lambda: subsets.partition_by(catalog, by, fractions, *seed)
        )

    # Reading

    def read(self, numbers: Integers, selection: Selection = None, *, keys: bool = True) -> Batch:
        """The samples as they are stored: bytes, arrays, or values that need no decoding.

        With `keys`, the last column has the key of each sample that has one of its own.
        """
        if len(numbers) == 1 and (batch := self._singles(selection).batch(numbers.item(), keys)):
            return batch
        return fetch(self._shards, locate(self._shards, numbers, selection, with_keys=keys))

    def read_lazily(self, numbers: Integers, selection: Selection = None) -> Batch:
        """Like `read` without keys, but a value that lies in a shard is unread `Content`."""
        return leave_unread(self._shards, locate(self._shards, numbers, selection))

    def read_steps(
        self,
        numbers: Integers,
        places: Integers,
        selection: Selection = None,
        *,
        lazily: bool = False,
    ) -> Batch | None:
        """Like `read`, with each sample's tensors cut down to one of its steps, if they can be.

        A list with a value for each step is left whole, and keeps its shape.
        """
        located = locate(self._shards, numbers, selection, with_keys=True, places=places)
        steps = one_step_each(located, places)
        return steps and (leave_unread if lazily else fetch)(self._shards, steps)

    def token_counts(self, numbers: Integers, name: FieldName) -> Integers:
        """Of a field of the kind `TOKENS`, without reading it."""
        counts = np.zeros(len(numbers), np.int64)
        for group in locate(self._shards, numbers, frozenset([name])).groups:
            counts[group.positions] = group.sizes[:, 0] // np.dtype(group.fields[0].dtype).itemsize
        return counts

    def read_tokens(
        self, numbers: Integers, name: FieldName, skips: Integers, counts: Integers
    ) -> Integers:
        """Of such a field: so many of each sample's tokens after so many, end to end."""
        located, groups = locate(self._shards, numbers, frozenset([name])), []
        for fields, positions, offsets, _ in located.groups:
            width, own = np.dtype(fields[0].dtype).itemsize, positions[:, None]
            starts, sizes = offsets + skips[own] * width, counts[own] * width
            groups.append(SpanGroup(fields, positions, starts, sizes))
        batch = fetch(self._shards, located._replace(groups=groups))
        if len(batch.columns) == 1:
            ((field, pieces, _),) = batch.columns
            return np.frombuffer(b"".join(pieces), field.dtype).astype(np.int64)
        arrays = (np.frombuffer(piece, field.dtype) for ((field, piece),) in batch.samples())
        return np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64)

    def single_reader(
        self, selection: Selection, names: Callable[[tuple[Field, ...]], Sequence[str] | None]
    ) -> SingleFetcher:
        """For one sample at a time, where NumPy's fixed costs would be most of a `read`."""
        return SingleFetcher(self._shards, selection, names)

    def sizes(self, numbers: Integers, selection: Selection = None) -> Integers:
        """The stored bytes of each sample."""
        return exact_sizes(self._shards, numbers, selection)

    def likely_sizes(self, numbers: Integers, selection: Selection = None) -> Integers:
        """`sizes` without opening a shard: for a row that has a reader, the mean of its shard."""
        return likely_sizes(self._shards, numbers, selection)

    def scan(
        self, numbers: Integers, selection: Selection = None
    ) -> Iterator[tuple[Integers, Batch]]:
        """`read` for any number of samples, a few megabytes at a time, with their numbers."""
        return ((some, self.read(some, selection)) for some in self.in_pieces(numbers, selection))

    def in_pieces(self, numbers: Integers, selection: Selection = None) -> Iterator[Integers]:
        """The numbers in runs whose samples take a few megabytes. It opens no shard."""
        return in_pieces(self._shards, numbers, selection)

    @cached_property
    def _singles(self) -> Callable[[Selection], SingleFetcher]:
        return lru_cache(64)(partial(SingleFetcher, self._shards, names=lambda _: None))

"""Which steps, episodes or slices a view holds. Each has the columns of its first step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer import Integers, Parameters, QueryError, Subset, Timeline, scramble, to_bytes
from tdfs.data.episodes.values import chunks_of
from tdfs.data.fields import Name
from tdfs.data.scope import Scope, digest

_NO_KEYS = "steps, episodes and slices have no keys of their own, so {} comes before them"


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeScope(Scope, ABC):
    """A scope whose numbers count something other than the index's samples.

    `below` is the scope that it was made from, and answers whatever the index is asked.
    """

    below: Scope
    timeline: Timeline

    @classmethod
    def over(cls, below: Scope, timeline: Timeline, **more: Any) -> Self:
        shared = below.shards, below.nested, below.labels
        return cls(
            *shared,
            below=below,
            timeline=timeline,
            **{"splits": below.splits, "joins": below.joins, **more},
        )

    @abstractmethod
    def first_steps(self, numbers: Integers) -> Integers:
        """On the timeline."""

    @abstractmethod
    def _in_below(self, numbers: Integers) -> Integers:
        """The numbers that `below` knows their first steps by."""

    def where(self, condition: str, parameters: Parameters) -> Scope:
        try:
            return self._starting_in(self.below.where(condition, parameters))
        except QueryError as error:
            if self.added:
                error.add_note("to filter by an array of steps or episodes, pass select a mask")
            raise

    def having(self, choices: Sequence[Sequence[Name]]) -> Scope:
        return self._starting_in(self.below.having(choices))

    def split(self, fractions: Mapping[str, float], seed: int, by: str | None) -> dict[str, Scope]:
        if by is not None and by.lower() in self.added:
            raise QueryError(f"split(by={by!r}) needs a column of the rows, not an added array")
        deeper = replace(self, splits=self.splits + 1)
        parts = replace(self.below, splits=self.splits).split(fractions, seed, by)
        return {name: deeper._starting_in(part) for name, part in parts.items()}

    def joined(self, right: Scope, right_identity: str, prefix: str, *, inner: bool) -> Scope:
        raise TypeError(_NO_KEYS.format("join"))

    def find(self, key: str, shard: str | None) -> int:
        raise TypeError(_NO_KEYS.format("get"))

    def column(self, name: str) -> NDArray[Any]:
        numbers = self.numbers(np.arange(len(self)))
        if name.lower() in self.added:
            return self.values_at(name, numbers)
        return self.below.column(name)[self.below.count_below(self._in_below(numbers))]

    def column_reader(self, name: str) -> Callable[[Integers], NDArray[Any]]:
        if added := self.added.get(name.lower()):
            return added.at
        return partial(self._read_below, self.below.column_reader(name))

    def values_at(self, name: str, numbers: Integers) -> NDArray[Any]:
        if added := self.added.get(name.lower()):
            return added.at(numbers)
        return self._read_below(partial(self.below.values_at, name), numbers)

    def shard_starts(self) -> Integers:
        bounds = self.timeline.shard_starts
        before = np.zeros(len(bounds), np.int64)
        for numbers in self._chunks():
            before += self.first_steps(numbers).searchsorted(bounds)
        return before

    def identity(self) -> str:
        return self._identity_of_first(len(self))

    def earlier_identities(self, length: int) -> Iterator[str]:
        yield self._identity_of_first(length)

    def _identity_of_first(self, count: int) -> str:
        """From where they begin, so it stays the same when later shards bring more."""
        hashed, last = xxhash.xxh3_128(), -1
        for numbers in map(self.numbers, chunks_of(count)):
            steps = self.first_steps(numbers)
            hashed.update(steps.astype("<i8").tobytes())
            last = int(steps[-1])
        used = self.catalog.shards()[: self.timeline.shard_starts.searchsorted(last, "right")]
        parts = [part for s in used if s.samples for part in (s.samples, s.size, s.fingerprint)]
        joins = (join.right_identity for join in self.joins)
        return digest(type(self).__name__, hashed.digest(), *parts, *joins)

    def _read_below(
        self, read: Callable[[Integers], NDArray[Any]], numbers: Integers
    ) -> NDArray[Any]:
        distinct, owners = np.unique(self._in_below(numbers), return_inverse=True)
        return read(distinct)[owners]

    def _chunks(self) -> Iterator[Integers]:
        return map(self.numbers, chunks_of(len(self)))

    def _starting_in(self, below: Scope) -> Scope:
        if (kept := below.subset) is None:
            return self
        chunks = (numbers[kept.holds(self._in_below(numbers))] for numbers in self._chunks())
        return self._within(Subset.of(self._total, chunks))

    def _with_keys(self, keys: Any, method: str) -> Subset:
        raise TypeError(_NO_KEYS.format(f"{method} by key"))

    def _column_names(self) -> list[str]:
        return [*self.below._column_names(), *self.added]


@dataclass(frozen=True, eq=False, kw_only=True)
class StepScope(TimeScope):
    """Steps, by their numbers on the timeline."""

    @classmethod
    def of(cls, scope: Scope) -> "StepScope":
        """All the steps of the samples in a scope."""
        if isinstance(scope, StepScope):
            return scope
        steps = cls.over(scope, Timeline(scope.shards))
        if steps.timeline.steps_are_samples:
            return replace(steps, subset=scope.subset)
        return replace(steps, subset=steps._starting_in(scope).subset)

    @property
    def _total(self) -> int:
        return len(self.timeline)

    def first_steps(self, numbers: Integers) -> Integers:
        return numbers

    def _in_below(self, numbers: Integers) -> Integers:
        return self.timeline.place(numbers)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeScope(TimeScope):
    """Episodes, each a run of the steps of `below`."""

    starts: Integers
    lengths: Integers

    @property
    def _total(self) -> int:
        return len(self.starts)

    def first_steps(self, numbers: Integers) -> Integers:
        return self.starts[self.episodes_of(numbers)]

    def episodes_of(self, numbers: Integers) -> Integers:
        return numbers

    def split(self, fractions: Mapping[str, float], seed: int, by: str | None) -> dict[str, Scope]:
        """Whole episodes are dealt, by a hash that no other shard than their first has a say in."""
        if by is not None:
            return super().split(fractions, seed, by)
        names = sorted(fractions)
        edges = np.cumsum([fractions[name] for name in names])
        parts = (edges / edges[-1]).searchsorted(
            (self._hashes(seed) >> np.uint64(11)) / 2**53, "right"
        )
        dealt = ((numbers, parts[self.episodes_of(numbers)]) for numbers in self._chunks())
        subsets = Subset.several(self._total, len(names), dealt)
        deeper = replace(self, splits=self.splits + 1)
        return {name: deeper._within(subsets[names.index(name)]) for name in fractions}

    def _in_below(self, numbers: Integers) -> Integers:
        return self.first_steps(numbers)

    def _hashes(self, seed: int) -> NDArray[np.uint64]:
        # Files in many folders may all be `episode.tdz`, so their content has a say too.
        names = (
            to_bytes(f"{seed}/{self.splits}/{row.name.rpartition('/')[2]}") + row.fingerprint
            for row in self.catalog.shards()
        )
        salts = np.array(list(map(xxhash.xxh64_intdigest, names)), np.uint64)
        bounds = self.timeline.shard_starts
        shards = bounds.searchsorted(self.starts, "right") - 1
        return scramble(scramble((self.starts - bounds[shards]).astype(np.uint64)) ^ salts[shards])


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceScope(EpisodeScope):
    """Slices. One begins at every step of an episode that has `reach` steps left, or more."""

    reach: int

    @cached_property
    def _before(self) -> Integers:
        """How many slices come before each episode's, and then how many there are."""
        return np.concatenate([[0], np.maximum(self.lengths - self.reach + 1, 0).cumsum()])

    @property
    def _total(self) -> int:
        return int(self._before[-1])

    def episodes_of(self, numbers: Integers) -> Integers:
        return self._before.searchsorted(numbers, "right") - 1

    def first_steps(self, numbers: Integers) -> Integers:
        episodes = self.episodes_of(numbers)
        return self.starts[episodes] + numbers - self._before[episodes]

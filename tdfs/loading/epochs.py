"""`Epochs`: what each epoch of a dataset consists of, and in what order.

The order is one shuffle, or what `weights=` and `window=` make of it. Think of an epoch as a line
of places, with a sample at each. Under a window, places that are near each other have samples of
the same few shards, and each rank reads one stretch of the line, its lane. The line of a mix
interleaves the lines of its sources.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.cached import cached_property
from indexer.errors import QueryError
from indexer.schema import Integers
from tdfs.loading.buckets import Buckets, BucketValues
from tdfs.loading.state import Stage
from tdfs.permutation import Permutation
from tdfs.views.base import View
from tdfs.views.mix import Mix
from tdfs.views.table import digest

Order: TypeAlias = Callable[[Integers], Integers]
Seed: TypeAlias = tuple[int | str, ...] | None  # with None, nothing is shuffled

_TICKETS = 1 << 53  # a float64 holds each of them exactly
_ONE_LANE = (Stage(0, 1),)


class Epochs:
    """An epoch's items are samples, or batches of them. Its seed is the run's and its number.

    The samples of a mix are numbered on from epoch to epoch.

    Args:
        source: With its draws, under weights.
        samples: How many an epoch has. If the dataset has more, they are its first.
        window: The sampler's.
        values: Those that batches are made by, for the samples of all the source's leaves.
    """

    def __init__(
        self,
        source: "SourceTree",
        samples: int,
        window: int | None,
        values: BucketValues | None = None,
    ) -> None:
        self._source, self._samples, self._window, self._values = source, samples, window, values
        self._last_buckets: tuple[object, Buckets] | None = None
        self.is_endless, self.are_batches = source.view.is_endless, values is not None
        for leaf in source.leaves() if window else ():
            starts = leaf.view.shard_starts()
            if starts is None:
                raise ValueError(
                    "window= needs an IndexedShardDataset, a view of one or a mix of those, whose "
                    f"samples are in shard order; {leaf.view!r} is none of these"
                )
            if starts[-1] != len(leaf.view):
                cause = f"{leaf.view!r} has a length unlike its index's"
                raise QueryError(f"window= cannot be used: {cause}")
            leaf.shard_starts = starts if source.mix else np.minimum(starts, samples)

    def length(self, seed: int | None, epoch: int) -> int:
        buckets = self.buckets(seed, epoch)
        return self._samples if buckets is None else len(buckets)

    def terms(self, seed: int | None, epoch: int) -> dict[str, Any]:
        """What must stay the same for a saved count of items to mean anything."""
        buckets = self.buckets(seed, epoch)
        return self._weight_terms | ({} if buckets is None else buckets.terms)

    def order(self, seed: int | None, epoch: int, stages: Sequence[Stage]) -> Order:
        """From positions in the epoch to the numbers of items."""
        buckets = self.buckets(seed, epoch)
        if buckets is None:
            return self._sample_order(seed, epoch, stages)
        own = _seed_of(seed, epoch)
        if not self._window:
            return _shuffle(len(buckets), own)
        lanes = _Lanes(len(buckets), stages)
        line = _windowed(buckets.group_starts, lanes.cuts, 1, own, own)
        return lambda positions: line.samples(lanes.places(positions))

    def buckets(self, seed: int | None, epoch: int) -> Buckets | None:
        """They are made again for each epoch only if it has other samples."""
        if self._values is None:
            return self._last_buckets[1] if self._last_buckets else None
        if not (self._source.mix or self._source.draws):
            self._last_buckets = None, self._make_buckets(self._values, seed and 0, 0)
            self._values = None  # which take more memory than the batches
            return self._last_buckets[1]
        if self._last_buckets is None or self._last_buckets[0] != (seed, epoch):
            self._last_buckets = (seed, epoch), self._make_buckets(self._values, seed, epoch)
        return self._last_buckets[1]

    def _make_buckets(self, values: BucketValues, seed: int | None, epoch: int) -> Buckets:
        if not (self._window or self._source.mix or self._source.draws):
            return Buckets(values)
        positions, groups = np.arange(self._samples), None
        samples = self._sample_order(seed, epoch, _ONE_LANE)(positions)
        if self._window:  # a batch is from one window
            groups = self._line(seed, epoch, np.array([0, self._samples]))[1](positions)
        return Buckets(values.at(self._source.among_leaves(samples)), samples, groups)

    def _sample_order(self, seed: int | None, epoch: int, stages: Sequence[Stage]) -> Order:
        if self._window:
            lanes = _Lanes(self._samples, stages)
            samples, _ = self._line(seed, epoch, lanes.cuts)
            return lambda positions: samples(lanes.places(positions))
        if self._source.draws:  # which are in no order anyway
            return self._line(seed, epoch, np.array([0, self._samples]))[0]
        shuffle = _shuffle(self._samples, _seed_of(seed, epoch))
        if not self._weight_terms:
            return lambda positions: self._first(epoch) + shuffle(positions)
        samples, _ = self._line(seed, epoch, np.array([0, self._samples]))
        return lambda positions: samples(shuffle(positions))

    def _line(self, seed: int | None, epoch: int, cuts: Integers) -> tuple[Order, Order]:
        """As `_Line`, by places that count from the start of the epoch."""
        first, own = self._first(epoch), _seed_of(seed, epoch)
        run = own and own[:1] if self._source.mix else own
        line = self._source.line(first + cuts, self._window, own, run)
        return lambda at: line.samples(first + at), lambda at: line.windows(first + at)

    def _first(self, epoch: int) -> int:
        return epoch * self._samples if self.is_endless else 0

    @cached_property
    def _weight_terms(self) -> dict[str, Any]:
        edges = [leaf.draws.edges for leaf in self._source.leaves() if leaf.draws]
        parts = (own.astype("<f8", copy=False).tobytes() for own in edges)
        return {"weights": digest(*parts)} if edges else {}


def _seed_of(seed: int | None, epoch: int) -> Seed:
    return None if seed is None else (seed, epoch)


def _shuffle(length: int, seed: Seed) -> Order:
    return np.asarray if seed is None else Permutation(length, "epoch", *seed).__getitem__


class Draws:
    """Samples in proportion to their weights. Each draw follows from its position alone."""

    def __init__(self, weights: NDArray[np.float64]) -> None:
        if len(weights) and not weights.any():
            raise ValueError("weights are all 0, so there is no sample to draw")
        # Unlike `sum`, `cumsum` adds in one order, and so rounds alike on every machine.
        self.edges = (weights / weights.max(initial=0)).cumsum()

    def samples(self, seed: Seed, positions: Integers) -> Integers:
        fractions = Permutation(_TICKETS, "draws", *seed or ())[positions] / _TICKETS
        drawn: Integers = self.edges.searchsorted(fractions * self.edges[-1], "right")
        return drawn


class _Line(NamedTuple):
    """For some places: their samples, and numbers that rise wherever a window begins."""

    samples: Order
    windows: Order


@dataclass(eq=False)
class SourceTree:
    """A dataset as a loader reads it: a mix of other sources, or samples of its own."""

    view: View
    mix: Mix | None = None
    parts: list["SourceTree"] = field(default_factory=list)
    shard_starts: Integers | None = None  # under a window
    draws: Draws | None = None  # under weights

    @classmethod
    def of(cls, view: View) -> "SourceTree":
        below = view
        while below.is_endless and not isinstance(below, Mix) and below.parents:
            below = below.parent
        if not isinstance(below, Mix):
            return cls(view)
        return cls(view, below, list(map(cls.of, below.sources)))

    def leaves(self) -> Iterator["SourceTree"]:
        yield from (leaf for part in self.parts for leaf in part.leaves()) if self.mix else [self]

    def among_leaves(self, numbers: Integers) -> Integers:
        """The places of its samples among those of all its leaves, end to end."""
        if not self.mix:
            return numbers
        firsts = _edges(np.array([sum(len(s.view) for s in p.leaves()) for p in self.parts]))
        places = np.empty_like(numbers)
        for at, positions, counts in self.mix.by_source(numbers):
            own = self.mix.samples_at(at, counts)
            places[positions] = firsts[at] + self.parts[at].among_leaves(own)
        return places

    def line(self, cuts: Integers, window: int | None, seed: Seed, run: Seed) -> _Line:
        """From the first of `cuts` to the last, and no window crosses any.

        The shards are shuffled by `run`, which is the same in all the epochs of a mix, so that each
        goes on from where the last one stopped.
        """
        if self.mix:
            return self._mixed_line(self.mix, cuts, window, seed, run)
        if not window or self.shard_starts is None:
            return _Line(
                partial(self.draws.samples, seed) if self.draws else np.asarray, np.asarray
            )
        if not self.draws:
            return _windowed(self.shard_starts, cuts, window, seed, run)
        drawn = np.sort(self.draws.samples(seed, np.arange(cuts[0], cuts[-1])))
        own = _windowed(drawn.searchsorted(self.shard_starts), cuts - cuts[0], window, seed, seed)
        return _Line(lambda p: drawn[own.samples(p - cuts[0])], lambda p: own.windows(p - cuts[0]))

    def _mixed_line(
        self, mix: Mix, cuts: Integers, window: int | None, seed: Seed, run: Seed
    ) -> _Line:
        lines = [
            part.line(own, window, seed and (*seed, at), run and (*run, "source", at))
            for at, (part, own) in enumerate(zip(self.parts, mix.counts(cuts), strict=True))
        ]

        def samples(places: Integers) -> Integers:
            numbers = np.empty_like(places)
            for at, positions, counts in mix.by_source(places):
                numbers[positions] = mix.numbers_of(at, lines[at].samples(counts))
            return numbers

        def windows(places: Integers) -> Integers:
            pairs = zip(lines, mix.counts(places), strict=True)
            return sum((line.windows(counts) for line, counts in pairs), np.zeros_like(places))

        return _Line(samples, windows)


def _windowed(shard_starts: Integers, cuts: Integers, window: int, seed: Seed, run: Seed) -> _Line:
    """Past the last shard, the line goes on with the first."""
    starts = np.unique(shard_starts)  # an empty shard takes no place in a window
    shards, length = np.arange(len(starts) - 1), max(1, starts.item(-1))
    if run is not None:
        shards = Permutation(len(shards), "shards", *run)[shards]
    laps = range(cuts.item(0) // length, -(-cuts.item(-1) // length))
    shards = np.tile(shards, len(laps))
    first_samples, shard_edges = (
        starts[shards],
        _edges(np.diff(starts)[shards]) + laps.start * length,
    )
    found = [cuts]
    for start, stop in pairwise(cuts):
        first, last = shard_edges.searchsorted([start, stop - 1], "right")
        found.append(shard_edges[first:last][window - 1 :: window])
    edges = np.unique(np.concatenate(found))

    def samples(places: Integers) -> Integers:
        windows, places = _interval_of(places, edges), places.copy()
        for number in np.unique(windows).tolist() if seed else ():
            (start, stop), inside = edges[number : number + 2].tolist(), windows == number
            order = Permutation(stop - start, "window", number, *seed or ())
            places[inside] = start + order[places[inside] - start]
        own = _interval_of(places, shard_edges)
        return first_samples[own] + places - shard_edges[own]

    return _Line(samples, partial(_interval_of, edges=edges))


class _Lanes(NamedTuple):
    """Each rank reads a stretch of the line. A new world size divides up whatever is left."""

    length: int
    stages: Sequence[Stage]

    @property
    def cuts(self) -> Integers:
        return self._edges(self.stages[0])

    def places(self, positions: Integers) -> Integers:
        """Of positions in the last stage."""
        last = self.stages[-1]
        steps, lanes = np.divmod(positions - last.start, last.replicas)
        places: Integers = self._edges(last)[lanes] + steps
        for stage, following in reversed(list(pairwise(self.stages))):
            skipped = _edges(_counts_by_rank(following.start - stage.start, stage.replicas))
            places = places + skipped[_interval_of(places, self._edges(stage) - skipped) + 1]
        return places

    def _edges(self, stage: Stage) -> Integers:
        return _edges(_counts_by_rank(self.length - stage.start, stage.replicas))


def _counts_by_rank(count: int, replicas: int) -> Integers:
    """How many each rank gets, if it takes every Nth."""
    return (count - np.arange(replicas) + replicas - 1) // replicas


def _edges(sizes: Integers) -> Integers:
    return np.concatenate([[0], sizes.cumsum()])


def _interval_of(values: Integers, edges: Integers) -> Integers:
    return edges.searchsorted(values, "right") - 1

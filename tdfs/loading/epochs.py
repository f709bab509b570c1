"""`Epochs`: what each epoch of a dataset consists of, under a sampler's options."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from indexer.errors import QueryError
from indexer.schema import Integers
from tdfs.loading.buckets import Buckets, BucketValues
from tdfs.loading.order import Lanes, Order, Seed, Source, windowed
from tdfs.loading.state import Stage
from tdfs.permutation import Permutation
from tdfs.views.table import digest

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
        self, source: Source, samples: int, window: int | None, values: BucketValues | None = None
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
        lanes = Lanes(len(buckets), stages)
        line = windowed(buckets.group_starts, lanes.cuts, 1, own, own)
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
            lanes = Lanes(self._samples, stages)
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
        """As `Line`, by places that count from the start of the epoch."""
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

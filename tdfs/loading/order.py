"""The orders that `weights=` and `window=` give an epoch, in place of one shuffle."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers
from tdfs.loading.buckets import Buckets
from tdfs.loading.state import Stage
from tdfs.permutation import Permutation
from tdfs.views.table import digest

_TICKETS = 1 << 53  # a float64 holds each of them exactly


class Draws:
    """An epoch of as many draws as there are samples. Each follows from its position alone."""

    def __init__(self, weights: NDArray[np.float64]) -> None:
        if len(weights) and not weights.any():
            raise ValueError("weights are all 0, so there is no sample to draw")
        # Unlike `sum`, `cumsum` adds in one order, and so rounds alike on every machine.
        self._edges = (weights / weights.max(initial=0)).cumsum()
        self.terms = {"weights": digest(self._edges.astype("<f8", copy=False).tobytes())}

    def __len__(self) -> int:
        return len(self._edges)

    def samples(self, seed: tuple[int, int], positions: Integers) -> Integers:
        fractions = Permutation(_TICKETS, "draws", *seed)[positions] / _TICKETS
        drawn: Integers = self._edges.searchsorted(fractions * self._edges[-1], "right")
        return drawn


# What an epoch has in place of every sample once. `terms` are what must stay the same for a saved
# count of items to mean anything.
Items: TypeAlias = Draws | Buckets


class WindowedOrder:
    """Maps the positions of the last stage to samples. With no `seed`, nothing is shuffled."""

    def __init__(
        self,
        shard_starts: Integers,
        window: int,
        stages: Sequence[Stage],
        seed: Sequence[int] | None,
    ) -> None:
        starts = np.unique(shard_starts)  # an empty shard takes no place in a window
        shards = np.arange(len(starts) - 1)
        if seed is not None:
            shards = Permutation(len(shards), "shards", *seed)[shards]
        self._length, self._stages, self._seed = int(starts[-1]), stages, seed
        self._first_samples = starts[shards]
        self._shard_edges = _edges(np.diff(starts)[shards])
        self._window_edges = self._cut_windows(window)

    def __getitem__(self, positions: Integers) -> Integers:
        last = self._stages[-1]
        steps, lanes = np.divmod(positions - last.start, last.replicas)
        places = self._lane_edges(last)[lanes] + steps
        for stage, following in reversed(list(pairwise(self._stages))):
            places = self._with_read_places(places, stage, following.start - stage.start)
        if self._seed is not None:
            places = self._shuffle_in_windows(places, self._seed)
        shards = _interval_of(places, self._shard_edges)
        return self._first_samples[shards] + places - self._shard_edges[shards]

    def _lane_edges(self, stage: Stage) -> Integers:
        return _edges(_deal(self._length - stage.start, stage.replicas))

    def _cut_windows(self, window: int) -> Integers:
        edges = [np.array([self._length])]
        for start, stop in pairwise(self._lane_edges(self._stages[0])):
            first, last = self._shard_edges.searchsorted([start, stop - 1], "right")
            edges += [np.array([start]), self._shard_edges[first:last][window - 1 :: window]]
        return np.unique(np.concatenate(edges))

    def _with_read_places(self, places: Integers, stage: Stage, read: int) -> Integers:
        """From places among the samples that `stage` left to places among those it began with."""
        skipped = _edges(_deal(read, stage.replicas))
        lanes = _interval_of(places, self._lane_edges(stage) - skipped)
        return places + skipped[lanes + 1]

    def _shuffle_in_windows(self, places: Integers, seed: Sequence[int]) -> Integers:
        windows = _interval_of(places, self._window_edges)
        shuffled = np.empty_like(places)
        for window in np.unique(windows).tolist():
            start, stop = self._window_edges[window : window + 2].tolist()
            inside = windows == window
            order = Permutation(stop - start, "window", window, *seed)
            shuffled[inside] = start + order[places[inside] - start]
        return shuffled


def _deal(count: int, hands: int) -> Integers:
    """How many each hand gets when `count` are dealt in turn."""
    return (count - np.arange(hands) + hands - 1) // hands


def _edges(sizes: Integers) -> Integers:
    return np.concatenate([[0], sizes.cumsum()])


def _interval_of(values: Integers, edges: Integers) -> Integers:
    return edges.searchsorted(values, "right") - 1

"""An epoch's order in which each rank reads its own shards, a few at a time.

The shuffled shards are laid end to end and cut into one lane for each rank. A lane is cut into
windows of a few shards, and each window is shuffled. When the world size changes, what is left of
the lanes is joined and cut again, so the list of legs is all that an exact resume needs.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from indexer.layout import Integers
from indexer.permutation import Permutation
from tdfs.data.sampling.position import Leg


class WindowedOrder:
    """Maps the positions of the last leg to samples. With no `seed`, nothing is shuffled."""

    def __init__(
        self, shard_starts: Integers, window: int, legs: Sequence[Leg], seed: Sequence[int] | None
    ) -> None:
        starts = np.unique(shard_starts)  # an empty shard takes no place in a window
        shards = np.arange(len(starts) - 1)
        if seed is not None:
            shards = Permutation(len(shards), "shards", *seed)[shards]
        self._length, self._legs, self._seed = int(starts[-1]), legs, seed
        self._first_samples = starts[shards]
        self._shard_edges = _edges(np.diff(starts)[shards])
        self._window_edges = self._cut_windows(window)

    def __getitem__(self, positions: Integers) -> Integers:
        last = self._legs[-1]
        steps, lanes = np.divmod(positions - last.start, last.replicas)
        places = self._lane_edges(last)[lanes] + steps
        for leg, following in reversed(list(pairwise(self._legs))):
            places = self._with_read_places(places, leg, following.start - leg.start)
        if self._seed is not None:
            places = self._shuffle_in_windows(places, self._seed)
        shards = _interval_of(places, self._shard_edges)
        return self._first_samples[shards] + places - self._shard_edges[shards]

    def _lane_edges(self, leg: Leg) -> Integers:
        return _edges(_deal(self._length - leg.start, leg.replicas))

    def _cut_windows(self, window: int) -> Integers:
        edges = [np.array([self._length])]
        for start, stop in pairwise(self._lane_edges(self._legs[0])):
            first, last = self._shard_edges.searchsorted([start, stop - 1], "right")
            edges += [np.array([start]), self._shard_edges[first:last][window - 1 :: window]]
        return np.unique(np.concatenate(edges))

    def _with_read_places(self, places: Integers, leg: Leg, read: int) -> Integers:
        """From places among the samples that `leg` left to places among those it began with."""
        skipped = _edges(_deal(read, leg.replicas))
        lanes = _interval_of(places, self._lane_edges(leg) - skipped)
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

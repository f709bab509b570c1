"""The order of an epoch, and one rank's part of it.

An epoch is one order of all samples, and each rank gets every Nth. After any number of steps the
ranks have together read a prefix of it, so one count says where all of them are. Weighted draws or
whole batches may stand in the place of the samples; an item is any of the three.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import Integers
from tdfs.decoding.seeds import Seeds
from tdfs.loading.buckets import BucketBatch, Buckets
from tdfs.loading.state import Position, Stage
from tdfs.permutation import Permutation
from tdfs.views.table import digest

_CHUNK = 4096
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


@dataclass(frozen=True, kw_only=True, eq=False)
class RankOrder:
    """The sample numbers that one rank reads, from `start` to the end of the epoch."""

    start: Position
    length: int  # the items of all ranks in the whole epoch
    items: Items | None
    replicas: int
    rank: int
    seed: int | None  # None for no shuffle
    drop_last: bool
    pad: bool
    window: int | None
    shard_starts: Integers | None  # given with `window`

    def __len__(self) -> int:
        left = self.length - self.start.delivered
        if self.drop_last:
            return left // self.replicas
        return len(range(0 if self.pad else self.rank, left, self.replicas))

    def __iter__(self) -> Iterator[int]:
        order = self._order()
        for first in range(0, len(self), _CHUNK):
            steps = np.arange(first, min(first + _CHUNK, len(self)))
            positions = self.start.delivered + self.rank + steps * self.replicas
            yield from order(self._padded(positions)).tolist()

    def batches(self) -> Iterator[BucketBatch]:
        """Where the items are batches, the numbers that iteration gives are theirs."""
        assert isinstance(self.items, Buckets)
        return map(partial(self.items.batch, self._epoch_seed), self)

    def seeds(self, seed: int, batch_size: int) -> Iterator[Seeds]:
        """For each batch in turn, and on without end. No seed depends on the number of ranks."""
        series, first = f"{seed}/{self.start.epoch}", self.start.delivered + self.rank
        if isinstance(self.items, Buckets):
            batches = count(first, self.replicas)
            return (Seeds(f"{series}/{batch}", range(batch_size)) for batch in batches)
        own = range(first, first + len(self) * self.replicas, self.replicas)
        return (Seeds(series, own[at : at + batch_size]) for at in count(0, batch_size))

    @property
    def end(self) -> Position:
        return Position(self.start.epoch + 1, follows_end=True)

    def after(self, steps: int, batch_size: int = 1) -> Position:
        """Where the run is when every rank has taken this many batches."""
        per_step = batch_size * self.replicas
        delivered = self.start.delivered + steps * per_step
        if self.length - delivered < (per_step if self.drop_last else 1):
            return self.end
        stages = self.start.stages_on(self.replicas) if self.window and steps else self.start.stages
        return Position(self.start.epoch, delivered, stages, old_samples=self.start.old_samples)

    @property
    def _epoch_seed(self) -> tuple[int, int] | None:
        return None if self.seed is None else (self.seed, self.start.epoch)

    def _order(self) -> Callable[[Integers], Integers]:
        seed = self._epoch_seed
        if self.window and self.shard_starts is not None:
            stages = self.start.stages_on(self.replicas)
            return WindowedOrder(self.shard_starts, self.window, stages, seed).__getitem__
        if seed is None:
            return lambda positions: positions
        if isinstance(self.items, Draws):
            return partial(self.items.samples, seed)
        return Permutation(self.length, "epoch", *seed).__getitem__

    def _padded(self, positions: Integers) -> Integers:
        if not self.window:
            return positions % self.length
        # A rank repeats a sample of its own rather than open another's shard.
        previous = np.maximum(positions - self.replicas, self.start.delivered)
        return np.where(positions < self.length, positions, previous)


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

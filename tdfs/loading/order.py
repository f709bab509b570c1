"""One rank's part of what is left of an epoch.

An epoch is one order of all samples, dealt to the ranks in turn. After any number of steps they
have together read a prefix of it, so one count says where all of them are. A scheme may put
draws or whole batches in the place of the samples; any of them is a turn.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise

import numpy as np

from indexer import Integers, Permutation
from tdfs.data.places import Places
from tdfs.loading.draws import Draws
from tdfs.loading.pools import PooledBatch, Pools
from tdfs.loading.schemes import Scheme
from tdfs.loading.state import Leg, Position

_CHUNK = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Share:
    """The sample numbers that one rank reads, from `start` to the end of the epoch."""

    start: Position
    length: int  # the turns of all ranks in the whole epoch
    scheme: Scheme | None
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

    def batches(self) -> Iterator[PooledBatch]:
        """Where the turns are batches, the numbers that iteration gives are theirs."""
        assert isinstance(self.scheme, Pools)
        return map(partial(self.scheme.batch, self._epoch_seed), self)

    def places(self, seed: int, batch_size: int) -> Iterator[Places]:
        """For each batch in turn, and on without end. No place depends on the number of ranks."""
        series, first = f"{seed}/{self.start.epoch}", self.start.delivered + self.rank
        if isinstance(self.scheme, Pools):
            turns = count(first, self.replicas)
            return (Places(f"{series}/{turn}", range(batch_size)) for turn in turns)
        own = range(first, first + len(self) * self.replicas, self.replicas)
        return (Places(series, own[at : at + batch_size]) for at in count(0, batch_size))

    @property
    def end(self) -> Position:
        return Position(self.start.epoch + 1, follows_end=True)

    def after(self, steps: int, batch_size: int = 1) -> Position:
        """Where the run is when every rank has taken this many batches."""
        per_step = batch_size * self.replicas
        delivered = self.start.delivered + steps * per_step
        if self.length - delivered < (per_step if self.drop_last else 1):
            return self.end
        legs = self.start.legs_on(self.replicas) if self.window and steps else self.start.legs
        return Position(self.start.epoch, delivered, legs, old_samples=self.start.old_samples)

    @property
    def _epoch_seed(self) -> tuple[int, int] | None:
        return None if self.seed is None else (self.seed, self.start.epoch)

    def _order(self) -> Callable[[Integers], Integers]:
        seed = self._epoch_seed
        if self.window and self.shard_starts is not None:
            legs = self.start.legs_on(self.replicas)
            return WindowedOrder(self.shard_starts, self.window, legs, seed).__getitem__
        if seed is None:
            return lambda positions: positions
        if isinstance(self.scheme, Draws):
            return partial(self.scheme.samples, seed)
        return Permutation(self.length, "epoch", *seed).__getitem__

    def _padded(self, positions: Integers) -> Integers:
        if not self.window:
            return positions % self.length
        # A rank repeats a sample of its own rather than open another's shard.
        previous = np.maximum(positions - self.replicas, self.start.delivered)
        return np.where(positions < self.length, positions, previous)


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

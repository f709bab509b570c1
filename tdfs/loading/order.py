"""The order of an epoch's samples: one shuffle, or what `weights=` and `window=` make of it.

Picture an epoch as a line of places, with a sample at each. Under a window, places that are near
each other have samples of the same few shards, and each rank reads a lane of the line. The line of
a mix is the lines of its sources, woven together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers
from tdfs.loading.state import Stage
from tdfs.permutation import Permutation
from tdfs.views.base import View
from tdfs.views.mix import Mix

Order: TypeAlias = Callable[[Integers], Integers]
Seed: TypeAlias = tuple[int | str, ...] | None  # with None, nothing is shuffled

_TICKETS = 1 << 53  # a float64 holds each of them exactly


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


class Line(NamedTuple):
    """For some places: their samples, and numbers that rise wherever a window begins."""

    samples: Order
    windows: Order


@dataclass(eq=False)
class Source:
    """A dataset as a loader reads it: a mix of other sources, or samples of its own."""

    view: View
    mix: Mix | None = None
    parts: list["Source"] = field(default_factory=list)
    shard_starts: Integers | None = None  # under a window
    draws: Draws | None = None  # under weights

    @classmethod
    def of(cls, view: View) -> "Source":
        below = view
        while below.is_endless and not isinstance(below, Mix) and below.parents:
            below = below.parent
        if not isinstance(below, Mix):
            return cls(view)
        return cls(view, below, list(map(cls.of, below.sources)))

    def leaves(self) -> Iterator["Source"]:
        yield from (leaf for part in self.parts for leaf in part.leaves()) if self.mix else [self]

    def among_leaves(self, numbers: Integers) -> Integers:
        """The places of its samples among those of all its leaves, end to end."""
        if not self.mix:
            return numbers
        firsts = _edges(np.array([sum(len(s.view) for s in p.leaves()) for p in self.parts]))
        places = np.empty_like(numbers)
        for at, positions, counts in self.mix.turns(numbers):
            own = self.mix.samples_at(at, counts)
            places[positions] = firsts[at] + self.parts[at].among_leaves(own)
        return places

    def line(self, cuts: Integers, window: int | None, seed: Seed, run: Seed) -> Line:
        """From the first of `cuts` to the last, and no window crosses any.

        The shards are shuffled by `run`, which is the same in all the epochs of a mix, so that each
        goes on from where the last one stopped.
        """
        if self.mix:
            return self._woven(self.mix, cuts, window, seed, run)
        if not window or self.shard_starts is None:
            return Line(partial(self.draws.samples, seed) if self.draws else np.asarray, np.asarray)
        if not self.draws:
            return windowed(self.shard_starts, cuts, window, seed, run)
        drawn = np.sort(self.draws.samples(seed, np.arange(cuts[0], cuts[-1])))
        own = windowed(drawn.searchsorted(self.shard_starts), cuts - cuts[0], window, seed, seed)
        return Line(lambda p: drawn[own.samples(p - cuts[0])], lambda p: own.windows(p - cuts[0]))

    def _woven(self, mix: Mix, cuts: Integers, window: int | None, seed: Seed, run: Seed) -> Line:
        lines = [
            part.line(own, window, seed and (*seed, at), run and (*run, "source", at))
            for at, (part, own) in enumerate(zip(self.parts, mix.counts(cuts), strict=True))
        ]

        def samples(places: Integers) -> Integers:
            numbers = np.empty_like(places)
            for at, positions, counts in mix.turns(places):
                numbers[positions] = mix.numbers_of(at, lines[at].samples(counts))
            return numbers

        def windows(places: Integers) -> Integers:
            pairs = zip(lines, mix.counts(places), strict=True)
            return sum((line.windows(counts) for line, counts in pairs), np.zeros_like(places))

        return Line(samples, windows)


def windowed(shard_starts: Integers, cuts: Integers, window: int, seed: Seed, run: Seed) -> Line:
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

    return Line(samples, partial(_interval_of, edges=edges))


class Lanes(NamedTuple):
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
            skipped = _edges(_deal(following.start - stage.start, stage.replicas))
            places = places + skipped[_interval_of(places, self._edges(stage) - skipped) + 1]
        return places

    def _edges(self, stage: Stage) -> Integers:
        return _edges(_deal(self.length - stage.start, stage.replicas))


def _deal(count: int, hands: int) -> Integers:
    """How many each hand gets when `count` are dealt in turn."""
    return (count - np.arange(hands) + hands - 1) // hands


def _edges(sizes: Integers) -> Integers:
    return np.concatenate([[0], sizes.cumsum()])


def _interval_of(values: Integers, edges: Integers) -> Integers:
    return edges.searchsorted(values, "right") - 1

"""Batches of like samples, for `bucket_by` and `batch_limit`.

The samples are sorted once, by bucket and then from the largest down, and cut into pools. A pool is
a run of samples so alike that any `capacity` of them make a good batch. Each epoch shuffles every
pool and slices it, so the batches change while their number stays the same.

A sample's room is how many of its size the limits allow in one batch, as a fraction.
Checkpoints depend on all of this: like a shuffle, the cut never changes once released.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers
from tdfs.permutation import Permutation
from tdfs.views.table import digest

_LIKENESS = 0.9  # a pool's smallest sample beside its largest, so under a tenth is padding
_REPLACEMENTS = 4
_MOST_ROOM = 1e30  # that of an empty sample

# Two 32-bit halves in one integer sort by the upper half, and then by the lower.
_HALF = np.uint64(32)
_LOWER = np.uint64((1 << 32) - 1)

Pairs = NDArray[np.uint64]
Floats = NDArray[np.float64]


class BucketBatch(list[int]):
    """The numbers of a batch's samples.

    `replacements[i]` are others that may take the place of sample i, or -1. They are from its
    bucket, keep the batch within its limits, and are the same in every epoch.
    """

    replacements: Integers


class BucketValues(NamedTuple):
    """Each sample's bucket and sizes. `whole_only` leaves out each bucket's short batch."""

    buckets: NDArray[np.uint32]
    limits: Sequence[tuple[Floats, float]]
    batch_size: int
    whole_only: bool

    def at(self, chosen: Integers | slice) -> "BucketValues":
        limits = [(sizes[chosen], limit) for sizes, limit in self.limits]
        return self._replace(buckets=self.buckets[chosen], limits=limits)


class Buckets:
    """An epoch of numbered batches.

    `samples` are the numbers that the values are for, if not their places. No batch mixes `groups`,
    which ascend, and `group_starts` has the first batch of each and then the length.
    """

    def __init__(
        self, values: BucketValues, samples: Integers | None = None, groups: Integers | None = None
    ) -> None:
        buckets, limits, batch_size, whole_only = values
        if groups is not None:
            pairs = groups.astype(np.uint64) << _HALF | buckets
            buckets = np.unique(pairs, return_inverse=True)[1].astype(np.uint32)
        self._order: NDArray[Any]
        self._order, keys = _sort(buckets, _rooms(limits, len(buckets)))
        self._starts, self._capacities = _cut(keys, batch_size)
        self._sizes = np.diff(self._starts, append=len(keys))
        counts = self._sizes // self._capacities
        self.bucket_count = len(_bucket_starts(keys))
        self.never_batched = int(self._sizes[counts == 0].sum()) if whole_only else 0
        if not whole_only:
            counts += self._sizes % self._capacities > 0
        self._first_batches = np.concatenate([[0], counts.cumsum()])
        own = (
            np.zeros(len(counts), np.int64) if groups is None else groups[self._order[self._starts]]
        )
        self.group_starts = self._first_batches[np.diff(own, prepend=-1, append=-1).nonzero()]
        if samples is not None:
            self._order = samples[self._order]
        self._first_replacements, self._bucket_ends = self._replacement_ranges(keys)
        cut = np.stack([self._starts, self._capacities]).astype("<i8")
        self.terms: dict[str, Any] = {
            "batch_size": batch_size,
            "batch_limit": sorted(limit for _, limit in limits),
            "drop_last": whole_only,
            "buckets or sizes": digest(self._order.tobytes(), cut.tobytes()),
        }

    def __len__(self) -> int:
        return int(self._first_batches[-1])

    def batch(self, seed: tuple[int, int] | None, number: int) -> BucketBatch:
        """With no `seed`, nothing is shuffled."""
        pool = int(self._first_batches.searchsorted(number, "right")) - 1
        size, capacity = int(self._sizes[pool]), self._capacities[pool]
        first = (number - self._first_batches[pool]) * capacity
        places = np.arange(first, min(first + capacity, size))
        if seed is not None:
            places = Permutation(size, "pool", pool, *seed)[places]
        places += self._starts[pool]
        batch = BucketBatch(self._order[places].tolist())
        batch.replacements = self._replacements(pool, places)
        return batch

    def _replacement_ranges(self, keys: Pairs) -> tuple[Integers, Integers]:
        """A pool and the rest of its bucket; if those are few, also larger samples that fit."""
        leaders = keys[self._starts]
        ends = keys.searchsorted(leaders | _LOWER, "right")
        longest_batch = np.minimum(self._capacities, self._sizes).astype(np.float64)
        fitting = keys.searchsorted(_with_room(leaders, longest_batch))
        return np.minimum(self._starts, np.maximum(fitting, ends - _REPLACEMENTS - 1)), ends

    def _replacements(self, pool: int, places: Integers) -> Integers:
        first = self._first_replacements[pool]
        span = self._bucket_ends[pool] - first
        # They are spread over the pool, because bad samples tend to lie together.
        steps = np.arange(1, _REPLACEMENTS + 1) * max(1, self._sizes[pool] // (_REPLACEMENTS + 1))
        others = self._order[first + (places[:, None] - first + steps) % span]
        return np.where(steps < span, others.astype(np.int64), -1)


def _rooms(limits: Iterable[tuple[Floats, float]], length: int) -> Floats:
    least = np.full(length, _MOST_ROOM)
    for sizes, limit in limits:
        with np.errstate(divide="ignore", over="ignore"):
            rooms = np.minimum(limit / np.abs(sizes), _MOST_ROOM)  # abs, for -0.0
        rounded_up = np.floor(rooms) * sizes > limit
        rooms[rounded_up] = np.nextafter(rooms[rounded_up], 0)
        np.minimum(least, rooms, out=least)
    return least


def _sort(buckets: NDArray[np.uint32], rooms: Floats) -> tuple[NDArray[np.uint32], Pairs]:
    """The samples by bucket, room and number, and for each a key of its bucket and room.

    Sorting pairs of a value and its place, twice, is many times faster than a stable `argsort`.
    """
    levels = _level(rooms).astype(np.uint32)
    order = _stable_order(levels)
    order = order[_stable_order(buckets[order])]
    return order, buckets[order].astype(np.uint64) << _HALF | levels[order]


def _stable_order(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    pairs = values.astype(np.uint64) << _HALF
    pairs |= np.arange(len(values), dtype=np.uint32)
    pairs.sort()
    return pairs.astype("<u4")


def _cut(keys: Pairs, batch_size: int) -> tuple[Integers, Integers]:
    """Where each pool starts, and its capacity. Each round cuts one pool from every bucket."""
    starts = _bucket_starts(keys)
    ends = np.append(starts, len(keys))[1:]
    is_start = np.zeros(len(keys), bool)
    while len(starts):
        is_start[starts] = True
        leaders = keys[starts]
        capacities = _capacity(leaders, batch_size)
        # Samples that would fill a clearly longer batch are left to the next pool.
        longer = np.floor(capacities / _LIKENESS) + 1
        too_roomy = np.where(longer <= batch_size, longer, np.inf)
        too_roomy = np.minimum(too_roomy, _room(leaders) / _LIKENESS)
        alike = keys.searchsorted(_with_room(leaders, too_roomy)) - starts
        whole_batches = np.maximum(alike // capacities, 1) * capacities
        stops = starts + np.where(starts + alike == ends, alike, whole_batches)
        starts, ends = stops[stops < ends], ends[stops < ends]
    starts = np.flatnonzero(is_start)
    return starts, _capacity(keys[starts], batch_size)


def _bucket_starts(keys: Pairs) -> Integers:
    is_start = np.ones(len(keys), bool)
    is_start[1:] = keys[1:] ^ keys[:-1] > _LOWER
    return np.flatnonzero(is_start)


def _capacity(keys: Pairs, batch_size: int) -> Integers:
    return _room(keys).clip(1, batch_size).astype(np.int64)


def _level(rooms: Floats) -> Pairs:
    """The upper half of a float64 sorts as the float does, and only ever rounds it down."""
    return rooms.view(np.uint64) >> _HALF


def _room(keys: Pairs) -> Floats:
    return (keys << _HALF).view(np.float64)


def _with_room(keys: Pairs, rooms: Floats) -> Pairs:
    return keys & ~_LOWER | _level(rooms)

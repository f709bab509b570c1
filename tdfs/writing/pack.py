"""Copying a source's samples into new shards."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from indexer import Integers, Permutation
from tdfs.writing.series import ShardSeries
from tdfs.writing.sources import LooseFiles, ShardSource
from tdfs.writing.target import ClashError, RefusedSampleError, Sample

_SAMPLES_PER_STEP = 1024


def pack(
    source: LooseFiles | ShardSource,
    series: ShardSeries,
    *,
    seed: int | None,
    progress: Callable[[int, int], None],
    together: Iterable[Any] | None = None,
) -> None:
    """`together` has a value for each sample, and no run of equal ones is parted."""
    total, number = len(source), 0

    def samples_from(first: int) -> Iterator[Sample]:
        nonlocal number
        for start in range(first, total, _SAMPLES_PER_STEP):
            progress(start, total)
            positions = np.arange(start, min(start + _SAMPLES_PER_STEP, total))
            for sample in source.read(positions if order is None else order[positions]):
                number = sample.number
                yield sample

    try:
        order: Runs | Permutation | None
        if together is None:
            order = None if seed is None else Permutation(total, "pack", seed)
            for sample in samples_from(0):
                _add(series, sample)
        else:
            order = Runs(together, seed)
            _add_runs(series, order, samples_from)
        series.finish()
    except BaseException as error:
        series.abandon()
        # A refusal from the source names its sample already.
        if isinstance(error, RefusedSampleError) and error.key is None and error.shard is None:
            raise source.blame(number, error) from None
        raise


class Runs:
    """Where each run of equal values starts in the source, and where in the output."""

    def __init__(self, values: Iterable[Any], seed: int | None) -> None:
        """A sample with no value, or with NaN, is a run by itself."""
        starts, previous, total = array("q"), None, 0
        for total, value in enumerate(values, 1):
            if value is None or value != previous:
                starts.append(total - 1)
            previous = value
        order = np.arange(len(starts))
        if seed is not None:
            order = Permutation(len(starts), "pack", seed)[order]
        self._starts = np.array(starts)[order]
        self.bounds = np.concatenate([[0], np.diff(starts, append=total)[order].cumsum()])

    def __getitem__(self, positions: Integers) -> Integers:
        """From places in the output to places in the source."""
        runs = self.bounds.searchsorted(positions, "right") - 1
        places: Integers = self._starts[runs] + positions - self.bounds[runs]
        return places


def _add_runs(
    series: ShardSeries, runs: Runs, samples_from: Callable[[int], Iterator[Sample]]
) -> None:
    """A run that overflows a shard is read again for the next, so that none is held in memory."""
    samples = samples_from(0)
    for start, stop in pairwise(map(int, runs.bounds)):
        while not series.add_together(islice(samples, stop - start), stop - start):
            samples = samples_from(start)


def _add(series: ShardSeries, sample: Sample) -> None:
    try:
        series.add(sample)
    except ClashError:
        if not series.pattern.is_numbered:
            raise
        series.warn_of_clash()
        series.end_shard()
        series.add(sample)

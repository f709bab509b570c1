"""Copying a source's samples into new shards."""

import os
from collections.abc import Callable

import numpy as np

from indexer.permutation import Permutation
from indexer.reading.shards import OpenShards
from tdfs.writing.errors import ClashError, RefusedSampleError
from tdfs.writing.pattern import Pattern
from tdfs.writing.series import ShardSeries
from tdfs.writing.sources import SampleSource
from tdfs.writing.values import Sample

_SAMPLES_PER_STEP = 1024


def pack(
    source: SampleSource,
    series: ShardSeries,
    *,
    seed: int | None,
    progress: Callable[[int, int], None],
) -> None:
    total = len(source)
    order = None if seed is None else Permutation(total, "pack", seed)
    try:
        for start in range(0, total, _SAMPLES_PER_STEP):
            progress(start, total)
            positions = np.arange(start, min(start + _SAMPLES_PER_STEP, total))
            for sample in source.read(positions if order is None else order[positions]):
                try:
                    _add(series, sample)
                except RefusedSampleError as error:
                    raise RefusedSampleError(f"{source.describe(sample.number)}: {error}") from None
        series.finish()
    except BaseException:
        series.abandon()
        raise


def shard_in_the_way(shards: OpenShards, pattern: Pattern) -> str | None:
    """A shard of the source that has one of the pattern's names, by whatever path."""
    taken = set(map(os.path.realpath, pattern.existing()))
    locations = map(shards.location, shards.catalog.shards() if taken else ())
    return next((path for path in locations if os.path.realpath(path) in taken), None)


def _add(series: ShardSeries, sample: Sample) -> None:
    try:
        series.add(sample)
    except ClashError:
        if not series.pattern.is_numbered:
            raise
        series.settings.warn(
            "some shards end early, since the next sample could not be told from an earlier one "
            "by its key, or had another number of batch dimensions"
        )
        series.end_shard()
        series.add(sample)

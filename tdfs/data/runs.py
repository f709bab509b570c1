"""Decoding a batch a few megabytes at a time, for a function that takes its samples one by one.

A batch of photos that the function makes small is then never in memory at full size. Decoding
each on its own would do that too, but is a twentieth slower.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from indexer.reading.fetch import Fetched
from tdfs.data.samples import LazyBatch

_RUN_BYTES = 4 << 20  # as stored


def decoded_in_runs(batch: Fetched, decode: Callable[[Fetched], LazyBatch]) -> LazyBatch:
    runs = batch.sizes().cumsum() // _RUN_BYTES
    cuts = (np.flatnonzero(np.diff(runs)) + 1).tolist()
    return _Runs(batch, [0, *cuts, len(runs)], decode)


class _Runs:
    """Each sample is to be taken once, in order; any other is decoded again."""

    def __init__(
        self, batch: Fetched, edges: list[int], decode: Callable[[Fetched], LazyBatch]
    ) -> None:
        self._batch, self._edges, self._decode = batch, edges, decode
        self._ready: dict[int, Any] = {}

    def __len__(self) -> int:
        return self._edges[-1]

    def sample(self, position: int) -> Any:
        if position not in self._ready:
            stop = self._edges[bisect_right(self._edges, position)]
            run = self._decode(self._batch.part(position, stop))
            self._ready = {position + at: run.sample(at) for at in range(len(run))}
        return self._ready.pop(position)

    def collated(self) -> Any:
        return self._decode(self._batch).collated()

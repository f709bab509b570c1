"""The fields that are evenly spaced in their shards, and so have no records."""

from collections.abc import Callable

import numpy as np

from indexer.layout import Integers


class Grids:
    """The starts, strides and sizes of the shards that use one layout, loaded as they are read."""

    def __init__(self, shards: Integers, width: int, load: Callable[[int], Integers]) -> None:
        self._shards, self._load = shards, load
        self._table = np.zeros((3, len(shards), width), np.int64)
        self._missing = set(shards.tolist())

    def spans(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """Offsets and sizes, with a row for each sample."""
        for shard in self._missing.intersection(shards.tolist()) if self._missing else ():
            self._table[:, self._shards.searchsorted(shard)] = self._load(shard)
            self._missing.discard(shard)
        starts, strides, sizes = self._table.take(self._shards.searchsorted(shards), axis=1)
        return starts + strides * rows[:, None], sizes

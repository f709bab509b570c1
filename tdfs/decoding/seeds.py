"""The seeds of random crops, which follow from where a sample stands in its epoch.

Views hand seeds to each other in their `Request`. Other people's code cannot: a DataLoader, a
`Subset` or a subclass's `__getitem__` passes only numbers, and a function that calls an
`ImageDecoder` passes only bytes. For as long as such code runs, the seeds are kept in a
context variable, where the next dataset or decoder that it calls finds them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from indexer.cached import cached_property
from indexer.schema import Integers


@dataclass(slots=True)
class Seeds:
    """One for each of some samples, handed out in the order in which those are read.

    Attributes:
        series: The loader's seed, the epoch and whatever else the samples share.
        places: What tells each sample from all others of the series.
        taken: How many have been handed out. Those past the last, as when a function crops an
            image itself, are new ones.
    """

    series: "str | _DrawnSeries"
    places: Sequence[object]
    taken: int = 0

    @classmethod
    def drawn(cls, count: int) -> "Seeds":
        """From torch's generator, which is left alone unless a crop is made."""
        return cls(_DrawnSeries(), range(count))

    def take(self, count: int) -> "Seeds":
        """Those of the next samples."""
        self.taken += count
        return self.last(count)

    def last(self, count: int) -> "Seeds":
        """Those of the samples that have just been read."""
        start = max(0, self.taken - count)
        if start + count <= len(self.places):
            return Seeds(self.series, self.places[start : start + count])
        return self.only(range(start, start + count))

    def only(self, rows: Iterable[int]) -> "Seeds":
        return Seeds(self.series, list(map(self._place, rows)))

    def repeated(self, counts: Integers | int) -> "Seeds":
        """For the steps of each sample, which so share its crop."""
        places: Any = np.fromiter(self.places, object, len(self.places)).repeat(counts)
        return Seeds(self.series, places)

    def _place(self, row: int) -> object:
        lap, at = divmod(row, len(self.places))
        return (self.places[at], lap) if lap else self.places[at]


class _DrawnSeries:
    def __str__(self) -> str:
        return self._number

    @cached_property
    def _number(self) -> str:
        return str(int(torch.randint(1 << 62, (), device="cpu")))


CURRENT_SEEDS: ContextVar[Seeds | None] = ContextVar("seeds", default=None)


@contextmanager
def using_seeds(seeds: Seeds | None) -> Iterator[None]:
    token = CURRENT_SEEDS.set(seeds)
    try:
        yield
    finally:
        CURRENT_SEEDS.reset(token)


def next_seeds(seeds: Seeds | None, count: int) -> list[str]:
    """As decoders take them. Outside tdfs's loader they come from torch's generator."""
    if seeds is None:
        return list(map(str, torch.randint(1 << 62, (count,), device="cpu").tolist()))
    return [f"{seeds.series}/{place}" for place in seeds.take(count).places]

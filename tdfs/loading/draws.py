"""Drawing samples by weight, with replacement."""

import numpy as np
from numpy.typing import NDArray

from indexer import Integers, Permutation
from tdfs.data.scope import digest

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

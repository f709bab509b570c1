"""One rank's part of what is left of an epoch.

An epoch is one order of all samples, dealt to the ranks in turn. After any number of steps they
have together read a prefix of it, so one count says where all of them are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from indexer.layout import Integers
from indexer.permutation import Permutation
from tdfs.data.sampling.position import Position
from tdfs.data.sampling.windows import WindowedOrder

_CHUNK = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Share:
    start: Position
    length: int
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
        return Position(self.start.epoch, delivered, legs)

    def _order(self) -> Callable[[Integers], Integers]:
        seed = None if self.seed is None else (self.seed, self.start.epoch)
        if self.window and self.shard_starts is not None:
            legs = self.start.legs_on(self.replicas)
            return WindowedOrder(self.shard_starts, self.window, legs, seed).__getitem__
        if seed is None:
            return lambda positions: positions
        return Permutation(self.length, "epoch", *seed).__getitem__

    def _padded(self, positions: Integers) -> Integers:
        if not self.window:
            return positions % self.length
        # A rank repeats a sample of its own rather than open another's shard.
        previous = np.maximum(positions - self.replicas, self.start.delivered)
        return np.where(positions < self.length, positions, previous)

"""`ShardSampler`: a DistributedSampler whose order is computed, not stored.

An epoch is one order of all samples, and each rank gets every Nth. After any number of steps the
ranks have together read a prefix of it, so one count says where all of them are. Weighted draws or
whole batches may stand in the place of the samples; an item is any of the three.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from indexer.cached import cached_property
from indexer.errors import CheckpointError, QueryError
from indexer.schema import Integers
from tdfs.arguments import integer, positive
from tdfs.dataset.adapters import view_of
from tdfs.dataset.dataset_view import EpochIndex
from tdfs.decoding.seeds import Seeds
from tdfs.loading.buckets import BucketBatch
from tdfs.loading.epochs import Epochs, SourceTree
from tdfs.loading.options import LoaderOptions
from tdfs.loading.state import (
    Position,
    Run,
    check_growth,
    check_same_dataset,
    check_same_order,
    from_state,
    to_state,
)

_CHUNK = 4096
_SAMPLER_OPTIONS = ("num_replicas", "rank", "shuffle", "seed", "drop_last", "pad", "window")
_PREPARED = (
    "this loader is read through accelerator.prepare, which keeps a position of its own. Leave the "
    "loader out of prepare, or use only the prepared one and resume it with skip_first_batches"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class RankOrder:
    """The sample numbers that one rank reads, from `start` to the end of the epoch."""

    start: Position
    length: int  # the items of all ranks in the whole epoch
    epochs: Epochs
    samples: int  # of the dataset
    replicas: int
    rank: int
    seed: int | None  # None for no shuffle
    drop_last: bool
    pad: bool
    window: int | None

    def __len__(self) -> int:
        left = self.length - self.start.delivered
        if self.drop_last:
            return left // self.replicas
        return len(range(0 if self.pad else self.rank, left, self.replicas))

    def __iter__(self) -> Iterator[int]:
        """Of samples, or of batches."""
        order = self.epochs.order(self.seed, self.start.epoch, self.start.stages_on(self.replicas))
        for first in range(0, len(self), _CHUNK):
            steps = np.arange(first, min(first + _CHUNK, len(self)))
            positions = self.start.delivered + self.rank + steps * self.replicas
            yield from order(self._padded(positions)).tolist()

    def indices(self, numbers: Iterable[int]) -> Iterator[int]:
        """As the dataset takes them."""
        if not self.epochs.is_endless:
            return iter(numbers)
        return map(EpochIndex.of, numbers, repeat(self.samples))

    def batches(self) -> Iterator[BucketBatch]:
        buckets = self.epochs.buckets(self.seed, self.start.epoch)
        assert buckets is not None
        for number in self:
            batch = buckets.batch(
                None if self.seed is None else (self.seed, self.start.epoch), number
            )
            batch[:] = self.indices(batch.copy())
            yield batch

    def seeds(self, seed: int, batch_size: int) -> Iterator[Seeds]:
        """For each batch in turn, and on without end. No seed depends on the number of ranks."""
        series, first = f"{seed}/{self.start.epoch}", self.start.delivered + self.rank
        if self.epochs.are_batches:
            batches = count(first, self.replicas)
            return (Seeds(f"{series}/{batch}", range(batch_size)) for batch in batches)
        own = range(first, first + len(self) * self.replicas, self.replicas)
        return (Seeds(series, own[at : at + batch_size]) for at in count(0, batch_size))

    @property
    def end(self) -> Position:
        return Position(self.start.epoch + 1, follows_end=True)

    def after(self, steps: int, batch_size: int = 1) -> Position:
        """Where the run is when every rank has taken this many batches."""
        per_step = batch_size * self.replicas
        delivered = self.start.delivered + steps * per_step
        if self.length - delivered < (per_step if self.drop_last else 1):
            return self.end
        stages = self.start.stages_on(self.replicas) if self.window and steps else self.start.stages
        return Position(self.start.epoch, delivered, stages, old_samples=self.start.old_samples)

    def _padded(self, positions: Integers) -> Integers:
        if not self.window:
            return positions % self.length
        # A rank repeats a sample of its own rather than open another's shard.
        previous = np.maximum(positions - self.replicas, self.start.delivered)
        return np.where(positions < self.length, positions, previous)


# Lightning splits the data again unless the sampler is an instance of DistributedSampler.
class ShardSampler(DistributedSampler[int]):
    """One rank's part of each epoch, in constant memory.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks. By default that of the process group, or 1 without one.
        rank: This process's rank. By default that in the process group, or 0 without one.
        shuffle: Give each seed and epoch an order of its own.
        seed: Must be the same on all ranks.
        drop_last: Make the ranks' counts equal by dropping samples.
        pad: Make them equal by repeating samples. False gives each sample exactly once.
        window: Keep each rank to its own shards, and shuffle within this many at a time.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        window: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"a {type(dataset).__name__} has no length, so it cannot be sampled")
        self.dataset: Any = dataset
        self.shuffle, self.seed = bool(shuffle), integer("seed", seed)
        self.drop_last, self.pad = drop_last, pad
        self.window = None if window is None else positive("window", window)
        self._epochs = {len(dataset): self._make_epochs()}  # by how many samples they have
        self._replicas = None if num_replicas is None else positive("num_replicas", num_replicas)
        self._rank = None if rank is None else integer("rank", rank)
        self._start = Position()  # of the next iteration
        self._named: int | None = None  # the epoch that `set_epoch` was last given
        if num_replicas is not None and rank is not None:
            self._order(Position())  # a rank out of range is an error now

    # These are looked up at each use, because Lightning forms its group after loaders are made.

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._replicas or (dist.get_world_size() if _has_group() else 1)

    @property
    def rank(self) -> int:  # type: ignore[override]
        if self._rank is not None:
            return self._rank
        if not _has_group() and self.num_replicas > 1:
            raise ValueError("with num_replicas= and no process group, rank= is needed too")
        return dist.get_rank() if self.num_replicas > 1 else 0

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        is_even = self.pad or self.drop_last
        return len(self) * self.num_replicas if is_even else self._length_of(self.epoch)

    @property
    def epoch(self) -> int:
        return self._start.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives."""
        self._named = integer("epoch", epoch)
        self._start = Position(self._named)
        _prepared_epoch(self)  # a stateful loader has begun to read before Accelerate shows it

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return len(self._order(Position(self.epoch)))

    def __iter__(self) -> Iterator[int]:
        self._follow_accelerate()
        return _Indices(self)

    def _on_read(self) -> None:
        """An epoch that has been read from no longer overrules a state that is loaded."""
        self._named = None

    def _follow_accelerate(self) -> None:
        """Its own call of `set_epoch` does not get through `skip_first_batches`."""
        if (epoch := _prepared_epoch(self)) is not None:
            self.set_epoch(epoch)

    def _order(self, start: Position) -> RankOrder:
        replicas, rank = self.num_replicas, self.rank
        if not 0 <= rank < replicas:
            raise ValueError(f"rank must be from 0 to {replicas - 1}, not {rank}")
        epochs = self._epochs_at(start)
        return RankOrder(
            start=start,
            length=epochs.length(self._order_seed, start.epoch),
            epochs=epochs,
            samples=len(self.dataset),
            replicas=replicas,
            rank=rank,
            seed=self._order_seed,
            drop_last=self.drop_last,
            pad=self.pad,
            window=self.window,
        )

    @property
    def _order_seed(self) -> int | None:
        return self.seed if self.shuffle else None

    def _length_of(self, epoch: int) -> int:
        """The items of all ranks in a whole epoch."""
        return self._epochs_at(Position(epoch)).length(self._order_seed, epoch)

    def _make_epochs(self, first: int | None = None) -> Epochs:
        return Epochs(SourceTree.of(view_of(self.dataset)), first or len(self.dataset), self.window)

    def _epochs_at(self, position: Position) -> Epochs:
        """An epoch that began before the dataset grew ends with the items that it began with."""
        if (samples := position.old_samples or len(self.dataset)) not in self._epochs:
            self._epochs[samples] = self._make_epochs(position.old_samples)
        return self._epochs[samples]

    @cached_property
    def _identity(self) -> str:
        return view_of(self.dataset).identity()

    def _run_at(self, position: Position) -> Run:
        terms = self._epochs_at(position).terms(self._order_seed, position.epoch)
        return Run(self._identity, len(self.dataset), self.seed, self.shuffle, self.window, terms)

    def _save(self, position: Position) -> dict[str, Any]:
        return to_state(self._run_at(position), position)

    def _restore(self, state: Mapping[str, Any], *, allow_growth: bool = False) -> Position:
        saved, position = from_state(state)
        if not allow_growth:
            check_same_dataset(saved, self._run_at(Position()))
        elif (saved.dataset, saved.samples) != (self._identity, len(self.dataset)):
            check_growth(saved, view_of(self.dataset))
            if position.delivered and saved.samples < len(self.dataset):
                position = position._replace(old_samples=position.old_samples or saved.samples)
        if position.delivered:
            seed = saved.seed if self.shuffle else None
            terms = self._epochs_at(position).terms(seed, position.epoch)
            check_same_order(
                saved, saved._replace(shuffle=self.shuffle, window=self.window, terms=terms)
            )
        self.seed = saved.seed
        return position


class LoaderSampler(ShardSampler):
    """A loader's sampler. It has the options and the position, so that Lightning's copies do too.

    A sampler runs ahead by what workers prefetch, so the loader tells it what was delivered.

    Attributes:
        attempts: How many iterations have begun where the next one will.
        is_restored: The next one begins where a saved state says.
    """

    def __init__(self, dataset: Sized, options: LoaderOptions) -> None:
        self.options = options
        super().__init__(dataset, **{name: getattr(options, name) for name in _SAMPLER_OPTIONS})
        self._move(Position())

    def set_epoch(self, epoch: int) -> None:
        """Naming the current one keeps the position."""
        epoch, start = integer("epoch", epoch), self._start
        before = start.epoch - start.follows_end if self._named is None else self._named
        is_prepared = _prepared_epoch(self) is not None
        if is_prepared and self.is_restored:
            raise CheckpointError(_PREPARED)
        if self.is_restored and epoch == before:
            # The script enters the epoch that it saved in, where it may have cycled this loader.
            if start.follows_end and epoch < start.epoch:
                self._start = Position(start.epoch - 1, self._length_of(start.epoch - 1))
        elif epoch != start.epoch or start.delivered:
            self._move(Position(epoch))
        self._named, self._is_prepared = epoch, is_prepared

    def _make_epochs(self, first: int | None = None) -> Epochs:
        return self.options.epochs(self.dataset, first=first)

    def _on_read(self) -> None:
        """A loader that is cycled reads several epochs under one name."""

    def keep_epoch(self) -> None:
        """Takes the current epoch for the script's, however often it has cycled the loader."""
        self._named = self.epoch

    def begin(self) -> None:
        """Notes that the loader itself starts an iteration."""
        if _prepared_epoch(self) is not None:
            raise CheckpointError(_PREPARED)
        self._is_prepared = False
        self.attempts += 1

    def order(self) -> RankOrder:
        """What an iteration that starts now will read."""
        return self._order(self._start)

    def advance(self, order: RankOrder, reached: Position) -> None:
        """Notes how far an iteration has come, unless the position was set since it began."""
        if order.start is not self._start:
            return
        if reached.epoch == order.start.epoch:
            self._reached = reached
        else:
            self._move(reached)

    def save(self) -> dict[str, Any]:
        if self._is_prepared:
            raise CheckpointError(_PREPARED)
        at = self._reached
        is_cycled = self._named not in (None, at.epoch, at.epoch - at.follows_end)
        return self._save(at) | ({"set_epoch": self._named} if is_cycled else {})

    def restore(self, state: Mapping[str, Any], *, allow_growth: bool) -> None:
        self._move(self._restore(state, allow_growth=allow_growth), is_restored=True)
        self._named = state.get("set_epoch")

    def _move(self, position: Position, *, is_restored: bool = False) -> None:
        self._start = self._reached = position
        self.is_restored, self._is_prepared, self.attempts = is_restored, False, 0


class BucketBatchSampler:
    """The batch sampler over a sampler whose items are batches.

    Its arguments are those of torch's BatchSampler, because Lightning makes copies with them.
    """

    def __init__(self, sampler: LoaderSampler, batch_size: int, drop_last: bool) -> None:
        if not isinstance(sampler, LoaderSampler):
            raise ValueError(
                "a loader with bucket_by= or batch_limit= cannot take another sampler. In place of "
                "Lightning's overfit_batches, use shuffle=False and limit_train_batches"
            )
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[BucketBatch]:
        self.sampler._follow_accelerate()
        return self.sampler.order().batches()


class _Indices(Iterator[int]):
    """One iteration. torchdata's StatefulDataLoader saves and restores it."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler = sampler
        self._begin(sampler._start)

    def __next__(self) -> int:
        if not self._taken:
            self._sampler._on_read()
        self._taken += 1  # also at the end, which a rank with one sample fewer meets early
        return next(self._indices)

    def state_dict(self) -> dict[str, Any]:
        return self._sampler._save(self._order.after(self._taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """torchdata calls this only as it starts to iterate, and so after any `set_epoch`."""
        sampler = self._sampler
        position, named = sampler._restore(state), sampler._named
        if named is None:
            sampler._start = Position(position.epoch)
        elif named > position.epoch - position.follows_end:
            position = Position(named)
        if position.follows_end:  # this iteration is over, and the next is the new epoch
            position = Position(position.epoch - 1, sampler._length_of(position.epoch - 1))
        self._begin(position)

    def _begin(self, start: Position) -> None:
        self._order, self._taken = self._sampler._order(start), 0
        self._indices = self._order.indices(self._order)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _prepared_epoch(sampler: Any) -> int | None:
    """The epoch of a loader that Accelerate has prepared and that reads the sampler, or None.

    It is an error if both divide the samples among the ranks.
    """
    states = sys.modules.get("accelerate.state")
    if states is None:
        return None
    loader = states.GradientState().active_dataloader
    layers = [loader]
    while (inner := getattr(layers[-1], "batch_sampler", None)) is not None:
        layers.append(inner)
    if id(getattr(layers[-1], "sampler", None)) != id(sampler):
        return None
    # A loader that dispatches batches from the first process has the count in its `state`.
    counts = [getattr(each, "num_processes", 1) for each in (*layers, vars(loader).get("state"))]
    if max(counts) > 1 and sampler.num_replicas > 1:
        raise QueryError(
            f"this loader already gives each of {sampler.num_replicas} ranks its own samples, and "
            "Accelerate would divide those again and lose the rest. Leave the loader out of "
            "accelerator.prepare, or make it or its ShardSampler with num_replicas=1"
        )
    return int(loader.iteration)

"""`ShardSampler`: a DistributedSampler whose order is computed, not stored."""

from collections.abc import Iterator, Mapping, Sized
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from tdfs.data.any_dataset import identity, is_endless, shard_starts
from tdfs.data.arguments import integer, positive
from tdfs.data.batched_dataset import EpochIndex
from tdfs.data.places import Places
from tdfs.loading.delivery import Delivery
from tdfs.loading.growth import check_growth
from tdfs.loading.order import Share
from tdfs.loading.pools import PooledBatch
from tdfs.loading.schemes import Scheme, SchemeOptions
from tdfs.loading.state import (
    Bookmark,
    Position,
    Run,
    check_same_dataset,
    check_same_order,
    from_state,
    to_state,
)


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

    _scheme: Scheme | None = None
    _scheme_options: SchemeOptions | None = None
    _old_scheme: tuple[int, Scheme | None] | None = None  # for so many first samples
    _delivery = Delivery()  # its loader's, kept here so that Lightning's copies of that have it too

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
        self._shard_starts = None if window is None else shard_starts(dataset)
        self._replicas = None if num_replicas is None else positive("num_replicas", num_replicas)
        self._rank = None if rank is None else integer("rank", rank)
        self._bookmark = Bookmark()
        if num_replicas is not None and rank is not None:
            self._share(Position())  # a rank out of range is an error now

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
        return len(self) * self.num_replicas if is_even else self._turns

    @property
    def epoch(self) -> int:
        return self._bookmark.start.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives."""
        self._bookmark.set_epoch(integer("epoch", epoch), self._turns)

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return len(self._share(Position()))

    def __iter__(self) -> Iterator[int]:
        return _Indices(self)

    def _share(self, start: Position) -> Share:
        replicas, rank = self.num_replicas, self.rank
        if not 0 <= rank < replicas:
            raise ValueError(f"rank must be from 0 to {replicas - 1}, not {rank}")
        samples, scheme = start.old_samples or len(self.dataset), self._scheme_at(start)
        starts = self._shard_starts
        return Share(
            start=start,
            length=samples if scheme is None else len(scheme),
            scheme=scheme,
            replicas=replicas,
            rank=rank,
            seed=self.seed if self.shuffle else None,
            drop_last=self.drop_last,
            pad=self.pad,
            window=self.window,
            shard_starts=None if starts is None else np.minimum(starts, samples),
        )

    @property
    def _turns(self) -> int:
        return len(self.dataset if self._scheme is None else self._scheme)

    def _scheme_at(self, position: Position) -> Scheme | None:
        """An epoch that began before the dataset grew ends under the scheme that it began with."""
        old = position.old_samples
        if old is None or self._scheme_options is None:
            return self._scheme
        if self._old_scheme is None or self._old_scheme[0] != old:
            self._old_scheme = old, self._scheme_options.scheme(self.dataset, first=old)
        return self._old_scheme[1]

    @cached_property
    def _identity(self) -> str:
        return identity(self.dataset)

    def _run_at(self, position: Position) -> Run:
        scheme = self._scheme_at(position)
        terms = {} if scheme is None else scheme.terms
        return Run(self._identity, len(self.dataset), self.seed, self.shuffle, self.window, terms)

    def _save(self, position: Position) -> dict[str, Any]:
        return to_state(self._run_at(position), position)

    def _restore(self, state: Mapping[str, Any], *, allow_growth: bool = False) -> Position:
        saved, position = from_state(state)
        if not allow_growth:
            check_same_dataset(saved, self._run_at(Position()))
        elif (saved.dataset, saved.samples) != (self._identity, len(self.dataset)):
            check_growth(self.dataset, saved.dataset, saved.samples)
            if position.delivered and saved.samples < len(self.dataset):
                position = position._replace(old_samples=position.old_samples or saved.samples)
        if position.delivered:
            check_same_order(saved, self._run_at(position))
        self.seed = saved.seed
        return position


class PooledBatchSampler:
    """The batch sampler over a ShardSampler whose turns are batches.

    Its arguments are those of torch's BatchSampler, because Lightning makes copies with them.
    """

    def __init__(self, sampler: ShardSampler, batch_size: int, drop_last: bool) -> None:
        if not isinstance(sampler, ShardSampler):
            raise ValueError(
                "a loader with bucket_by= or batch_limit= cannot take another sampler. In place of "
                "Lightning's overfit_batches, use shuffle=False and limit_train_batches"
            )
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[PooledBatch]:
        return self.sampler._share(self.sampler._bookmark.start).batches()


def follow_scheme(sampler: ShardSampler, options: SchemeOptions) -> Scheme | None:
    """Have a new sampler deal out the turns of the scheme that the options ask for."""
    sampler._scheme_options, sampler._scheme = options, options.scheme(sampler.dataset)
    return sampler._scheme


class Progress:
    """What a loader tells its sampler and asks of it.

    The sampler runs ahead by what workers prefetch, so only a loader knows what was delivered.
    """

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler, self._bookmark = sampler, sampler._bookmark

    def begin(self) -> tuple[Share, int]:
        """What an iteration that starts now will read, and how many have started there."""
        self._bookmark.attempts += 1
        return self._sampler._share(self._bookmark.start), self._bookmark.attempts

    def places(self, batch_size: int) -> Iterator[Places]:
        """Those of each batch of an iteration that starts now."""
        return self._sampler._share(self._bookmark.start).places(self._sampler.seed, batch_size)

    def advance(self, share: Share, reached: Position) -> None:
        self._bookmark.advance(share.start, reached)

    def save(self) -> dict[str, Any]:
        return self._sampler._save(self._bookmark.reached)

    def restore(self, state: Mapping[str, Any], *, allow_growth: bool) -> None:
        position = self._sampler._restore(state, allow_growth=allow_growth)
        self._bookmark.move(position, is_restored=True)


class _Indices(Iterator[int]):
    """One iteration. torchdata's StatefulDataLoader saves and restores it."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler = sampler
        self._begin(sampler._bookmark.start)

    def __next__(self) -> int:
        self._taken += 1  # also at the end, which a rank with one sample fewer meets early
        return next(self._indices)

    def state_dict(self) -> dict[str, Any]:
        return self._sampler._save(self._share.after(self._taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self._sampler._restore(state)
        self._sampler.set_epoch(position.epoch)
        if position.follows_end:  # this iteration is over, and the next is the new epoch
            position = Position(position.epoch - 1, self._sampler._turns)
        self._begin(position)

    def _begin(self, start: Position) -> None:
        self._share, self._taken = self._sampler._share(start), 0
        self._indices = iter(self._share)
        if start.epoch and is_endless(self._sampler.dataset):
            self._indices = map(EpochIndex, self._indices, repeat(start.epoch))


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()

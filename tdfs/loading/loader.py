"""`make_loader`: a DataLoader that knows how far it has come."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property, partial
from typing import Any, cast, overload

import torch
from torch.utils.data import DataLoader

from indexer import TdfsWarning
from tdfs.data.any_dataset import functions_of
from tdfs.data.arguments import check_picklable, positive
from tdfs.data.collation import collate
from tdfs.data.places import Places, reading_at
from tdfs.loading.delivery import PlacedBatch, read_in_threads, take_delivery
from tdfs.loading.devices import Destination
from tdfs.loading.order import Share
from tdfs.loading.pools import Pools
from tdfs.loading.sampler import PooledBatchSampler, Progress, ShardSampler, follow_scheme
from tdfs.loading.schemes import Limits, SchemeOptions
from tdfs.loading.threads import ReadAhead
from tdfs.loading.values import PerSample

_SUSPICIOUS_ATTEMPTS = 3  # the first may be a look at one batch
_SAME_BATCHES = (
    "the loader is starting the same unfinished epoch again, so it gives the same batches. "
    "A loop that stops early needs set_epoch; for short epochs, see mix(length=)."
)
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_STEP = "samples_per_step"


# It keeps DataLoader's constructor, which Lightning calls to make copies.
class ResumableLoader(DataLoader[Any]):
    """What `make_loader` returns. Finishing an epoch moves it to the next."""

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """A copy with another sampler, as Lightning's `overfit_batches` makes, has no position."""
        if isinstance(options.get("sampler"), ShardSampler | None):
            return super().__new__(cls)
        return DataLoader(*args, **options)

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one to come."""
        return self._shard_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one keeps the position."""
        self._shard_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON, the same on every rank."""
        state = Progress(self._shard_sampler).save()
        return state | {_STEP: self._samples_per_step} if _is_called_by_lightning() else state

    def load_state_dict(self, state: Mapping[str, Any], *, allow_growth: bool = False) -> None:
        """Go on from a saved position, with any world size and number of workers.

        `allow_growth` accepts new samples after the old ones, and takes them in at the next epoch.
        """
        Progress(self._shard_sampler).restore(state, allow_growth=allow_growth)
        now = self._samples_per_step
        if _is_called_by_lightning() and state["delivered"] and state.get(_STEP, now) < now:
            warnings.warn(
                f"epoch {self.epoch} was saved at {state[_STEP]} samples a step and resumes at "
                f"{now}. Lightning ends an epoch by its count of steps, so it may leave out some "
                "of this one's samples. Resume with the same batch size and number of devices, "
                "or from the end of an epoch.",
                TdfsWarning,
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Batches(self._start, self.batch_sampler)

    def _start(self, destination: Destination) -> Iterator[Any]:
        delivery, sampler = self._shard_sampler._delivery, self.batch_sampler
        if delivery.threads:
            return read_in_threads(self, _places(sampler), delivery, destination)
        with destination.selected():
            batches = super().__iter__()
        return batches if self.num_workers else map(partial(_next_at, batches), _places(sampler))

    @property
    def _index_sampler(self) -> Any:
        """What torch takes each batch's numbers from."""
        return _ForWorkers(self.batch_sampler) if self.num_workers else self.batch_sampler

    @property
    def _samples_per_step(self) -> int:
        return int(cast(Any, self.batch_sampler).batch_size) * self._shard_sampler.num_replicas

    @property
    def _shard_sampler(self) -> ShardSampler:
        sampler: ShardSampler = cast(Any, self.batch_sampler).sampler
        return sampler


class _ForWorkers:
    """A batch sampler's batches, each with its places."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batches = batch_sampler

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[PlacedBatch]:
        return map(PlacedBatch, self._batches, _places(self._batches))


def _places(batch_sampler: Any) -> Iterator[Places]:
    return Progress(batch_sampler.sampler).places(batch_sampler.batch_size)


def _next_at(batches: Iterator[Any], places: Places) -> Any:
    with reading_at(places):
        return next(batches)


class _Batches(Iterator[Any]):
    """One iteration of a loader, which counts batches as they are handed out."""

    def __init__(self, start: Callable[[Destination], Iterator[Any]], batch_sampler: Any) -> None:
        self._start, self._sampler = start, batch_sampler.sampler
        self._batch_size, self._drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        self._progress, self._steps = Progress(self._sampler), 0

    @cached_property
    def _started(self) -> tuple[Share, Iterator[Any], Destination]:
        """Put off until the first batch, because Lightning calls `iter` before `set_epoch`."""
        share, attempts = self._progress.begin()
        if attempts == _SUSPICIOUS_ATTEMPTS and self._sampler.shuffle:
            warnings.warn(_SAME_BATCHES, TdfsWarning, stacklevel=4)
        destination = Destination(self._sampler._delivery.device)
        return share, self._start(destination), destination

    def __next__(self) -> Any:
        share, batches, destination = self._started
        turns, unit = (
            (1, "batches") if isinstance(share.scheme, Pools) else (self._batch_size, "samples")
        )
        self._steps += 1  # a batch that raises is passed over if the caller goes on
        try:
            batch = next(batches)
        except KeyboardInterrupt:
            self._steps -= isinstance(batches, ReadAhead)  # whose batch is still to come
            raise
        except StopIteration as error:
            left = len(share) - (self._steps - 1) * turns
            if left >= (turns if self._drop_last else 1):
                raise RuntimeError(
                    f"StopIteration was raised by the dataset or collate_fn, with {left} {unit} "
                    "of the epoch to come"
                ) from error
            self._progress.advance(share, share.end)
            raise
        batch = destination.move(batch)
        self._progress.advance(share, share.after(self._steps, turns))
        return batch


@overload
def make_loader(
    dataset: dict[str, Any], *, batch_size: int, **options: Any
) -> dict[str, ResumableLoader]: ...


@overload
def make_loader(dataset: Sized, *, batch_size: int, **options: Any) -> ResumableLoader: ...


def make_loader(
    dataset: Any,
    *,
    batch_size: int,
    shuffle: bool = True,
    seed: int = 0,
    num_workers: int = 0,
    drop_last: bool = False,
    pad: bool = True,
    window: int | None = None,
    num_replicas: int | None = None,
    rank: int | None = None,
    weights: PerSample | None = None,
    bucket_by: PerSample | None = None,
    batch_limit: Limits | None = None,
    threads: int | None = None,
    device: torch.device | str | int | None = None,
    **options: Any,
) -> ResumableLoader | dict[str, ResumableLoader]:
    """A DataLoader with a `ShardSampler` and tdfs's collation, which can be saved and resumed.

    A dict of datasets gives a dict of loaders. Named options that are not described here are the
    sampler's, and the rest go to DataLoader.

    Args:
        batch_size: For each rank. With `bucket_by` or `batch_limit`, the most that a batch holds.
        drop_last: Leave only full batches.
        weights: A column or an array. An epoch is `len(dataset)` draws, with replacement.
        bucket_by: A column or an array, of which each batch has one value.
        batch_limit: As in `{"duration": 60}`: samples of like duration go together, and the
            longest times their count is at most 60.
        threads: Read and decode ahead in this many threads, in place of workers.
        device: Deliver batches there. To CUDA they go through pinned memory, on their own stream.
    """
    _check_options(options)
    options["num_workers"] = num_workers
    delivery = take_delivery(threads, device, options)
    options["collate_fn"] = options.get("collate_fn") or collate
    batch_size = positive("batch_size", batch_size)
    scheme_options = SchemeOptions(
        weights=weights,
        bucket_by=bucket_by,
        batch_limit=batch_limit,
        batch_size=batch_size,
        shuffle=shuffle,
        drop_last=drop_last,
        window=window,
    )

    def make(data: Any) -> ResumableLoader:
        sampler = ShardSampler(
            data,
            num_replicas=num_replicas,
            rank=rank,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            pad=pad,
            window=window,
        )
        sampler._delivery = delivery
        batching: dict[str, Any]
        if isinstance(follow_scheme(sampler, scheme_options), Pools):
            batching = {"batch_sampler": PooledBatchSampler(sampler, batch_size, drop_last)}
        else:
            batching = {"sampler": sampler, "batch_size": batch_size, "drop_last": drop_last}
        loader: ResumableLoader = ResumableLoader(data, **batching, **options)
        # DataLoader takes no sampler beside a batch sampler, but Lightning looks for one there.
        vars(loader)["sampler"] = sampler
        if num_workers and _start_method(loader) != "fork":
            own = [(name, getattr(loader, name)) for name in ("collate_fn", "worker_init_fn")]
            check_picklable([*functions_of(data), *own])
        return loader

    if isinstance(dataset, dict):
        scheme_options.check_fit_for_several()
        return {name: make(data) for name, data in dataset.items()}
    return make(dataset)


def _is_called_by_lightning() -> bool:
    """Whether the caller's caller is Lightning. Other loops run an epoch to its end."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(_LIGHTNING)


def _check_options(options: Mapping[str, Any]) -> None:
    for name in ("sampler", "batch_sampler"):
        if name in options:
            raise TypeError(f"make_loader brings its own sampler; for {name}=, use a DataLoader")
    if not options.get("in_order", True):
        raise ValueError("with in_order=False no count says which samples were delivered")


def _start_method(loader: DataLoader[Any]) -> str:
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    # Without `allow_none`, asking would fix the method and break a later `set_start_method`.
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]

"""`make_loader`: a DataLoader that knows how far it has come."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NamedTuple, cast, overload

import torch
from torch.utils.data import DataLoader

from indexer.cached import cached_property
from indexer.errors import CheckpointError, TdfsWarning
from tdfs.arguments import check_picklable, positive
from tdfs.batches.collate import collate
from tdfs.dataset.adapters import view_of
from tdfs.decoding.seeds import CURRENT_SEEDS, Seeds, using_seeds
from tdfs.loading.devices import Destination, checked_device
from tdfs.loading.options import Limits, LoaderOptions, PerSample, parse_limits
from tdfs.loading.sampler import BucketBatchSampler, LoaderSampler, RankOrder
from tdfs.loading.threads import ReadAhead

_SUSPICIOUS_ATTEMPTS = 3  # the first may be a look at one batch
_SAME_BATCHES = (
    "the loader is starting the same unfinished epoch again, so it gives the same batches. "
    "A loop that stops early needs set_epoch; for short epochs, see mix(length=)."
)
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_STEP = "samples_per_step"
_AHEAD_FOR_EACH_THREAD = 2  # as for each of a DataLoader's workers
_FOR_WORKERS_ONLY = (
    "num_workers",
    "persistent_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)


# It keeps DataLoader's constructor, which Lightning calls to make copies.
class ResumableLoader(DataLoader[Any]):
    """What `make_loader` returns. Finishing an epoch moves it to the next."""

    _remake: Callable[[Any], "ResumableLoader"]  # the same loader over another dataset
    _lightning_step: int | None = None  # the samples in a step when Lightning saved the state

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """A copy with another sampler, as Lightning's `overfit_batches` makes, has no position."""
        if isinstance(options.get("sampler"), LoaderSampler | None):
            return super().__new__(cls)
        return DataLoader(*args, **options)

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one to come."""
        return self._shard_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one keeps the position."""
        sampler = self._shard_sampler
        if epoch == sampler.epoch and not sampler.attempts:
            sampler.keep_epoch()
        sampler.set_epoch(epoch)

    def refreshed(self) -> "ResumableLoader":
        """A loader over `dataset.refreshed()`, which goes on from where this one is."""
        loader, state = self._remake(cast(Any, self.dataset).refreshed()), self.state_dict()
        if state["delivered"]:
            loader.load_state_dict(state, allow_growth=True)
        else:  # between epochs the samples may change in any way
            loader._shard_sampler.seed = state["seed"]
            loader.set_epoch(state["epoch"])
        return loader

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON, the same on every rank."""
        state = self._shard_sampler.save()
        return state | {_STEP: self._samples_per_step} if _is_called_by_lightning() else state

    def load_state_dict(self, state: Mapping[str, Any], *, allow_growth: bool = False) -> None:
        """Go on from a saved position, with any world size and number of workers.

        `allow_growth` accepts new samples after the old ones, and takes them in at the next epoch.
        """
        self._shard_sampler.restore(state, allow_growth=allow_growth)
        self._lightning_step = state.get(_STEP) if _is_called_by_lightning() else None

    def _check_step(self) -> None:
        """Not on loading: a state from an epoch's end is known by the `set_epoch` that follows."""
        sampler, saved, now = self._shard_sampler, self._lightning_step, self._samples_per_step
        if saved and saved < now and sampler.is_restored and sampler.order().start.delivered:
            raise CheckpointError(
                f"the checkpoint is from the middle of an epoch of {saved} samples a step, and "
                f"there are now {now}. Lightning ends an epoch by its count of steps, so it would "
                "leave samples out. Finish the epoch with the same batch size and number of "
                "devices, or resume from the end of an epoch."
            )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Batches(self)

    def _read(self, destination: Destination) -> Iterator[Any]:
        """The batches of an iteration that starts now."""
        options, seeds = self._shard_sampler.options, _seeds(self.batch_sampler)
        if options.threads:
            dataset, collate_fn = self.dataset, self.collate_fn
            pin = destination.pin if self.pin_memory and torch.cuda.is_available() else None
            batches = zip(self.batch_sampler or (), seeds, strict=False)
            jobs = (partial(_read_batch, dataset, collate_fn, pin, *batch) for batch in batches)
            return ReadAhead(jobs, options.threads, options.depth)
        with destination.selected():
            stock = super().__iter__()
        return stock if self.num_workers else map(partial(_next_with, stock), seeds)

    @property
    def _index_sampler(self) -> Any:
        """What torch takes each batch's numbers from."""
        return _ForWorkers(self.batch_sampler) if self.num_workers else self.batch_sampler

    @property
    def _samples_per_step(self) -> int:
        return int(cast(Any, self.batch_sampler).batch_size) * self._shard_sampler.num_replicas

    @property
    def _shard_sampler(self) -> LoaderSampler:
        sampler: LoaderSampler = cast(Any, self.batch_sampler).sampler
        return sampler


class _Batches(Iterator[Any]):
    """One iteration of a loader, which counts batches as they are handed out."""

    def __init__(self, loader: ResumableLoader) -> None:
        self._loader, self._sampler, self._steps = loader, loader._shard_sampler, 0
        self._counts_batches = self._sampler.options.makes_batches
        self._per_step = 1 if self._counts_batches else cast(Any, loader.batch_sampler).batch_size

    @cached_property
    def _started(self) -> tuple[RankOrder, Iterator[Any], Destination]:
        """Not before the first batch, because Lightning calls `iter` before `set_epoch`."""
        sampler = self._sampler
        self._loader._check_step()
        sampler.begin()
        if sampler.attempts == _SUSPICIOUS_ATTEMPTS and sampler.shuffle:
            warnings.warn(_SAME_BATCHES, TdfsWarning, stacklevel=4)
        destination = Destination(sampler.options.device)
        return sampler.order(), self._loader._read(destination), destination

    def __next__(self) -> Any:
        order, batches, destination = self._started
        self._steps += 1  # a batch that raises is passed over if the caller goes on
        try:
            batch = next(batches)
        except KeyboardInterrupt:
            self._steps -= isinstance(batches, ReadAhead)  # whose batch is still to come
            raise
        except StopIteration as error:
            left = len(order) - (self._steps - 1) * self._per_step
            if left >= (self._per_step if order.drop_last else 1):
                raise RuntimeError(
                    f"StopIteration was raised by the dataset or collate_fn, with {left} "
                    f"{'batches' if self._counts_batches else 'samples'} of the epoch to come"
                ) from error
            self._sampler.advance(order, order.end)
            raise
        if self._sampler.options.device is not None:
            batch = destination.move(batch)
        self._sampler.advance(order, order.after(self._steps, self._per_step))
        return batch


# Torch hands a dataset nothing but numbers, and the dataset may be anyone's. So each way of reading
# sets `CURRENT_SEEDS` to the batch's seeds.


def _seeds(batch_sampler: Any) -> Iterator[Seeds]:
    sampler: LoaderSampler = batch_sampler.sampler
    return sampler.order().seeds(sampler.seed, batch_sampler.batch_size)


def _next_with(batches: Iterator[Any], seeds: Seeds) -> Any:
    with using_seeds(seeds):
        return next(batches)


def _read_batch(dataset: Any, collate_fn: Any, pin: Any, numbers: list[int], seeds: Seeds) -> Any:
    with using_seeds(seeds):
        read_all = getattr(dataset, "__getitems__", None)
        batch = collate_fn(read_all(numbers) if read_all else [dataset[n] for n in numbers])
    return pin(batch) if pin else batch


class _ForWorkers:
    """A batch sampler's batches, each with its seeds."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batches = batch_sampler

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator["_SeededBatch"]:
        return map(_SeededBatch, self._batches, _seeds(self._batches))


class _SeededBatch(NamedTuple):
    """A worker runs nothing of ours before it reads, except to unpickle the batch's numbers."""

    numbers: list[int]
    seeds: Seeds

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(self)


def _received(numbers: list[int], seeds: Seeds) -> list[int]:
    CURRENT_SEEDS.set(seeds)
    return numbers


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
    options |= {"num_workers": num_workers, "collate_fn": options.get("collate_fn") or collate}
    threads = 0 if threads in (None, 0) and threads is not False else positive("threads", threads)
    _check_stock_options(options, threads)
    ahead = options.pop("prefetch_factor", None) if threads else None
    own = LoaderOptions(
        batch_size=positive("batch_size", batch_size),
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        pad=pad,
        window=window,
        num_replicas=num_replicas,
        rank=rank,
        weights=weights,
        bucket_by=bucket_by,
        limits=[] if batch_limit is None else parse_limits(batch_limit),
        threads=threads,
        depth=threads
        * positive("prefetch_factor", _AHEAD_FOR_EACH_THREAD if ahead is None else ahead),
        device=None if device is None else checked_device(device),
    )
    if own.device is not None and own.device.type == "cuda":
        options.setdefault("pin_memory", True)
    if isinstance(dataset, dict):
        own.check_fit_for_several()
        return {name: _loader(data, own, options) for name, data in dataset.items()}
    return _loader(dataset, own, options)


def _loader(dataset: Any, own: LoaderOptions, stock: Mapping[str, Any]) -> ResumableLoader:
    sampler = LoaderSampler(dataset, own)
    batching: dict[str, Any]
    if own.makes_batches:
        batching = {"batch_sampler": BucketBatchSampler(sampler, own.batch_size, own.drop_last)}
    else:
        batching = {"sampler": sampler, "batch_size": own.batch_size, "drop_last": own.drop_last}
    loader: ResumableLoader = ResumableLoader(dataset, **batching, **stock)
    # DataLoader takes no sampler beside a batch sampler, but Lightning looks for one there.
    vars(loader)["sampler"] = sampler
    # Transformers' Trainer looks for this when it resumes, with a loader of its own over ours.
    vars(loader.batch_sampler)["set_epoch"] = sampler.set_epoch
    loader._remake = partial(_loader, own=own, stock=stock)
    if loader.num_workers and _start_method(loader) != "fork":
        given = [(name, getattr(loader, name)) for name in ("collate_fn", "worker_init_fn")]
        check_picklable([*view_of(dataset).functions(), *given])
    return loader


def _is_called_by_lightning() -> bool:
    """Other loops run an epoch to its end, and nothing but the stack tells Lightning from them."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(_LIGHTNING)


def _check_stock_options(options: Mapping[str, Any], threads: int) -> None:
    for name in filter(options.get, _FOR_WORKERS_ONLY if threads else ()):
        raise ValueError(f"threads= takes the place of workers, so it cannot be used with {name}=")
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

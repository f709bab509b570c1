"""`make_loader`: a DataLoader that knows how far it has come."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any, cast, overload

from torch.utils.data import DataLoader

from indexer import TdfsWarning
from tdfs.data.arguments import check_picklable, positive
from tdfs.data.collation import collate
from tdfs.data.views import functions_of
from tdfs.sampling.order import Share
from tdfs.sampling.sampler import Progress, ShardSampler

_SUSPICIOUS_ATTEMPTS = 3  # the first may be a look at one batch
_SAME_BATCHES = (
    "the loader is starting the same unfinished epoch again, so it gives the same batches. "
    "A loop that stops early needs set_epoch; for short epochs, see mix(length=)."
)


# It keeps DataLoader's constructor, which Lightning calls to make copies.
class ResumableLoader(DataLoader[Any]):
    """What `make_loader` returns. Finishing an epoch moves it to the next."""

    @property
    def epoch(self) -> int:
        """The epoch under way, or the one to come."""
        return self._shard_sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one keeps the position."""
        self._shard_sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON, the same on every rank."""
        return Progress(self._shard_sampler).save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any world size, batch size and number of workers."""
        Progress(self._shard_sampler).restore(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batch_size = cast(Any, self.batch_sampler).batch_size
        return _Batches(super().__iter__, self._shard_sampler, batch_size)

    @property
    def _shard_sampler(self) -> ShardSampler:
        sampler: ShardSampler = cast(Any, self.batch_sampler).sampler
        return sampler


class _Batches(Iterator[Any]):
    """One iteration of a loader, which counts batches as they are handed out."""

    def __init__(
        self, start: Callable[[], Iterator[Any]], sampler: ShardSampler, batch_size: int
    ) -> None:
        self._start, self._sampler, self._batch_size = start, sampler, batch_size
        self._progress, self._steps = Progress(sampler), 0

    @cached_property
    def _started(self) -> tuple[Share, Iterator[Any]]:
        """Put off until the first batch, because Lightning calls `iter` before `set_epoch`."""
        share, attempts = self._progress.begin()
        if attempts == _SUSPICIOUS_ATTEMPTS and self._sampler.shuffle:
            warnings.warn(_SAME_BATCHES, TdfsWarning, stacklevel=4)
        return share, self._start()

    def __next__(self) -> Any:
        share, batches = self._started
        self._steps += 1  # a batch that raises is passed over if the caller goes on
        try:
            batch = next(batches)
        except StopIteration:
            self._progress.advance(share, share.end)
            raise
        self._progress.advance(share, share.after(self._steps, self._batch_size))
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
    **options: Any,
) -> ResumableLoader | dict[str, ResumableLoader]:
    """A DataLoader with a `ShardSampler` and tdfs's collation, which can be saved and resumed.

    `batch_size` is for each rank. `drop_last` leaves only full batches. The other named options
    are the sampler's, and the rest go to DataLoader. A dict of datasets gives a dict of loaders.
    """
    _check_options(options)
    options["collate_fn"] = options.get("collate_fn") or collate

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
        loader = ResumableLoader(
            data,
            batch_size=positive("batch_size", batch_size),
            sampler=sampler,
            num_workers=num_workers,
            drop_last=drop_last,
            **options,
        )
        if num_workers and _start_method(loader) != "fork":
            own = [(name, getattr(loader, name)) for name in ("collate_fn", "worker_init_fn")]
            check_picklable([*functions_of(data), *own])
        return loader

    if isinstance(dataset, dict):
        return {name: make(data) for name, data in dataset.items()}
    return make(dataset)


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

"""Who reads a loader's batches, and how each reader learns where they stand in the epoch."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from tdfs.data.arguments import positive
from tdfs.data.places import Places, read_next_at, reading_at
from tdfs.loading.devices import Destination, checked_device
from tdfs.loading.threads import ReadAhead

_AHEAD_FOR_EACH_THREAD = 2  # as for each of a DataLoader's workers
_FOR_WORKERS_ONLY = (
    "num_workers",
    "persistent_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)


class Delivery(NamedTuple):
    """What `make_loader` adds to a DataLoader's own ways of reading."""

    threads: int = 0
    depth: int = 0  # how many batches the threads may be ahead
    device: torch.device | None = None


def take_delivery(threads: Any, device: Any, options: dict[str, Any]) -> Delivery:
    """Checks the two against the DataLoader's `options`, and makes those agree with them."""
    device = None if device is None else checked_device(device)
    if device is not None and device.type == "cuda":
        options.setdefault("pin_memory", True)
    if threads is None or (threads == 0 and threads is not False):
        return Delivery(device=device)
    threads = positive("threads", threads)
    for name in filter(options.get, _FOR_WORKERS_ONLY):
        raise ValueError(f"threads= takes the place of workers, so it cannot be used with {name}=")
    each = options.pop("prefetch_factor", None)
    each = _AHEAD_FOR_EACH_THREAD if each is None else positive("prefetch_factor", each)
    return Delivery(threads, threads * each, device)


def read_in_threads(
    loader: DataLoader[Any], places: Iterator[Places], delivery: Delivery, destination: Destination
) -> ReadAhead:
    dataset, collate = loader.dataset, loader.collate_fn
    pins = loader.pin_memory and torch.cuda.is_available()

    def read(numbers: list[int], at: Places) -> Any:
        with reading_at(at):
            read_all = getattr(dataset, "__getitems__", None)
            batch = collate(read_all(numbers) if read_all else [dataset[n] for n in numbers])
        return destination.pin(batch) if pins else batch

    batches = zip(loader.batch_sampler or (), places, strict=False)
    jobs = (partial(read, numbers, at) for numbers, at in batches)
    return ReadAhead(jobs, delivery.threads, delivery.depth)


class PlacedBatch(NamedTuple):
    """A batch's numbers on their way to a worker.

    Torch calls nothing of ours between receiving them and reading a dataset, which may be anyone's.
    So it is unpickling that tells the worker their places, and it gives the bare numbers.
    """

    numbers: list[int]
    places: Places

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(self)


def _received(numbers: list[int], places: Places) -> list[int]:
    read_next_at(places)
    return numbers

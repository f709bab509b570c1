"""What every tdfs dataset has in common."""

import operator
from abc import ABC, abstractmethod
from functools import cache
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from indexer.layout import Integers
from indexer.reading.indices import to_number, to_numbers
from tdfs.data.collation import collate
from tdfs.data.samples import Samples
from tdfs.data.spawning import NamedFunction, check_picklable
from tdfs.data.transfer import pack_batches_in_this_process

_LARGE_BLOCK = 31 << 20  # glibc ignores those of 32 MiB and over


class EpochIndex(int):
    """An index that brings its epoch along, since a worker has no other way to learn it."""

    epoch: int

    def __new__(cls, index: int, epoch: int = 0) -> Self:
        self = super().__new__(cls, index)
        self.epoch = epoch
        return self


class BatchedDataset(Dataset[Any], ABC):
    """A map-style dataset that reads many samples at once."""

    # An endless dataset has other samples in each epoch. `_read` numbers them on past its length.
    _is_endless = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, numbers: Integers, one_by_one: bool = False) -> Samples:
        """`one_by_one` says that each sample will be done with before the next is taken."""

    @abstractmethod
    def _identity(self) -> str:
        """Equal for datasets with the same samples in the same order, however they are decoded."""

    @abstractmethod
    def _functions(self) -> list[NamedFunction]:
        """The user's code that reading runs."""

    def __getitem__(self, index: Any) -> Any:
        """One sample for an integer; a batch for a list, slice, array or tensor."""
        _prepare_worker()
        if _is_integer(index):
            return self._read(np.array([self._number(index)]))[0]
        if isinstance(index, str):
            raise TypeError(f"samples are indexed by number; to find a key, use get({index!r})")
        return collate(self._read(self._numbers(index)))

    def __getitems__(self, indices: Any) -> Samples:
        """What a DataLoader calls for each batch, and hands to its `collate_fn`."""
        _prepare_worker()
        return fetch(self, self._numbers(indices))

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # other picklers, such as Ray's, can do more
            check_picklable(self._functions())
        return dict(vars(self))

    def _number(self, index: Any) -> int:
        return to_number(index, len(self)) + self._epoch_start(index)

    def _numbers(self, indices: Any) -> Integers:
        first = indices[0] if isinstance(indices, list) and indices else None
        numbers, start = to_numbers(indices, len(self)), self._epoch_start(first)
        return numbers + start if start else numbers

    def _epoch_start(self, index: Any) -> int:
        return index.epoch * len(self) if self._is_endless and type(index) is EpochIndex else 0


def fetch(dataset: Any, numbers: Integers, one_by_one: bool = False) -> Samples:
    """From any map-style dataset, in one read unless a `__getitem__` stands in the way."""
    if not isinstance(dataset, BatchedDataset):
        if read := getattr(dataset, "__getitems__", None):
            return Samples(read(numbers.tolist()))
    elif type(dataset).__getitem__ is BatchedDataset.__getitem__:
        return dataset._read(numbers, one_by_one)
    return Samples(dataset[number] for number in numbers.tolist())


def is_endless(dataset: Any) -> bool:
    return isinstance(dataset, BatchedDataset) and dataset._is_endless


def functions_of(dataset: Any) -> list[NamedFunction]:
    return dataset._functions() if isinstance(dataset, BatchedDataset) else []


def _is_integer(index: Any) -> bool:
    if type(index) is list or getattr(index, "ndim", 0) > 0:  # a tensor of one would pass below
        return False
    try:
        operator.index(index)
    except TypeError:
        return False
    return True


def _prepare_worker() -> None:
    if get_worker_info() is not None:
        pack_batches_in_this_process()
        _keep_freed_memory()


@cache
def _keep_freed_memory() -> None:
    """glibc hands free memory back to the kernel past twice the largest block it has freed.

    Left low, that has a worker fault in the pages of every image anew: a tenth of its time.
    """
    np.empty(_LARGE_BLOCK, np.uint8)

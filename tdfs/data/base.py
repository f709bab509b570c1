"""What every tdfs dataset has in common."""

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from indexer.indices import to_number, to_numbers
from indexer.layout import Integers
from tdfs.data.collation import collate
from tdfs.data.samples import Samples
from tdfs.data.transfer import pack_batches_in_this_process


class BatchedDataset(Dataset[Any], ABC):
    """A map-style dataset that reads many samples at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, numbers: Integers) -> Samples: ...

    def __getitem__(self, index: Any) -> Any:
        """One sample for an integer; a batch for a list, slice, array or tensor."""
        _prepare_worker()
        if _is_integer(index):
            return self._read(np.array([to_number(index, len(self))]))[0]
        if isinstance(index, str):
            raise TypeError(f"samples are indexed by number; to find a key, use get({index!r})")
        return collate(self._read(to_numbers(index, len(self))))

    def __getitems__(self, indices: Any) -> Samples:
        """What a DataLoader calls for each batch, and hands to its `collate_fn`."""
        _prepare_worker()
        numbers = to_numbers(indices, len(self))
        if type(self).__getitem__ is not BatchedDataset.__getitem__:
            return Samples(self[number] for number in numbers.tolist())
        return self._read(numbers)


def _is_integer(index: Any) -> bool:
    if getattr(index, "ndim", 0):  # a tensor of one element would pass the test below
        return False
    try:
        operator.index(index)
    except TypeError:
        return False
    return True


def _prepare_worker() -> None:
    if get_worker_info() is not None:
        pack_batches_in_this_process()

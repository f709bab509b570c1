"""Any dataset as a `View`, since `mix` and a loader also take torch's and a user's own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from indexer import Index
from indexer.batch import Batch
from tdfs.batches.collate import SampleList
from tdfs.batches.samples import batch_of
from tdfs.dataset.dataset_view import DatasetView, EpochIndex
from tdfs.decoding.seeds import using_seeds
from tdfs.views.base import Origin, Request, View, add_place, cannot_refresh
from tdfs.views.table import digest


def view_of(dataset: Any) -> View:
    if isinstance(dataset, DatasetView):
        return dataset._parent
    if isinstance(dataset, Subset):
        return _Subset(dataset)
    return _Concatenation(dataset) if isinstance(dataset, ConcatDataset) else _Adapter(dataset)


def dataset_of(view: View) -> Any:
    return view._dataset if isinstance(view, _Adapter) else DatasetView(view)


class _Adapter(View):
    """Nothing is known of it but its length, and a refresh leaves it as it is."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.is_endless = any(view_of(part).is_endless for part in self._parts())

    def _parts(self) -> Iterable[Any]:
        """What it may pass its indices on to, and with them the epoch that a mix needs."""
        held = getattr(self._dataset, "__dict__", {}).values()
        return [part for part in held if isinstance(part, DatasetView | ConcatDataset)]

    def __repr__(self) -> str:
        return f"a {type(self._dataset).__name__}"

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def schema(self) -> None:
        return None

    def take(self, request: Request) -> Batch:
        dataset, numbers = self._dataset, request.numbers.tolist()
        if self.is_endless:
            numbers = [EpochIndex.of(number, len(self)) for number in numbers]
        with using_seeds(request.seeds):
            # A wrapper's `__getattr__` would give the method of what it wraps.
            if self.is_endless or not getattr(type(dataset), "__getitems__", None):
                return batch_of(dataset[number] for number in numbers)
            try:
                samples = dataset.__getitems__(numbers)
            except StopIteration as error:
                add_place(error, f"in {type(dataset).__name__}.__getitems__")
        return (isinstance(samples, SampleList) and samples.unchanged_batch()) or batch_of(samples)

    def refreshed(self, latest: Callable[[Index], Index]) -> View:
        return self

    def origins(self, number: int) -> list[Origin]:
        raise TypeError(f"the sample is from {self!r}, which has no shards")

    @property
    def classes(self) -> list[Any] | None:
        return getattr(self._dataset, "classes", None)

    def identity(self) -> str:
        return digest(len(self))

    def earlier_identities(self, length: int) -> Iterable[str] | None:
        return [digest(length)]


class _Subset(_Adapter):
    def _parts(self) -> Iterable[Any]:
        return ()  # its numbers name the same samples in every epoch

    def refreshed(self, latest: Callable[[Index], Index]) -> View:
        if isinstance(self._dataset.dataset, DatasetView):
            raise cannot_refresh(self._dataset.dataset, "a Subset of it", "numbers")
        return self

    def identity(self) -> str:
        indices = np.asarray(self._dataset.indices, "<i8").tobytes()
        return digest(view_of(self._dataset.dataset).identity(), indices)

    def earlier_identities(self, length: int) -> Iterable[str] | None:
        return [self.identity()] if length == len(self) else None


class _Concatenation(_Adapter):
    def _parts(self) -> Iterable[Any]:
        return list(self._dataset.datasets)

    def refreshed(self, latest: Callable[[Index], Index]) -> View:
        if type(self._dataset) is not ConcatDataset:
            return self
        parts = (view_of(part).refreshed(latest) for part in self._dataset.datasets)
        return _Concatenation(ConcatDataset(list(map(dataset_of, parts))))

    def identity(self) -> str:
        return digest(*(view_of(part).identity() for part in self._dataset.datasets))

    def earlier_identities(self, length: int) -> Iterator[str]:
        """What was then its last part may have grown, and more parts may follow."""
        parts: Sequence[View] = list(map(view_of, self._dataset.datasets))
        bounds, before = pairwise([0, *self._dataset.cumulative_sizes]), list[str]()
        for part, (start, end) in zip(parts, bounds, strict=True):
            if start <= length <= end:
                lasts = part.earlier_identities(length - start) or ()
                yield from (digest(*before, last) for last in lasts)
            before.append(part.identity())

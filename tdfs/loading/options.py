"""`LoaderOptions`: what `make_loader` adds to a DataLoader, with weights and buckets read in."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import ConcatDataset, Subset

from indexer.errors import TdfsWarning
from indexer.units import counted
from tdfs.arguments import proportion
from tdfs.dataset.adapters import dataset_of, view_of
from tdfs.loading.buckets import Buckets, BucketValues
from tdfs.loading.epochs import Draws, Epochs, SourceTree

PerSample: TypeAlias = str | ArrayLike | torch.Tensor  # a column's name, or the values
Limits: TypeAlias = Mapping[str, float] | Iterable[tuple[PerSample, float]]

_FEWEST_BUCKETS_WARNED_OF = 100
_CHUNK = 1 << 16
_NUMERIC = "biuf"


@dataclass(frozen=True, kw_only=True, eq=False)
class LoaderOptions:
    """See `make_loader`. `limits` is `batch_limit`, and `depth` how far threads may be ahead."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    pad: bool
    window: int | None
    num_replicas: int | None
    rank: int | None
    weights: PerSample | None
    bucket_by: PerSample | None
    limits: Sequence[tuple[PerSample, float]]
    threads: int
    depth: int
    device: torch.device | None

    def __post_init__(self) -> None:
        if self.weights is not None and not self.shuffle:
            self._refuse("shuffle=False", "the draws are random")

    def check_fit_for_several(self) -> None:
        for option, source in self._per_sample:
            if not isinstance(source, str):
                raise TypeError(
                    f"an array for {option} belongs to one dataset. With a dict of datasets, name "
                    "a column, or make each loader on its own"
                )

    @property
    def makes_batches(self) -> bool:
        return self.bucket_by is not None or bool(self.limits)

    def epochs(self, dataset: Any, *, first: int | None = None) -> Epochs:
        """Over all samples, or only the `first` so many."""
        source, samples = SourceTree.of(view_of(dataset)), first or len(dataset)
        if not self._per_sample:
            return Epochs(source, samples, self.window)
        leaves = list(source.leaves())
        if any(leaf.view.is_endless for leaf in leaves):
            self._refuse("a mix inside another dataset", "it has other samples in each epoch")
        if source.mix and not all(isinstance(given, str) for _, given in self._per_sample):
            raise TypeError(
                "a mix has other samples in each epoch, so no array fits it. Name a column of its "
                "sources, which with_columns can add"
            )
        datasets = [dataset_of(leaf.view) for leaf in leaves] if source.mix else [dataset]
        if self.weights is not None:
            for leaf, own in zip(leaves, datasets, strict=True):
                leaf.draws = Draws(_amounts(own, "weights=", self.weights)[:first])
        whole = ConcatDataset(datasets) if source.mix else dataset
        values = self._bucket_values(whole, first) if self.makes_batches else None
        epochs = Epochs(source, samples, self.window, values)
        buckets = epochs.buckets(self.seed if self.shuffle else None, 0)
        if buckets is not None and first is None:
            self._warn_of_small_buckets(buckets, samples)
        return epochs

    def _bucket_values(self, dataset: Any, first: int | None) -> BucketValues:
        if self.bucket_by is None:
            numbers = np.zeros(len(dataset), np.uint32)[:first]
        else:
            numbers = _bucket_numbers(_values(dataset, "bucket_by=", self.bucket_by)[:first])
        limits = [(_amounts(dataset, "batch_limit=", of)[:first], most) for of, most in self.limits]
        # Under a limit no batch is short, or the smallest samples would be dropped in every epoch.
        return BucketValues(numbers, limits, self.batch_size, bool(self.drop_last) and not limits)

    @property
    def _per_sample(self) -> list[tuple[str, PerSample]]:
        """The options that have a value for each sample."""
        sources = [("weights=", self.weights), ("bucket_by=", self.bucket_by)]
        sources += [("batch_limit=", sizes) for sizes, _ in self.limits]
        return [(option, source) for option, source in sources if source is not None]

    def _refuse(self, other: str, reason: str) -> None:
        raise ValueError(f"{self._per_sample[0][0]} cannot be combined with {other}: {reason}")

    def _warn_of_small_buckets(self, buckets: Buckets, samples: int) -> None:
        if buckets.never_batched:
            message = (
                f"drop_last=True leaves {counted(buckets.never_batched, 'sample')} out of every "
                f"epoch, from buckets of fewer than batch_size={self.batch_size}"
            )
        elif buckets.bucket_count > max(samples / 2, _FEWEST_BUCKETS_WARNED_OF):
            message = (
                f"bucket_by= has {buckets.bucket_count} different values among {samples} samples, "
                "so batches will be tiny. Round the values, or use batch_limit= for lengths"
            )
        else:
            return
        warnings.warn(message, TdfsWarning, stacklevel=8)


def parse_limits(given: Any) -> list[tuple[PerSample, float]]:
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not is_list or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            "batch_limit= takes columns and their limits, as in {'duration': 60}, or a list of "
            f"(array, limit) pairs, not {given!r:.80}"
        )
    limits = [(sizes, proportion("a batch_limit", limit)) for sizes, limit in pairs]
    if not all(limit for _, limit in limits):
        raise ValueError("a batch_limit must be above 0")
    return limits


def _values(dataset: Any, option: str, source: PerSample) -> NDArray[Any]:
    if isinstance(source, str):
        source = _column(dataset, option, source)
    elif isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = source.double() if source.is_floating_point() else source  # NumPy has no bfloat16
    values = np.asarray(source)
    if values.shape != (len(dataset),):
        found = f"the shape {values.shape}" if values.ndim else f"{source!r:.80}"
        raise ValueError(
            f"{option} takes a column's name, or an array with one value for each of the "
            f"dataset's {counted(len(dataset), 'sample')}, not {found}"
        )
    return values


def _amounts(dataset: Any, option: str, source: PerSample) -> NDArray[np.float64]:
    """Values that must all be finite numbers, and not negative."""
    values = _values(dataset, option, source)
    if values.dtype.kind in _NUMERIC:
        amounts = values.astype(np.float64, copy=False)
    else:
        numbers = (value if isinstance(value, Real) else np.nan for value in values)
        amounts = np.fromiter(numbers, np.float64, len(values))
    if len(bad := np.flatnonzero(~((amounts >= 0) & (amounts < np.inf)))):
        (value,) = values[bad[:1]].tolist()
        shown = "NULL or NaN" if _is_null(value) else f"{value!r:.80}"
        where = f" in the column {source}" if isinstance(source, str) else ""
        raise ValueError(
            f"{option} needs a finite number that is not negative for every sample, but "
            f"{_describe(dataset, int(bad[0]))} has {shown}{where} "
            f"({counted(len(bad), 'such sample')} in all)"
        )
    return amounts


def _bucket_numbers(values: NDArray[Any]) -> NDArray[np.uint32]:
    """The same number for equal values. Those that are missing count as equal."""
    if values.dtype.kind not in _NUMERIC:
        return _by_first_appearance(values)
    if values.dtype.kind in "iu" and len(values) and 0 <= values.min() <= values.max() < 1 << 32:
        return values.astype(np.uint32)
    return np.unique(values).searchsorted(values).astype(np.uint32)


def _by_first_appearance(values: NDArray[Any]) -> NDArray[np.uint32]:
    """Sorting text is slow, and a column may hold text, numbers and None together."""
    seen: defaultdict[Any, int] = defaultdict(count().__next__)
    numbers = np.empty(len(values), np.uint32)
    for first in range(0, len(values), _CHUNK):
        chunk = values[first : first + _CHUNK].tolist()
        numbers[first : first + _CHUNK] = list(map(seen.__getitem__, chunk))
    if nulls := [number for value, number in seen.items() if _is_null(value)]:
        numbers[np.isin(numbers, nulls)] = nulls[0]
    return numbers


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and np.isnan(value))


def _column(dataset: Any, option: str, name: str) -> NDArray[Any]:
    if isinstance(dataset, Subset):
        return _column(dataset.dataset, option, name)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_column(part, option, name) for part in dataset.datasets])
    if not hasattr(dataset, "column"):
        raise TypeError(f"a {type(dataset).__name__} has no columns, so give {option} an array")
    return np.asarray(dataset.column(name))


def _describe(dataset: Any, number: int) -> str:
    with suppress(AttributeError, TypeError):  # it has no shards
        place = dataset.locate(number)
        return f"sample {number} ({place.key!r} in {place.shard})"
    return f"sample {number}"

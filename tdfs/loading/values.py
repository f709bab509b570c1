"""A value for each sample, from a column or an array: weights, sizes and buckets."""

from collections import defaultdict
from contextlib import suppress
from itertools import count
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import ConcatDataset, Subset

from indexer import counted

PerSample: TypeAlias = str | ArrayLike | torch.Tensor  # a column's name, or the values

_CHUNK = 1 << 16
_NUMERIC = "biuf"


def read_values(dataset: Any, option: str, source: PerSample) -> NDArray[Any]:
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


def read_amounts(dataset: Any, option: str, source: PerSample) -> NDArray[np.float64]:
    """Values that must all be finite numbers, and not negative."""
    values = read_values(dataset, option, source)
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


def bucket_numbers(values: NDArray[Any]) -> NDArray[np.uint32]:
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

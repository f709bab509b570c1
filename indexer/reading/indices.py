"""Turning what users index with into sample numbers."""

import operator
import struct
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers


def to_number(index: Any, length: int) -> int:
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"sample {number} is out of range: there are {length} samples")
    return number % length


def to_numbers(indices: Any, length: int) -> Integers:
    """Takes a slice, a mask, or integers in any iterable, array or tensor. May be read-only."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    array = _to_array(indices)
    if array.ndim != 1:
        raise TypeError(f"samples are chosen by a flat list of integers, not by {indices!r:.60}")
    if array.dtype == bool and len(array) == length:
        return np.flatnonzero(array)
    if array.dtype == bool:
        raise IndexError(f"a mask of {len(array)} does not fit {length} samples")
    if array.dtype.kind not in "iu" or not len(array):
        return np.array([to_number(index, length) for index in array.tolist()], np.int64)
    numbers = array.astype(np.int64, copy=False)
    if numbers.view(np.uint64).max() < length:  # none is negative either
        return numbers
    for extreme in (array.min(), array.max()):
        to_number(extreme, length)
    return numbers % length


def _to_array(indices: Any) -> NDArray[Any]:
    if type(indices) is list and indices and type(indices[0]) is int:
        with suppress(TypeError, struct.error):  # what samplers give, many times as fast
            return np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
    is_lazy = isinstance(indices, Iterable) and not isinstance(indices, Sized)
    return np.asarray(list(indices) if is_lazy else indices)

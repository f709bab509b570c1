"""Finding the numbers in a batch, whatever its samples are made of."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_non_tensor

from indexer.batch import Batch
from indexer.schema import Integers, Kind
from tdfs.batches.columns import branch_around, unpacked
from tdfs.batches.samples import below, parts_of
from tdfs.stats.tally import Array, Block

_PLAIN_NUMBERS = (int, float, Decimal)
_NUMBERS = (*_PLAIN_NUMBERS, np.ndarray, np.generic, torch.Tensor)
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class FoundBlocks(NamedTuple):
    """What a batch holds."""

    blocks: dict[str, list[Block]]  # nested keys are joined by `/`, and a bare tensor is called ""
    size: int  # in bytes, of all its numbers and text, wanted or not


def blocks_in(batch: Batch, numbers: Integers, is_wanted: Callable[[str], bool]) -> FoundBlocks:
    finder, batch = _Finder(is_wanted), unpacked(batch)
    stacks = {field.path for field, _, _ in batch.columns if field.kind == Kind.STACK}
    for column in batch.columns:
        field, path = column.field, column.field.path
        if not field.is_branch:
            name = "/".join(str(key) for at, key in enumerate(path) if path[:at] not in stacks)
            around = branch_around(batch, path)
            time_dims = 0 if field.is_flat or around.kind == Kind.STACK else len(around.shape)
            finder.visit_column(column.values, numbers[batch.positions(column)], name, time_dims)
    return FoundBlocks(finder.blocks(), finder.size)


def as_array(value: Any) -> Array | None:
    """Real numbers as NumPy holds them, or None for anything else."""
    if isinstance(value, torch.Tensor):
        is_foreign = value.is_floating_point() and value.dtype not in _NUMPY_FLOATS
        dense = value.to_dense()
        value = (dense.float() if is_foreign else dense).numpy(force=True)
    with suppress(ValueError):  # a list whose rows are uneven
        array = np.asarray(value)
        if array.dtype.kind == "O" and all(isinstance(item, _PLAIN_NUMBERS) for item in array.flat):
            with suppress(OverflowError):
                array = array.astype(np.float64)  # decimals, and integers past 64 bits
        return array if array.dtype.kind in "biuf" else None
    return None


class _Finder:
    """Walks through TensorDicts, dicts, tuples and lists, and stacks the values that are alike."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._blocks: dict[str, list[Block]] = defaultdict(list)
        self._alike: dict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)
        self.size = 0

    def blocks(self) -> dict[str, list[Block]]:
        for (name, time_dims, *_), rows in self._alike.items():
            numbers, values, *is_present = map(np.array, zip(*rows, strict=True))
            self._blocks[name].append(Block(numbers, values, time_dims, *is_present))
        return self._blocks

    def visit_column(self, column: Any, numbers: Integers, name: str, time_dims: int) -> None:
        """`column` has a row for each sample."""
        if not isinstance(column, torch.Tensor) or column.is_nested:
            self.visit_each(column, numbers, name, time_dims)
        elif (array := as_array(column)) is not None:
            self.size += array.nbytes
            if array.size and self._is_wanted(name):
                self._blocks[name].append(Block(numbers, array, time_dims))

    def visit_each(self, rows: Iterable[Any], numbers: Integers, name: str, time_dims: int) -> None:
        for number, row in zip(numbers.tolist(), rows, strict=True):
            self._visit(row, number, name, time_dims)

    def _visit(self, value: Any, number: int, name: str, time_dims: int) -> None:
        if value is None or isinstance(value, str | bytes):
            self.size += len(value or "")
            return
        is_nested = getattr(value, "is_nested", False)
        if not is_nested and (arrays := _as_arrays(value)):
            array = arrays[0]
            self.size += array.nbytes
            if array.size and self._is_wanted(name):
                kind = name, time_dims, array.shape, array.dtype, len(arrays)
                self._alike[kind].append((number, *arrays))
        elif is_non_tensor(value):
            self._visit(value.tolist(), number, name, time_dims)
        elif is_nested or isinstance(value, list | LazyStackedTensorDict):
            for item in value.tensordicts if isinstance(value, LazyStackedTensorDict) else value:
                self._visit(item, number, name, max(time_dims - 1, 0))
        else:
            time_dims = value.batch_dims if isinstance(value, TensorDictBase) else time_dims
            for key, part in parts_of(value).items():
                self._visit(part, number, below(name, key), time_dims)


def _as_arrays(value: Any) -> tuple[Array, ...]:
    """Its numbers, if it is an array. For a list with Nones in it, also which are present."""
    first, shape = _first_entry(value)
    # A list of tensors is no array, since they may differ in shape and dtype.
    if not isinstance(first, _PLAIN_NUMBERS if shape else _NUMBERS):
        return ()
    if (array := as_array(value)) is not None:
        return (array,)
    if not shape:
        return ()
    try:
        entries = np.array(_spread(value, shape), object).reshape(shape)
    except ValueError:  # its rows are uneven
        return ()
    is_present = np.array([entry is not None for entry in entries.flat]).reshape(shape)
    entries[~is_present] = first  # any number would do, and this one changes no dtype
    array = as_array(entries.tolist())
    return () if array is None or array.shape != shape else (array, is_present)


def _first_entry(value: Any) -> tuple[Any, tuple[int, ...]]:
    """The first that is not None, at any depth, and the lengths of the lists around it."""
    if not isinstance(value, list):
        return value, ()
    for first, shape in map(_first_entry, value):
        if first is not None:
            return first, (len(value), *shape)
    return None, ()


def _spread(value: Any, shape: tuple[int, ...]) -> Any:
    """With a row of Nones for each None that stands for a row."""
    if value is None:
        return np.full(shape, None).tolist()
    is_rows = len(shape) > 1 and isinstance(value, list)
    return [_spread(row, shape[1:]) for row in value] if is_rows else value

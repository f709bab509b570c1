"""From a flat batch of steps to episodes and slices, which have a dimension of time."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor

from indexer import Integers
from tdfs.data.batches import NotByColumnError, Ragged, Routes, Samples
from tdfs.data.collation import FieldTuple, collate_inside, collate_values
from tdfs.data.compat import opaque_stack
from tdfs.data.dicts import FieldKey, is_node
from tdfs.data.fields import Name
from tdfs.data.tensors import as_sample, fitted_node


def in_runs(steps: Samples, lengths: Integers, is_pad: torch.Tensor | None = None) -> Samples:
    """A sample for each run of steps. `is_pad` has a value for each step, and becomes a field."""
    batch = dense(steps)
    if batch is not None and is_pad is not None:
        put(batch, "is_pad", is_pad)

    def by_sample() -> Iterator[Any]:
        for start, stop in pairwise([0, *lengths.cumsum().tolist()]):
            if batch is not None:
                run = rows_of(batch, slice(start, stop))
            else:
                is_tuple, run = isinstance(steps[start], tuple), collate_inside(steps[start:stop])
                run = FieldTuple(run) if is_tuple else run
                if is_pad is not None:
                    put(run, "is_pad", is_pad[start:stop])
            yield as_sample(run) if isinstance(run, TensorDictBase) else run

    def by_column(keeps_ragged: bool) -> Any:
        if batch is None or (lengths != lengths[0]).any():
            raise NotByColumnError("their steps differ in number, fields or shapes")
        return folded(batch, len(lengths), int(lengths[0]))

    return Samples(routes=Routes(len(lengths), by_sample, by_column))


def dense(steps: Samples) -> Any:
    """The steps as one TensorDict or dict with a row for each, or None if they are not alike."""
    if not len(steps):
        return None
    batch = collate_inside(steps)
    has_rows = type(batch) is TensorDict and batch.batch_size[:1] == (len(steps),)
    return batch if has_rows or is_node(batch) else None


def put(batch: Any, key: Name, value: Any) -> None:
    """Sets a field of a TensorDict or a dict, in place."""
    if isinstance(batch, TensorDictBase):
        batch.set(key, value)
        return
    if not isinstance(batch, dict):
        kind = "tuple" if isinstance(batch, tuple) else type(batch).__name__
        raise TypeError(f"slices cannot add {key!r} to a {kind}; make that from the slices instead")
    *parents, last = map(FieldKey, [key] if isinstance(key, str) else key)
    for parent in parents:
        batch = batch.setdefault(parent, {})
    batch[last] = value


def rows_of(column: Any, rows: Any) -> Any:
    """Some rows of a batch, or one."""
    if isinstance(column, dict):
        return {key: rows_of(part, rows) for key, part in column.items()}
    is_uneven = isinstance(column, Ragged) and isinstance(rows, slice)
    return collate_values(column[rows]) if is_uneven else column[rows]


def folded(column: Any, count: int, length: int) -> Any:
    """With its first dimension as two. Tensors are not copied."""
    fold = partial(folded, count=count, length=length)
    if isinstance(column, torch.Tensor | np.ndarray):
        return column.reshape(count, length, *column.shape[1:])
    if isinstance(column, dict):
        return {key: fold(part) for key, part in column.items()}
    if type(column) is TensorDict:
        entries = {key: fold(part) for key, part in column.items()}
        return fitted_node(entries, (count, length, *column.batch_size[1:]), [None, *column.names])
    runs = [slice(start, start + length) for start in range(0, count * length, length)]
    if type(column) is list:
        return [column[run] for run in runs]
    if not is_non_tensor(column):
        raise NotByColumnError("the values of a field do not stack")
    if column.batch_dims > 1:
        return NonTensorStack(*(column[run] for run in runs))
    values = column.tolist()
    return NonTensorStack(*(opaque_stack(values[run]) for run in runs))

"""Turning samples into a batch, the same way whoever asks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch.utils.data._utils import collate as torch_collation

from tdfs.data.assembly import is_sample
from tdfs.data.samples import Samples
from tdfs.data.stacking import stack, stack_entries
from tdfs.data.tensors import is_numeric, to_tensor
from tdfs.data.transfer import Ragged


class FieldTuple(tuple[Any, ...]):
    """Some fields of a sample, which are collated as fields whoever collates them."""


def collate(samples: Iterable[Any]) -> Any:
    """One batch from samples, never padded or promoted.

    TensorDicts become a dense TensorDict if their keys, shapes and dtypes match, and a lazy
    stack otherwise. Other values are collated as torch does, but stay a list where torch would
    raise.
    """
    return _collate(samples, harmless_looks=0)


def collate_field(values: Sequence[Any]) -> Any:
    """JSON stays whole, as in a TensorDict. Torch would transpose it, if its lengths allowed."""
    if any(isinstance(value, list | dict) for value in values) and all(map(_is_json, values)):
        return list(values)
    return collate(values)


def _collate(samples: Iterable[Any], harmless_looks: int) -> Any:
    if isinstance(samples, TensorDictBase):
        return samples
    if isinstance(samples, Samples):
        batch = samples.untouched_batch(harmless_looks=harmless_looks)
        if batch is not None and (collated := batch.collated()) is not None:
            return collated
    items = list(samples)
    if all(isinstance(item, TensorDictBase) for item in items):
        return stack(items)
    if all(isinstance(item, FieldTuple) for item in items) and len(set(map(len, items))) == 1:
        return [collate_field(column) for column in zip(*items, strict=True)]
    return _collate_plain(items)


def _collate_plain(items: list[Any]) -> Any:
    first = items[0]
    if all(isinstance(item, torch.Tensor) or is_numeric(item) for item in items):
        tensors = list(map(to_tensor, items))
        dense = stack_entries(tensors)
        return Ragged(tensors) if dense is None else dense
    if all(isinstance(item, int | float) for item in items):
        return _collate_numbers(items)
    if all(isinstance(item, Mapping) and item.keys() == first.keys() for item in items):
        return {key: collate([item[key] for item in items]) for key in first}
    if all(isinstance(item, list | tuple) and len(item) == len(first) for item in items):
        columns = [collate(column) for column in zip(*items, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return items if isinstance(first, str | bytes) else Ragged(items)


def _collate_numbers(numbers: list[int | float]) -> Any:
    array = np.array(numbers)
    kinds = "f" if any(isinstance(number, float) for number in numbers) else "bi"
    pairs = zip(array.tolist(), numbers, strict=True)
    is_exact = array.dtype.kind in kinds and all(a == b or math.isnan(a) for a, b in pairs)
    return torch.from_numpy(array) if is_exact else numbers


def _is_json(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)


def _default_collation_hook(
    samples: Sequence[Any], *, collate_fn_map: dict[Any, Callable[..., Any]]
) -> Any:
    """Called by torch for any list of TensorDicts. Those that are not ours go on as before."""
    if isinstance(samples, Samples):
        return _collate(samples, harmless_looks=1)  # torch has just looked, to learn the type
    others = {kind: f for kind, f in collate_fn_map.items() if f is not _default_collation_hook}
    if isinstance(samples, TensorDictBase) or not any(map(_is_ours, samples)):
        return torch_collation.collate(samples, collate_fn_map=others)
    return collate(samples)


def _is_ours(sample: Any) -> bool:
    return is_sample(sample) or isinstance(sample, FieldTuple)


for _kind in (TensorDict, LazyStackedTensorDict, FieldTuple):
    torch_collation.default_collate_fn_map.setdefault(_kind, _default_collation_hook)

"""Stacking TensorDicts: densely where they are alike, lazily where not, never by padding."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from indexer.errors import TdfsError
from tdfs.data.opaque import is_opaque_stack, opaque_stack


def stack(samples: Sequence[TensorDictBase]) -> TensorDictBase:
    if not samples:
        return TensorDict({}, batch_size=[0])
    dense = stack_entries(samples)
    if dense is not None:
        return dense
    if len({sample.batch_dims for sample in samples}) > 1:
        sizes = sorted({tuple(sample.batch_size) for sample in samples})
        raise TdfsError(
            f"samples with the batch sizes {sizes} cannot be in one batch, because TensorDict "
            "stacks only equal numbers of batch dimensions; pass collate_fn=list"
        )
    return LazyStackedTensorDict(*samples, stack_dim=0)


def stack_entries(entries: Sequence[Any]) -> Any:
    """None if they differ in kind, keys, shape or dtype."""
    return _stack_alike(entries) if _are_alike(entries) else None


def interleave(batches: Sequence[Any], order: torch.Tensor) -> Any:
    """Rows `order` of dense batches laid end to end. None if their rows would not stack densely."""
    first = batches[0]
    if all(type(batch) is torch.Tensor and not batch.is_nested for batch in batches):
        is_alike = len({(batch.shape[1:], batch.dtype) for batch in batches}) == 1
        return torch.cat(list(batches))[order] if is_alike else None
    if all(map(is_opaque_stack, batches)):
        rows = [row for batch in batches for row in batch.tolist()]
        return opaque_stack(list(map(rows.__getitem__, order.tolist())))
    if any(type(batch) is not TensorDict for batch in batches):
        return None
    if len({(batch.batch_size[1:], frozenset(batch.keys())) for batch in batches}) > 1:
        return None
    entries = {key: interleave([b.get(key) for b in batches], order) for key in first.keys()}  # noqa: SIM118
    if any(entry is None for entry in entries.values()):
        return None
    names = first.names if any(first.names) else None
    return TensorDict(entries, batch_size=(len(order), *first.batch_size[1:]), names=names)


def _are_alike(entries: Sequence[Any]) -> bool:
    first = entries[0]
    if isinstance(first, torch.Tensor):
        return all(
            isinstance(other, torch.Tensor)
            and not other.is_nested
            and (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device)
            for other in entries
        )
    if is_non_tensor(first):
        return all(
            is_non_tensor(other) and other.batch_size == first.batch_size for other in entries
        )
    if not all(isinstance(other, TensorDict) for other in entries):
        return False
    keys = set(first.keys())
    if any(other.batch_size != first.batch_size or set(other.keys()) != keys for other in entries):
        return False
    return all(_are_alike([other.get(key) for other in entries]) for key in keys)


def _stack_alike(entries: Sequence[Any]) -> Any:
    first = entries[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(entries))
    if is_non_tensor(first):
        return NonTensorStack(*entries)
    return TensorDict(
        {key: _stack_alike([other.get(key) for other in entries]) for key in first.keys()},  # noqa: SIM118
        batch_size=(len(entries), *first.batch_size),
        names=[None, *first.names] if any(first.names) else None,
    )

"""Between torch's and tensordict's types and the writer's own."""

import io
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, is_tensorclass
from tensordict.utils import is_non_tensor

from indexer.codecs.dtypes import ITEM_SIZES
from tdfs.data.tensors import from_bytes
from tdfs.writing.errors import blaming
from tdfs.writing.values import NestedTensor, Node, Opaque, Settled, Stack, Tensor


def settle_torch(value: Any, path: tuple[str | int, ...] = ()) -> Settled:
    with blaming(path):
        if isinstance(value, torch.Tensor):
            return _nested_tensor(value) if value.is_nested else _tensor(value)
        if isinstance(value, NonTensorStack):
            return Opaque(value.tolist(), tuple(value.batch_size))
        if is_non_tensor(value):
            return Opaque(value.data)
        return _collection(value, path)


def torch_saved(value: Any) -> bytes:
    """What `torch.save` writes."""
    if isinstance(value, Tensor):
        value = from_bytes(np.frombuffer(bytearray(value.data), np.uint8), value.dtype, value.shape)
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _collection(value: Any, path: tuple[str | int, ...]) -> Node | Stack:
    if is_tensorclass(value):
        value = value.to_tensordict(retain_none=False)
    if isinstance(value, LazyStackedTensorDict):
        members = [_collection(member, (*path, n)) for n, member in enumerate(value.tensordicts)]
        return Stack(members, value.stack_dim, value.names[value.stack_dim])
    children = {key: settle_torch(child, (*path, key)) for key, child in value.items()}
    return Node(children, tuple(value.batch_size), tuple(value.names) if any(value.names) else ())


def _tensor(value: torch.Tensor) -> Tensor:
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        raise TypeError(f"shards cannot hold the dtype {dtype}")
    if value.layout is not torch.strided:
        raise TypeError(f"shards cannot hold the layout {value.layout}; use to_dense()")
    # One copy settles the device, the strides and any pending conjugation.
    flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
    flat.view(value.shape).copy_(value.detach())
    data = flat.view(torch.uint8).numpy().tobytes() if value.numel() else b""
    return Tensor(dtype, tuple(value.shape), data)


def _nested_tensor(value: torch.Tensor) -> NestedTensor:
    parts = list(map(_tensor, value.unbind()))
    table = (len(parts[0].shape), *(dim for part in parts for dim in part.shape))
    return NestedTensor(parts[0].dtype, table, b"".join(part.data for part in parts))

"""Telling what the values in a user's sample are. Only those that are torch's import it."""

import io
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from indexer import (
    ITEM_SIZES,
    MAX_KEY_DEPTH,
    Branch,
    Field,
    Opaque,
    PickleNeededError,
    RawNestedTensor,
    RawTensor,
    Saver,
    Stack,
    Typed,
    to_json,
)
from tdfs.writing.target import ALLOW_PICKLE, FieldPath, blaming

if TYPE_CHECKING:
    import torch


def typed(value: Any) -> Typed:
    """What a value is by its type alone. The entries of a dict are left as they are."""
    if isinstance(value, Typed):
        return value
    if is_torch(value):
        return _from_torch(value, ())
    if isinstance(value, Mapping) and _holds_more_than_json(value):
        return branch_of(value)
    is_number = isinstance(value, float | complex) or (
        isinstance(value, int) and -(1 << 63) <= value < 1 << 63
    )
    if is_number or isinstance(value, np.ndarray | np.generic):
        if np.ma.is_masked(value):
            raise TypeError("a masked array would lose its mask; write data and mask apart")
        array = np.asarray(value)
        if array.dtype.name in ITEM_SIZES:
            native = array if array.dtype.isnative else array.astype(array.dtype.name)
            return RawTensor(array.dtype.name, array.shape, native.tobytes())
    return Opaque(value)


def branch_of(entries: Mapping[Any, Any]) -> Branch:
    """A tuple is a nested key, as in a TensorDict."""
    node = Branch()
    below: dict[str, dict[tuple[str, ...], Any]] = {}
    for key, value in entries.items():
        path = key if isinstance(key, tuple) and key else (key,)
        if not all(isinstance(step, str) for step in path):
            raise TypeError(f"the key {key!r} is not a string")
        if path[0] in node.children or (len(path) == 1 and path[0] in below):
            raise ValueError(f"the key {path[0]!r} is given twice")
        if len(path) == 1:
            node.children[path[0]] = value
        else:
            below.setdefault(path[0], {})[path[1:]] = value
    node.children |= {key: branch_of(nested) for key, nested in below.items()}
    return node


def decoded(field: Field, data: bytes, allow_pickle: bool) -> Typed:
    """What the Dataset would decode from a file."""
    from tdfs.decoding.fields import Decoder

    parse = Decoder(True, allow_pickle).for_field(field, field.name).parse
    try:
        value = parse(data) if parse else data
    except PickleNeededError as error:
        raise ValueError(f"{error}. If you trust it, pass {ALLOW_PICKLE}.") from None
    return typed(value) if is_torch(value) or hasattr(value, "dtype") else Opaque(value)


def is_torch(value: Any) -> bool:
    """Whether it is a tensor or a TensorDict, which it cannot be before they are imported."""
    torch, tensordict = sys.modules.get("torch"), sys.modules.get("tensordict")
    return bool(torch and isinstance(value, torch.Tensor)) or bool(
        tensordict and tensordict.is_tensor_collection(type(value))
    )


def check_depth(path: FieldPath) -> None:
    if len(path) >= MAX_KEY_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_KEY_DEPTH}")


def _holds_more_than_json(entries: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str | tuple) for key in entries):
        return False
    try:
        to_json(entries)
    except TypeError:
        return True
    return False


def _from_torch(value: Any, path: FieldPath) -> Typed:
    import tensordict
    import torch

    with blaming(path):
        if isinstance(value, torch.Tensor):
            return _nested_tensor(value) if value.is_nested else _tensor(value)
        if isinstance(value, tensordict.NonTensorStack):
            return Opaque(value.tolist(), tuple(value.batch_size))
        if tensordict.utils.is_non_tensor(value):
            return Opaque(value.data)
        return _collection(value, path)


def _collection(value: Any, path: FieldPath) -> Branch | Stack:
    import tensordict

    if tensordict.is_tensorclass(value):
        value = value.to_tensordict(retain_none=False)
    if isinstance(value, tensordict.LazyStackedTensorDict):
        members = [_collection(member, (*path, n)) for n, member in enumerate(value.tensordicts)]
        return Stack(members, value.stack_dim, value.names[value.stack_dim])
    children = {key: _from_torch(child, (*path, key)) for key, child in value.items()}
    return Branch(children, tuple(value.batch_size), tuple(value.names) if any(value.names) else ())


def _tensor(value: "torch.Tensor") -> RawTensor:
    import torch

    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        raise TypeError(f"shards cannot hold the dtype {dtype}")
    if value.layout is not torch.strided:
        raise TypeError(f"shards cannot hold the layout {value.layout}; use to_dense()")
    # One copy settles the device, the strides and any pending conjugation.
    flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
    flat.view(value.shape).copy_(value.detach())
    data = flat.view(torch.uint8).numpy().tobytes() if value.numel() else b""
    return RawTensor(dtype, tuple(value.shape), data)


def _nested_tensor(value: "torch.Tensor") -> RawNestedTensor:
    parts = list(map(_tensor, value.unbind()))
    table = (len(parts[0].shape), *(dim for part in parts for dim in part.shape))
    return RawNestedTensor(parts[0].dtype, table, b"".join(part.data for part in parts))


def as_tensor(value: RawTensor) -> Any:
    from tdfs.data.tensors import from_bytes

    return from_bytes(np.frombuffer(bytearray(value.data), np.uint8), value.dtype, value.shape)


def _torch_save(value: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(as_tensor(value) if isinstance(value, RawTensor) else value, file)
    return file.getvalue()


SAVER = Saver(typed, _torch_save)

"""Small conversions into torch's and tensordict's types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

_SCALARS = {str, bytes}


def from_bytes(raw: NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Shares memory with `raw`."""
    if not raw.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(raw).view(getattr(torch, dtype)).view(shape)


def is_numeric(value: Any) -> bool:
    """Whether it is a NumPy value of a dtype that torch has."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in "?bBhHiIlLqQefdFD"


def to_tensor(value: Any) -> Any:
    """The caller's own copy of a NumPy value, as a tensor if it can be one."""
    if is_numeric(value):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return value.copy() if isinstance(value, np.ndarray) else value


def stack_arrays(arrays: Sequence[Any]) -> torch.Tensor | None:
    """None unless all are numeric, and alike in shape and dtype."""
    first = arrays[0]
    if not is_numeric(first) or any(
        type(other) is not type(first) or other.shape != first.shape or other.dtype != first.dtype
        for other in arrays
    ):
        return None
    return torch.from_numpy(np.array(arrays, first.dtype.newbyteorder("="), order="C"))


def is_opaque(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and not is_tensor_collection(value)


def entry(value: Any, batch: Sequence[int] = ()) -> Any:
    """What to store in a TensorDict so that it gives `value` back unchanged."""
    return NonTensorData(data=value, batch_size=batch) if is_opaque(value) else value


def opaque_stack(values: Sequence[Any]) -> NonTensorStack:
    if set(map(type, values)) <= _SCALARS:
        return NonTensorStack(*values)  # wraps them faster than we could
    return NonTensorStack(*(NonTensorData(data=value, batch_size=()) for value in values))


def node_of(values: Mapping[str, Any]) -> TensorDict:
    return TensorDict({key: entry(value) for key, value in values.items()}, batch_size=())

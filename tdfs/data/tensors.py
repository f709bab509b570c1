"""Small conversions into torch's and tensordict's types."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, TensorDict, TensorDictBase, is_tensor_collection, unravel_key

from tdfs.data.compat import unchecked_tensordict

_TORCH_TYPECODES = "?bBhHiIlLqQefdFD"  # of the NumPy dtypes that torch has too
_IN_NUMPY = frozenset(np.dtype(code).name for code in _TORCH_TYPECODES)
_MARK = "_is_tdfs_sample"
_shape_and_dtype = attrgetter("shape", "dtype")


def from_bytes(raw: NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Shares memory with `raw`."""
    if not raw.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    if dtype in _IN_NUMPY:  # torch's views make a batch of small rows a tenth slower
        return torch.from_numpy(raw.view(dtype).reshape(shape))
    return torch.from_numpy(raw).view(getattr(torch, dtype)).view(shape)


def is_numeric(value: Any) -> bool:
    """Whether it is a NumPy value of a dtype that torch has."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in _TORCH_TYPECODES


def to_tensor(value: Any) -> Any:
    """The caller's own copy of a NumPy value, as a tensor if it can be one."""
    if is_numeric(value):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return value.copy() if isinstance(value, np.ndarray) else value


def from_arrays(values: list[Any]) -> torch.Tensor | list[Any]:
    """One tensor if all are numeric and alike in shape and dtype, or else `to_tensor` of each."""
    kinds, first = set(map(type, values)), values[0]
    if not any(issubclass(kind, np.ndarray | np.generic) for kind in kinds):
        return values
    if len(kinds) == 1 and is_numeric(first) and len(set(map(_shape_and_dtype, values))) == 1:
        return torch.from_numpy(np.array(values, first.dtype.newbyteorder("="), order="C"))
    return list(map(to_tensor, values))


def is_opaque(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and not is_tensor_collection(value)


def entry(value: Any, batch: Sequence[int] = ()) -> Any:
    """What to store in a TensorDict so that it gives `value` back unchanged."""
    return NonTensorData(data=value, batch_size=batch) if is_opaque(value) else value


def flat_key(name: Any) -> Any:
    """As in a TensorDict, `("a",)` is "a", and `(("a", "b"), "c")` is `("a", "b", "c")`."""
    return (unravel_key(name) or name) if isinstance(name, tuple) else name


def node_of(values: Mapping[str, Any]) -> TensorDict:
    return TensorDict({key: entry(value) for key, value in values.items()}, batch_size=())


def fitted_node(
    entries: dict[Any, Any], batch_size: Sequence[int], names: Sequence[str | None]
) -> TensorDict:
    """A TensorDict of entries that stacking has made to fit it."""
    if not any(names):
        return unchecked_tensordict(entries, torch.Size(batch_size))
    return TensorDict(entries, batch_size, names=list(names))


def as_sample(sample: TensorDictBase) -> TensorDictBase:
    setattr(sample, _MARK, True)
    return sample


def is_sample(value: Any) -> bool:
    """Whether tdfs made this TensorDict, and so decides how it is collated."""
    return hasattr(value, _MARK)

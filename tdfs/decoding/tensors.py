"""From NumPy's values to torch's, and the options under which decoders make tensors."""

import io
import warnings
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, TensorDict

from indexer.decoders.base import DecodeOptions
from indexer.errors import TdfsWarning
from indexer.schema import Field, FieldName

_TORCH_TYPECODES = "?bBhHiIlLqQefdFD"  # of the NumPy dtypes that torch has too
_shape_and_dtype = attrgetter("shape", "dtype")


@dataclass(frozen=True)
class TorchOptions(DecodeOptions):
    """Makes a dataset's values, and gives each warning about them once."""

    _warned: set[tuple[FieldName, str]] = dataclass_field(default_factory=set, compare=False)

    def warn(self, field: Field, message: str) -> None:
        if (field.name, message) not in self._warned:
            self._warned.add((field.name, message))
            warnings.warn(
                f"field {'/'.join(field.name)!r}: {message}. To decode it another way, pass a "
                "function in decode=",
                TdfsWarning,
                stacklevel=2,
            )

    def tensor(self, raw: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        return from_bytes(np.frombuffer(bytearray(raw), np.uint8), dtype, shape)

    def group(self, arrays: dict[str, Any]) -> TensorDict:
        values = {name: to_tensor(array) for name, array in arrays.items()}
        entries = {n: v if torch.is_tensor(v) else NonTensorData(data=v) for n, v in values.items()}
        return TensorDict(entries, batch_size=())

    def nested(self, tensors: list[Any]) -> torch.Tensor:
        return torch.nested.nested_tensor(tensors)

    def stack(self, lists: Any, shape: tuple[int, ...]) -> Any:
        if not shape or not shape[0]:
            return NonTensorData(data=lists, batch_size=shape)
        if not isinstance(lists, list) or len(lists) != shape[0]:
            raise ValueError(f"it does not hold {shape[0]} values")
        return NonTensorStack(*(self.stack(item, shape[1:]) for item in lists))

    def load_torch(self, raw: bytes) -> Any:
        return torch.load(io.BytesIO(raw), "cpu", weights_only=not self.allow_pickle)


def from_bytes(raw: NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Shares memory with `raw`."""
    if not raw.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(raw).view(getattr(torch, dtype)).view(shape)


def from_column(values: NDArray[Any], dtype: str) -> torch.Tensor:
    """Shares memory with `values`, which are void if NumPy lacks the dtype."""
    if values.dtype.kind == "V":
        return from_bytes(values.reshape(-1).view(np.uint8), dtype, values.shape)
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def is_numeric(value: Any) -> bool:
    """Whether it is a NumPy value of a dtype that torch has."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in _TORCH_TYPECODES


def to_tensor(value: Any) -> Any:
    """The caller's own copy of a NumPy value, as a tensor if it can be one."""
    if is_numeric(value):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return value.copy() if isinstance(value, np.ndarray) else value


def to_tensors(value: Any) -> Any:
    """`to_tensor`, also inside lists."""
    return list(map(to_tensors, value)) if isinstance(value, list) else to_tensor(value)


def from_arrays(values: list[Any]) -> torch.Tensor | list[Any]:
    """One tensor if all are numeric and alike in shape and dtype, or else `to_tensor` of each."""
    kinds = set(map(type, values))
    if not any(issubclass(kind, np.ndarray | np.generic) for kind in kinds):
        return values
    first = values[0]
    if len(kinds) == 1 and is_numeric(first) and len(set(map(_shape_and_dtype, values))) == 1:
        return torch.from_numpy(np.array(values, first.dtype.newbyteorder("="), order="C"))
    return list(map(to_tensor, values))

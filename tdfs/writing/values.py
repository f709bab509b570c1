"""A sample on its way to a shard, in terms that need no torch.

The classes here are values whose type is settled, because they come from a TensorDict or a
shard. Anything else in a sample is a plain Python value, which each target reads its own way.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import limits
from indexer.codecs.dtypes import ITEM_SIZES, numpy_dtype

Shape: TypeAlias = tuple[int, ...]
BYTES = (bytes, bytearray, memoryview)


@dataclass
class Tensor:
    dtype: str
    shape: Shape
    data: bytes

    @property
    def is_numpy(self) -> bool:
        """Whether NumPy has its dtype."""
        return numpy_dtype(self.dtype).name == self.dtype

    def array(self) -> NDArray[Any]:
        if not self.is_numpy:
            raise TypeError(f"NumPy has no {self.dtype}")
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass
class NestedTensor:
    dtype: str
    table: Shape  # the rank, then each component's shape
    data: bytes


@dataclass
class Opaque:
    """Non-tensor data. With a `batch`, it is nested lists with a value for each element."""

    value: Any
    batch: Shape = ()


@dataclass
class Encoded:
    """The bytes of a file, of the kind that `extension` names."""

    data: bytes
    extension: str


@dataclass
class Node:
    children: dict[str, Any] = field(default_factory=dict)
    batch: Shape = ()
    dim_names: tuple[str | None, ...] = ()


@dataclass
class Stack:
    """A lazy stack."""

    members: list["Node | Stack"]
    dim: int
    dim_name: str | None


Settled: TypeAlias = Tensor | NestedTensor | Opaque | Encoded | Node | Stack


class Sample(NamedTuple):
    content: Node | Stack
    key: str | None
    number: int  # stands in for the key where one is needed
    is_copy: bool = False  # read from a shard, so no name in it asks for an encoding


def settle(value: Any) -> Settled:
    """What a value is by its type alone. The entries of a dict are left as they are."""
    if isinstance(value, Settled):
        return value
    if is_torch(value):
        from tdfs.writing.tensordicts import settle_torch

        return settle_torch(value)
    if isinstance(value, Mapping) and _holds_more_than_json(value):
        return node_of(value)
    is_number = isinstance(value, float | complex) or (
        isinstance(value, int) and -(1 << 63) <= value < 1 << 63
    )
    if is_number or isinstance(value, np.ndarray | np.generic):
        if np.ma.is_masked(value):
            raise TypeError("a masked array would lose its mask; write data and mask apart")
        array = np.asarray(value)
        if array.dtype.name in ITEM_SIZES:
            native = array if array.dtype.isnative else array.astype(array.dtype.name)
            return Tensor(array.dtype.name, array.shape, native.tobytes())
    return Opaque(value)


def node_of(entries: Mapping[Any, Any]) -> Node:
    """A tuple is a nested key, as in a TensorDict."""
    node = Node()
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
    node.children |= {key: node_of(nested) for key, nested in below.items()}
    return node


def is_torch(value: Any) -> bool:
    """Whether it is a tensor or a TensorDict, which it cannot be before they are imported."""
    torch, tensordict = sys.modules.get("torch"), sys.modules.get("tensordict")
    return bool(torch and isinstance(value, torch.Tensor)) or bool(
        tensordict and tensordict.is_tensor_collection(type(value))
    )


def check_depth(path: tuple[str | int, ...]) -> None:
    if len(path) >= limits.KEY_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {limits.KEY_DEPTH}")


def to_json(value: Any) -> bytes:
    """Raises `TypeError` for what would come back as something else, tuples aside."""
    text = json.dumps(value, separators=(",", ":"), default=_json_scalar)
    _check_json_keys(value)
    return text.encode()


def _json_scalar(value: Any) -> Any:
    if isinstance(value, np.generic) and isinstance(value.item(), int | float):
        return value.item()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def _check_json_keys(value: Any) -> None:
    if isinstance(value, dict):
        if strange := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"JSON would turn the key {strange[0]!r} into a string")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, dict | list | tuple):
                _check_json_keys(item)


def _holds_more_than_json(entries: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str | tuple) for key in entries):
        return False
    try:
        to_json(entries)
    except TypeError:
        return True
    return False

"""The values that codecs give and take, in terms that need no torch.

The `Typed` classes are values whose type is known, because they come from a TensorDict or a shard.
What only torch can do is handed in: by a `ValueMaker`.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.decoders.base import PickleNeededError as PickleNeededError
from indexer.decoders.dtypes import numpy_dtype
from indexer.schema import Field

Parse: TypeAlias = Callable[[bytes], Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass
class RawTensor:
    """The bytes of a tensor, with torch's name for its dtype."""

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
class RawNestedTensor:
    """The bytes of a nested tensor's components, one after another."""

    dtype: str
    table: Shape  # the rank, then each component's shape
    data: bytes


@dataclass
class Opaque:
    """Non-tensor data. With a `batch`, it is nested lists with a value for each element."""

    value: Any
    batch: Shape = ()


@dataclass
class FileBytes:
    """The bytes of a file, of the kind that `extension` names."""

    data: bytes
    extension: str


@dataclass
class Branch:
    """A TensorDict or a dict of fields. Its children may still be plain Python values."""

    children: dict[str, Any] = field(default_factory=dict)
    batch: Shape = ()
    dim_names: tuple[str | None, ...] = ()


@dataclass
class Stack:
    """A lazy stack."""

    members: list["Branch | Stack"]
    dim: int
    dim_name: str | None


Typed: TypeAlias = RawTensor | RawNestedTensor | Opaque | FileBytes | Branch | Stack


@dataclass(frozen=True)
class ValueMaker:
    """What a reader wants parsed values to be. This one makes no tensors; the Dataset's does.

    Attributes:
        allow_pickle: Whether to load pickles.
        keeps_images: Whether an image stays a Pillow image, and does not become its pixels.
        keeps_channels: Whether an image's pixels have its own channels, and not three.
    """

    allow_pickle: bool = False
    keeps_images: bool = False
    keeps_channels: bool = False

    def check_pickle(self) -> None:
        """The one gate that comes before anything is unpickled."""
        if not self.allow_pickle:
            raise PickleNeededError

    def unpickle(self, raw: bytes) -> Any:
        self.check_pickle()
        return pickle.loads(raw)

    def warn(self, about: Field, message: str) -> None:
        """Is told, for each value, what that leaves out of the stored bytes."""

    def item(self, value: Any) -> Any:
        """An array or image that is one of several in a field."""
        return value

    def group(self, arrays: dict[str, NDArray[Any]]) -> Any:
        return arrays

    def tensor(self, value: RawTensor) -> Any:
        return value

    def nested_tensor(self, value: RawNestedTensor) -> Any:
        return value

    def torch_load(self, raw: bytes, *, weights_only: bool) -> Any:
        return raw

"""A dict or a TensorDict as the fields of a `Sample`. Only torch's own values import torch."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.decoders.dtypes import ITEM_SIZES
from indexer.limits import MAX_KEY_DEPTH
from indexer.schema import KEY_FIELD, Field, Kind
from tdfs.writing.base import NESTED, FieldPath, FieldValues, refusing

if TYPE_CHECKING:
    import torch

# The file that a value's name asks for, if it asks for one.
AsFile: TypeAlias = Callable[[FieldPath, Any], bytes | None]

# webdataset adds the last two to say where it read a sample, which is not true of the copy.
_NOT_FIELDS = ((KEY_FIELD,), ("__url__",), ("__local_path__",))
_NOT_IN_NUMPY = ("bfloat", "float8", "complex32")


def key_of(sample: Any) -> str | None:
    field, entries = typed((), sample) if is_torch(sample) else (None, sample)
    key = entries.get(KEY_FIELD) if field is None or field.is_branch else None
    if is_torch(key):
        field, key = typed((), key)
        if field.kind == Kind.VALUE and field.shape:
            raise TypeError("it is a batch of samples; use extend, or loop over it and write each")
    if not isinstance(key, str | int | np.integer | os.PathLike | None):
        raise TypeError(f"{KEY_FIELD} must be text or a whole number")
    return None if key is None else str(key)


def flatten(value: Any, path: FieldPath = (), as_file: AsFile | None = None) -> FieldValues:
    """Parents come before children. `as_file` is asked about all that is not in a TensorDict."""
    with refusing(path):
        if len(path) >= MAX_KEY_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_KEY_DEPTH}")
        if path and as_file and (file := as_file(path, value)) is not None:
            return [(Field(path, Kind.FILE), file)]
        field, data = typed(path, value)
        if not field.is_branch:
            if not path:
                raise TypeError("it is non-tensor data alone, with no fields")
            return [(field, data)]
    values: FieldValues = [(field, None)]
    as_file = None if is_torch(value) else as_file
    for key, entry in data.items():
        if (*path, key) not in _NOT_FIELDS:
            values += flatten(entry, (*path, key), as_file)
    return values


def typed(path: FieldPath, value: Any) -> tuple[Field, Any]:
    """What a value is by its type alone. A branch comes with a dict of its entries."""
    if is_torch(value):
        return _from_torch(path, value)
    if isinstance(value, Mapping) and (not path or _holds_more_than_json(value)):
        return Field(path, Kind.NODE), _entries(value)
    is_number = isinstance(value, float | complex) or (
        isinstance(value, int) and -(1 << 63) <= value < 1 << 63
    )
    if is_number or isinstance(value, np.ndarray | np.generic):
        if np.ma.is_masked(value):
            raise TypeError("a masked array would lose its mask; write data and mask apart")
        array = np.asarray(value)
        if (dtype := array.dtype.name) in ITEM_SIZES:
            native = array if array.dtype.isnative else array.astype(dtype)
            return Field(path, Kind.NUMBERS, dtype, array.shape), native
    return Field(path, Kind.VALUE), value


def is_torch(value: Any) -> bool:
    """Whether it is a tensor or a TensorDict, which it cannot be before they are imported."""
    kind: type = type(value)
    return _is_torch_type(kind)


@lru_cache(256)
def _is_torch_type(kind: type) -> bool:
    torch, tensordict = sys.modules.get("torch"), sys.modules.get("tensordict")
    return bool(torch and issubclass(kind, torch.Tensor)) or bool(
        tensordict and tensordict.is_tensor_collection(kind)
    )


def is_pillow(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(value, pillow.Image))


def numpy_lacks(dtype: str) -> bool:
    return dtype.startswith(_NOT_IN_NUMPY)


def tensor_bytes(tensor: "torch.Tensor") -> NDArray[np.uint8]:
    """Flat, and in the tensor's own memory if that is dense."""
    import torch

    if not tensor.numel():
        return np.empty(0, np.uint8)
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Even a contiguous tensor may have any stride where its size is 1.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def to_tensor(field: Field, array: NDArray[Any]) -> "torch.Tensor":
    import torch

    dtype = getattr(torch, field.dtype)
    if not array.size:
        return torch.empty(field.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).view(field.shape)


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


class _Subtree(dict[tuple[str, ...], Any]):
    """The entries whose nested keys start alike, by the rest of each key."""


def _entries(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """A tuple is a nested key, as in a TensorDict."""
    entries: dict[str, Any] = {}
    for key, value in mapping.items():
        path = key if isinstance(key, tuple) and key else (key,)
        if not all(isinstance(step, str) for step in path):
            raise TypeError(f"the key {key!r} is not a string")
        if path[0] in entries and not (path[1:] and isinstance(entries[path[0]], _Subtree)):
            raise ValueError(f"the key {path[0]!r} is given twice")
        if path[1:]:
            entries.setdefault(path[0], _Subtree())[path[1:]] = value
        else:
            entries[path[0]] = value
    return entries


def _from_torch(path: FieldPath, value: Any) -> tuple[Field, Any]:
    import tensordict
    import torch

    if isinstance(value, torch.Tensor):
        return _nested_tensor(path, value) if value.is_nested else _tensor(path, value)
    if isinstance(value, tensordict.NonTensorStack):
        return Field(path, Kind.VALUE, "", tuple(value.batch_size)), value.tolist()
    if tensordict.utils.is_non_tensor(value):
        return Field(path, Kind.VALUE), value.data
    if tensordict.is_tensorclass(value):
        value = value.to_tensordict(retain_none=False)
    if isinstance(value, tensordict.LazyStackedTensorDict):
        dim = value.stack_dim
        members = dict(enumerate(value.tensordicts))
        return Field(path, Kind.STACK, "", (dim,), (value.names[dim],)), members
    names = tuple(value.names) if any(value.names) else ()
    return Field(path, Kind.NODE, "", tuple(value.batch_size), names), dict(value.items())


def _tensor(path: FieldPath, value: "torch.Tensor") -> tuple[Field, NDArray[Any]]:
    import torch

    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        raise TypeError(f"shards cannot hold the dtype {dtype}")
    if value.layout is not torch.strided:
        raise TypeError(f"shards cannot hold the layout {value.layout}; use to_dense()")
    array = tensor_bytes(value).view(f"V{ITEM_SIZES[dtype]}" if numpy_lacks(dtype) else dtype)
    return Field(path, Kind.TENSOR, dtype, tuple(value.shape)), array.reshape(value.shape)


def _nested_tensor(path: FieldPath, value: "torch.Tensor") -> tuple[Field, bytes]:
    fields, arrays = zip(*(_tensor(path, part) for part in value.unbind()), strict=True)
    shapes = (len(fields[0].shape), *(dim for field in fields for dim in field.shape))
    return Field(path, NESTED, fields[0].dtype, shapes), b"".join(a.tobytes() for a in arrays)

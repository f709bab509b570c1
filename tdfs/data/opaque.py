"""A batch's strings, bytes and other values that are not tensors, as one entry of a TensorDict."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import LinkedList

_SCALARS = {str, bytes}
_NEED_NO_MEMBERS = frozenset({"__class__", "batch_dims", "batch_size", "tolist"})


def opaque_stack(values: Sequence[Any]) -> NonTensorStack:
    """For one value or more."""
    stack = object.__new__(_DeferredStack)
    _state(stack)["values"] = values
    return stack


def is_opaque_stack(value: Any) -> bool:
    """Whether `opaque_stack(value.tolist())` is its equal."""
    is_stack = type(value) in (NonTensorStack, _DeferredStack)
    return is_stack and value.batch_dims == 1 and value.batch_size[0] > 0


class _DeferredStack(NonTensorStack):  # type: ignore[misc]
    """A NonTensorStack wraps each value in a TensorDict, which costs more than reading it.

    This one gives its size and its values, and becomes an ordinary one when asked for more.
    """

    batch_dims = 1

    @property
    def batch_size(self) -> torch.Size:
        return torch.Size([len(_state(self)["values"])])

    def tolist(self, *, as_linked_list: bool = False, **_: Any) -> list[Any]:
        values = _state(self)["values"]
        return LinkedList(values, td=self) if as_linked_list else list(values)

    def __getattribute__(self, name: str) -> Any:
        if name in _NEED_NO_MEMBERS:
            return object.__getattribute__(self, name)
        _make_ordinary(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _make_ordinary(self)
        setattr(self, name, value)


def _make_ordinary(stack: _DeferredStack) -> None:
    # It has no values if tensordict is building another stack of the same type.
    if values := _state(stack).get("values"):
        if not set(map(type, values)) <= _SCALARS:  # tensordict wraps those faster
            values = [NonTensorData(data=value, batch_size=()) for value in values]
        object.__setattr__(stack, "__dict__", vars(NonTensorStack(*values)))
    object.__setattr__(stack, "__class__", NonTensorStack)


def _state(stack: _DeferredStack) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(stack, "__dict__")
    return state

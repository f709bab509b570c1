"""Every use of a private part of torch or tensordict, each kept because it was measured.

The shortcuts through tensordict depend on how its objects are laid out, so a release that is not
in `CHECKED_TENSORDICTS` gets the public calls instead. To add one, run tests/data against it.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import tensordict
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.utils.data._utils import collate as torch_collation

CHECKED_TENSORDICTS = frozenset(
    {"0.14.0", "0.14.1", "0.14.2", "0.14.3", "0.16.1"}
    | {"0.15.0", "0.15.1", "0.15.2", "0.15.3", "0.15.6", "0.15.7"}
)

_SCALARS = {str, bytes}
_NEED_NO_MEMBERS = frozenset({"__class__", "batch_dims", "batch_size", "tolist"})

_log = logging.getLogger("tdfs.read")


def claim_default_collation(
    kinds: Sequence[type], is_ours: Callable[[Any], bool], collate: Callable[[Any], Any]
) -> None:
    """Have torch's `default_collate` pass on the lists of these types for which `is_ours` holds."""

    def hook(samples: Any, *, collate_fn_map: dict[Any, Callable[..., Any]]) -> Any:
        if is_ours(samples):
            return collate(samples)
        others = {kind: f for kind, f in collate_fn_map.items() if f is not hook}
        return torch_collation.collate(samples, collate_fn_map=others)

    for kind in kinds:
        torch_collation.default_collate_fn_map.setdefault(kind, hook)


def shared_bytes(size: int) -> torch.Tensor:
    """Uninitialised shared memory. `share_memory_` copies into it first, in twice the time."""
    if allocate := getattr(torch.UntypedStorage, "_new_shared", None):
        return torch.empty(0, dtype=torch.uint8).set_(allocate(size))
    shared: torch.Tensor = torch.empty(size, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
    return shared


def unchecked_tensordict(entries: dict[Any, Any], batch_size: torch.Size) -> TensorDict:
    """For entries that are known to fit. Checking them would build every deferred stack."""
    if tensordict.__version__ in CHECKED_TENSORDICTS:
        return TensorDict._new_unsafe(entries, batch_size)
    return TensorDict(entries, batch_size)


def opaque_stack(values: Sequence[Any]) -> NonTensorStack:
    """One or more strings, bytes or other values that are not tensors, as an entry of a batch."""
    if tensordict.__version__ not in CHECKED_TENSORDICTS:
        _log.debug("wrapping %d values one by one for an unknown tensordict", len(values))
        return _ordinary_stack(values)
    stack = object.__new__(_DeferredStack)
    _state(stack)["values"] = values
    return stack


def is_opaque_stack(value: Any) -> bool:
    """Whether `opaque_stack(value.tolist())` is its equal."""
    is_stack = type(value) in (NonTensorStack, _DeferredStack)
    return is_stack and value.batch_dims == 1 and value.batch_size[0] > 0


def _ordinary_stack(values: Sequence[Any]) -> NonTensorStack:
    if not set(map(type, values)) <= _SCALARS:  # tensordict wraps those faster
        values = [NonTensorData(data=value, batch_size=()) for value in values]
    return NonTensorStack(*values)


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
        return tensordict.utils.LinkedList(values, td=self) if as_linked_list else list(values)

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
        object.__setattr__(stack, "__dict__", vars(_ordinary_stack(values)))
    object.__setattr__(stack, "__class__", NonTensorStack)


def _state(stack: _DeferredStack) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(stack, "__dict__")
    return state

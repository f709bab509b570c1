"""Every use of a private part of torch or tensordict, each kept because it was measured.

The shortcuts through tensordict depend on how its objects are laid out. They are tried once, on
import, and the public calls take their place if they do not give what those give.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensordict
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.utils.data._utils.collate import default_collate_fn_map

from indexer.errors import TdfsWarning

_NO_DIMENSIONS = torch.Size()
_WRAPPED = vars(NonTensorData(data="", batch_size=()))
_SCALARS = {str, bytes}
_NEED_NO_MEMBERS = frozenset(
    {"__class__", "__dataclass_fields__", "batch_dims", "batch_size", "tolist"}
    | {"__deepcopy__", "_clone", "copy", "update", "_apply_nest"}
)


def register_collation(kind: type, collate: Callable[[Any], Any]) -> None:
    """Have torch's `default_collate` pass on each list that starts with an instance of `kind`."""
    default_collate_fn_map[kind] = lambda samples, *, collate_fn_map: collate(samples)
    # Torch takes the first type that fits, and tensordict's own fits tdfs's samples too.
    for other in [other for other in default_collate_fn_map if isinstance(TensorDict(), other)]:
        default_collate_fn_map[other] = default_collate_fn_map.pop(other)


def shared_bytes(size: int) -> torch.Tensor:
    """Uninitialised shared memory. `share_memory_` copies into it first, in twice the time."""
    if allocate := getattr(torch.UntypedStorage, "_new_shared", None):
        return torch.empty(0, dtype=torch.uint8).set_(allocate(size))
    shared: torch.Tensor = torch.empty(size, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
    return shared


def unchecked_tensordict(
    entries: dict[Any, Any], batch_size: Sequence[int], names: Sequence[str | None] = ()
) -> TensorDict:
    """For entries that are known to fit. Checking them would build every deferred stack."""
    if names and any(names):
        return TensorDict(entries, batch_size, names=list(names))
    if _HAS_SHORTCUTS:
        return TensorDict._new_unsafe(entries, torch.Size(batch_size))
    return TensorDict(entries, batch_size)


def non_tensor(value: Any, batch_size: Sequence[int] = ()) -> NonTensorData:
    """What a TensorDict gives back as `value`. The constructor is slower than a read."""
    if _HAS_SHORTCUTS and not batch_size and type(value) in _SCALARS:
        return _wrapped(value)
    return NonTensorData(data=value, batch_size=batch_size)


def text_tensordict(values: dict[str, str | bytes]) -> TensorDict:
    """With no batch dimensions."""
    if not _HAS_SHORTCUTS:
        return TensorDict({key: non_tensor(value) for key, value in values.items()})
    return TensorDict._new_unsafe({k: _wrapped(v) for k, v in values.items()}, _NO_DIMENSIONS)


def opaque_stack(values: Sequence[Any]) -> NonTensorStack:
    """One or more values as an entry of a batch, which gives them back as a list."""
    return _deferred_stack(values) if _HAS_SHORTCUTS else _ordinary_stack(values)


def is_opaque_stack(value: Any) -> bool:
    """Whether `opaque_stack(value.tolist())` is its equal."""
    is_stack = type(value) in (NonTensorStack, WholeStack, _DeferredStack)
    return is_stack and value.batch_dims == 1 and value.batch_size[0] > 0


def keep_text_whole(batch: Any) -> Any:
    """The same batch, in which Lightning will lose no text when it converts the tensors."""
    if "lightning_utilities" not in sys.modules:
        return batch
    if type(batch) in (TensorDict, dict, list, tuple):
        for key, part in enumerate(batch) if isinstance(batch, list | tuple) else [*batch.items()]:
            if type(part) is not NonTensorStack:
                keep_text_whole(part)
            elif type(batch) is not tuple and not getattr(batch, "is_locked", False):
                batch[key] = WholeStack(*part.tensordicts, stack_dim=part.stack_dim)
    return batch


def _wrapped(value: Any) -> NonTensorData:
    wrapped = object.__new__(NonTensorData)
    state = wrapped.__dict__
    state.update(_WRAPPED)
    state["_tensordict"] = TensorDict._new_unsafe(None, _NO_DIMENSIONS)
    state["_non_tensordict"] = {**_WRAPPED["_non_tensordict"], "data": value}
    return wrapped


def _deferred_stack(values: Sequence[Any]) -> NonTensorStack:
    stack = object.__new__(_DeferredStack)
    _state(stack)["values"] = values
    return stack


def _ordinary_stack(values: Sequence[Any]) -> NonTensorStack:
    if not set(map(type, values)) <= _SCALARS:  # tensordict wraps those faster
        values = [NonTensorData(data=value, batch_size=()) for value in values]
    return NonTensorStack(*values)


@dataclass(init=False, repr=False, eq=False)
class WholeStack(NonTensorStack):  # type: ignore[misc]
    """A NonTensorStack that survives code which rebuilds a batch to convert its tensors.

    Lightning takes an ordinary one for a mapping with no keys, and makes an empty one in its
    place. A dataclass it copies.
    """


class _DeferredStack(WholeStack):
    """A NonTensorStack wraps each value in a TensorDict, which costs more than reading it.

    This one gives its size and its values, and can be copied and pinned. It becomes an ordinary
    one when asked for more.
    """

    batch_dims = 1

    @property
    def batch_size(self) -> torch.Size:
        return torch.Size([len(_state(self)["values"])])

    def tolist(self, *, as_linked_list: bool = False, **_: Any) -> list[Any]:
        values = _state(self)["values"]
        return tensordict.utils.LinkedList(values, td=self) if as_linked_list else list(values)

    def __deepcopy__(self, memo: dict[int, Any]) -> NonTensorStack:
        return opaque_stack(copy.deepcopy(_state(self)["values"], memo))

    def copy(self) -> NonTensorStack:
        return opaque_stack(_state(self)["values"])

    def _clone(self, recurse: bool = True) -> Any:
        return _make_ordinary(self)._clone(recurse) if recurse else self.copy()

    def update(self, *args: Any, **options: Any) -> Any:
        """Code that pins a mapping entry by entry ends by updating its copy with no entries."""
        if len(args) == 1 and type(args[0]) is dict and not args[0] and not options:
            return self
        return _make_ordinary(self).update(*args, **options)

    def _apply_nest(self, function: Any, *others: Any, **options: Any) -> Any:
        """`pin_memory` comes through here, and finds nothing to pin."""
        if getattr(function, "__name__", None) == "_pin_memory":
            return self.copy()
        return _make_ordinary(self)._apply_nest(function, *others, **options)

    def __getattribute__(self, name: str) -> Any:
        if name in _NEED_NO_MEMBERS:
            return object.__getattribute__(self, name)
        return getattr(_make_ordinary(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_make_ordinary(self), name, value)


def _make_ordinary(stack: _DeferredStack) -> Any:
    # It has no values if tensordict is building another stack of the same type.
    if values := _state(stack).get("values"):
        object.__setattr__(stack, "__dict__", vars(_ordinary_stack(values)))
    object.__setattr__(stack, "__class__", NonTensorStack)
    return stack


def _state(stack: _DeferredStack) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(stack, "__dict__")
    return state


def _shortcuts_work() -> bool:
    def outcome(make: Callable[..., Any], wrap: Callable[..., Any], stack: Any) -> list[Any]:
        sample, other = (make({"x": wrap(text)}, _NO_DIMENSIONS) for text in "ab")
        batch = make({"x": stack(["a", "b"])}, torch.Size([2]))
        seen = [sample["x"], other["x"], sorted(vars(sample.get("x"))), list(batch["x"])]
        return [*seen, list(batch.copy()["x"]), batch[1]["x"], sorted(vars(batch.get("x")))]

    expected = outcome(TensorDict, NonTensorData, _ordinary_stack)
    try:
        if outcome(TensorDict._new_unsafe, _wrapped, _deferred_stack) == expected:
            return True
        cause = "they give other values"
    except Exception as error:  # noqa: BLE001  (nothing says how a private part may change)
        cause = repr(error)
    message = f"tdfs's shortcuts do not fit tensordict {tensordict.__version__} ({cause})"
    warnings.warn(f"{message}, so batches with text are slower", TdfsWarning, stacklevel=1)
    return False


_HAS_SHORTCUTS = True  # while they are tried
_HAS_SHORTCUTS = _shortcuts_work()

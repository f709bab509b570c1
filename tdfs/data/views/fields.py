"""Getting and setting fields alike in a TensorDict and in the dict that a `map` may return."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
from tensordict import TensorDictBase

from tdfs.data.assembly import as_sample
from tdfs.data.tensors import entry, is_numeric, to_tensor

Name: TypeAlias = str | tuple[str, ...]
Choice: TypeAlias = Name | list[Name]  # the first of "jpg;png" or ["jpg", "png"] that is there


class FieldError(Exception):
    """Raised without the sample's place, which the step adds."""


def alternatives(choice: Choice) -> list[Name]:
    names: list[Any] = [choice]
    if isinstance(choice, str | list):
        names = list(choice.split(";") if isinstance(choice, str) else choice)
    if not names or not all(name and isinstance(name, str | tuple) for name in names):
        raise TypeError(f"a field is named like 'jpg', 'jpg;png' or ('obs', 'x'), not {choice!r}")
    return names


def keys_in(sample: Any, names: list[Name]) -> list[Name]:
    """The keys that the sample has for any of the names, of which there must be one."""
    if not isinstance(sample, Mapping):
        kind = tuple if isinstance(sample, tuple) else type(sample)
        raise FieldError(f"it is a {kind.__name__}, which has no fields")
    if found := [form for name in names for form in _forms(name) if _has(sample, form)]:
        return found
    wanted = " or ".join(map(repr, names))
    raise FieldError(
        f"it has no field {wanted}, only {', '.join(map(str, sample.keys()))}. "
        "`having` keeps the samples that have a field"
    )


def get_stored(sample: Any, key: Name) -> Any:
    """What `replaced` can store again as it is."""
    return sample.get(key) if isinstance(sample, TensorDictBase) else sample[key]


def to_stored(sample: Any, value: Any) -> Any:
    """Numbers become tensors in a TensorDict, as they would in a batch; the rest is opaque."""
    if not isinstance(sample, TensorDictBase):
        return value
    if isinstance(value, int | float) and is_numeric(array := np.asarray(value)):
        value = array
    return entry(to_tensor(value), sample.batch_size)


def replaced(sample: Any, old: Collection[Name], new: Mapping[Name, Any]) -> Any:
    """A copy without the keys `old` and with the entries `new`."""
    if not isinstance(sample, TensorDictBase):
        return {key: value for key, value in sample.items() if key not in old} | dict(new)
    copy = sample.copy()
    for key in old:
        if _has(copy, key):  # its parent may have gone
            del copy[key]
    for key, value in new.items():
        copy.set(key, value)
    return as_sample(copy)


def _forms(name: Name) -> list[Name]:
    """As in `fields=`, "obs/state" may stand for a nested key."""
    return [name, tuple(name.split("/"))] if isinstance(name, str) and "/" in name else [name]


def _has(sample: Any, key: Name) -> bool:
    if not isinstance(sample, TensorDictBase):
        return key in sample
    return key in sample.keys(include_nested=isinstance(key, tuple))

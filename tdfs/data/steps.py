"""What `transform=`, `map`, `map_dict`, `map_batches`, `rename` and `to_tuple` do to samples.

A sample may be a TensorDict, or the dict that an earlier function returned.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_tensorclass

from indexer import KEY_FIELD, QueryError
from tdfs.data.arguments import NamedFunction, name_of
from tdfs.data.batches import NotByColumnError, Ragged, Routes, Samples
from tdfs.data.collation import FieldTuple, collate, collate_field
from tdfs.data.tensors import as_sample, entry, flat_key, is_numeric, to_tensor


class Whereabouts(NamedTuple):
    """Which sample an error is about, in words and as data."""

    words: str
    shard: str | None = None
    key: str | None = None


Function: TypeAlias = Callable[[Any], Any]
Trace: TypeAlias = Callable[[int], Whereabouts]  # of the sample at a position in the batch
Name: TypeAlias = str | tuple[str, ...]
Choice: TypeAlias = Name | list[Name]  # the first of "jpg;png" or ["jpg", "png"] that is there


class _MisfitError(Exception):
    """A step does not fit a sample. It becomes a QueryError where the sample's place is known."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        super().__init__(cause)
        self.field = field


class Step(ABC):
    """A change to the samples of a batch that keeps their number and order.

    It has a name for errors, and lists the functions that the user gave it.
    """

    def __init__(self, name: str, functions: Sequence[NamedFunction] = ()) -> None:
        self.name, self.functions = name, functions
        for place, function in functions:
            if not callable(function):
                raise TypeError(f"{place} needs a function, not {function!r:.80}")

    def takes_one_by_one(self, afterwards: bool) -> bool:
        """Whether it is done with each sample before the next, given whether what follows is."""
        return False

    @abstractmethod
    def apply(self, samples: Samples, trace: Trace) -> Samples: ...


class SampleStep(Step):
    """Edits each sample on its own, and names the one that it fails on."""

    def takes_one_by_one(self, afterwards: bool) -> bool:
        return True

    def apply(self, samples: Samples, trace: Trace) -> Samples:
        return Samples(self._edited(samples, trace))

    @abstractmethod
    def edit(self, sample: Any) -> Any: ...

    def _edited(self, samples: Samples, trace: Trace) -> Iterator[Any]:
        for position, sample in enumerate(samples.by_sample()):
            try:
                edited = self.edit(sample)
            except _MisfitError as misfit:
                words, shard, key = trace(position)
                named = QueryError(f"{words}: {self.name}: {misfit}")
                named.shard, named.key, named.field = shard, key, misfit.field
                raise named from None
            except Exception as error:
                blame(error, f"in {self.name}, on {trace(position).words}")
                raise
            yield edited


class Transform(SampleStep):
    """The map step of `transform=`. Whatever its function returns is the sample, even None."""

    def __init__(self, function: Function) -> None:
        super().__init__("transform", [("transform", function)])
        self._function = function

    def edit(self, sample: Any) -> Any:
        return self._function(sample)


class Map(SampleStep):
    """Passes each sample through a function, and gives the result the sample's key."""

    def __init__(self, function: Function) -> None:
        super().__init__(f"map({name_of(function)})", [("map", function)])
        self._function = function

    def edit(self, sample: Any) -> Any:
        key = sample[KEY_FIELD] if _has_key(sample) else None
        result = self._function(sample)
        if result is None:
            raise _MisfitError("it gave None; a view cannot drop samples here, but `where` can")
        if key is None or not isinstance(result, dict | TensorDictBase) or _has_key(result):
            return result
        return _replaced(result, (), {KEY_FIELD: _to_stored(result, key)})


class MapDict(SampleStep):
    """Passes each named field through a function of its own."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        if not functions:
            raise TypeError("map_dict needs a function for at least one field")
        named = [(f"map_dict({name}=)", function) for name, function in functions.items()]
        super().__init__(f"map_dict({', '.join(functions)})", named)
        self._by_field = functions

    def edit(self, sample: Any) -> Any:
        new = {}
        for name, function in self._by_field.items():
            key = _keys_in(sample, [name])[0]
            new[key] = _to_stored(sample, function(_value(sample, key)))
        return _replaced(sample, (), new)


class MapBatches(Step):
    """Collates the samples, and passes the batch through a function."""

    def __init__(self, function: Function) -> None:
        super().__init__(f"map_batches({name_of(function)})", [("map_batches", function)])
        self._function = function

    def apply(self, samples: Samples, trace: Trace) -> Samples:
        count, batch = len(samples), collate(samples)
        if not count:
            return samples
        try:
            result = self._function(batch)
        except Exception as error:
            blame(error, f"in {self.name}, on the batch that starts with {trace(0).words}")
            raise
        if result is None:
            raise TypeError(f"{self.name} gave None; it must return the batch")

        def by_sample() -> Iterator[Any]:
            return (self._row(result, position, count) for position in range(count))

        return Samples(routes=Routes(count, by_sample, lambda: result))

    def _row(self, value: Any, position: int, count: int) -> Any:
        """Takes what the function returned apart again, for those who ask for samples."""
        if _has_rows(value, count) and not _is_tuple_of_columns(value, count):
            row = value[position]
            return as_sample(row) if isinstance(row, TensorDictBase) else row
        if _is_dict(value):
            return {key: self._row(part, position, count) for key, part in value.items()}
        if isinstance(value, tuple | list):
            parts = [self._row(part, position, count) for part in value]
            return getattr(value, "_make", tuple)(parts)
        raise TypeError(
            f"{self.name} gave something without a row for each of its {count} samples: "
            f"{value!r:.80}. Such batches come whole from make_loader or collate_fn=tdfs.collate."
        )


class Rearrangement(SampleStep):
    """Only moves fields about, so it can work on a dense batch without building its samples."""

    def takes_one_by_one(self, afterwards: bool) -> bool:
        return afterwards

    def apply(self, samples: Samples, trace: Trace) -> Samples:
        if not samples.is_lazy:
            return super().apply(samples, trace)
        by_sample = partial(self._edited, samples, trace)
        return Samples(routes=Routes(len(samples), by_sample, partial(self._by_column, samples)))

    def _by_column(self, samples: Samples) -> Any:
        batch = samples.by_column()
        if type(batch) is not TensorDict:
            raise NotByColumnError(f"{self.name} was given a {type(batch).__name__}")
        try:
            return self.edit_batch(batch)
        except _MisfitError as error:  # it is raised again for a sample, with that sample's key
            raise NotByColumnError(f"{self.name} does not fit the batch") from error

    def edit_batch(self, batch: TensorDict) -> Any:
        """What collating the edited samples would give."""
        return self.edit(batch)


class Rename(Rearrangement):
    """Gives fields new names."""

    def __init__(self, choices: Mapping[str, Choice], keep: bool) -> None:
        if not isinstance(keep, bool):
            raise TypeError(f"keep says whether the other fields stay; it cannot be {keep!r}")
        super().__init__(f"rename({', '.join(choices)})")
        self._names = {new: alternatives(choice) for new, choice in choices.items()}
        self._keep = keep

    def edit(self, sample: Any) -> Any:
        found = {new: _keys_in(sample, names) for new, names in self._names.items()}
        old = [key for keys in found.values() for key in keys] if self._keep else [*sample.keys()]
        # `get` gives a value as it is stored.
        get = sample.get if isinstance(sample, TensorDictBase) else partial(_value, sample)
        entries: dict[Name, Any] = {new: get(keys[0]) for new, keys in found.items()}
        return _replaced(sample, old, entries)


class ToTuple(Rearrangement):
    """Makes each sample a tuple of some of its fields."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        if len(choices) == 1 and isinstance(choices[0], str):
            choices = choices[0].split()
        if not choices:
            raise TypeError("to_tuple needs at least one field")
        super().__init__(f"to_tuple({', '.join(map(repr, choices))})")
        self._names = list(map(alternatives, choices))

    def edit(self, sample: Any) -> Any:
        return FieldTuple(_value(sample, key) for key in self._keys(sample))

    def edit_batch(self, batch: TensorDict) -> Any:
        return [_column(batch.get(key)) for key in self._keys(batch)]

    def _keys(self, sample: Any) -> list[Name]:
        return [_keys_in(sample, names)[0] for names in self._names]


def blame(error: Exception, place: str) -> None:
    """Notes where a user's function raised. A StopIteration is replaced at once."""
    if isinstance(error, StopIteration):  # whoever is iterating would take it for the end
        raise RuntimeError(f"StopIteration was raised {place}") from error
    error.add_note(place)


def alternatives(choice: Choice) -> list[Name]:
    names: list[Any] = [choice]
    if isinstance(choice, str | list):
        names = list(choice.split(";") if isinstance(choice, str) else choice)
    if not names or not all(name and isinstance(name, str | tuple) for name in names):
        raise TypeError(f"a field is named like 'jpg', 'jpg;png' or ('obs', 'x'), not {choice!r}")
    return list(map(flat_key, names))


def _keys_in(sample: Any, names: list[Name]) -> list[Name]:
    """The keys that the sample has for any of the names, of which there must be one."""
    if not isinstance(sample, Mapping):
        kind = tuple if isinstance(sample, tuple) else type(sample)
        raise _MisfitError(f"it is a {kind.__name__}, which has no fields")
    if found := [form for name in names for form in _forms(name) if _has(sample, form)]:
        return found
    wanted = " or ".join(map(repr, names))
    raise _MisfitError(
        f"it has no field {wanted}, only {', '.join(map(str, sample.keys()))}. "
        "`having` keeps the samples that have a field",
        field=names[0] if isinstance(names[0], str) else "/".join(names[0]),
    )


def _to_stored(sample: Any, value: Any) -> Any:
    """In a TensorDict, numbers become tensors and dicts of tensors nodes; the rest is opaque."""
    if not isinstance(sample, TensorDictBase):
        return value
    if _is_dict(value) and (tensors := list(_tensors_in(value))):
        size = sample.batch_size
        if all(tensor.shape[: len(size)] == size for tensor in tensors):
            return TensorDict({key: _to_stored(sample, part) for key, part in value.items()}, size)
    if isinstance(value, int | float) and is_numeric(array := np.asarray(value)):
        value = array
    return entry(to_tensor(value), sample.batch_size)


def _is_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not isinstance(value, TensorDictBase)


def _tensors_in(values: Mapping[Any, Any]) -> Iterator[Any]:
    """None if a TensorDict could not have its keys."""
    if all(isinstance(key, str) for key in values):
        for value in values.values():
            if isinstance(value, torch.Tensor) or is_numeric(value):
                yield value
            elif _is_dict(value):
                yield from _tensors_in(value)


def _replaced(sample: Any, old: Collection[Name], new: Mapping[Name, Any]) -> Any:
    """A copy without the keys `old` and with the entries `new`."""
    if not isinstance(sample, TensorDictBase):
        return _replaced_in_dict(sample, old, new)
    edited = sample.copy()
    for key in old:
        if _has(edited, key):  # its parent may have gone
            del edited[key]
    for key, value in new.items():
        edited.set(key, value)
    return as_sample(edited)


def _replaced_in_dict(sample: Any, old: Collection[Name], new: Mapping[Name, Any]) -> Any:
    edited = copy.copy(sample) if isinstance(sample, dict) else dict(sample)
    for key in old:
        if key in edited:
            del edited[key]
        elif _has(edited, key):
            edited[key[0]] = _replaced(edited[key[0]], [flat_key(key[1:])], {})
    for key, value in new.items():
        if isinstance(key, str) or key in sample:
            edited[key] = value
        else:
            node = edited[key[0]]
            edited[key[0]] = _replaced(node, (), {flat_key(key[1:]): _to_stored(node, value)})
    return edited


def _forms(name: Name) -> list[Name]:
    """As in `fields=`, "obs/state" may stand for a nested key."""
    return [name, tuple(name.split("/"))] if isinstance(name, str) and "/" in name else [name]


def _has(sample: Any, key: Name) -> bool:
    if isinstance(sample, TensorDictBase):
        return key in sample.keys(include_nested=isinstance(key, tuple))
    if key in sample:
        return True
    node = sample.get(key[0]) if isinstance(key, tuple) else None
    return isinstance(node, Mapping) and _has(node, flat_key(key[1:]))


def _value(sample: Any, key: Name) -> Any:
    """A nested key reaches into dicts as it does into a TensorDict."""
    if isinstance(key, str) or isinstance(sample, TensorDictBase) or key in sample:
        return sample[key]
    return _value(sample[key[0]], flat_key(key[1:]))


def _column(values: Any) -> Any:
    return collate_field(values.tolist()) if isinstance(values, NonTensorStack) else values


def _has_key(sample: Any) -> bool:
    return isinstance(sample, Mapping) and KEY_FIELD in sample.keys()  # noqa: SIM118


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | TensorDictBase) or is_tensorclass(value):
        return tuple(value.shape[:1]) == (count,)
    return isinstance(value, list) and len(value) == count


def _is_tuple_of_columns(value: Any, count: int) -> bool:
    """Collation turns tuples into a list, which may happen to be as long as the batch."""
    is_plain_list = isinstance(value, list) and not isinstance(value, Ragged)
    return is_plain_list and all(_has_rows(part, count) for part in value)

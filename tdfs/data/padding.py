"""`padded`: the step that makes fields of a batch equally long."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from tdfs.data.arguments import plain
from tdfs.data.batches import NotByColumnError, Routes, Samples
from tdfs.data.compat import is_opaque_stack
from tdfs.data.dicts import entries_of
from tdfs.data.fields import MisfitError, Name, has, keys_in, value_at, with_entries
from tdfs.data.steps import Step, TopNames, Trace, rows_by_column
from tdfs.data.tensors import is_numeric, to_tensor


class Pad(Step):
    """Pads fields along their first dimension to the longest of a read, and adds their lengths.

    With `again`, they are only brought to one length: a mix has padded each source's share.
    """

    is_batchwise = True

    def __init__(self, fills: Mapping[str, Any], *, again: bool = False) -> None:
        if not fills:
            raise TypeError("padded needs a field and the value to pad it with, as in wav=0.0")
        super().__init__(f"padded({', '.join(fills)})")
        self.fills, self._again = {name: plain(fill) for name, fill in fills.items()}, again
        for name, fill in self.fills.items():
            if not isinstance(fill, Real):
                raise TypeError(f"padded({name}=) needs a number to pad with, not {fill!r:.80}")

    def names_after(self, names: TopNames) -> TopNames:
        lengths = {f"{name}_length" for name in self.fills if "/" not in name}
        return None if names is None else names | lengths

    def apply(self, samples: Samples, trace: Trace) -> Samples:
        if not len(samples):
            return samples
        if samples.is_lazy:
            with suppress(NotByColumnError, MisfitError):  # a misfit is named by its sample below
                return self._by_column(samples)
        listed = list(samples)
        new: dict[Name, Any] = {}
        try:
            for name in self._names_in(listed[0]):
                rows = [_field(sample, name, at) for at, sample in enumerate(listed)]
                new |= self._padded(listed[0], name, rows)
        except MisfitError as misfit:
            raise misfit.named(self.name, trace(misfit.position)) from None
        return Samples(_with_rows(iter(listed), new))

    def _by_column(self, samples: Samples) -> Samples:
        batch = rows_by_column(samples, keeps_ragged=True)
        new: dict[Name, Any] = {}
        for name in self._names_in(batch):
            column = value_at(batch, keys_in(batch, [name])[0])
            if not isinstance(column, list | torch.Tensor):
                raise NotByColumnError(f"{name} is not one field")
            new |= self._padded(batch, name, list(column))
        routes = lambda: _with_rows(samples.by_sample(), new), partial(_with_columns, batch, new)
        return Samples(routes=Routes(len(samples), *routes))

    def _names_in(self, sample: Any) -> list[str]:
        """By the time that a mix sees its sources' samples, a field may have been renamed."""
        if not self._again:
            return list(self.fills)
        return [name for name in self.fills if isinstance(sample, Mapping) and has(sample, name)]

    def _padded(self, like: Any, name: str, rows: Sequence[Any]) -> dict[Name, torch.Tensor]:
        """The new columns for one field. `like` is the batch, or one of its samples."""
        key = keys_in(like, [name])[0]
        tensors = [_as_tensor(name, row, at) for at, row in enumerate(rows)]
        lengths = list(map(len, tensors))
        longest = tensors[lengths.index(max(lengths))]
        padded = longest.new_full((len(rows), *longest.shape), self._fill(name, longest.dtype))
        for at, tensor in enumerate(tensors):
            if lengths[at] and (tensor.shape[1:], tensor.dtype) != (
                longest.shape[1:],
                longest.dtype,
            ):
                forms = [f"{t.dtype} {list(t.shape)}" for t in (tensor, longest)]
                cause = f"its {name} is {forms[0]} and another's is {forms[1]}"
                raise MisfitError(f"{cause}; only the first dimension may differ", name, at)
            if lengths[at]:
                padded[at, : lengths[at]] = tensor
        if self._again:
            return {key: padded}
        length = f"{key}_length" if isinstance(key, str) else (*key[:-1], f"{key[-1]}_length")
        if has(like, length):
            raise MisfitError(f"it already has a field {length!r}", name)
        return {key: padded, length: torch.tensor(lengths)}

    def _fill(self, name: str, dtype: torch.dtype) -> Any:
        fill = self.fills[name]
        if dtype.is_floating_point or dtype.is_complex:
            return fill
        limits = None if dtype is torch.bool else torch.iinfo(dtype)
        low, high = (limits.min, limits.max) if limits else (0, 1)
        if not low <= fill <= high or fill != int(fill):
            raise MisfitError(f"its {name} is {dtype}, which cannot hold {fill}", name)
        return int(fill)


def _field(sample: Any, name: str, position: int) -> Any:
    try:
        return value_at(sample, keys_in(sample, [name])[0])
    except MisfitError as misfit:
        misfit.position = position
        raise


def _as_tensor(name: str, value: Any, position: int) -> torch.Tensor:
    """A list of numbers, such as token ids in JSON, will do too."""
    if isinstance(value, bytes):
        cause = (
            f"its {name} is bytes that have not been decoded. Give the dataset a decoder for the "
            "field, as in decode={'wav': 'audio'}"
        )
        raise MisfitError(cause, name, position)
    if isinstance(value, list):
        with suppress(ValueError):  # its own rows are uneven
            value = np.array(value) if value else np.zeros(0, np.int64)
    tensor = to_tensor(value) if is_numeric(value) else value
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or not tensor.ndim:
        cause = f"its {name} is no array of numbers with a dimension to pad: {value!r:.60}"
        raise MisfitError(cause, name, position)
    return tensor


def _with_rows(samples: Iterator[Any], columns: Mapping[Name, Any]) -> Iterator[Any]:
    for at, sample in enumerate(samples):
        yield with_entries(sample, {key: column[at] for key, column in columns.items()})


def _with_columns(batch: Any, columns: Mapping[Name, Any], keeps_ragged: bool) -> Any:
    padded = with_entries(batch, columns)
    if not keeps_ragged and not isinstance(padded, dict) and _has_ragged(padded):
        raise NotByColumnError("a field that is not padded does not stack")
    return padded


def _has_ragged(value: Any) -> bool:
    if is_opaque_stack(value):
        return isinstance(value.tolist()[0], torch.Tensor)
    return isinstance(value, Mapping) and any(map(_has_ragged, entries_of(value).values()))

"""`padded`: fields that are equally long throughout a batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch

from indexer.batch import Batch, Column
from indexer.schema import Field, Kind
from tdfs.arguments import plain
from tdfs.batches.columns import (
    SampleError,
    flat_key,
    holders,
    path_in,
    paths_of,
    replaced,
    suffixed,
    under,
    values_of,
    with_fields,
)
from tdfs.decoding.tensors import is_numeric, to_tensor
from tdfs.views.base import FieldInfo, Request, View, ViewSchema


class Pad(View):
    """Pads fields along their first dimension to the longest of a batch, and adds their lengths."""

    def __init__(self, parent: View, fills: Mapping[str, Any]) -> None:
        if not fills:
            raise TypeError("padded needs a field and the value to pad it with, as in wav=0.0")
        super().__init__(parent)
        self._own = {name: plain(fill) for name, fill in fills.items()}
        for name, fill in self._own.items():
            if not isinstance(fill, Real):
                raise TypeError(f"padded({name}=) needs a number to pad with, not {fill!r:.80}")
        self.name, self.is_batchwise = f"padded({', '.join(fills)})", True
        self.fills = {**parent.fills, **self._own}

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        if before is None:
            return None
        paths = [path for path in paths_of(self._own) if path in before]
        if len(paths) < len(self._own):  # it is inside a value such as JSON, or is not there
            return None
        padded = {path: before[path]._replace(may_be_numeric=True) for path in paths}
        return {**before, **padded, **{suffixed(path, "_length"): FieldInfo() for path in paths}}

    def take(self, request: Request) -> Batch:
        fields = request.fields
        if fields is not None:
            fields |= self.parent.fields_for(self._own)
        batch = self.parent.take(Request(request.numbers, request.seeds, fields))
        if not len(batch):
            return batch
        with self.naming_samples(request.numbers):
            batch = with_fields(batch, self._own)
            for name, fill in self._own.items():
                length = suffixed(path_in(batch, name), "_length")
                batch, lengths = _padded(batch, name, fill)
                if under(batch, length):
                    raise SampleError(f"it already has a field {flat_key(length)!r}", name)
                batch.columns.append(Column(Field(length, Kind.NUMBERS), torch.tensor(lengths)))
        return batch

    def over(self, *parents: View) -> View:
        return Pad(parents[0], self._own)


def padded_again(batch: Batch, fills: Mapping[str, Any]) -> Batch:
    """For a mix, whose sources have each padded their share. A field may have been renamed."""
    try:
        batch = with_fields(batch, fills)
    except SampleError:
        return batch
    for name, fill in fills.items():
        if holders(batch, under(batch, path_in(batch, name))).all():
            batch, _ = _padded(batch, name, fill)
    return batch


def _padded(batch: Batch, name: str, fill: Any) -> tuple[Batch, list[int]]:
    path, values = path_in(batch, name), values_of(batch, name)
    if any(column.field.kind == Kind.FEATURE for column in under(batch, path)):
        # A list is stored, even if each record of this dataset has one value in it.
        values = [v[None] if torch.is_tensor(v) and not v.ndim else v for v in values]
    rows = [_as_tensor(name, value, at) for at, value in enumerate(values)]
    column = Column(Field(path, Kind.TENSOR, _one_rate(batch, name)), _stacked(name, rows, fill))
    return replaced(batch, path, [column]), list(map(len, rows))


def _one_rate(batch: Batch, name: str) -> str:
    """Of a field of audio. After a function has seen the samples, only FIELD_rate tells."""
    path = path_in(batch, name)
    rates = {c.field.dtype for c in under(batch, path) if c.field.dtype.endswith(" Hz")}
    if not rates:
        beside = (c.values for c in under(batch, suffixed(path, "_rate")))
        values = (plain(rate) for values in beside if values is not None for rate in values)
        rates = {f"{rate} Hz" for rate in values if isinstance(rate, int)}
    if len(rates) > 1:
        cause = (
            f"its batch has {name} at {' and '.join(sorted(rates))}, which one tensor cannot hold. "
            "Resample in `map`, and set the field of the rate to match"
        )
        raise SampleError(cause, name)
    return rates.pop() if rates else ""


def _stacked(name: str, rows: Sequence[torch.Tensor], fill: Any) -> torch.Tensor:
    longest = max(rows, key=len)
    padded = longest.new_full((len(rows), *longest.shape), _fitting(name, fill, longest.dtype))
    for at, row in enumerate(rows):
        if length := row.shape[0]:
            if (row.shape[1:], row.dtype) != (longest.shape[1:], longest.dtype):
                forms = [f"{t.dtype} {list(t.shape)}" for t in (row, longest)]
                cause = f"its {name} is {forms[0]} and another's is {forms[1]}"
                raise SampleError(f"{cause}; only the first dimension may differ", name, at)
            padded[at, :length] = row
    return padded


def _fitting(name: str, fill: Any, dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return fill
    limits = None if dtype is torch.bool else torch.iinfo(dtype)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    if not low <= fill <= high or fill != int(fill):
        raise SampleError(f"its {name} is {dtype}, which cannot hold {fill}", name)
    return int(fill)


def _as_tensor(name: str, value: Any, position: int) -> torch.Tensor:
    """A list of numbers, such as token ids in JSON, will do too."""
    if isinstance(value, bytes):
        cause = (
            f"its {name} is bytes that have not been decoded. Give the dataset a decoder for the "
            "field, as in decode={'wav': 'audio'}"
        )
        raise SampleError(cause, name, position)
    if isinstance(value, list):
        with suppress(ValueError):  # its own rows are uneven
            value = np.array(value) if value else np.zeros(0, np.int64)
    tensor = to_tensor(value) if is_numeric(value) else value
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or not tensor.ndim:
        cause = f"its {name} is no array of numbers with a dimension to pad: {value!r:.60}"
        raise SampleError(cause, name, position)
    return tensor

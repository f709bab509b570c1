"""Runs of equal values, which `tdfs pack --keep-together` never parts."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from indexer import (
    Field,
    FieldName,
    FileBytes,
    Integers,
    Opaque,
    OpenShards,
    Permutation,
    QueryError,
    RawTensor,
    ValueMaker,
    codec_of,
    column_names,
    describe_place,
    fetch,
    locate,
    look_up,
    select_fields,
)
from tdfs.writing.target import RefusedSampleError, blaming


class Runs:
    """Where each run starts in the source, and in the order that they are packed in."""

    def __init__(self, values: Iterable[Any], seed: int | None) -> None:
        """A sample with no value, or with NaN, is a run by itself."""
        starts, previous, total = array("q"), None, 0
        for total, value in enumerate(values, 1):
            if value is None or value != previous:
                starts.append(total - 1)
            previous = value
        order = np.arange(len(starts))
        if seed is not None:
            order = Permutation(len(starts), "pack", seed)[order]
        self._starts = np.array(starts)[order]
        self.bounds = np.concatenate([[0], np.diff(starts, append=total)[order].cumsum()])

    def __getitem__(self, positions: Integers) -> Integers:
        """From places in the output to places in the source."""
        runs = self.bounds.searchsorted(positions, "right") - 1
        places: Integers = self._starts[runs] + positions - self.bounds[runs]
        return places


def value_reader(shards: OpenShards, name: str) -> Callable[[Integers], Sequence[Any]]:
    """Gives the values of some samples in a column, or in a field if no column has the name."""
    catalog = shards.catalog
    columns = column_names(catalog)
    if name in columns:
        return partial(look_up, catalog, name)
    try:
        selection = select_fields(catalog.fields, [name]) or frozenset()
    except QueryError as error:
        known = ", ".join(columns)
        raise QueryError(f"{name!r} is not among the columns ({known}), and {error}") from None
    if len({f.name for f in catalog.fields if f.name in selection and not f.is_branch}) != 1:
        raise QueryError(f"{name!r} is a group of fields; name one of them, as in next/episode")
    return partial(_field_values, shards, selection)


def _field_values(
    shards: OpenShards, selection: frozenset[FieldName], numbers: Integers
) -> list[Any]:
    values: list[Any] = [None] * len(numbers)
    sizes = locate(shards.catalog, numbers, selection, with_keys=False).sizes()
    for part in in_reads(np.arange(len(numbers)), sizes):
        batch = fetch(shards, locate(shards.catalog, numbers[part], selection))
        for group in batch.groups:
            cells = zip(group.fields, group.columns, strict=True)
            for field, column in (cell for cell in cells if not cell[0].is_branch):
                for n, at in enumerate(group.positions):
                    raw = bytes(column[n]) if len(column) else b""
                    try:
                        values[part[at]] = _value(field, raw, int(batch.rows[at]))
                    except RefusedSampleError as error:
                        raise QueryError(f"{describe_place(**batch.place(at))}: {error}") from None
    return values


def _value(field: Field, raw: bytes, row: int) -> Any:
    with blaming(field.path):
        match codec_of(field).copy(field, raw, row, ValueMaker()):
            case RawTensor() as tensor if math.prod(tensor.shape) == 1:
                return tensor.array().item() if tensor.is_numpy else tensor.data
            case Opaque(value, ()) if isinstance(value, str | bytes | int | float | None):
                return value
            case FileBytes(data):
                return data
        raise ValueError("samples can be kept together only by a single number or text")


def in_reads(items: Integers, sizes: Integers) -> list[Integers]:
    """Parts of about 16 MB each."""
    return np.split(items, np.flatnonzero(np.diff(sizes.cumsum() >> 24)) + 1)

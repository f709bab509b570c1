"""Some samples, by column: the one shape that values have from a reader to the trainer."""

import operator
import struct
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Field, Integers
from indexer.storage.stream import Stream

# A list, or an array or tensor whose first dimension runs over the samples.
Values: TypeAlias = Any
_Items = TypeVar("_Items", range, list[Any], NDArray[Any])


class Spans(NamedTuple):
    """Where some values lie. A reader gives these for large values, which tdfs then fetches."""

    offsets: Integers
    sizes: Integers
    stream: Stream | None = None  # if they are not in the shard's own


class Column(NamedTuple):
    """One field of the samples that have it. A branch has no values."""

    field: Field
    values: Values
    positions: Integers | None = None  # of those samples, ascending; None if all have it


@dataclass(slots=True)
class Batch:
    """`length` samples. Two columns may share a name, if no sample is in both."""

    length: int
    columns: list[Column]

    def __len__(self) -> int:
        return self.length

    def positions(self, column: Column) -> Integers:
        """Of the samples that have a value in one of the columns."""
        return np.arange(self.length) if column.positions is None else column.positions

    def samples(self) -> list[list[tuple[Field, Any]]]:
        """Each sample's fields and values, with None for the value of a branch."""
        samples: list[list[tuple[Field, Any]]] = [[] for _ in range(self.length)]
        for field, values, positions in self.columns:
            own = samples if positions is None else map(samples.__getitem__, positions.tolist())
            for at, sample in enumerate(own):
                sample.append((field, None if field.is_branch else values[at]))
        return samples

    def take(self, chosen: Integers) -> "Batch":
        """The samples at these positions, which may repeat."""
        columns = []
        for field, values, positions in self.columns:
            places, having = chosen, None
            if positions is not None:
                places = positions.searchsorted(chosen).clip(max=len(positions) - 1)
                having = np.flatnonzero(positions[places] == chosen)
                places = places[having]
            if len(places):
                taken = values if field.is_branch else _take(values, places)
                columns.append(Column(field, taken, _unless_all(having, len(chosen))))
        return Batch(len(chosen), columns)

    @classmethod
    def gathered(cls, length: int, parts: Iterable[Column]) -> "Batch":
        """With one column for each field, from parts that each have it for some of the samples."""
        by_field: dict[Field, list[Column]] = {}
        for part in parts:
            if part.positions is None or len(part.positions):
                by_field.setdefault(part.field, []).append(part)
        return cls(length, [_joined(alike, length) for alike in by_field.values()])


def to_number(index: Any, length: int) -> int:
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"sample {number} is out of range: there are {length} samples")
    return number % length


def to_numbers(indices: Any, length: int) -> Integers:
    """Takes a slice, a mask, or integers in any iterable, array or tensor. May be read-only."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    array = _to_array(indices)
    if array.ndim != 1:
        raise TypeError(f"samples are chosen by a flat list of integers, not by {indices!r:.60}")
    if array.dtype == bool and len(array) == length:
        return np.flatnonzero(array)
    if array.dtype == bool:
        raise IndexError(f"a mask of {len(array)} does not fit {length} samples")
    if array.dtype.kind not in "iu" or not len(array):
        return np.array([to_number(index, length) for index in array.tolist()], np.int64)
    numbers = array.astype(np.int64, copy=False)
    unsigned = numbers.view(np.uint64)
    if unsigned.item(unsigned.argmax()) < length:  # none is negative either; `max` is slower
        return numbers
    for extreme in (array.min(), array.max()):
        to_number(extreme, length)
    return numbers % length


def _to_array(indices: Any) -> NDArray[Any]:
    if type(indices) is list and indices and type(indices[0]) is int:
        with suppress(TypeError, struct.error):  # what samplers give, many times as fast
            return np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
    is_lazy = isinstance(indices, Iterable) and not isinstance(indices, Sized)
    return np.asarray(list(indices) if is_lazy else indices)


def narrowed(numbers: Integers) -> NDArray[Any]:
    """Numbers from 0, in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def in_chunks(items: _Items, length: int) -> Iterator[_Items]:
    return (items[first : first + length] for first in range(0, len(items), length))


def chunks_by_size(sizes: Integers, total: int) -> Iterator[slice]:
    """Runs of the sizes that each add up to about `total`."""
    cuts = np.flatnonzero(np.diff(sizes.cumsum() // total)) + 1
    return (slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(sizes)]))


def positions_by_value(values: Integers) -> Iterator[tuple[int, Integers]]:
    """Each distinct value in ascending order, with the positions that have it."""
    order = values.argsort(kind="stable")
    ordered = values[order]
    starts = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist()] if len(order) else []
    return ((ordered.item(a), order[a:b]) for a, b in pairwise([*starts, len(order)]))


def _joined(parts: Sequence[Column], length: int) -> Column:
    field, values, positions = parts[0]
    if len(parts) > 1:
        unsorted = np.concatenate([part.positions for part in parts])
        order = unsorted.argsort()
        positions = unsorted[order]
        if not field.is_branch:
            values = _take(_end_to_end([part.values for part in parts]), order)
    return Column(field, values, _unless_all(positions, length))


def _end_to_end(parts: list[Values]) -> Values:
    kinds = {(p.shape[1:], p.dtype) if isinstance(p, np.ndarray) else None for p in parts}
    if len(kinds) == 1 and None not in kinds:
        return np.concatenate(parts)
    return list(chain.from_iterable(parts))


def _take(values: Values, places: Integers) -> Values:
    if hasattr(values, "shape"):
        return values[places]
    return list(map(values.__getitem__, places.tolist()))


def _unless_all(positions: Integers | None, length: int) -> Integers | None:
    return None if positions is None or len(positions) == length else positions

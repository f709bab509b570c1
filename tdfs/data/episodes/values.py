"""One stored field of many steps, as an array. No other field is read."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from indexer import (
    FieldName,
    Integers,
    Kind,
    QueryError,
    Timeline,
    location_of,
    select_fields,
)
from tdfs.data.collation import collate_inside
from tdfs.data.episodes.reading import read_steps
from tdfs.data.fields import Name, has, value_at
from tdfs.data.naming import nested_names
from tdfs.data.pipeline import make_recipe
from tdfs.data.scope import Scope
from tdfs.data.tensors import flat_key
from tdfs.decoding.fields import Decoder

_VALUES_PER_READ = 1 << 16


def stored_names(scope: Scope, name: Name) -> frozenset[FieldName]:
    """The field with this name, or all that are below it. It is an error if there is none."""
    if not name or not isinstance(name, str | tuple):
        raise TypeError(f"a field is named like 'episode' or ('next', 'done'), not {name!r}")
    fields = scope.catalog.fields
    renamed = nested_names(fields) if scope.nested else {}
    try:
        return select_fields(fields, [flat_key(name)], renamed) or frozenset()
    except QueryError as error:
        named = QueryError(f"{scope.catalog.path}: {error}")
        named.field = spelled(name)
        raise named from None


def is_stored(scope: Scope, name: Name) -> bool:
    try:
        return bool(stored_names(scope, name))
    except QueryError:
        return False


def spelled(name: Name) -> str:
    return name if isinstance(name, str) else "/".join(name)


class StepField:
    """A field as it is stored, whatever `fields=` and the views of a dataset make of it."""

    def __init__(self, scope: Scope, timeline: Timeline, name: Name) -> None:
        names = sorted(stored_names(scope, name))
        if len(names) != 1:
            listed = ", ".join(map(spelled, names))
            error = QueryError(f"{spelled(name)!r} is not one value a step, but fields: {listed}")
            error.field = spelled(name)
            raise error
        (self.name,), self._timeline = names, timeline
        recipe = make_recipe(
            scope.shards, None, Decoder(True, False), nested=False, labels=None, as_dict=True
        )
        self._recipe = recipe._replace(selection=frozenset(names))

    def is_in(self, shard: int) -> bool:
        layouts = self._recipe.shards.catalog.sample_layouts(shard).values()
        return any(p.field and p.field.name == self.name for layout in layouts for p in layout)

    def chunks(self, count: int) -> Iterator[Integers]:
        """The numbers below `count`, as many at a time as it is wise to read."""
        fields = [f for f in self._recipe.shards.catalog.fields if f.name == self.name]
        size = 256  # nothing says how large an encoded value is
        if all(field.kind == Kind.TENSOR for field in fields):
            skipped = int(self._timeline.has_wide_rows)
            size = max(prod(field.shape[skipped:]) for field in fields)
        return chunks_of(count, max(1, min(_VALUES_PER_READ, 64 * _VALUES_PER_READ // (size or 1))))

    def at(self, steps: Integers) -> Any:
        """A tensor with a row for each step, or else a list."""
        batch = collate_inside(read_steps(self._recipe, self._timeline, steps))
        key = flat_key(self.name)
        values = value_at(batch, key) if has(batch, key) else [None] * len(steps)
        if isinstance(values, list):
            for step in (s for s, value in zip(steps, values, strict=True) if value is None):
                raise self.error(step, "it has no such value")
        return values

    def numbers(self, steps: Integers) -> NDArray[Any]:
        """An array with a row for each step, which loses its last dimensions if they are 1."""
        values = self.at(steps)
        try:
            array = _to_array(values) if isinstance(values, torch.Tensor) else np.array(values)
        except ValueError:
            raise self.error(steps[0], "its values differ in shape") from None
        while array.ndim > 1 and array.shape[-1] == 1:
            array = array[..., 0]
        return array

    def scalars(self, steps: Integers) -> NDArray[Any]:
        array = self.numbers(steps)
        if array.ndim > 1 or array.dtype == object:
            found = f"has the shape {list(array.shape[1:])}" if array.ndim > 1 else "is nested"
            raise self.error(steps[0], f"it must be one value a step to mark episodes, but {found}")
        return array

    def error(self, step: int, cause: str) -> QueryError:
        shards, numbers = self._recipe.shards, self._timeline.place(np.array([step]))[0]
        shard = shards[int(shards.catalog.place(numbers)[0][0])]
        key = location_of(shards, numbers[0]).key
        return QueryError(cause, shard=shard.location, key=key, field=spelled(self.name))


def chunks_of(count: int, size: int = _VALUES_PER_READ) -> Iterator[Integers]:
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _to_array(values: torch.Tensor) -> NDArray[Any]:
    is_narrow = values.is_floating_point() and values.element_size() < 4  # NumPy lacks most
    return (values.float() if is_narrow else values).numpy()

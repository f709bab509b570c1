"""`steps`: a sample for each step, in the order of time, however many steps a row holds."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor

from indexer.batch import Batch
from indexer.errors import QueryError
from indexer.schema import Integers, Kind
from tdfs.batches.collate import collated
from tdfs.batches.columns import Name, SampleError, columns_of, spelled, values_of
from tdfs.batches.internals import non_tensor
from tdfs.batches.samples import (
    SampleTuple,
    as_sample,
    batch_of,
    each_sample,
    entries_of,
    is_opaque,
)
from tdfs.views.base import Origin, Request, View
from tdfs.views.index import IndexView
from tdfs.views.table import Array, Ranges, Table, chunks_of

Shape: TypeAlias = tuple[int, ...]

_MOST_STEPS_PER_READ = 1 << 16
_MOST_VALUES_PER_READ = 1 << 22


class Steps(View):
    """Its numbers are those of the index's timeline. `method` is the one that a user called."""

    table: Table

    def __init__(self, parent: View, method: str = "steps") -> None:
        super().__init__(parent)
        self._method, self.name = method, "steps()" if method == "steps" else ""
        self._rows = rows = parent.table_for(method)
        if rows.ranges and rows.ranges.kind != "steps":
            raise TypeError(
                f"{method} takes rows or steps, and these are already episodes or slices"
            )
        timeline = rows.snapshot.timeline
        if not rows.ranges and not timeline.steps_are_samples:
            whole = Ranges("steps", rows, np.zeros(1, np.int64), np.array([len(timeline)]), 1)
            self.table = whole.table(rows.splits).starting_in(rows.subset)

    def __len__(self) -> int:
        return len(self.table)

    def take(self, request: Request) -> Batch:
        if self.table is self._rows:  # the parent's samples are steps already
            return self.parent.take(request)
        timeline = self.table.snapshot.timeline
        numbers, places = timeline.place(self.table.numbers(request.numbers))
        request = request._replace(numbers=self._rows.positions(numbers), one_by_one=False)
        if not timeline.has_wide_rows or not len(numbers):
            return self.parent.take(request)
        steps = self.parent.take_steps(request, places)
        if steps is not None:
            return steps
        distinct, owners = np.unique(numbers, return_inverse=True)
        rows = self.parent.take(request._replace(numbers=self._rows.positions(distinct)))
        return _cut(rows, list(map(timeline.shape_of, distinct.tolist())), owners, places)

    def over(self, *parents: View) -> View:
        return Steps(parents[0], self._method)

    def origins(self, number: int) -> list[Origin]:
        if self.table is self._rows:
            return self.parent.origins(number)
        step = self.table.numbers(np.array([number]))
        row = self._rows.positions(self.table.snapshot.timeline.place(step)[0]).item()
        steps = range(step.item(), step.item() + 1)
        return [origin._replace(steps=steps) for origin in self.parent.origins(row)]


def _cut(rows: Batch, shapes: list[Shape], owners: Integers, places: Integers) -> Batch:
    """Takes steps out of whole rows, which a function may have changed."""
    if len(set(shapes)) == 1 and shapes[0]:
        whole: Any = collated(rows)
        is_dense = type(whole) is TensorDict and whole.batch_size[1:] == shapes[0]
        if is_dense and not any(map(is_non_tensor, whole.values(True))):
            chosen = tuple(map(torch.tensor, (owners, *np.unravel_index(places, shapes[0]))))
            return Batch(len(owners), list(columns_of(whole[chosen])))
    samples = list(each_sample(rows))
    for sample, shape in zip(samples, shapes, strict=True):
        if shape and not _has_steps(sample, shape):
            raise QueryError(
                f"a row of the batch size {list(shape)} no longer has a field of that size, so it "
                "cannot be cut into steps. Call steps() before the function that changed it"
            )
    return batch_of(
        as_sample(_step_of(samples[owner], shapes[owner], np.unravel_index(place, shapes[owner])))
        for owner, place in zip(owners.tolist(), places.tolist(), strict=True)
    )


def _has_steps(value: Any, shape: Shape) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | TensorDictBase | NonTensorStack):
        if tuple(value.shape[: len(shape)]) == shape:
            return True
    elif isinstance(value, list):
        return len(value) == shape[0]
    if isinstance(value, Mapping) and not is_non_tensor(value):
        value = tuple(entries_of(value).values())
    return isinstance(value, tuple) and any(_has_steps(part, shape) for part in value)


def _step_of(value: Any, shape: Shape, place: tuple[Any, ...]) -> Any:
    """What has no entry for each step, such as a column of the row, goes with every step."""
    if not shape or not _has_steps(value, shape):
        return value
    if isinstance(value, tuple):
        return SampleTuple(_step_of(part, shape, place) for part in value)
    if isinstance(value, list) or tuple(getattr(value, "shape", ())[: len(shape)]) == shape:
        for index in place:
            value = value[int(index)]
        return value.clone() if isinstance(value, torch.Tensor | TensorDict) else value
    parts = {key: _step_of(part, shape, place) for key, part in entries_of(value).items()}
    if isinstance(value, TensorDictBase):
        return TensorDict({k: non_tensor(v) if is_opaque(v) else v for k, v in parts.items()}, ())
    return as_sample(parts)


class StepField:
    """One field of any steps as it is stored, whatever `fields=` and the views make of it."""

    def __init__(self, table: Table, name: Name) -> None:
        names = sorted(table.stored_names(name))
        if len(names) != 1:
            listed = ", ".join(map(spelled, names))
            error = QueryError(f"{spelled(name)!r} is not one value a step, but fields: {listed}")
            error.field = spelled(name)
            raise error
        (self.name,), self._snapshot = names, table.snapshot
        self._steps = Steps(IndexView(table.index, fields=names, as_dict=True))

    def is_in(self, shard: int) -> bool:
        return any(field.name == self.name for field in self._snapshot.fields_of(shard))

    def chunks(self, count: int) -> Iterator[Integers]:
        """The numbers below `count`, as many at a time as it is wise to read."""
        fields = [field for field in self._snapshot.schema.fields if field.name == self.name]
        size = 256  # nothing says how large an encoded value is
        if all(field.kind in (Kind.TENSOR, Kind.NUMBERS) for field in fields):
            skipped = int(self._snapshot.timeline.has_wide_rows)
            size = max(abs(prod(field.shape[skipped:])) for field in fields) or 1
        return chunks_of(count, max(1, min(_MOST_STEPS_PER_READ, _MOST_VALUES_PER_READ // size)))

    def at(self, steps: Integers) -> Any:
        """A tensor with a row for each step, or else a list."""
        try:
            values = values_of(self._steps.take(Request(steps)), self.name)
        except SampleError as error:
            raise self.error(steps[error.position], "it has no such value") from None
        if isinstance(values, list):
            for step in (s for s, value in zip(steps, values, strict=True) if value is None):
                raise self.error(step, "it has no such value")
        return values

    def numbers(self, steps: Integers) -> Array:
        """An array with a row for each step, which loses its last dimensions if they are 1."""
        values = self.at(steps)
        try:
            array = np.asarray(_to_array(values))
        except ValueError:
            raise self.error(steps[0], "its values differ in shape") from None
        while array.ndim > 1 and array.shape[-1] == 1:
            array = array[..., 0]
        return array

    def is_scalar(self, steps: Integers) -> bool:
        array = self.numbers(steps)
        return array.ndim == 1 and array.dtype != object

    def scalars(self, steps: Integers) -> Array:
        array = self.numbers(steps)
        if array.ndim > 1 or array.dtype == object:
            found = f"has the shape {list(array.shape[1:])}" if array.ndim > 1 else "is nested"
            raise self.error(steps[0], f"it must be one value a step to mark episodes, but {found}")
        return array

    def error(self, step: int, cause: str) -> QueryError:
        place = self._snapshot.error_place(self._steps.origins(int(step))[0].number)
        return QueryError(cause, shard=place["shard"], key=place["key"], field=spelled(self.name))


def _to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return list(map(_to_array, value)) if isinstance(value, list) else value
    is_narrow = value.is_floating_point() and value.element_size() < 4  # NumPy lacks most
    return (value.float() if is_narrow else value).numpy()

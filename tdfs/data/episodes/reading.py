"""Reading steps by their numbers on the timeline."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase, is_non_tensor

from indexer import (
    Fetched,
    Field,
    Group,
    Integers,
    Kind,
    QueryError,
    Timeline,
    fetch,
    locate,
    one_step_each,
)
from tdfs.data.assembly import Decoded, assemble
from tdfs.data.batches import NotByColumnError, Routes, Samples
from tdfs.data.collation import FieldTuple, collate_inside
from tdfs.data.dicts import entries_of
from tdfs.data.pipeline import Recipe, decode, read
from tdfs.data.tensors import as_sample, entry


def read_steps(recipe: Recipe, timeline: Timeline, steps: Integers) -> Samples:
    """Of a row that holds many steps, only the bytes of these are read."""
    numbers, places = timeline.place(steps)
    if not timeline.has_wide_rows:
        return read(recipe, numbers)
    located = one_step_each(locate(recipe.shards.catalog, numbers, recipe.selection), places)
    if located is None:
        return steps_of_rows(partial(read, recipe), timeline, steps)
    fetched = fetch(recipe.shards, located)
    decoded = [part for g in fetched.groups for part in _decoded(recipe, fetched, g, places)]
    return assemble(decoded, recipe.as_dict)


def _decoded(recipe: Recipe, fetched: Fetched, group: Group, places: Integers) -> Iterator[Decoded]:
    """A list with a value for each step of a row is decoded as one value, and then indexed."""
    lists = {at: field.shape for at, field in enumerate(group.fields) if _is_list(field)}
    fields = tuple(f._replace(shape=()) if _is_list(f) else f for f in group.fields)
    for part in decode(recipe, fetched._replace(groups=[group._replace(fields=fields)])):
        for at, shape in lists.items():
            field, path, values = part.columns[at]
            for indices in np.unravel_index(places[part.positions], shape):
                values = [row[i] for row, i in zip(values, indices.tolist(), strict=True)]
            part.columns[at] = field, path, values
        yield part


def _is_list(field: Field) -> bool:
    return bool(field.shape) and field.kind not in (Kind.TENSOR, Kind.NODE)


def steps_of_rows(
    read_rows: Callable[[Integers], Samples], timeline: Timeline, steps: Integers
) -> Samples:
    """Takes steps out of whole rows, which a function may have changed. Each is read once."""
    numbers, places = timeline.place(steps)
    distinct, owners = np.unique(numbers, return_inverse=True)
    rows, shapes = list(read_rows(distinct)), list(map(timeline.shape_of, distinct.tolist()))
    for row, shape in zip(rows, shapes, strict=True):
        if shape and not _has_steps(row, shape):
            raise QueryError(
                f"a row of the batch size {list(shape)} no longer has a field of that size, so it "
                "cannot be cut into steps. Call steps() before the function that changed it"
            )

    def by_sample() -> Iterator[Any]:
        for owner, place in zip(owners.tolist(), places.tolist(), strict=True):
            step = _step_of(rows[owner], shapes[owner], np.unravel_index(place, shapes[owner]))
            yield as_sample(step) if isinstance(step, TensorDictBase) else step

    def by_column(keeps_ragged: bool) -> Any:
        batch: Any = collate_inside(rows) if len(set(shapes)) == 1 and shapes[0] else None
        if type(batch) is not TensorDict or batch.batch_size[1:] != shapes[0]:
            raise NotByColumnError("their rows are not TensorDicts of one batch size")
        if any(map(is_non_tensor, batch.values(True))):
            raise NotByColumnError("their rows hold values that are not tensors")
        return batch[tuple(map(torch.tensor, (owners, *np.unravel_index(places, shapes[0]))))]

    return Samples(routes=Routes(len(steps), by_sample, by_column))


def _has_steps(value: Any, shape: tuple[int, ...]) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | TensorDictBase | NonTensorStack):
        if tuple(value.shape[: len(shape)]) == shape:
            return True
    elif isinstance(value, list):
        return len(value) == shape[0]
    if isinstance(value, Mapping) and not is_non_tensor(value):
        value = tuple(entries_of(value).values())
    return isinstance(value, tuple) and any(_has_steps(part, shape) for part in value)


def _step_of(value: Any, shape: tuple[int, ...], place: tuple[Any, ...]) -> Any:
    """What has no entry for each step, such as a column of the row, goes with every step."""
    if not shape or not _has_steps(value, shape):
        return value
    if isinstance(value, tuple):
        return FieldTuple(_step_of(part, shape, place) for part in value)
    if isinstance(value, list) or tuple(getattr(value, "shape", ())[: len(shape)]) == shape:
        for index in place:
            value = value[int(index)]
        return value.clone() if isinstance(value, torch.Tensor | TensorDict) else value
    parts = {key: _step_of(part, shape, place) for key, part in entries_of(value).items()}
    if isinstance(value, TensorDictBase):
        return TensorDict({key: entry(part) for key, part in parts.items()}, ())
    return parts

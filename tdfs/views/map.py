"""`transform=`, `map`, `map_dict` and `map_batches`: the views that call a user's function."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensorclass

from indexer.batch import Batch, Column
from indexer.schema import KEY_FIELD, Field
from tdfs.arguments import NamedFunction, name_of
from tdfs.batches.collate import Ragged, as_node, collated
from tdfs.batches.columns import (
    Collated,
    as_tuples,
    has_dict_fields,
    path_in,
    replaced,
    under,
    with_fields,
)
from tdfs.batches.internals import keep_text_whole, non_tensor
from tdfs.batches.samples import (
    MADE,
    RETURNED,
    FieldKey,
    SampleDict,
    as_sample,
    batch_of,
    each_sample,
    is_node,
    is_row,
)
from tdfs.decoding.decode import LazyValues
from tdfs.decoding.seeds import Seeds, using_seeds
from tdfs.views.base import Request, View, add_place

Function: TypeAlias = Callable[[Any], Any]


class _WithFunctions(View):
    """Nothing is known of what a function gives, or of which fields it needs."""

    def __init__(self, parent: View, name: str, functions: list[NamedFunction]) -> None:
        super().__init__(parent)
        self.name, self._functions = name, functions
        for place, function in functions:
            if not callable(function):
                raise TypeError(f"{place} needs a function, not {function!r:.80}")

    @property
    def schema(self) -> None:
        return None

    def functions(self) -> list[NamedFunction]:
        return [*super().functions(), *self._functions]

    def _call(self, function: Function, value: Any, number: int) -> Any:
        try:
            return function(value)
        except Exception as error:
            add_place(error, f"in {self.name}, on {self.describe(number)}")
            raise


class Transform(_WithFunctions):
    """Whatever the function returns is the sample, even None."""

    def __init__(self, parent: View, function: Function, method: str = "transform") -> None:
        super().__init__(parent, method, [(method, function)])
        self._function = function

    def take(self, request: Request) -> Batch:
        batch = self.parent.take(request._replace(fields=None, one_by_one=True))
        with using_seeds(request.seeds):
            return batch_of(map(self._edit, each_sample(batch), request.numbers.tolist()))

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        sample = self.parent.take_one(number, seeds)
        with using_seeds(seeds):
            return self._edit(sample, number)

    def _edit(self, sample: Any, number: int) -> Any:
        return as_sample(self._call(self._function, sample, number), is_row(sample))


class Map(Transform):
    """Gives what the function returns the sample's key."""

    def __init__(self, parent: View, function: Function) -> None:
        super().__init__(parent, function, "map")
        self.name = f"map({name_of(function)})"

    def _edit(self, sample: Any, number: int) -> Any:
        key = sample[KEY_FIELD] if _has_key(sample) else None
        result = self._call(self._function, sample, number)
        if result is None:
            cause = "it gave None; a view cannot drop samples here, but `where` can"
            raise self.error_for(number, cause)
        if key is not None and isinstance(result, dict | TensorDictBase) and not _has_key(result):
            result = _with_key(result, key)
        return as_sample(result, is_row(sample))


class MapDict(_WithFunctions):
    """Passes each named field through a function of its own."""

    def __init__(self, parent: View, functions: Mapping[str, Function]) -> None:
        if not functions:
            raise TypeError("map_dict needs a function for at least one field")
        named = [(f"map_dict({name}=)", function) for name, function in functions.items()]
        super().__init__(parent, f"map_dict({', '.join(functions)})", named)
        self._by_field = functions

    def take(self, request: Request) -> Batch:
        batch = self.parent.take(request._replace(fields=None, one_by_one=True))
        if not len(batch):
            return batch
        names, functions = list(self._by_field), self._by_field.values()
        with self.naming_samples(request.numbers):
            batch = with_fields(batch, names)
            rows = each_sample(as_tuples(batch, [[name] for name in names]))
        with using_seeds(request.seeds):
            results = [
                [self._call(f, value, number) for f, value in zip(functions, row, strict=True)]
                for row, number in zip(rows, request.numbers.tolist(), strict=True)
            ]
        for name, values in zip(names, zip(*results, strict=True), strict=True):
            path = path_in(batch, name)
            kind = MADE if under(batch, path)[-1].field.kind == MADE else RETURNED
            batch = replaced(batch, path, [Column(Field(path, kind), list(values))])
        return batch if request.one_by_one else _decoded(batch)


class MapBatches(_WithFunctions):
    """Collates the samples, and passes the batch through a function."""

    def __init__(self, parent: View, function: Function) -> None:
        super().__init__(parent, f"map_batches({name_of(function)})", [("map_batches", function)])
        self._function, self.is_batchwise = function, True

    def over(self, *parents: View) -> View:
        return MapBatches(parents[0], self._function)

    def take(self, request: Request) -> Batch:
        batch = self.parent.take(Request(request.numbers, request.seeds))
        if not len(batch):
            return batch
        given, has_fields = keep_text_whole(collated(batch)), has_dict_fields(batch)
        try:
            with using_seeds(request.seeds):
                result = self._function(given)
        except Exception as error:
            first = self.describe(int(request.numbers[0]))
            add_place(error, f"in {self.name}, on the batch that starts with {first}")
            raise
        if result is None:
            raise TypeError(f"{self.name} gave None; it must return the batch")
        count, has_fields = len(batch), has_fields and type(result) is dict
        rows = as_node(result) if has_fields else result
        values = Collated(result, count, lambda at: self._row(rows, at, count), has_fields)
        return Batch(count, [Column(Field((), MADE), values)])

    def _row(self, value: Any, position: int, count: int) -> Any:
        """Takes what the function returned apart again, for those who ask for samples."""
        if is_node(value):  # whose lists have an entry for each sample, even if those are lists
            return SampleDict(
                (
                    key,
                    part[position] if _has_rows(part, count) else self._row(part, position, count),
                )
                for key, part in value.items()
            )
        if _has_rows(value, count) and not _is_tuple_of_columns(value, count):
            return as_sample(value[position])
        if isinstance(value, Mapping) and not isinstance(value, TensorDictBase):
            return {key: self._row(part, position, count) for key, part in value.items()}
        if isinstance(value, tuple | list):
            parts = [self._row(part, position, count) for part in value]
            return getattr(value, "_make", tuple)(parts)
        raise TypeError(
            f"{self.name} gave something without a row for each of its {count} samples: "
            f"{value!r:.80}. Such batches come whole from make_loader or collate_fn=tdfs.collate."
        )


def _decoded(batch: Batch) -> Batch:
    columns = [
        column._replace(values=list(column.values)) if type(column.values) is LazyValues else column
        for column in batch.columns
    ]
    return Batch(len(batch), columns)


def _has_key(sample: Any) -> bool:
    return isinstance(sample, Mapping) and KEY_FIELD in sample.keys()  # noqa: SIM118


def _with_key(sample: Any, key: Any) -> Any:
    """A copy, since the function may return the same object every time."""
    if isinstance(sample, TensorDictBase):
        return sample.copy().set(KEY_FIELD, non_tensor(key, sample.batch_size))
    sample = copy.copy(sample)
    sample[FieldKey(KEY_FIELD) if is_node(sample) else KEY_FIELD] = key
    return sample


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | TensorDictBase) or is_tensorclass(value):
        return tuple(value.shape[:1]) == (count,)
    return isinstance(value, list) and len(value) == count


def _is_tuple_of_columns(value: Any, count: int) -> bool:
    """Collation turns tuples into a list, which may happen to be as long as the batch."""
    is_plain_list = isinstance(value, list) and not isinstance(value, Ragged)
    return is_plain_list and all(_has_rows(part, count) for part in value)

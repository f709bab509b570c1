"""From a batch of bytes to TensorDicts, one for each sample or one for all."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)

from indexer.codecs.values import PickleNeededError
from indexer.errors import DecodeError, reason
from indexer.layout import KEY_FIELD, Encoding, Field
from indexer.reading.fetch import Column, Fetched, Group
from indexer.reading.labels import LABEL_FIELD, FolderLabels
from tdfs.data import tensors
from tdfs.data.decoding import FieldDecoder
from tdfs.data.opaque import opaque_stack
from tdfs.data.stacking import stack_entries

Path: TypeAlias = tuple[str | int, ...]


class Step(NamedTuple):
    """What becomes of one field."""

    field: Field
    path: Path
    decoder: FieldDecoder


class _Decoded(NamedTuple):
    steps: list[Step]
    columns: list[Any]  # a tensor with a row for each sample, or a list


_MARK = "_is_tdfs_sample"
_KEY_STEP = Step(Field((KEY_FIELD,), Encoding.FILE), (KEY_FIELD,), FieldDecoder(None))
_LABEL_STEP = Step(Field((LABEL_FIELD,), Encoding.FILE), (LABEL_FIELD,), FieldDecoder(None))


class DecodedBatch:
    """Decodes at once, by column. TensorDicts are built only when they are asked for."""

    def __init__(
        self,
        batch: Fetched,
        steps_for: Callable[[tuple[Field, ...]], list[Step]],
        labels: FolderLabels | None = None,
    ) -> None:
        self._batch, self._labels = batch, labels
        self._groups = [self._decode(group, steps_for(group.fields)) for group in batch.groups]
        self._places: dict[int, tuple[_Decoded, int]] = {}
        if len(self._groups) > 1:
            for decoded, group in zip(self._groups, batch.groups, strict=True):
                self._places |= {at: (decoded, row) for row, at in enumerate(group.positions)}

    def __len__(self) -> int:
        return len(self._batch.rows)

    def sample(self, position: int) -> TensorDictBase:
        (steps, columns), row = self._places.get(position) or (self._groups[0], position)
        tree = _Tree(())
        for (field, path, _), column in zip(steps, columns, strict=True):
            if field.is_branch:
                tree.add_branch(path, field)
            else:
                tree.add(path, tensors.entry(column[row], tree.batch_around(path)))
        return as_sample(tree.build())

    def collated(self) -> TensorDictBase | None:
        if len(self._groups) != 1:
            return None
        tree = _Tree((len(self),))
        for (field, path, _), column in zip(*self._groups[0], strict=True):
            if field.encoding is Encoding.STACK:
                return None
            if field.is_branch:
                tree.add_branch(path, field)
                continue
            is_stacked = type(column) is torch.Tensor
            stacked = column if is_stacked else _stack_column(column, tree.batch_around(path))
            if stacked is None:
                return None
            tree.add(path, stacked)
        return tree.build()

    def _decode(self, group: Group, steps: list[Step]) -> _Decoded:
        columns = [
            self._decode_column(step, column, group.positions)
            for step, column in zip(steps, group.columns, strict=True)
        ]
        keys: list[Any] = self._batch.keys
        if len(keys) > len(group.positions):
            keys = list(map(keys.__getitem__, group.positions))
        if self._labels:
            steps = [*steps, _LABEL_STEP]
            columns.append(torch.tensor(list(map(self._labels.of_key, keys))))
        if keys[0] is None:
            return _Decoded(steps, columns)
        return _Decoded([*steps, _KEY_STEP], [*columns, keys])

    def _decode_column(self, step: Step, column: Column, positions: list[int]) -> Any:
        field, _, (parse, makes_tensors, stored_as) = step
        if isinstance(column, np.ndarray):
            if parse is None:
                return tensors.from_bytes(column, field.dtype, (len(column), *field.shape))
            column = list(map(bytes, column))
        if parse is None or field.is_branch:
            return column
        if stored_as and set(map(len, column)) == {stored_as.size}:
            whole = np.frombuffer(bytearray().join(column), np.uint8)
            return tensors.from_bytes(whole, stored_as.dtype.name, (len(column), *stored_as.shape))
        is_non_tensor = not makes_tensors and field.encoding is not Encoding.NESTED
        values: list[Any] = []
        try:
            for raw, position in zip(column, positions, strict=True):
                value = parse(raw)
                values.append(self._non_tensor(field, value, position) if is_non_tensor else value)
        except Exception as error:
            place = self._batch.place(positions[len(values)], field)
            raise DecodeError(_explain(error, field), **place) from error
        return tensors.from_arrays(values) if makes_tensors else values

    def _non_tensor(self, field: Field, value: Any, position: int) -> Any:
        if field.encoding is Encoding.PICKLED_ROWS:
            value = copy.deepcopy(value[self._batch.rows[position]])
        return _stack_along(value, field.shape) if field.shape else value


def as_sample(sample: TensorDictBase) -> TensorDictBase:
    setattr(sample, _MARK, True)
    return sample


def is_sample(value: Any) -> bool:
    """Whether tdfs made this TensorDict, and so decides how it is collated."""
    return hasattr(value, _MARK)


def _explain(error: Exception, field: Field) -> str:
    name = field.name[0] if len(field.name) == 1 else field.name
    if isinstance(error, PickleNeededError):
        return (
            "it holds a pickle, which can run any code. Pass allow_pickle=True if you trust the "
            "shard, or leave the field out with fields="
        )
    return f"cannot decode: {reason(error)}. To get its bytes, pass decode={{{name!r}: bytes}}"


def _stack_along(value: Any, batch: tuple[int, ...]) -> Any:
    if not batch or not batch[0]:
        return NonTensorData(data=value, batch_size=batch)
    if not isinstance(value, list) or len(value) != batch[0]:
        raise ValueError(f"it does not hold {batch[0]} values")
    return NonTensorStack(*(_stack_along(item, batch[1:]) for item in value))


def _stack_column(column: list[Any], batch: Sequence[int]) -> Any:
    one_of_each_type = dict(zip(map(type, column), column, strict=True)).values()
    if not batch and all(map(tensors.is_opaque, one_of_each_type)):
        return opaque_stack(column)
    return stack_entries([tensors.entry(value, batch) for value in column])


class _Tree:
    """Collects entries by path. `leading` is the batch dimension that they all start with."""

    def __init__(self, leading: tuple[int, ...]) -> None:
        self._leading = leading
        self._branches: dict[Path, Field] = {}
        self._children: dict[Path, dict[str | int, Any]] = {(): {}}

    def add_branch(self, path: Path, field: Field) -> None:
        self._branches[path] = field
        self._open(path)

    def add(self, path: Path, value: Any) -> None:
        self._open(path[:-1])[path[-1]] = value

    def batch_around(self, path: Path) -> tuple[int, ...]:
        """The batch size, in one sample, of the node that holds `path`."""
        branch = self._branches.get(path[:-1])
        return branch.shape if branch else ()

    def build(self, path: Path = ()) -> TensorDictBase:
        children = {
            key: self.build((*path, key)) if value is _BRANCH else value
            for key, value in self._children[path].items()
        }
        branch = self._branches.get(path) or _PLAIN
        if branch.encoding is Encoding.STACK:
            return LazyStackedTensorDict(
                *(children[number] for number in range(len(children))),
                stack_dim=branch.shape[0],
                stack_dim_name=branch.dim_names[0],
            )
        batch_size = torch.Size(self._leading + branch.shape)
        if not branch.shape:  # stacking made every child fit, and checking costs a tenth of a batch
            return TensorDict._new_unsafe(children, batch_size)
        names = [*(None for _ in self._leading), *branch.dim_names] if branch.dim_names else None
        return TensorDict(children, batch_size, names=names)

    def _open(self, path: Path) -> dict[str | int, Any]:
        if path not in self._children:
            self._children[path] = {}
            self.add(path, _BRANCH)
        return self._children[path]


_BRANCH = object()
_PLAIN = Field((), Encoding.NODE)

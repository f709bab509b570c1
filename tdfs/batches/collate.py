"""Turning a `Batch`, or a list of samples, into the one value that a trainer gets.

It is dense where the samples are alike and lazy where they are not. Nothing is padded.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensorclass,
)
from torch.utils.data import get_worker_info

from indexer.batch import Batch, Column
from indexer.errors import TdfsError
from indexer.schema import Field, Kind
from tdfs.batches.columns import Collated, opened, with_nulls
from tdfs.batches.internals import (
    keep_text_whole,
    opaque_stack,
    register_collation,
    unchecked_tensordict,
)
from tdfs.batches.samples import (
    MADE,
    NULLABLE,
    RETURNED,
    TOP,
    TUPLE,
    FieldKey,
    Form,
    Node,
    SampleDict,
    SampleTensorDict,
    SampleTuple,
    as_entry,
    as_item,
    as_sample,
    batch_of,
    each_sample,
    fitted_tensordict,
    is_full,
    is_node,
    is_opaque,
    is_row,
    plain_key,
    tree_of,
)
from tdfs.decoding.tensors import is_numeric, to_tensor

_NEVER_CONVERTED = {str, bytes, type(None), torch.Tensor}
_NEED_EVERY_SAMPLE = (
    *("__add__", "__iadd__", "__mul__", "__imul__", "__rmul__", "__contains__"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__setitem__", "__delitem__", "__iter__", "__reversed__", "__repr__"),
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove"),
    *("reverse", "sort"),
)


class Ragged(list[Any]):
    """Values that would not stack. They leave a worker in one buffer, and arrive as a list."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class WorkerDict(dict[Any, Any]):
    """A batch that leaves a worker in one buffer, and arrives as a plain dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class UnbuiltSample:
    """Holds a sample's place. Compiled code that reads a list's memory meets this, and raises."""

    def __repr__(self) -> str:
        return "<a sample that is not built yet; pass list(samples) in place of samples>"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For `collate_fn=torch.stack`."""
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, SampleList):
                argument.build()
        return function(*args, **kwargs or {})


class SampleList(list[Any]):
    """What a DataLoader hands to its `collate_fn`: a list whose samples are built at its first use.

    A TensorDict for each sample costs more than reading it, and collation needs none.
    """

    _batch: Batch | None = None  # until the samples are built
    _looks = 0  # at the first sample

    @classmethod
    def of(cls, batch: Batch) -> "SampleList":
        samples = cls([UnbuiltSample()] * len(batch))
        samples._batch = batch
        if any(not field.path and type(values) is list for field, values, _ in batch.columns):
            samples.build()  # which costs nothing, since a function has made them
        return samples

    def unchanged_batch(self, harmless_looks: int = 0) -> Batch | None:
        """None if someone has had a sample, and so may have changed it."""
        return self._batch if self._looks <= harmless_looks else None

    def build(self) -> None:
        if self._batch is not None:
            kept = min(self._looks, 1)
            self._put(kept, len(self), islice(each_sample(self._batch), kept, None))
            self._batch = None

    def __getitem__(self, index: Any) -> Any:
        """Torch looks at the first sample to learn its type, which must not build the others."""
        if self._batch is None or type(index) is not int or index != 0:
            self.build()
        else:
            if not self._looks:
                self._put(0, 1, islice(each_sample(self._batch), 1))
            self._looks += 1
        return super().__getitem__(index)

    def __radd__(self, other: Any) -> Any:
        self.build()
        return NotImplemented  # the list on the left now finds the samples

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _put(self, start: int, stop: int, built: Iterable[Any]) -> None:
        samples = list(built)
        if samples and not start:  # so that torch leaves the list to tdfs
            first = samples[0]
            is_unmarked = isinstance(first, TensorDictBase) and not isinstance(
                first, SampleTensorDict
            )
            samples[0] = as_sample(first.copy() if is_unmarked else first, is_row(first))
        list.__setitem__(self, slice(start, stop), samples)


def _after_building(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, SampleList):
                argument.build()
        return method(*arguments, **keywords)

    return call


for _name in _NEED_EVERY_SAMPLE:
    setattr(SampleList, _name, _after_building(getattr(list, _name)))


def collate(samples: Iterable[Any]) -> Any:
    """One batch from samples, never padded or promoted.

    TensorDicts become a dense TensorDict if their keys, shapes and dtypes match, and a lazy
    stack otherwise. Other values are collated as torch does, but stay a list where torch would
    raise.
    """
    return _collate_list(samples, harmless_looks=0)


def _collate_list(samples: Iterable[Any], harmless_looks: int = 1) -> Any:
    """Torch has looked at one sample before it calls this, to learn the type."""
    if isinstance(samples, TensorDictBase):
        return samples
    batch = samples.unchanged_batch(harmless_looks) if isinstance(samples, SampleList) else None
    return for_trainer(_collate_items(list(samples)) if batch is None else collated(batch))


def for_trainer(value: Any) -> Any:
    value = keep_text_whole(value)
    return WorkerDict(value) if type(value) is dict and get_worker_info() is not None else value


def collated(batch: Batch) -> Any:
    """What collating its samples would give. They are built only if they do not stack."""
    if not (is_dense := is_full(batch)):
        batch = with_nulls(batch)
        is_dense = is_full(batch)
    if is_dense:
        root = tree_of(batch)
        if root.leaves:
            values = batch.columns[root.leaves[0][0]].values
            return values.whole if isinstance(values, Collated) else _collate_items(values)
        if (dense := _collate_node(root, batch.columns, batch.length, TOP)) is not None:
            return dense
    return _collate_items(list(each_sample(batch)), has_nulls=True)


def collated_as_sample(batch: Batch) -> Any:
    """Some steps as one sample, which can itself be collated."""
    value = collated(batch)
    first = next(each_sample(batch)) if isinstance(value, dict | list) else None
    if isinstance(first, tuple):
        return SampleTuple(value)
    return as_node(value) if is_node(first) else as_sample(value)


def as_node(value: Any) -> Any:
    """With each dict in it taken for a dict of fields."""
    if type(value) is not dict:
        return value
    return SampleDict({FieldKey(k) if type(k) is str else k: as_node(v) for k, v in value.items()})


# By column


def _collate_node(node: Node, columns: list[Column], count: int, parent: Form) -> Any:
    """None if it cannot be dense."""
    form = parent.below([columns[at][0] for at in node.branches])
    if form.types and parent is not TOP:  # a dict that a view has reached into is still one value
        return None
    if form.branch.kind == Kind.STACK:
        return None
    parts = {}
    for key, child in node.children.items():
        if child.leaves:
            field, value, _ = columns[child.leaves[0][0]]
            if type(value) is not torch.Tensor:
                value = _collate_column(field, value, form)
        else:
            value = _collate_node(child, columns, count, form)
        if value is None:
            return None
        parts[plain_key(key)] = value
    if TUPLE in form.types:
        return [parts[at] for at in range(len(parts))]
    return parts if form.is_dict else fitted_tensordict(parts, (count,), form.branch)


def _collate_column(field: Field, values: Sequence[Any], form: Form) -> Any:
    if not form.is_dict and TUPLE not in form.types:
        return stack_column(field, values, form.branch.shape)
    kinds = set(map(type, values))
    if kinds <= {str, bytes, type(None)}:
        return list(values)
    if not kinds <= _NEVER_CONVERTED:
        values = [as_item(value, field, form) for value in values]
    if TUPLE in form.types:
        return _collate_tuple_part(values)
    return _collate_items(list(values)) if field.kind == MADE else _collate_field(values)


def stack_column(field: Field, values: Sequence[Any], batch_size: tuple[int, ...]) -> Any:
    """As an entry of a TensorDict whose samples have this batch size. None if they differ."""
    if field.kind == NULLABLE:
        return opaque_stack(values)
    if not batch_size and field.kind not in (MADE, RETURNED):
        one_of_each_type = dict(zip(map(type, values), values, strict=True)).values()
        if all(map(is_opaque, one_of_each_type)):
            return opaque_stack(values)
    return stack_entries([as_entry(value, field, batch_size) for value in values])


# Values of any type


def _collate_items(items: list[Any], has_nulls: bool = False) -> Any:
    """`has_nulls` says that rows of tables already have None for the fields that they lacked."""
    if all(isinstance(item, TensorDictBase) for item in items):
        return _stack(items, has_nulls)
    if all(isinstance(item, SampleTuple) for item in items) and len(set(map(len, items))) == 1:
        return [_collate_tuple_part(column) for column in zip(*items, strict=True)]
    if any(map(is_node, items)) and all(isinstance(item, dict) for item in items):
        return _collate_nodes(items)
    first = items[0]
    if all(isinstance(item, torch.Tensor) or is_numeric(item) for item in items):
        tensors = list(map(to_tensor, items))
        dense = stack_entries(tensors)
        return Ragged(tensors) if dense is None else dense
    if all(isinstance(item, int | float) for item in items):
        return _collate_numbers(items)
    if all(isinstance(item, Mapping) and item.keys() == first.keys() for item in items):
        return mapping_like(first, {k: _collate_items([item[k] for item in items]) for k in first})
    if all(isinstance(item, list | tuple) and len(item) == len(first) for item in items):
        columns = [_collate_items(list(column)) for column in zip(*items, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    if is_tensorclass(first) and (dense := stack_entries(items)) is not None:
        return dense
    return items if isinstance(first, str | bytes) else Ragged(items)


def _collate_nodes(nodes: Sequence[Any]) -> dict[Any, Any]:
    """A sample that lacks a field has None. What a function has added is collated as torch does."""
    columns = {key: [node.get(key) for node in nodes] for key in dict.fromkeys(chain(*nodes))}
    return {
        plain_key(key): _collate_field(values) if type(key) is FieldKey else _collate_items(values)
        for key, values in columns.items()
    }


def _collate_field(values: Sequence[Any]) -> Any:
    """One field of samples that are dicts: tensors are stacked, and anything else is a list."""
    kinds = set(map(type, values))
    if SampleDict in kinds and kinds <= {SampleDict, type(None)}:
        return _collate_nodes([value or {} for value in values])
    if not any(issubclass(kind, torch.Tensor) for kind in kinds):
        return list(values)
    dense = stack_entries(values) if isinstance(values[0], torch.Tensor) else None
    return Ragged(values) if dense is None else dense


def _collate_tuple_part(values: Sequence[Any]) -> Any:
    """JSON stays whole, as in a TensorDict. Torch would transpose it, if its lengths allowed."""
    if any(type(value) in (list, dict) for value in values) and all(map(_is_json, values)):
        return list(values)
    return _collate_items(list(values))


def _is_json(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)


def mapping_like(sample: Mapping[Any, Any], columns: dict[Any, Any]) -> Any:
    """The columns in a mapping of the sample's type, such as a tokenizer's, if it can hold them."""
    if type(sample) is not dict and not isinstance(sample, TensorDictBase):
        with suppress(TypeError):
            if not isinstance(sample, MutableMapping):
                return type(sample)(columns)  # type: ignore[call-arg]
            batch = copy.copy(sample)
            batch.update(columns)
            return batch
    return columns


def _collate_numbers(numbers: list[int | float]) -> Any:
    array = np.array(numbers)
    kinds = "f" if any(isinstance(number, float) for number in numbers) else "bi"
    pairs = zip(array.tolist(), numbers, strict=True)
    is_exact = array.dtype.kind in kinds and all(a == b or math.isnan(a) for a, b in pairs)
    return torch.from_numpy(array) if is_exact else numbers


# TensorDicts


def _stack(samples: Sequence[TensorDictBase], has_nulls: bool) -> Any:
    if not samples:
        return TensorDict({}, batch_size=[0])
    if (dense := stack_entries(samples)) is not None:
        return dense
    if not has_nulls and all(map(is_row, samples)):
        return collated(opened(batch_of(samples)))
    if len({sample.batch_dims for sample in samples}) > 1:
        sizes = sorted({tuple(sample.batch_size) for sample in samples})
        raise TdfsError(
            f"samples with the batch sizes {sizes} cannot be in one batch, because TensorDict "
            "stacks only equal numbers of batch dimensions; pass collate_fn=list"
        )
    return LazyStackedTensorDict(*samples, stack_dim=0)


def stack_entries(entries: Sequence[Any]) -> Any:
    """None if they differ in kind, keys, shape or dtype."""
    return _stack_alike(entries) if _are_alike(entries) else None


def _are_alike(entries: Sequence[Any]) -> bool:
    first = entries[0]
    if isinstance(first, torch.Tensor):
        return all(
            isinstance(other, torch.Tensor)
            and not other.is_nested
            and (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device)
            for other in entries
        )
    if is_non_tensor(first):
        return all(
            is_non_tensor(other) and other.batch_size == first.batch_size for other in entries
        )
    if is_tensorclass(first):
        is_one_class = all(type(other) is type(first) for other in entries)
        return is_one_class and _are_alike([e.to_tensordict(retain_none=False) for e in entries])
    if not all(isinstance(other, TensorDict) for other in entries):
        return False
    keys = set(first.keys())
    if any(other.batch_size != first.batch_size or set(other.keys()) != keys for other in entries):
        return False
    return all(_are_alike([other.get(key) for other in entries]) for key in keys)


def _stack_alike(entries: Sequence[Any]) -> Any:
    first = entries[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(entries))
    if is_non_tensor(first):
        if first.batch_size:
            return NonTensorStack(*entries)
        return opaque_stack([other.data for other in entries])
    if is_tensorclass(first):
        return torch.stack(list(entries))
    columns = {key: _stack_alike([other.get(key) for other in entries]) for key in first.keys()}  # noqa: SIM118
    return unchecked_tensordict(columns, (len(entries), *first.batch_size), [None, *first.names])


for _kind in (SampleTensorDict, SampleDict, SampleTuple):
    register_collation(_kind, _collate_list)

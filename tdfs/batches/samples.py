"""The samples of a `Batch`, each as a TensorDict, a dict or a tuple.

A column's path says where in a sample its values go. Columns with no values describe the nodes on
the way: their batch sizes, and any container other than a TensorDict. Samples that a user's
function made are one column, whose path is empty.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
    is_tensorclass,
)

from indexer.batch import Batch, Column
from indexer.schema import KEY_FIELD, Field, Integers, Kind
from tdfs.batches.internals import non_tensor, text_tensordict, unchecked_tensordict
from tdfs.decoding.tensors import is_numeric, to_tensor

Path: TypeAlias = tuple[Any, ...]

# Kinds of field that no shard has.
MADE = "made"  # a user's function made both the value and its key, so torch's rules collate it
RETURNED = "returned"  # a user's function made the value for one of tdfs's fields
NULLABLE = "nullable"  # some values are None, so the others are not stacked

# What `container` may say of a node. Those below it are of the same type, but for a tuple's.
TENSORDICT, DICT, MADE_DICT, TUPLE = "tensordict", "dict", "made dict", "tuple"
ROW = "row"  # of a table, where a field that is absent is a null

ABSENT: Any = object()
_MARK = "_tdfs_sample"
_PLAIN = frozenset({str, bytes, int, float, bool, list, dict, type(None)})
_NO_BRANCH = Field((), Kind.NODE)
_MADE_NODE = Field((), MADE)


class FieldKey(str):
    """A key of a dict whose values are stacked if they are tensors, and otherwise stay a list.

    Nothing else would tell a nested node from parsed JSON, or a field from what a user has added.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class SampleDict(dict[Any, Any]):
    """A sample under `as_dict=True`, which torch leaves to tdfs to collate."""

    __slots__ = ()

    def copy(self) -> "SampleDict":
        return SampleDict(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class SampleTuple(tuple[Any, ...]):
    """A sample of `to_tuple`, which torch leaves to tdfs to collate."""


class _ByMark(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return _MARK in getattr(instance, "__dict__", ())


class SampleTensorDict(metaclass=_ByMark):
    """Its instances are the TensorDicts that `as_sample` has marked.

    A subclass would not do: tensordict would write its name into each file saved from a sample.
    """


def as_sample(value: Any, is_row: bool = False) -> Any:
    """A TensorDict, or a dict with fields of tdfs's, in the form that torch leaves to tdfs."""
    if type(value) is TensorDict or isinstance(value, TensorDictBase):
        vars(value)[_MARK] = is_row
    elif type(value) is dict and is_node(value):
        return SampleDict(value)
    return value


def is_row(sample: Any) -> bool:
    return isinstance(sample, TensorDictBase) and bool(vars(sample).get(_MARK))


def is_node(value: Any) -> bool:
    """Whether it is a dict of fields, and not one value such as parsed JSON."""
    return type(value) is SampleDict or (isinstance(value, dict) and FieldKey in map(type, value))


def container(path: Path, type_: str, positions: Integers | None = None) -> Column:
    return Column(Field(path, Kind.NODE, type_), (), positions)


def batch_of(samples: Iterable[Any]) -> Batch:
    """Of samples that someone else has made."""
    values = list(samples)
    return Batch(len(values), [Column(_MADE_NODE, values)])


def is_full(batch: Batch) -> bool:
    """Whether every sample has every column."""
    return all([column[2] is None for column in batch.columns])  # noqa: C419  (a list is quicker)


def raw_sample_maker(containers: list[Column]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For samples that are only stored bytes, which need no `Batch`.

    The first function names some fields, and the second makes a sample of values and a key.
    """
    types = {column.field.dtype for column in containers}
    name, is_a_row = FieldKey if DICT in types else str, ROW in types
    key_name = name(KEY_FIELD)

    def make(values: dict[str, Any], key: str | None) -> Any:
        if key is not None:
            values[key_name] = key
        if name is FieldKey:
            return SampleDict(values)
        sample = text_tensordict(values)
        vars(sample)[_MARK] = is_a_row
        return sample

    return lambda fields: [name(field.path[0]) for field in fields], make


class Node(NamedTuple):
    """The columns at one path, by their places in the batch, and the paths below it."""

    leaves: list[tuple[int, Field]]
    branches: list[int]
    children: dict[Any, "Node"]


class Form(NamedTuple):
    """What the branch columns say of a node."""

    is_dict: bool = False
    branch: Field = _NO_BRANCH  # with its batch size and names
    types: frozenset[str] = frozenset()  # of container, such as DICT

    def below(self, branches: Iterable[Field]) -> "Form":
        """That of a child, whose own columns have these fields."""
        return _form_below(self, tuple(branches))


@lru_cache(1024)
def _form_below(parent: Form, branches: tuple[Field, ...]) -> Form:
    types = frozenset(field.dtype for field in branches if field.dtype)
    is_dict = DICT in types or MADE_DICT in types or (parent.is_dict and TENSORDICT not in types)
    inherited = parent.branch if parent.branch.kind == Kind.NODE else _NO_BRANCH
    return Form(is_dict, next((field for field in branches if not field.dtype), inherited), types)


TOP = Form()


def tree_of(batch: Batch) -> Node:
    return _tree(tuple([column[0] for column in batch.columns]))


@lru_cache(256)
def _tree(fields: tuple[Field, ...]) -> Node:
    root = Node([], [], {})
    for at, field in enumerate(fields):
        node = root
        for key in field.path:
            key = FieldKey(key) if isinstance(key, str) else key
            node = node.children.setdefault(key, Node([], [], {}))
        if field.is_branch:
            node.branches.append(at)
        else:
            node.leaves.append((at, field))
    return root


def each_sample(batch: Batch) -> Iterator[Any]:
    """Each is built when it is asked for."""
    root, count = tree_of(batch), batch.length
    columns = [_each_value(column, count) for column in batch.columns]
    for row in zip(*columns, strict=True) if columns else repeat((), count):
        for at, _ in root.leaves:
            if row[at] is not ABSENT:
                yield row[at]
                break
        else:
            form = _form_in(root, row, TOP)
            yield as_sample(_build(_parts(root, row, form), form), ROW in form.types)


def _each_value(column: Column, count: int) -> Iterable[Any]:
    """For a branch, its field."""
    field, values, positions = column
    own = count if positions is None else len(positions)
    each = repeat(field, own) if field.is_branch else map(values.__getitem__, range(own))
    if positions is None:
        return each
    holders = set(positions.tolist())
    return (next(each) if position in holders else ABSENT for position in range(count))


def _form_in(node: Node, row: Sequence[Any], parent: Form) -> Form:
    return parent.below([row[at] for at in node.branches if row[at] is not ABSENT])


def _parts(node: Node, row: Sequence[Any], form: Form) -> list[tuple[Any, Field, Any]]:
    """The key, the field and the value of each part that this sample has."""
    parts = []
    for key, child in node.children.items():
        for at, field in child.leaves:
            if row[at] is not ABSENT:
                parts.append((key, field, row[at]))
                break
        else:
            if child.branches or child.children:
                own = _form_in(child, row, form)
                inner = _parts(child, row, own)
                if inner or any(row[at] is not ABSENT for at in child.branches):
                    field = _MADE_NODE if MADE_DICT in own.types else _NO_BRANCH
                    parts.append((key, field, _build(inner, own)))
    return parts


def _build(parts: list[tuple[Any, Field, Any]], form: Form) -> Any:
    branch = form.branch
    if TUPLE in form.types or branch.kind == Kind.STACK:
        parts.sort(key=lambda part: part[0])
        items = [as_item(value, field, form) for _, field, value in parts]
        if TUPLE in form.types:
            return SampleTuple(items)
        if form.is_dict:
            return items
        (dim,), (name,) = branch.shape, branch.dim_names
        return LazyStackedTensorDict(*items, stack_dim=dim, stack_dim_name=name)
    if not form.is_dict:
        entries = {str(key): as_entry(value, field, branch.shape) for key, field, value in parts}
        return fitted_tensordict(entries, (), branch)
    sample, has_fields = SampleDict(), not parts
    for key, field, value in parts:
        if field.kind == MADE:
            sample[plain_key(key)] = value
        else:
            sample[key], has_fields = as_item(value, field, form), True
    return sample if has_fields else dict(sample)


def fitted_tensordict(entries: dict[str, Any], leading: tuple[int, ...], branch: Field) -> Any:
    """It keeps those of the branch's batch dimensions that all its entries have."""
    if not branch.shape:
        return unchecked_tensordict(entries, leading)
    size = leading + branch.shape
    for value in entries.values():
        if not (isinstance(value, torch.Tensor) and value.is_nested):
            shape = tuple(value.shape if isinstance(value, torch.Tensor) else value.batch_size)
            while size != shape[: len(size)]:
                size = size[:-1]
    names = (*(None for _ in leading), *branch.dim_names)[: len(size)]
    return unchecked_tensordict(entries, size, names)


def plain_key(key: Any) -> Any:
    return str(key) if type(key) is FieldKey else key


def is_opaque(value: Any) -> bool:
    kind = type(value)
    return kind in _PLAIN or not (issubclass(kind, torch.Tensor) or is_tensor_collection(kind))


def as_entry(value: Any, field: Field, batch_size: tuple[int, ...]) -> Any:
    """A value as a TensorDict of this batch size holds it."""
    if field.kind == NULLABLE:
        return non_tensor(value)
    if type(value) in (torch.Tensor, TensorDict) or not is_opaque(value):
        return value
    if field.kind in (MADE, RETURNED):
        return _made_entry(value, batch_size)
    # What comes from a file or a column has no batch dimensions, wherever a view has put it.
    return non_tensor(value, () if field.is_flat and field.kind != Kind.KEY else batch_size)


def as_item(value: Any, field: Field, form: Form) -> Any:
    """A value as indexing its sample gives it."""
    if field.kind in (MADE, RETURNED):
        if form.is_dict:
            return value
        value = as_entry(value, field, form.branch.shape)
    if type(value) in _PLAIN or type(value) is torch.Tensor:
        return value
    if form.is_dict:
        return without_tensordicts(value)
    if not is_non_tensor(value):
        return value
    return value.tolist() if isinstance(value, LazyStackedTensorDict) else value.data


def _made_entry(value: Any, batch_size: tuple[int, ...]) -> Any:
    """Numbers become tensors, and dicts of tensors become nodes. The rest is opaque."""
    tensors = list(_tensors_in(value))
    if tensors and all(tensor.shape[: len(batch_size)] == batch_size for tensor in tensors):
        entries = {key: as_entry(part, _MADE_NODE, batch_size) for key, part in value.items()}
        return TensorDict(entries, batch_size)
    if isinstance(value, int | float) and is_numeric(array := np.asarray(value)):
        value = array
    value = to_tensor(value)
    return non_tensor(value, batch_size) if is_opaque(value) else value


def _tensors_in(value: Any) -> Iterator[Any]:
    """Of a dict whose keys a TensorDict could have."""
    is_dict = isinstance(value, Mapping) and not isinstance(value, TensorDictBase)
    if is_dict and all(isinstance(key, str) for key in value):
        for part in value.values():
            is_tensor = isinstance(part, torch.Tensor) or is_numeric(part)
            yield from [part] if is_tensor else _tensors_in(part)


def without_tensordicts(value: Any) -> Any:
    """An entry of a TensorDict as a dict holds it. A lazy stack is a list of its members."""
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, LazyStackedTensorDict):
        return list(map(without_tensordicts, value.tensordicts))
    if isinstance(value, TensorDictBase):
        parts = entries_of(value).items()
        return SampleDict({FieldKey(key): without_tensordicts(part) for key, part in parts})
    return value


def entries_of(sample: Mapping[Any, Any]) -> dict[Any, Any]:
    """The top level of a dict or a TensorDict, with each value as it is stored there."""
    return {key: sample.get(key) for key in sample.keys()}  # noqa: SIM118


def parts_of(value: Any) -> Mapping[Any, Any]:
    """Of any sample. The parts of a tuple go by their positions, unless they have names."""
    if is_tensorclass(value):
        return entries_of(value.to_tensordict(retain_none=False))
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return entries_of(value) if isinstance(value, Mapping) else {}


def below(name: str, key: object) -> str:
    return f"{name}/{key}" if name else str(key)

"""The last stage of a batch: from decoded columns to a TensorDict or dict, or one a sample."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from indexer import Field, Kind
from tdfs.data.batches import NotByColumnError, Routes, Samples
from tdfs.data.collation import collate_values, stack_entries
from tdfs.data.compat import opaque_stack, unchecked_tensordict
from tdfs.data.dicts import FieldKey, without_tensordicts
from tdfs.data.tensors import as_sample, entry, is_opaque

KeyPath: TypeAlias = tuple[str | int, ...]  # a number stands for a member of a lazy stack
DecodedColumn: TypeAlias = tuple[Field, KeyPath, Any]  # the values are a tensor or a list

_BRANCH = object()
_PLAIN = Field((), Kind.NODE)


class Decoded(NamedTuple):
    """The values of those samples of a batch that have the same fields, with a row for each."""

    positions: list[int]  # in the batch, ascending
    columns: list[DecodedColumn]


def assemble(groups: list[Decoded], as_dict: bool = False) -> Samples:
    """The samples in the order of the batch. TensorDicts are built when they are asked for."""
    length = sum([len(group.positions) for group in groups])
    batch = _dict_by_column if as_dict else _by_column
    return Samples(
        routes=Routes(length, partial(_by_sample, groups, as_dict), partial(batch, groups))
    )


def _by_sample(groups: list[Decoded], as_dict: bool) -> Iterator[Any]:
    sample = _dict_sample if as_dict else _sample
    if len(groups) == 1:
        return map(partial(sample, groups[0]), range(len(groups[0].positions)))
    places = {at: (group, row) for group in groups for row, at in enumerate(group.positions)}
    return (sample(*places[at]) for at in range(len(places)))


def _sample(group: Decoded, row: int) -> TensorDictBase:
    nest = _Nest(())
    for field, path, values in group.columns:
        if field.is_branch:
            nest.add_branch(path, field)
        else:
            nest.add(path, entry(values[row], nest.batch_around(path)))
    return as_sample(nest.build())


def _only_group(groups: list[Decoded]) -> Decoded:
    if len(groups) != 1:
        raise NotByColumnError(f"they have {len(groups)} different sets of fields")
    if _has_lazy_stack(groups[0]):
        raise NotByColumnError("each holds a lazy stack")
    return groups[0]


def _has_lazy_stack(group: Decoded) -> bool:
    return Kind.STACK in [field.kind for field, _, _ in group.columns]


def _by_column(groups: list[Decoded], keeps_ragged: bool) -> Any:
    positions, columns = _only_group(groups)
    nest = _Nest((len(positions),))
    for field, path, values in columns:
        if type(values) is torch.Tensor:
            nest.add(path, values)
        elif field.is_branch:
            nest.add_branch(path, field)
        else:
            nest.add(path, _stack_column(field, values, nest.batch_around(path), keeps_ragged))
    return nest.build()


def _stack_column(field: Field, values: list[Any], batch: Sequence[int], keeps_ragged: bool) -> Any:
    one_of_each_type = dict(zip(map(type, values), values, strict=True)).values()
    if not batch and all(map(is_opaque, one_of_each_type)):
        return opaque_stack(values)
    stacked = stack_entries([entry(value, batch) for value in values])
    if stacked is None and keeps_ragged and not batch and set(map(type, values)) == {torch.Tensor}:
        return opaque_stack(values)
    if stacked is None:
        raise NotByColumnError(f"the values of {'/'.join(field.name)!r} do not stack")
    return stacked


def _dict_sample(group: Decoded, row: int) -> Any:
    if _has_lazy_stack(group):
        return without_tensordicts(_sample(group, row))
    return _nested_dict(group, lambda values: without_tensordicts(values[row]))


def _dict_by_column(groups: list[Decoded], keeps_ragged: bool) -> Any:
    return _nested_dict(_only_group(groups), _dict_column) if groups else {}


def _dict_column(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values
    if set(map(type, values)) <= {str, bytes, dict, list, torch.Tensor}:  # spares a call for each
        return collate_values(values)
    return collate_values(list(map(without_tensordicts, values)))


def _nested_dict(group: Decoded, value_of: Callable[[Any], Any]) -> dict[FieldKey, Any]:
    root: dict[FieldKey, Any] = {}
    for field, path, values in group.columns:
        node = root
        for step in path if field.is_branch else path[:-1]:
            node = node.setdefault(FieldKey(step), {})
        if not field.is_branch:
            node[FieldKey(path[-1])] = value_of(values)
    return root


class _Nest:
    """A TensorDict in the making. `leading` is the batch dimension that all entries start with."""

    def __init__(self, leading: tuple[int, ...]) -> None:
        self._leading = leading
        self._branches: dict[KeyPath, Field] = {}
        self._children: dict[KeyPath, dict[str | int, Any]] = {(): {}}

    def add_branch(self, path: KeyPath, field: Field) -> None:
        self._branches[path] = field
        self._open(path)

    def add(self, path: KeyPath, value: Any) -> None:
        self._open(path[:-1])[path[-1]] = value

    def batch_around(self, path: KeyPath) -> tuple[int, ...]:
        """The batch size, in one sample, of the node that holds `path`."""
        branch = self._branches.get(path[:-1])
        return branch.shape if branch else ()

    def build(self, path: KeyPath = ()) -> TensorDictBase:
        children = {
            key: self.build((*path, key)) if value is _BRANCH else value
            for key, value in self._children[path].items()
        }
        branch = self._branches.get(path) or _PLAIN
        if branch.kind == Kind.STACK:
            return LazyStackedTensorDict(
                *(children[number] for number in range(len(children))),
                stack_dim=branch.shape[0],
                stack_dim_name=branch.dim_names[0],
            )
        batch_size = torch.Size(self._leading + branch.shape)
        if not branch.shape:  # stacking made every child fit
            return unchecked_tensordict(children, batch_size)
        names = [*(None for _ in self._leading), *branch.dim_names] if branch.dim_names else None
        return TensorDict(children, batch_size, names=names)

    def _open(self, path: KeyPath) -> dict[str | int, Any]:
        if path not in self._children:
            self._children[path] = {}
            self.add(path, _BRANCH)
        return self._children[path]

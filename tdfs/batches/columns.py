"""Finding, moving and adding the fields of a `Batch`.

Samples that a user's function made are first taken apart into columns, so that a view is written
once, whatever comes before it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    unravel_key,
)

from indexer.batch import Batch, Column
from indexer.schema import Field, Integers, Kind
from tdfs.batches.internals import is_opaque_stack, non_tensor
from tdfs.batches.samples import (
    DICT,
    MADE,
    MADE_DICT,
    NULLABLE,
    RETURNED,
    ROW,
    TENSORDICT,
    TUPLE,
    FieldKey,
    Form,
    Path,
    as_item,
    container,
    each_sample,
    entries_of,
    is_full,
    is_node,
    is_row,
    plain_key,
)

Name: TypeAlias = str | tuple[str, ...]
Choice: TypeAlias = Name | list[Name]  # the first of "jpg;png" or ["jpg", "png"] that is there


class SampleError(Exception):
    """A view cannot be applied to the sample at a position. The view makes a QueryError of it."""

    def __init__(self, cause: str, field: str | None = None, position: int = 0) -> None:
        super().__init__(cause)
        self.field, self.position = field, position


@dataclass
class Collated:
    """Samples that a function gave as one batch, which is kept as it is unless they are needed."""

    whole: Any
    count: int
    row: Callable[[int], Any]
    is_node: bool  # whether `whole` is a dict of fields

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> Any:
        return self.row(range(self.count)[position])


def flat_key(name: Any) -> Any:
    """As in a TensorDict, `("a",)` is "a", and `(("a", "b"), "c")` is `("a", "b", "c")`."""
    return (unravel_key(name) or name) if isinstance(name, tuple) else name


def spelled(name: Name) -> str:
    return name if isinstance(name, str) else "/".join(map(str, name))


def alternatives(choice: Choice) -> list[Name]:
    names: list[Any] = [choice]
    if isinstance(choice, str | list):
        names = list(choice.split(";") if isinstance(choice, str) else choice)
    if not names or not all(name and isinstance(name, str | tuple) for name in names):
        raise TypeError(f"a field is named like 'jpg', 'jpg;png' or ('obs', 'x'), not {choice!r}")
    return list(map(flat_key, names))


def paths_of(names: Iterable[Name]) -> list[Path]:
    """As in `fields=`, "obs/state" may stand for a nested key."""
    forms = ([(n,), tuple(n.split("/"))] if isinstance(n, str) else [n] for n in names)
    return list(dict.fromkeys(chain.from_iterable(forms)))


def suffixed(path: Path, suffix: str) -> Path:
    return (*path[:-1], f"{path[-1]}{suffix}")


# Finding fields. Each of these takes a batch that `with_fields` has opened for them.


def under(batch: Batch, path: Path) -> list[Column]:
    """The columns of a field, or of a node and all that is in it."""
    return [column for column in batch.columns if column.field.path[: len(path)] == path]


def without(batch: Batch, paths: Sequence[Path]) -> list[Column]:
    return [c for c in batch.columns if all(c.field.path[: len(path)] != path for path in paths)]


def top_branches(batch: Batch) -> list[Column]:
    """The columns that describe the samples as wholes."""
    return [column for column in batch.columns if not column.field.path]


def branch_around(batch: Batch, path: Path) -> Field:
    """That of the nearest node above a path, which has the batch size there."""
    fields = (field for field, _, _ in batch.columns if field.is_branch and not field.dtype)
    above = (f for f in fields if len(f.path) < len(path) and f.path == path[: len(f.path)])
    return max(above, key=lambda field: len(field.path), default=Field((), Kind.NODE))


def has_dict_fields(batch: Batch) -> bool:
    """Whether the samples are dicts of tdfs's fields, and not dicts that a function has made."""
    values = batch.columns[0].values if batch.columns else None
    if isinstance(values, Collated) and len(batch.columns) == 1:
        return values.is_node
    tops = top_branches(batch)
    may_be = any(top.field.dtype == DICT or not top.field.is_branch for top in tops)
    return may_be and is_node(next(each_sample(batch)))


def holders(batch: Batch, columns: Iterable[Column]) -> NDArray[np.bool_]:
    """Which samples have any of the columns."""
    mask = np.zeros(len(batch), bool)
    for column in columns:
        mask[slice(None) if column.positions is None else column.positions] = True
    return mask


def path_in(batch: Batch, name: Name) -> Path:
    """What a name stands for here."""
    paths = paths_of([name])
    return next((path for path in paths if under(batch, path)), paths[0])


def moved(batch: Batch, names: Sequence[Name], target: Path) -> list[Column]:
    """At another path, the first of these fields that each sample has. It must have one."""
    first = paths_of(names)[0]
    columns = under(batch, first)
    if any(column.positions is None for column in columns):  # as is usual
        return _at(target, first, columns)
    found: list[Column] = []
    lacking = np.ones(len(batch), bool)
    for path in paths_of(names):
        columns = under(batch, path)
        has_it = holders(batch, columns)
        is_shadowed = (has_it & ~lacking).any()
        found += _at(target, path, _among(batch, columns, lacking) if is_shadowed else columns)
        lacking &= ~has_it
        if not lacking.any():
            return found
    position = int(lacking.argmax())
    own = (column.field.path for column in batch.take(np.array([position])).columns)
    others = ", ".join(dict.fromkeys(str(path[0]) for path in own if path))
    raise SampleError(
        f"it has no field {' or '.join(map(repr, names))}, "
        f"{f'only {others}' if others else 'nor any other'}. "
        "`having` keeps the samples that have a field",
        spelled(names[0]),
        position,
    )


def as_tuples(batch: Batch, choices: Sequence[Sequence[Name]]) -> Batch:
    parts = (moved(batch, names, (at,)) for at, names in enumerate(choices))
    return Batch(len(batch), [*top_branches(batch), container((), TUPLE), *chain(*parts)])


def values_of(batch: Batch, name: Name) -> Any:
    """What `sample[name]` is for each sample: one tensor if it is there as one, or else a list."""
    batch = as_tuples(with_fields(batch, [name]), [[name]])
    field, values, positions = batch.columns[-1]
    if field.path == (0,) and positions is None and type(values) is torch.Tensor:
        return values
    return [value for (value,) in each_sample(batch)]


def replaced(batch: Batch, path: Path, columns: list[Column]) -> Batch:
    """With these columns in the place of whatever is at a path."""
    kept = without(batch, [path])
    first = (at for at, c in enumerate(batch.columns) if c.field.path[: len(path)] == path)
    at = next(first, len(kept))
    return Batch(len(batch), [*kept[:at], *columns, *kept[at:]])


def _at(target: Path, path: Path, columns: list[Column]) -> list[Column]:
    return [Column(Field(target + f.path[len(path) :], *f[1:]), v, own) for f, v, own in columns]


def _among(batch: Batch, columns: list[Column], mask: NDArray[np.bool_]) -> list[Column]:
    positions = np.flatnonzero(mask)
    return placed(Batch(len(batch), columns).take(positions), positions)


# Putting batches together


def placed(part: Batch, positions: Integers) -> list[Column]:
    """The columns of some samples, as columns of a batch in which they have these positions."""
    return [
        Column(f, v, positions if own is None else positions[own]) for f, v, own in part.columns
    ]


def interleaved(parts: Iterable[tuple[Batch, Integers]]) -> Batch:
    """From batches that each have the samples at some ascending positions."""
    listed = list(parts)
    if len(listed) == 1:
        return listed[0][0]
    columns = (placed(unpacked(part), positions) for part, positions in listed)
    return Batch(sum(len(part) for part, _ in listed), list(chain(*columns)))


def extended(batch: Batch, columns: list[Column], remedy: str) -> Batch:
    """With more fields, none of which may replace one that a sample has."""
    batch, new = with_fields(batch), Batch(len(batch), columns)
    taken = {column.field.path[:1] for column in batch.columns}
    for top in sorted(taken.intersection(column.field.path[:1] for column in columns)):
        both = holders(batch, under(batch, top)) & holders(new, under(new, top))
        if both.any():
            raise SampleError(clash(str(top[0]), remedy), str(top[0]), int(both.argmax()))
    return Batch(len(batch), [*batch.columns, *columns])


def clash(name: str, remedy: str) -> str:
    return f"there is already a field {name!r}; {remedy}"


def merged(batch: Batch) -> Batch:
    """With one column for each path, as far as the samples agree on what is there."""
    if is_full(batch):
        return batch
    alike: dict[Any, list[Column]] = {}
    for column in batch.columns:
        field = column.field
        kind = field.kind if field.kind in (MADE, RETURNED, NULLABLE) else field.is_flat
        alike.setdefault(field if field.is_branch else (field.path, kind), []).append(column)
    return Batch(len(batch), [_joined(parts, batch) for parts in alike.values()])


def with_nulls(batch: Batch) -> Batch:
    """Merged. Samples that are dicts or rows of tables have None for the fields that they lack."""
    batch = merged(batch)
    types = {top.field.dtype for top in top_branches(batch) if top.positions is None}
    if is_full(batch) or not types & {ROW, DICT} or TUPLE in types:
        return batch
    paths = [column.field.path for column in batch.columns]
    nodes = {path[:depth] for path in paths for depth in range(len(path))}
    if any(c.field.kind == Kind.STACK for c in batch.columns):
        return batch
    if len({c.field.path for c in batch.columns if not c.field.is_branch} - nodes) < sum(
        not column.field.is_branch for column in batch.columns
    ):
        return batch  # the samples disagree on what a name stands for
    form = Form(is_dict=DICT in types)
    return Batch(len(batch), [_filled(column, len(batch), form) for column in batch.columns])


def _filled(column: Column, count: int, form: Form) -> Column:
    field, values, positions = column
    if field.is_branch:
        return column if field.dtype or field.shape else Column(field, values)
    if positions is None:
        return column
    spread = [None] * count
    for position, value in zip(positions.tolist(), values, strict=True):
        spread[position] = value if field.kind == MADE else as_item(value, field, form)
    return Column(field._replace(kind=NULLABLE), spread)


def _joined(parts: list[Column], batch: Batch) -> Column:
    field, values, _ = parts[0]
    positions = np.concatenate(list(map(batch.positions, parts)))
    if len(parts) > 1:
        order = positions.argsort()
        positions, each = positions[order], [part.values for part in parts]
        if _are_alike_tensors(each):
            values = torch.cat(each)[torch.from_numpy(order)]
        elif not field.is_branch:
            values = list(map(list(chain(*each)).__getitem__, order.tolist()))
    return Column(field, values, None if len(positions) == len(batch) else positions)


def _are_alike_tensors(columns: Sequence[Any]) -> bool:
    are_dense = all(type(values) is torch.Tensor and not values.is_nested for values in columns)
    return are_dense and len({(v.shape[1:], v.dtype, v.device) for v in columns}) == 1


# Taking samples apart


def with_fields(batch: Batch, names: Iterable[Name] = ()) -> Batch:
    """With columns for the samples' fields, and for those of any dict that the names reach into."""
    batch = opened(batch)
    for column in top_branches(batch):
        if not column.field.is_branch or column.field.dtype == TUPLE:
            sample = () if column.field.is_branch else column.values[0]
            kind = tuple if isinstance(sample, tuple) else type(sample)
            position = int(batch.positions(column)[0])
            raise SampleError(f"it is a {kind.__name__}, which has no fields", None, position)
    for path in paths_of(names):
        for depth in range(1, len(path)):
            batch = opened(batch, path[:depth])
    return batch


def opened(batch: Batch, path: Path = ()) -> Batch:
    """With the dicts and TensorDicts that are values at a path taken apart into columns."""
    if not any(field.path == path and not field.is_branch for field, _, _ in batch.columns):
        return batch
    batch = batch if path else unpacked(batch)
    columns = []
    for column in batch.columns:
        is_value = column.field.path == path and not column.field.is_branch
        columns += _taken_apart(batch, column) if is_value else [column]
    return Batch(len(batch), columns)


def _taken_apart(batch: Batch, column: Column) -> list[Column]:
    parts: dict[Field, tuple[list[Any], list[int]]] = {}
    for position, whole in zip(batch.positions(column).tolist(), column.values, strict=True):
        try:
            for field, value in _parts(column.field, whole):
                values, positions = parts.setdefault(field, ([], []))
                values.append(value)
                positions.append(position)
        except SampleError as error:
            error.position = position
            raise
    return [
        Column(field, values, None if len(positions) == len(batch) else np.array(positions))
        for field, (values, positions) in parts.items()
    ]


def _parts(field: Field, value: Any) -> Iterator[tuple[Field, Any]]:
    path = field.path
    if not isinstance(value, Mapping) or is_non_tensor(value):
        yield field, value
    elif isinstance(value, TensorDictBase):
        if path or is_row(value):
            yield container(path, TENSORDICT if path else ROW).field, None
        yield from _tensordict_parts(path, value)
    else:
        is_made = bool(path) and field.kind in (MADE, RETURNED)
        yield container(path, MADE_DICT if is_made else DICT).field, None
        yield from _dict_parts(path, value)


def _dict_parts(path: Path, node: Mapping[Any, Any]) -> Iterator[tuple[Field, Any]]:
    for key, value in node.items():
        own = (*path, plain_key(key))
        if type(key) is not FieldKey:
            yield Field(own, MADE), value
        elif is_node(value):
            yield Field(own, Kind.NODE), None
            yield from _dict_parts(own, value)
        else:
            yield Field(own, Kind.VALUE), value


def _tensordict_parts(path: Path, node: TensorDictBase) -> Iterator[tuple[Field, Any]]:
    yield _branch(path, node.batch_size, node.names), None
    is_lazy = isinstance(node, LazyStackedTensorDict)
    for key, value in (_stacked_entries(node) if is_lazy else entries_of(node)).items():
        if type(value) is TensorDict:
            yield from _tensordict_parts((*path, key), value)
        else:
            yield Field((*path, key), Kind.TENSOR), value


def _stacked_entries(stack: LazyStackedTensorDict) -> dict[str, Any]:
    """Where its members differ, an entry is a list with the value of each, or None."""
    entries, members = {}, stack.tensordicts
    for key in dict.fromkeys(chain(*(member.keys() for member in members))):
        values = [member.get(key, None) for member in members]
        shapes = {v.shape if isinstance(v, torch.Tensor) else v is None for v in values}
        if len(shapes) == 1:
            entries[key] = stack.get(key)
        elif stack.batch_dims == 1:
            entries[key] = NonTensorStack(
                *(v if is_non_tensor(v) else non_tensor(v) for v in values)
            )
        else:
            raise SampleError(f"it is a lazy stack whose members differ in {key!r}", key)
    return entries


def _branch(path: Path, size: Sequence[int], names: Sequence[str | None]) -> Field:
    return Field(path, Kind.NODE, "", tuple(size), tuple(names) if any(names) else ())


def unpacked(batch: Batch) -> Batch:
    """What a function gave as one batch needs no samples if it has a row for each."""
    values = batch.columns[0].values if len(batch.columns) == 1 else None
    if not isinstance(values, Collated) or not (values.is_node or type(values.whole) is TensorDict):
        return batch
    columns = list(columns_of(values.whole))
    if all(
        _has_rows(column.values, len(batch)) for column in columns if not column.field.is_branch
    ):
        return Batch(len(batch), [container((), DICT), *columns] if values.is_node else columns)
    return batch


def columns_of(value: Any, path: Path = ()) -> Iterator[Column]:
    """Of a dense batch that has been collated."""
    if type(value) is TensorDict and value.batch_dims:
        yield Column(_branch(path, value.batch_size[1:], value.names[1:]), ())
    elif not isinstance(value, dict):
        yield Column(Field(path, Kind.TENSOR), value.tolist() if is_opaque_stack(value) else value)
        return
    for key, part in entries_of(value).items():
        yield from columns_of(part, (*path, key))


def _has_rows(values: Any, count: int) -> bool:
    if isinstance(values, torch.Tensor):
        return not values.is_nested and values.shape[:1] == (count,)
    return isinstance(values, list) and len(values) == count

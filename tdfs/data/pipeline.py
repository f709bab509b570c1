"""Reading a batch: locate, fetch, decode, assemble.

Each stage is a function from one plain value to the next, and may run in any thread.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack

from indexer import (
    KEY_FIELD,
    LABEL_FIELD,
    Column,
    DecodeError,
    Fetched,
    Field,
    FieldName,
    Fields,
    FolderLabels,
    Group,
    Integers,
    Kind,
    Labels,
    OpenShards,
    PickleNeededError,
    QueryError,
    codec_of,
    fetch,
    locate,
    real_failure,
    reason,
    select_fields,
)
from tdfs.data.assembly import Decoded, KeyPath, assemble
from tdfs.data.batches import Routes, Samples
from tdfs.data.naming import check_distinct, nested_names
from tdfs.data.places import pass_places, take_seeds
from tdfs.data.tensors import flat_key, from_arrays, from_bytes
from tdfs.decoding.fields import Decoder, FieldDecoder
from tdfs.decoding.image_decoder import FieldImages
from tdfs.decoding.rates import rate_names, with_rates

_RUN_BYTES = 4 << 20  # as stored
_KEY = Field((KEY_FIELD,), Kind.FILE)
_LABEL = Field((LABEL_FIELD,), Kind.FILE)


class Recipe(NamedTuple):
    """Which fields of which shards to read, and what becomes of them."""

    shards: OpenShards
    selection: frozenset[FieldName] | None  # None for all
    renamed: Mapping[FieldName, FieldName]
    labels: Labels | None
    paths_and_decoders: Callable[[tuple[Field, ...]], list[tuple[KeyPath, FieldDecoder]]]
    as_dict: bool
    rates: frozenset[FieldName]  # the fields that sounds add
    is_random: bool  # whether decoding needs a seed for each sample


def read(recipe: Recipe, numbers: Integers) -> Samples:
    """The samples with these numbers in the index."""
    located = locate(recipe.shards.catalog, numbers, recipe.selection)
    fetched = fetch(recipe.shards, located)
    decoded = decode(recipe, fetched)
    return assemble(decoded, recipe.as_dict)


def read_in_runs(recipe: Recipe, numbers: Integers) -> Samples:
    """Like `read`, but decodes a few megabytes at a time, as the samples are taken.

    A batch of photos that a function makes small is then never in memory at full size. Decoding
    each on its own would do that too, but is a twentieth slower.
    """
    fetched = fetch(recipe.shards, locate(recipe.shards.catalog, numbers, recipe.selection))
    cuts = np.flatnonzero(np.diff(fetched.sizes().cumsum() // _RUN_BYTES)) + 1
    seeds = _seeds(recipe, len(numbers))

    def by_sample() -> Iterator[Any]:
        for start, stop in pairwise([0, *cuts.tolist(), len(numbers)]):
            decoded = decode(recipe, fetched.part(start, stop), seeds[start:stop])
            yield from assemble(decoded, recipe.as_dict)

    def by_column(keeps_ragged: bool) -> Any:
        samples = assemble(decode(recipe, fetched, seeds), recipe.as_dict)
        return samples.by_column(keeps_ragged=keeps_ragged)

    return Samples(routes=Routes(len(numbers), by_sample, by_column))


def make_recipe(
    shards: OpenShards,
    fields: Fields | None,
    decoder: Decoder,
    *,
    nested: bool,
    labels: Labels | None,
    as_dict: bool = False,
) -> Recipe:
    """Raises if a field is unknown, or if two would have the same key."""
    known = shards.catalog.fields
    renamed = nested_names(known) if nested else {}
    selection = None if fields is None else _selection(known, fields, renamed, labels is not None)
    if selection is not None:
        renamed = {name: key for name, key in renamed.items() if name in selection}
    check_distinct(renamed)
    choose = lru_cache(1024)(partial(_paths_and_decoders, decoder, renamed))
    rates = rate_names(decoder, known, selection, renamed)
    return Recipe(shards, selection, renamed, labels, choose, as_dict, rates, decoder.is_random)


def top_names(recipe: Recipe) -> set[str]:
    """The top-level fields that samples may have, besides their key."""
    stored = {field.name for field in recipe.shards.catalog.fields if field.name}
    chosen = stored if recipe.selection is None else recipe.selection
    names = {recipe.renamed.get(name, name)[0] for name in chosen | recipe.rates} - {KEY_FIELD}
    return names | {LABEL_FIELD} if recipe.labels else names


def _selection(
    known: Collection[Field],
    fields: Fields,
    renamed: Mapping[FieldName, FieldName],
    has_labels: bool,
) -> frozenset[FieldName] | None:
    names = [fields] if isinstance(fields, str) else list(map(flat_key, fields))
    stored = [name for name in names if name != LABEL_FIELD or not has_labels]
    return select_fields(known, tuple(stored) if isinstance(fields, tuple) else stored, renamed)


def _paths_and_decoders(
    decoder: Decoder, renamed: Mapping[FieldName, FieldName], fields: tuple[Field, ...]
) -> list[tuple[KeyPath, FieldDecoder]]:
    keys = [renamed.get(field.name) if field.is_flat else None for field in fields]
    return [
        (key or field.path, decoder.for_field(field, key or field.name))
        for field, key in zip(fields, keys, strict=True)
    ]


def decode(recipe: Recipe, fetched: Fetched, seeds: list[str] | None = None) -> list[Decoded]:
    """The third stage: from bytes to values, a column at a time. It adds labels and keys."""
    groups = fetched.groups
    seeds = _seeds(recipe, len(fetched.keys)) if seeds is None else seeds
    if 0 < fetched.keys.count(None) < len(fetched.keys):
        groups = [part for group in groups for part in _with_and_without_keys(group, fetched.keys)]
    return [_decode_group(recipe, fetched, group, seeds) for group in groups]


def _seeds(recipe: Recipe, count: int) -> list[str]:
    """For the next samples. All of a sample's fields share one, and so a mask its image's crop."""
    if recipe.is_random:
        return take_seeds(count)
    pass_places(count)
    return []


def _with_and_without_keys(group: Group, keys: Sequence[str | None]) -> Iterator[Group]:
    """Only some formats store keys, so samples with the same fields may differ in having one."""
    fields, positions, stored = group
    for has_key in (True, False):
        if rows := [row for row, at in enumerate(positions) if (keys[at] is not None) == has_key]:
            columns = [_take(column, rows) for column in stored]
            yield Group(fields, [positions[row] for row in rows], columns)


def _take(column: Column, rows: list[int]) -> Column:
    if isinstance(column, np.ndarray):
        return column[rows]
    return [column[row] for row in rows] if column else column  # a branch has no bytes


def _decode_group(recipe: Recipe, fetched: Fetched, group: Group, seeds: list[str]) -> Decoded:
    fields, positions, stored = group
    if _KEY in fields:
        raise QueryError(
            "this member would hide its sample's key; leave it out with fields=",
            **fetched.place(positions[0], _KEY),
        )
    chosen = zip(fields, recipe.paths_and_decoders(fields), stored, strict=True)
    columns = [
        (field, path, _decode_column(fetched, positions, field, decoder, column, seeds))
        for field, (path, decoder), column in chosen
    ]
    if recipe.rates:
        columns = list(with_rates(columns, recipe.rates))
    keys: list[Any] = fetched.keys
    if len(keys) > len(positions):
        keys = list(map(keys.__getitem__, positions))
    if recipe.labels:
        columns.append((_LABEL, _LABEL.name, _labels(recipe.labels, fetched, positions, keys)))
    if keys[0] is not None:
        columns.append((_KEY, _KEY.name, keys))
    return Decoded(positions, columns)


def _labels(
    labels: Labels, fetched: Fetched, positions: list[int], keys: list[str]
) -> torch.Tensor:
    if isinstance(labels, FolderLabels):
        return torch.tensor(list(map(labels.of_key, keys)))
    numbers = fetched.source.catalog.starts[fetched.shards] + fetched.rows
    return torch.from_numpy(labels.by_number[numbers[positions]])


def _decode_column(
    fetched: Fetched,
    positions: list[int],
    field: Field,
    decoder: FieldDecoder,
    column: Column,
    seeds: list[str],
) -> Any:
    parse, makes_tensors, stored_as = decoder
    if isinstance(column, np.ndarray):
        if parse is None:
            return from_bytes(column, field.dtype, (len(column), *field.shape))
        column = list(map(bytes, column))
    if parse is None or field.is_branch:
        return column
    if stored_as and set(map(len, column)) == {stored_as.size}:
        whole = np.frombuffer(bytearray().join(column), np.uint8)
        return from_bytes(whole, stored_as.dtype.name, (len(column), *stored_as.shape))
    is_non_tensor = not makes_tensors and field.kind != Kind.NESTED
    join: Callable[[list[Any]], Any] = from_arrays
    if isinstance(parse, FieldImages):
        parse, join = parse.column(len(column), seeds and [seeds[at] for at in positions])
    values: list[Any] = []
    try:
        for raw, position in zip(column, positions, strict=True):
            value = parse(raw)
            values.append(
                _non_tensor(field, value, fetched.rows[position]) if is_non_tensor else value
            )
    except Exception as error:
        place = fetched.place(positions[len(values)], field)
        failure = real_failure(error, column[len(values)])
        raise DecodeError(_explain(failure, field), **place) from error
    return join(values) if makes_tensors else values


def _non_tensor(field: Field, value: Any, row: int) -> Any:
    if field.kind == Kind.PICKLED_ROWS:
        value = copy.deepcopy(value[row])
    return _stack_along(value, field.shape) if field.shape else value


def _stack_along(value: Any, batch: tuple[int, ...]) -> Any:
    if not batch or not batch[0]:
        return NonTensorData(data=value, batch_size=batch)
    if not isinstance(value, list) or len(value) != batch[0]:
        raise ValueError(f"it does not hold {batch[0]} values")
    return NonTensorStack(*(_stack_along(item, batch[1:]) for item in value))


def _explain(error: Exception, field: Field) -> str:
    name = field.name[0] if len(field.name) == 1 else field.name
    if isinstance(error, PickleNeededError):
        return (
            "it holds a pickle, which can run any code. Pass allow_pickle=True if you trust the "
            "shard, or leave the field out with fields="
        )
    if codec_of(field).is_always_parsed and not codec_of(field).strings:
        return f"cannot decode: {reason(error)}"
    return f"cannot decode: {reason(error)}. To get its bytes, pass decode={{{name!r}: bytes}}"

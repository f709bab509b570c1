"""Which fields a view's samples have, and the same view reading fewer of them.

The index knows both, as long as every view of the chain passes stored fields on as they are.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from tensordict import LazyStackedTensorDict, is_non_tensor

from indexer import KEY_FIELD, DecodeError, Field, Kind, codec_of, gives_text, is_feature
from tdfs.data.batched_dataset import BatchedDataset, Traits, read_from
from tdfs.data.dataset import IndexedShardDataset
from tdfs.data.dicts import below, is_node, parts_of
from tdfs.data.episodes.views import Episodes, Slices, Steps
from tdfs.data.mixing import Mix
from tdfs.data.views import Extended, Joined, Narrowed, View
from tdfs.decoding.image_decoder import FieldImages

_PASSING_FIELDS_ON = (View, Narrowed, Extended, Joined, Steps, Episodes, Slices)
_MOST_TRIES = 64  # to find a sample that decodes


class ShownField(NamedTuple):
    """A stored field as a view shows it."""

    name: str
    stored_as: str
    is_image: bool
    may_be_numeric: bool


class _ChangedSamplesError(Exception):
    """Something in the chain changes samples, so only reading tells what they hold."""


def field_names(dataset: BatchedDataset) -> list[str]:
    """See `BatchedDataset.fields`."""
    if isinstance(dataset, Mix):
        ours = (source for source in dataset._sources if isinstance(source, BatchedDataset))
        return sorted({*_names_in_first(dataset)}.union(*map(field_names, ours)))
    if (shown := shown_fields(dataset)) is None:
        return sorted(set(_names_in_first(dataset)))
    return sorted({field.name for field in shown})


def shown_fields(dataset: BatchedDataset) -> list[ShownField] | None:
    """With what the views add, such as labels. None if only reading would tell."""
    try:
        return list(_shown(dataset))
    except _ChangedSamplesError:
        return None


def reading_only(dataset: Any, names: Collection[str]) -> Any:
    """For a dataset whose `shown_fields` are known. Its samples are then always TensorDicts."""
    lean = copy.copy(dataset)
    if isinstance(dataset, IndexedShardDataset):
        lean._fields = [field.name for name, field in _stored(dataset) if name in names]
        lean._traits = Traits()
        vars(lean).pop("_recipe", None)
    elif isinstance(dataset, Mix):
        lean._sources = [reading_only(source, names) for source in dataset._sources]
    else:
        lean._parent = reading_only(dataset._parent, names)
    if isinstance(dataset, Joined):
        own = {name.removeprefix(dataset._join.prefix) for name in names}
        return Joined(lean._parent, dataset._join, reading_only(dataset._right, own))
    return lean


def _shown(dataset: Any) -> Iterator[ShownField]:
    if isinstance(dataset, IndexedShardDataset) and dataset._is_as_stored:
        shown = [_describe(dataset, name, field) for name, field in _stored(dataset)]
    elif type(dataset) is Mix:
        shown = [field for source in dataset._sources for field in _shown(source)]
    elif type(dataset) in _PASSING_FIELDS_ON:
        shown = list(_shown(dataset._parent))
    else:
        raise _ChangedSamplesError
    if isinstance(dataset, Joined):
        shown += [f._replace(name=dataset._join.prefix + f.name) for f in _shown(dataset._right)]
    yield from shown
    known = {name for field in shown for name in (field.name, field.name.partition("/")[0])}
    for added in (dataset._top_names() or set()) - known:
        yield ShownField(added, "", is_image=False, may_be_numeric=True)


def _stored(dataset: IndexedShardDataset) -> Iterator[tuple[str, Field]]:
    recipe = dataset._recipe
    for field in recipe.shards.catalog.fields:
        is_chosen = recipe.selection is None or field.name in recipe.selection
        if is_chosen and not field.is_branch and field.name != (KEY_FIELD,):
            yield "/".join(recipe.renamed.get(field.name, field.name)), field


def _describe(dataset: IndexedShardDataset, name: str, field: Field) -> ShownField:
    parse = dataset._decoder.for_field(field, tuple(name.split("/"))).parse
    may_be_numeric = field.kind == Kind.TENSOR or not (parse is None or gives_text(parse))
    stored_as, is_image = "/".join(field.name), codec_of(field).holds_images
    if is_feature(field):  # a TFRecord's bytes are images only if the user says so
        is_image = dataset._decoder.asks_for_images(field, tuple(name.split("/")))
    return ShownField(name, stored_as, is_image or isinstance(parse, FieldImages), may_be_numeric)


def _names_in_first(dataset: BatchedDataset) -> Iterator[str]:
    tries = min(len(dataset), _MOST_TRIES)
    for number in range(tries):
        try:
            sample = read_from(dataset, np.array([number]))[0]
        except DecodeError:
            if number == tries - 1:
                raise
        else:
            yield from _names_in(sample, "")
            return


def _names_in(node: Any, name: str) -> Iterator[str]:
    """A dict that is a field's value, such as parsed JSON, is one field."""
    if isinstance(node, LazyStackedTensorDict):
        for member in node.tensordicts:
            yield from _names_in(member, name)
        return
    for key, value in parts_of(node).items():
        if is_node(value) or (hasattr(value, "batch_size") and not is_non_tensor(value)):
            yield from _names_in(value, below(name, key))
        elif key != KEY_FIELD:
            yield below(name, key)

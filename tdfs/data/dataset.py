"""`IndexedShardDataset`: shards as a map-style dataset."""

import copy
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

from indexer import (
    LABEL_FIELD,
    ColumnLabels,
    Fields,
    FolderLabels,
    Index,
    Integers,
    OpenShards,
    QueryError,
    Source,
    StorageOptions,
    TdfsWarning,
    open_shards,
    stored_classes,
)
from tdfs.data.added_columns import ArrayColumn
from tdfs.data.arguments import NamedFunction
from tdfs.data.batched_dataset import BatchedDataset, Traits
from tdfs.data.batches import Samples
from tdfs.data.history import Renewal
from tdfs.data.pipeline import Recipe, make_recipe, read, read_in_runs, top_names
from tdfs.data.scope import Scope
from tdfs.data.single import SingleReader
from tdfs.data.steps import TopNames, Transform
from tdfs.decoding.fields import Decode, Decoder


class IndexedShardDataset(BatchedDataset):
    """The samples of some shards, as TensorDicts or dicts, in any order.

    Args:
        index: An `Index`, an index file, or shards to index.
        fields: The fields, nested keys or subtrees to read. All by default.
        decode: True for tensors, text and parsed JSON; "pil" to leave images as Pillow images;
            False to leave tar and MDS fields as bytes; or, by field or extension, functions of
            bytes and the names of decoders, such as "audio".
        nested: Turn the dots in field names into nesting.
        as_dict: Give plain dicts of tensors and Python values, in place of TensorDicts.
        transform: Applied to each decoded sample, before collation.
        allow_pickle: Unpickle fields that need it, which can run any code.
        labels: "folder", "shard" or a column's name. Adds `label`, the place in `classes` of a
            sample's folder, shard or value.
        root: The folder that the shards are in now, if they have moved without the index.
        storage_options: Credentials and settings for the store behind a URL.
    """

    def __init__(
        self,
        index: Source | Index,
        *,
        fields: Fields | None = None,
        decode: Decode = True,
        nested: bool = False,
        as_dict: bool = False,
        transform: Callable[[Any], Any] | None = None,
        allow_pickle: bool = False,
        labels: str | None = None,
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        if not isinstance(labels, str | None):
            raise ValueError(f"labels must be 'folder', 'shard' or a column's name, not {labels!r}")
        if as_dict:  # otherwise the class's own do, which keeps a pickle small
            self._traits = Traits(as_dict=as_dict)
        self._decoder = Decoder(decode, allow_pickle)
        self._fields = fields if fields is None or isinstance(fields, str | tuple) else list(fields)
        self.transform = transform
        self.index = Index(index, root=root, storage_options=storage_options)
        self._labels = labels
        self._scope: Scope = _scope_of(self.index, nested, labels)
        renamed = self._recipe.renamed  # an unknown field is an error now, not in a worker
        shown = (
            (field, renamed.get(field.name, field.name)) for field in self._scope.catalog.fields
        )
        if unused := self._decoder.unused_names(shown):
            message = f"{self.index.path}: decode= names no field or extension: {', '.join(unused)}"
            warnings.warn(message, TdfsWarning, stacklevel=2)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.index.path)!r}, samples={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_recipe", None)
        state.pop("_single_reader", None)
        return state

    @cached_property
    def _recipe(self) -> Recipe:
        scope = self._scope
        return make_recipe(
            scope.shards,
            self._fields,
            self._decoder,
            nested=scope.nested,
            labels=scope.labels,
            as_dict=self._traits.as_dict,
        )

    @cached_property
    def _single_reader(self) -> SingleReader:
        return SingleReader(self._recipe)

    def _read_single(self, number: int) -> Any:
        sample = self._single_reader.read(number)
        if self.transform is None:
            return sample
        return Transform(self.transform).apply_to_one(sample, self._trace_number, number)

    def _read(self, numbers: Integers, one_by_one: bool = False) -> Samples:
        in_runs = len(numbers) > 1 and (one_by_one or self.transform is not None)
        samples = (read_in_runs if in_runs else read)(self._recipe, numbers)
        if self.transform is None:
            return samples
        # The step is made for each read, because `transform` may be assigned at any time.
        return Transform(self.transform).apply(samples, partial(self._trace, numbers))

    def _renewed(self, renewal: Renewal) -> Self:
        renewed = copy.copy(self)
        renewed.index = renewal.index(self.index)
        renewed._scope = _scope_of(renewed.index, self._scope.nested, self._labels)
        before: list[str] = []
        after: list[str] = []
        with suppress(QueryError):  # which is for whoever asks for the classes
            before, after = self._classes() or [], renewed._classes() or []
        if vars(renewed).get("classes") == before:  # as cached, and not a subclass's own
            del renewed.classes
        if after[: len(before)] != before:
            message = (
                f"{self.index.path}: the classes have changed, and so have the labels' numbers"
            )
            warnings.warn(message, TdfsWarning, stacklevel=4)
        return renewed

    def _origin(self, number: int) -> tuple[OpenShards, int]:
        return self._scope.shards, number

    def _identity(self) -> str:
        return self._scope.identity()

    def _functions(self) -> list[NamedFunction]:
        return [*self._decoder.functions(), ("transform", self.transform)]

    @property
    def _is_as_stored(self) -> bool:
        return type(self).__getitem__ is BatchedDataset.__getitem__ and not self.transform

    def _top_names(self) -> TopNames:
        return top_names(self._recipe) if self._is_as_stored else None

    def _classes(self) -> list[str] | None:
        if self._scope.labels:
            return list(self._scope.labels.labels)
        return stored_classes(self._scope.catalog, self._recipe.selection)


def _scope_of(index: Index, nested: bool, labels: str | None) -> Scope:
    shards = open_shards(index)
    if labels in (None, "folder"):
        return Scope(shards, nested, FolderLabels(shards.catalog) if labels else None)
    classes = ColumnLabels(shards.catalog, str(labels))
    return Scope(shards, nested, classes, added={LABEL_FIELD: ArrayColumn(classes.by_number, None)})

"""`IndexedShardDataset`: shards as a map-style dataset."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from indexer.building.discover import Source
from indexer.errors import TdfsWarning
from indexer.index import Index, open_shards
from indexer.layout import Integers
from indexer.reading.keys import Location, location_of
from indexer.reading.labels import FolderLabels
from indexer.reading.locate import Fields
from indexer.storage.locations import StorageOptions
from tdfs.data.decoding import Decode, Decoder
from tdfs.data.reader import SampleReader
from tdfs.data.samples import Samples
from tdfs.data.spawning import NamedFunction
from tdfs.data.views.scope import Scope
from tdfs.data.views.view import Viewable


class IndexedShardDataset(Viewable):
    """The samples of some shards, as TensorDicts, in any order.

    Args:
        index: An `Index`, an index file, or shards to index.
        fields: The fields, nested keys or subtrees to read. All by default.
        decode: True for tensors, text and parsed JSON; "pil" to leave images as Pillow images;
            False to leave tar and MDS fields as bytes; or functions of bytes by field or extension.
        nested: Turn the dots in field names into nesting.
        transform: Applied to each decoded sample, before collation.
        allow_pickle: Unpickle fields that need it, which can run any code.
        labels: "folder" adds `label`, the place in `classes` of the folder that a sample is in.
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
        transform: Callable[[Any], Any] | None = None,
        allow_pickle: bool = False,
        labels: Literal["folder"] | None = None,
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        if labels not in (None, "folder"):
            raise ValueError(f"labels must be 'folder' or None, not {labels!r}")
        self._decoder = Decoder(decode, allow_pickle)
        self._fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self.transform = transform
        self.index = Index(index, root=root, storage_options=storage_options)
        shards = open_shards(self.index)
        self._scope: Scope = Scope(shards, nested, FolderLabels(shards.catalog) if labels else None)
        reader = self._reader  # an unknown field is an error now, not in a worker
        if unused := reader.unused_decoders():
            message = f"{self.index.path}: decode= names no field or extension: {', '.join(unused)}"
            warnings.warn(message, TdfsWarning, stacklevel=2)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.index.path)!r}, samples={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_reader", None)
        return state

    @cached_property
    def _reader(self) -> SampleReader:
        scope = self._scope
        return SampleReader(
            scope.shards, self._fields, self._decoder, nested=scope.nested, labels=scope.labels
        )

    def _read(self, numbers: Integers, one_by_one: bool = False) -> Samples:
        samples = Samples(
            batch=self._reader.read(numbers, one_by_one or self.transform is not None)
        )
        if self.transform is None:
            return samples
        return Samples([self.transform(sample) for sample in samples.one_by_one()])

    def _locate(self, number: int) -> Location:
        return location_of(self._scope.shards, number)

    def _identity(self) -> str:
        return self._scope.identity()

    def _functions(self) -> list[NamedFunction]:
        return [*self._decoder.functions(), ("transform", self.transform)]

    def _classes(self) -> list[str] | None:
        return list(self._scope.labels.labels) if self._scope.labels else None

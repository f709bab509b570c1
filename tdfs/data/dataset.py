"""`IndexedShardDataset`: shards as a map-style dataset."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, SupportsIndex

from indexer.build.sources import Source
from indexer.index import Index, open_catalog
from indexer.layout import Integers
from indexer.reading import keys
from indexer.reading.selection import Fields
from indexer.storage.access import StorageOptions
from tdfs.data.base import BatchedDataset
from tdfs.data.decoding import Decode, Decoder
from tdfs.data.reader import SampleReader
from tdfs.data.samples import Samples


class IndexedShardDataset(BatchedDataset):
    """The samples of some shards, as TensorDicts, in any order.

    Args:
        index: An `Index`, an index file, or shards to index.
        fields: The fields, nested keys or subtrees to read. All by default.
        decode: True for tensors, text and parsed JSON; "pil" to leave images as Pillow images;
            False to leave tar and MDS fields as bytes; or functions of bytes by field or extension.
        nested: Turn the dots in field names into nesting.
        transform: Applied to each decoded sample, before collation.
        allow_pickle: Unpickle fields that need it, which can run any code.
        root: The folder that the shards are in now, if they have moved without the index.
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
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        self._decoder = Decoder(decode, allow_pickle)
        self._fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self._nested = nested
        self.transform = transform
        self.index = Index(index, root=root, storage_options=storage_options)
        self._reader  # noqa: B018  (an unknown field is an error now, not in a worker)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.index.path)!r}, samples={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def get(self, key: str, *, shard: str | None = None) -> Any:
        """The sample with this key, which is SHARD/ROW outside tar and zip."""
        return self[keys.find(open_catalog(self.index), key, shard).index]

    def locate(self, index: SupportsIndex) -> keys.Location:
        """The shard, row and key of a sample."""
        return self.index.locate(index)

    @cached_property
    def _reader(self) -> SampleReader:
        catalog = open_catalog(self.index)
        return SampleReader(catalog, self._fields, self._decoder, nested=self._nested)

    def _read(self, numbers: Integers) -> Samples:
        samples = Samples(batch=self._reader.read(numbers))
        return samples if self.transform is None else Samples(map(self.transform, samples))

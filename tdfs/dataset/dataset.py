"""The two ways to make a dataset: `IndexedShardDataset` from shards, and `mix` from others."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any, Self

from torch.utils.data import IterableDataset

from indexer import Index, Source, StorageOptions
from indexer.batch import Batch
from indexer.errors import QueryError, TdfsWarning
from indexer.schema import Fields, Integers
from tdfs.batches.samples import batch_of
from tdfs.dataset.adapters import view_of
from tdfs.dataset.dataset_view import DatasetView, _Assignable
from tdfs.decoding.decode import Decode, check_decode
from tdfs.decoding.seeds import Seeds, using_seeds
from tdfs.views.base import Request, View, ViewSchema
from tdfs.views.filter import declared_split
from tdfs.views.index import IndexView
from tdfs.views.map import Transform
from tdfs.views.mix import Mix


class IndexedShardDataset(DatasetView):
    """The samples of some shards, as TensorDicts or dicts, in any order.

    Args:
        index: An `Index`, an index file, or shards to index.
        split: One of the source's `splits`, or "all". Needed if one of several is for training.
        config: One configuration of a Hugging Face repository.
        fields: The fields, nested keys or subtrees to read. All by default.
        decode: True for tensors, text and parsed JSON; "pil" to leave images as Pillow images;
            False to leave tar and MDS fields as bytes; or, by field or extension, functions of
            bytes and the names of decoders, such as "audio".
        nested: Turn the dots in field names into nesting.
        as_dict: Give dicts of tensors and Python values, in place of TensorDicts.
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
        split: str | None = None,
        config: str | None = None,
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
        check_decode(decode)
        if not isinstance(labels, str | None):
            raise ValueError(f"labels must be 'folder', 'shard' or a column's name, not {labels!r}")
        self.index = Index(index, config=config, root=root, storage_options=storage_options)
        self._source_split = split
        self._stored = IndexView(
            self.index,
            fields=fields,
            decode=decode,
            nested=nested,
            as_dict=as_dict,
            allow_pickle=allow_pickle,
            labels=labels,
            split=split,
        )
        self.transform = transform
        # This makes an unknown field an error now, and not in a worker.
        if unused := self._stored.decoding.unused_names():
            message = f"{self.index.path}: decode= names no field or extension: {', '.join(unused)}"
            warnings.warn(message, TdfsWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.index.path)!r}, samples={len(self)})"

    @_Assignable
    def splits(self) -> list[str]:
        """The names of the splits that the source has."""
        return self._stored.table.snapshot.splits

    def __setattr__(self, name: str, value: Any) -> None:
        """`transform` may be assigned at any time."""
        super().__setattr__(name, value)
        if name in ("transform", "_stored") and {"transform", "_stored"} <= vars(self).keys():
            stored, transform = declared_split(self._stored, self._source_split), self.transform
            self._view = stored if transform is None else Transform(stored, transform)

    @property
    def _parent(self) -> View:
        return _ThroughDataset(self)

    def _refreshed(self, latest: Callable[[Index], Index]) -> Self:
        new = copy.copy(self)
        new._stored = self._stored.refreshed(latest)
        new.index = new._stored.table.index
        before: list[Any] = []
        after: list[Any] = []
        with suppress(QueryError):  # which is for whoever asks for the classes
            before, after = self._stored.classes or [], new._stored.classes or []
        if vars(new).get("classes") == before:  # as cached, and not a subclass's own
            del new.classes
        if after[: len(before)] != before:
            raise QueryError(
                f"{self.index.path}: the classes have changed, and refreshing would change the "
                "labels' numbers. Give new classes names that sort last, or open a new dataset"
            )
        return new


def mix(
    datasets: Iterable[Any],
    *,
    weights: Iterable[float] | None = None,
    length: int | None = None,
    seed: int = 0,
) -> DatasetView:
    """A map-style dataset that draws from each of `datasets` in proportion to its weight.

    No sample of a source comes again until all the others have, and each epoch goes on where
    the one before stopped. `weights` are the sources' lengths by default, and `length`, the size
    of an epoch, their sum.
    """
    if isinstance(datasets, DatasetView | Mapping | str):
        raise TypeError(f"mix takes a list of datasets, not a {type(datasets).__name__}")
    sources = list(datasets)
    for source in sources:
        is_map_style = isinstance(source, Sized) and hasattr(source, "__getitem__")
        if not is_map_style or isinstance(source, str | IterableDataset):
            raise TypeError(f"mix takes map-style datasets, not {source!r:.80}")
    return DatasetView(Mix(list(map(view_of, sources)), weights, length, seed))


class _ThroughDataset(View):
    """Reads with the dataset's `transform` as it is now, and with a subclass's `__getitem__`."""

    def __init__(self, dataset: IndexedShardDataset) -> None:
        self._dataset, self.table = dataset, dataset._view.table
        self._is_overridden = type(dataset).__getitem__ is not DatasetView.__getitem__

    @property
    def parents(self) -> tuple[View, ...]:  # type: ignore[override]
        return (self._dataset._view,)

    def __repr__(self) -> str:
        return repr(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def schema(self) -> ViewSchema | None:
        return None if self._is_overridden else self.parent.schema

    def take(self, request: Request) -> Batch:
        if not self._is_overridden:
            return self.parent.take(request)
        with using_seeds(request.seeds):
            return batch_of(self._dataset[number] for number in request.numbers.tolist())

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        if self._is_overridden:
            return super().take_one(number, seeds)
        return self._dataset._view.take_one(number, seeds)

    def take_steps(self, request: Request, places: Integers) -> Batch | None:
        return None if self._is_overridden else self.parent.take_steps(request, places)

    def refreshed(self, latest: Callable[[Index], Index]) -> View:
        return _ThroughDataset(self._dataset._refreshed(latest))

    @property
    def classes(self) -> list[Any] | None:
        return getattr(self._dataset, "classes", None)

"""`DatasetView`: what every dataset can do."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, Literal, Self, SupportsIndex, TypeVar

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info

from indexer import Build, Index, Location, latest_build
from indexer.batch import Batch, to_number, to_numbers
from indexer.cached import cached_property
from indexer.extras import import_extra
from indexer.schema import KEY_FIELD, Integers
from tdfs.arguments import check_picklable
from tdfs.batches.collate import SampleList, collated, for_trainer
from tdfs.batches.columns import Choice, Name, spelled
from tdfs.batches.samples import each_sample
from tdfs.batches.transfer import prepare_worker
from tdfs.dataset.contents import field_names, frame_of
from tdfs.decoding.seeds import CURRENT_SEEDS
from tdfs.stats.results import DatasetStats, stats_of
from tdfs.views import filter as filters
from tdfs.views.base import Request, View
from tdfs.views.episodes import EpisodeView, OffsetSlices, Slices, runs_of, totals
from tdfs.views.index import IndexView
from tdfs.views.join import join
from tdfs.views.map import Function, Map, MapBatches, MapDict
from tdfs.views.on_error import Action, OnError
from tdfs.views.packed import Fit, Packed
from tdfs.views.pad import Pad
from tdfs.views.rename import Rename, ToTuple
from tdfs.views.split import split
from tdfs.views.steps import Steps
from tdfs.views.tokenized import Tokenized
from tdfs.views.with_columns import WithColumns

_Value = TypeVar("_Value")


class _Assignable(Generic[_Value]):
    """Like `property`, but a subclass may keep a value of its own under the same name."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class EpochIndex(int):
    """An index that brings its epoch along, since a worker has no other way to learn it."""

    epoch: int

    def __new__(cls, index: int, epoch: int = 0) -> Self:
        self = super().__new__(cls, index)
        self.epoch = epoch
        return self

    @classmethod
    def of(cls, number: int, length: int) -> int:
        """For a number that goes on past the length of an epoch."""
        return cls(number % length, number // length) if number >= length else number

    def __sub__(self, start: int) -> "EpochIndex":
        """As a ConcatDataset finds the index within one of its parts."""
        return EpochIndex(int(self) - start, self.epoch)


class DatasetView(Dataset[Any]):
    """A map-style dataset that reads many samples at once. Its methods and `mix` make these.

    Making one reads no sample and changes nothing.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {self._view!r}>"

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:  # other picklers, such as Ray's, can do more
            check_picklable(self._view.functions())
        return dict(vars(self))

    # Reading

    def __getitem__(self, index: Any) -> Any:
        """One sample for an integer; a batch for a list, slice, array or tensor."""
        if get_worker_info() is not None:
            prepare_worker()
        view = self._view
        if type(index) is int or _is_integer(index):
            length = len(self)
            number = (
                index if type(index) is int and 0 <= index < length else to_number(index, length)
            )
            if view.is_endless:
                number += self._epoch_start(index)
            if view.on_error is None or view.on_error.action != "replace":
                return view.take_one(number, CURRENT_SEEDS.get())
            return next(each_sample(self._take(view, [index])))
        if isinstance(index, str):
            raise TypeError(f"samples are indexed by number; to find a key, use get({index!r})")
        return for_trainer(collated(self._take(view, index)))

    def __getitems__(self, indices: Any) -> list[Any]:
        """What a DataLoader calls for each batch, and hands to its `collate_fn`."""
        if get_worker_info() is not None:
            prepare_worker()
        is_overridden = type(self).__getitem__ is not DatasetView.__getitem__
        return SampleList.of(self._take(self._parent if is_overridden else self._view, indices))

    # Left to itself, Python would iterate until an IndexError, even one from a user's function.

    def __iter__(self) -> Iterator[Any]:
        return self._each(range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return self._each(reversed(range(len(self))))

    def get(self, key: str | Iterable[str], *, shard: str | None = None) -> Any:
        """The sample with a key, which is SHARD/ROW outside tar and zip; or a batch of several."""
        view = self._view
        keys = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
        if not all(isinstance(each, str) for each in keys):
            raise TypeError(f"get takes a key or a list of keys, which are text, not {key!r:.80}")
        positions = [filters.position_of_key(view, str(each), shard) for each in keys]
        if view.on_error is None:
            return self[positions[0] if isinstance(key, str) else positions]
        # No other sample will do for one that is asked for by name.
        if isinstance(key, str):
            return view.take_one(positions[0], CURRENT_SEEDS.get())
        return collated(view.take(Request(np.array(positions, np.int64), CURRENT_SEEDS.get())))

    # Choosing samples

    def where(self, condition: str, /, *parameters: Any, **named: Any) -> "DatasetView":
        """The samples for which an SQL condition on `key`, `shard`, `size` or a column holds.

        `parameters` fill each `?` in it, or `named` each `:name`.
        """
        if not isinstance(condition, str):
            raise TypeError(f"where takes SQL, such as 'label = 3', not {condition!r:.80}")
        if parameters and named:
            raise TypeError("where takes parameters by position or by name, not both")
        return self._filtered(filters.where(self._parent, condition, named or parameters))

    def having(self, *fields: Choice) -> "DatasetView":
        """The samples that have all these fields. "jpg;png" asks for either."""
        return self._filtered(filters.having(self._parent, fields))

    def select(self, which: Any) -> "DatasetView":
        """The samples with these numbers or keys, or where a mask is true, in their order here."""
        return self._filtered(filters.choose(self._parent, "select", which))

    def exclude(self, which: Any) -> "DatasetView":
        """The samples that `select` would leave out."""
        return self._filtered(filters.choose(self._parent, "exclude", which))

    def split(
        self, /, *, seed: int = 0, by: str | None = None, **fractions: float
    ) -> dict[str, "DatasetView"]:
        """Parts of about these fractions, by name. Adding shards moves no sample between them.

        `by="column"` keeps together the samples that agree in that column.
        """
        parts = split(self._parent, fractions, seed, by)
        return {name: self._filtered(part) for name, part in parts.items()}

    def on_error(self, action: Action, *, limit: float = 0.01) -> "DatasetView":
        """Replace or skip the samples that will not decode, anywhere in the chain of views.

        The error is raised once they are more than `limit` of those that this process has read.
        """
        return DatasetView(OnError(self._parent, action, limit))

    # Changing samples

    def map(self, function: Function) -> "DatasetView":
        """Each sample passed through a function."""
        return DatasetView(Map(self._parent, function))

    def map_dict(self, /, **functions: Function) -> "DatasetView":
        """The named fields each passed through a function. A nested key is written "obs/state"."""
        return DatasetView(MapDict(self._parent, functions))

    def map_batches(self, function: Function) -> "DatasetView":
        """Each collated batch passed through a function. One sample is a batch of one."""
        return DatasetView(MapBatches(self._parent, function))

    def rename(self, /, *, keep: bool = True, **fields: Choice) -> "DatasetView":
        """Fields under new names, as in `image="jpg;png"`. `keep=False` drops the others."""
        return DatasetView(Rename(self._parent, fields, keep))

    def to_tuple(self, *fields: Choice) -> "DatasetView":
        """Each sample as a tuple of these fields."""
        return DatasetView(ToTuple(self._parent, fields))

    def padded(self, /, **fills: float) -> "DatasetView":
        """Batches pad these fields along their first dimension, and have FIELD_length for each."""
        return DatasetView(Pad(self._parent, fills))

    def with_columns(self, /, *columns: str, **named: Any) -> "DatasetView":
        """Columns as fields. A keyword names a column, or an array with a row for each sample."""
        if not (columns or named) or not all(isinstance(name, str) for name in columns):
            raise TypeError("with_columns takes the names of columns, and arrays by keyword")
        for name in named.keys() & {*columns, KEY_FIELD}:
            raise ValueError(f"with_columns would give two fields called {name!r}")
        return DatasetView(WithColumns(self._parent, {name: name for name in columns} | named))

    def join(
        self, other: Any, *, how: Literal["inner", "left"] = "inner", prefix: str = ""
    ) -> "DatasetView":
        """Each sample with the fields of the one that has its key in another dataset or SOURCE.

        "inner" leaves out the samples that have no partner, and "left" keeps them as they are.
        `prefix` goes before the names of the other's fields and columns.
        """
        if isinstance(other, Dataset) and not isinstance(other, DatasetView):
            raise TypeError(f"join needs keys, which a {type(other).__name__} does not have")
        right = other._parent if isinstance(other, DatasetView) else IndexView(Index(other))
        return DatasetView(join(self._parent, right, how, prefix))

    # Tokens

    def tokenized(
        self, tokenizer: Any, *, field: Name = "text", eos: int | None = None
    ) -> "DatasetView":
        """Each sample with `input_ids`, the tokens of a field, which end in `eos` if it is given.

        `tokenizer` is a fast one from transformers, or a `tokenizers.Tokenizer`.
        """
        return DatasetView(Tokenized(self._parent, tokenizer, field, eos))

    def packed(
        self, length: int, *, fit: Fit = "cut", pad: int = 0, seed: int = 0
    ) -> "DatasetView":
        """Rows of `length` tokens, with `input_ids`, `position_ids` and `labels`.

        "cut" lays the documents end to end, in an order that follows from `seed`. "whole" cuts only
        those that are longer than a row, and fits the rest by size.
        """
        return DatasetView(Packed(self._parent, length, fit, pad, seed))

    # Time

    def steps(self) -> "DatasetView":
        """One sample for each step of [B, T] data or of a replay buffer, in the order of time."""
        return DatasetView(Steps(self._parent))

    def episodes(self, *, by: Name | None = None, end: Name | None = None) -> "Episodes":
        """One sample for each episode, which ends where `by` changes or `end` is true.

        Each is a stored field or a column. With neither, TorchRL's and LeRobot's keys are used.
        """
        return Episodes(EpisodeView(self._parent, by, end))

    def as_storage(self) -> Any:
        """A read-only TorchRL Storage of these samples, which reads them as they are drawn."""
        import_extra("torchrl", "torchrl")
        from tdfs.dataset.torchrl_storage import DatasetStorage

        return DatasetStorage(self, self._parent)

    def refreshed(self) -> Self:
        """The same chain of views over the source as it is now. This dataset stays as it is.

        Under a process group every rank must call it, and all get the samples that rank 0 found.
        """
        return self._refreshed(cache(_latest))  # an index that is used twice is refreshed once

    # What is in it

    @_Assignable
    def fields(self) -> list[str]:
        """The names of the samples' fields, with nested keys joined by `/`.

        After a function, they are those of the first sample, which is read.
        """
        return field_names(self._parent)

    @_Assignable
    def columns(self) -> list[str]:
        """The names that `column` takes. A mix has none."""
        return self._view.table.column_names() if self._view.table else []

    @cached_property
    def classes(self) -> list[str]:
        """What each label stands for: a folder, a column's value, or a name in the schema."""
        if (classes := self._view.classes) is None:
            raise AttributeError(
                "only labels= or a ClassLabel gives classes; in a mix, all must have the same"
            )
        return classes

    def column(self, name: Name) -> NDArray[Any]:
        """Each sample's value of a column that `where` knows, from the index alone."""
        return self._view.table_for("column").array(spelled(name))

    def to_pandas(self) -> Any:
        """A DataFrame of the columns, whose row `i` is that of `self[i]`. It reads no shard."""
        return frame_of(self._view.table_for("to_pandas"))

    def stats(self, *fields: Name) -> DatasetStats:
        """The count, extremes, mean, deviation and NaNs of each numeric field and column.

        With `fields`, of those alone. Stored images are decoded only if they are named.
        """
        return stats_of(self._parent, fields)

    def locate(self, index: SupportsIndex) -> Location:
        """The shard, row and key of a sample, and its index in the whole dataset."""
        origin = self._view.origins(to_number(index, len(self)) + self._epoch_start(index))[0]
        return origin.snapshot.locate(origin.number)

    def _repr_html_(self) -> str | None:
        """For a notebook: the fields and the first samples. With None, it shows the `repr`."""
        with suppress(Exception):  # a sample's error is shown in its place, and never gets here
            from tdfs.dataset.notebook import notebook_html

            return notebook_html(self._parent)
        return None

    @property
    def _parent(self) -> View:
        """What other views read this dataset through."""
        return self._view

    def _filtered(self, view: View) -> "DatasetView":
        return DatasetView(view)

    def _refreshed(self, latest: Callable[[Index], Index]) -> Self:
        return type(self)(self._view.refreshed(latest))

    def _take(self, view: View, indices: Any) -> Batch:
        numbers = to_numbers(indices, len(self))
        if view.is_endless and isinstance(indices, list) and indices:
            numbers = numbers + np.array(list(map(self._epoch_start, indices)))
        request = Request(numbers, CURRENT_SEEDS.get())
        if view.on_error is None:
            return view.take(request)
        batch: Batch = view.on_error.take_good(
            view, request, getattr(indices, "replacements", None)
        )
        return batch

    def _each(self, numbers: Iterable[int]) -> Iterator[Any]:
        view = self._view
        if view.on_error is None or view.on_error.action != "skip":
            return (self[number] for number in numbers)
        attempts = (view.on_error.attempt(view, number, CURRENT_SEEDS.get()) for number in numbers)
        return (next(each_sample(batch)) for batch in attempts if batch is not None)

    def _epoch_start(self, index: Any) -> int:
        return index.epoch * len(self) if self._view.is_endless and type(index) is EpochIndex else 0


class Episodes(DatasetView):
    """What `episodes()` gives: a sample for each episode, with a row for each of its steps."""

    @property
    def lengths(self) -> Integers:
        """The number of steps in each episode."""
        return runs_of(self._view)[1]

    def total(self, key: Name) -> NDArray[Any]:
        """Each episode's sum of a stored field or a column, as float64 or int64."""
        return totals(self._view, key)

    def slices(
        self, length: int | Mapping[Name, Iterable[int]], *, pad: bool = False
    ) -> DatasetView:
        """Every run of `length` steps within an episode.

        With `pad=True` one begins at each step; past the end the last step repeats, and `is_pad`
        is True. With offsets by key in place of a length, each step is a sample, those keys have a
        row for each offset, and KEY_is_pad is True where an offset was clamped to the episode.
        """
        if not isinstance(length, Mapping):
            return DatasetView(Slices(self._view, length, pad))
        if pad:
            raise ValueError("slices with offsets are always padded, so they take no pad=True")
        return DatasetView(OffsetSlices(self._view, length))

    def _filtered(self, view: View) -> "Episodes":
        return Episodes(view)


def _latest(index: Index) -> Index:
    """Ranks that each listed the source could see other shards, and then fall out of step.

    If any rank fails, all raise its error, or the others would wait for it for ever.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return latest_build(index)
    message: list[Any] = [None]
    failure = None
    try:
        if dist.get_rank() == 0:
            index = latest_build(index)
            message = [Build.of(index)]
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    dist.broadcast_object_list(message)
    try:
        index = index if message[0] is None else message[0].matching(index)
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    failures: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    for first in filter(None, [failure, *failures]):
        raise first
    return index


def _is_integer(index: Any) -> bool:
    if type(index) is list or getattr(index, "ndim", 0) > 0:  # a tensor of one would pass below
        return False
    try:
        operator.index(index)
    except TypeError:
        return False
    return True

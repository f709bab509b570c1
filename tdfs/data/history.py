"""How a dataset was made, so that it can be made again over a source that has grown."""

import copy
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Subset

from indexer import Index, QueryError, describe_build, latest_build, same_build

_Made = TypeVar("_Made")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Call(NamedTuple):
    """One method that made a view."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = {}
    part: str | None = None  # which of the views, if it made a dict of them
    obstacle: str | None = None  # what it was given that fits only the samples of that time


class History(NamedTuple):
    """A dataset or a mix, and the calls that lead from it to a view. It keeps no view between."""

    start: Any
    calls: tuple[Call, ...]


class KeyList:
    """Keys as one value, because a view may hold no Python object for each sample."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._packed = zlib.compress(json.dumps(list(keys)).encode(), 1)

    def unpacked(self) -> list[str]:
        return cast(list[str], json.loads(zlib.decompress(self._packed)))


def remember(made: _Made, parent: Any, call: Call) -> _Made:
    """Notes in a view, or in each of a dict of views, that this call on `parent` made it."""
    start, calls = parent._history or (parent, ())
    views: dict[Any, Any] = made if isinstance(made, dict) else {None: made}
    for part, view in views.items():
        view._history = History(start, (*calls, call._replace(part=part)))
    return made


def remembered(method: _Method) -> _Method:
    """For a method that makes a view from arguments that hold for any samples."""

    @wraps(method)
    def remembering(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        made = method(self, *arguments, **keywords)
        named = {name: _as_it_is_now(value) for name, value in keywords.items()}
        return remember(made, self, Call(remembering, tuple(map(_as_it_is_now, arguments)), named))

    return cast(_Method, remembering)


def choosing(method: Callable[..., Any], which: Any) -> Call:
    """A call of `select` or `exclude`. Keys hold for any samples, and numbers do not."""
    keys = [which] if isinstance(which, str) else which
    is_numeric = (
        isinstance(keys, torch.Tensor) or getattr(keys, "dtype", np.dtype("O")).kind in "biuf"
    )
    if not is_numeric and isinstance(keys, Iterable) and all(isinstance(key, str) for key in keys):
        return Call(method, (KeyList(keys),))
    return Call(method, obstacle="numbers or a mask")


class Renewal:
    """One `refreshed()`. An index that a chain uses twice is brought up to date once."""

    def __init__(self) -> None:
        self._indexes: dict[int, Index] = {}

    def dataset(self, dataset: Any) -> Any:
        """A dataset that is not tdfs's or torch's stays as it is, whatever it wraps."""
        if type(dataset) is ConcatDataset:
            return ConcatDataset(map(self.dataset, dataset.datasets))
        if isinstance(dataset, Subset) and hasattr(dataset.dataset, "_renewed"):
            raise _unfit(dataset.dataset, "a Subset of it", "numbers")
        if not hasattr(type(dataset), "_renewed"):
            return dataset
        start, calls = dataset._history or (dataset, ())
        for call in (call for call in calls if call.obstacle):
            raise _unfit(dataset, call.method.__name__, str(call.obstacle))
        renewed = start._renewed(self)
        for method, arguments, keywords, part, _ in calls:
            made = method(renewed, *map(self._argument, arguments), **keywords)
            renewed = made if part is None else made[part]
        return renewed

    def index(self, index: Index) -> Index:
        if id(index) not in self._indexes:
            has_group = dist.is_available() and dist.is_initialized()
            self._indexes[id(index)] = (
                _rank_zeros_build(index) if has_group else latest_build(index)
            )
        return self._indexes[id(index)]

    def _argument(self, value: Any) -> Any:
        return value.unpacked() if isinstance(value, KeyList) else self.dataset(value)


def _rank_zeros_build(index: Index) -> Index:
    """Ranks that each listed the source could see other shards, and then fall out of step.

    If any rank fails, all raise its error, or the others would wait for it for ever.
    """
    message: list[Any] = [None]
    failure = None
    try:
        if dist.get_rank() == 0:
            index = latest_build(index)
            message = [describe_build(index)]
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    dist.broadcast_object_list(message)
    try:
        index = index if message[0] is None else same_build(index, message[0])
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    failures: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    for first in filter(None, [failure, *failures]):
        raise first
    return index


def _unfit(dataset: Any, call: str, obstacle: str) -> QueryError:
    return QueryError(
        f"{dataset!r} cannot be refreshed: {call} was given {obstacle}, from which nothing follows "
        "for new samples. Refresh the dataset before it, or use keys or a column"
    )


def _as_it_is_now(argument: Any) -> Any:
    """The caller may go on to change a list or an array."""
    if isinstance(argument, torch.Tensor):
        return argument.detach().clone()
    is_mutable = type(argument) in (list, dict, set, bytearray, np.ndarray)
    return copy.deepcopy(argument) if is_mutable else argument

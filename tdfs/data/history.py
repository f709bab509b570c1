"""How a dataset was made, so that it can be made again over a source that has grown."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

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
        return remember(made, self, Call(remembering, arguments, keywords))

    return cast(_Method, remembering)


class Renewal:
    """One `refreshed()`. An index that a chain uses twice is brought up to date once."""

    def __init__(self) -> None:
        self._indexes: dict[int, Index] = {}

    def dataset(self, dataset: Any) -> Any:
        """A dataset that is not tdfs's stays as it is."""
        if not hasattr(dataset, "_renewed"):
            return dataset
        start, calls = dataset._history or (dataset, ())
        for call in (call for call in calls if call.obstacle):
            raise QueryError(
                f"{dataset!r} cannot be refreshed: {call.method.__name__} was given "
                f"{call.obstacle}, which says nothing of new samples. Refresh the dataset before "
                "it, or use keys or a column"
            )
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
    """Ranks that each listed the source could see other shards, and then fall out of step."""
    if dist.get_rank():
        message: list[Any] = [None]
        dist.broadcast_object_list(message)
        if isinstance(message[0], Exception):
            raise message[0]
        return same_build(index, message[0])
    try:
        latest = latest_build(index)
        build = describe_build(latest)
    except Exception as error:
        dist.broadcast_object_list([error])  # or the others would wait for ever
        raise
    dist.broadcast_object_list([build])
    return latest

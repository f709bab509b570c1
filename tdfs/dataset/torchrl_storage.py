"""A dataset as a TorchRL storage. Only `as_storage` imports this, since torchrl is an extra."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, Storage, TensorStorage

from indexer import Timeline
from indexer.cached import cached_property
from tdfs.batches.columns import Name, SampleError, flat_key, values_of
from tdfs.batches.samples import batch_of
from tdfs.views.base import Request, View
from tdfs.views.steps import StepField, Steps
from tdfs.views.table import Table, chunks_of

_SAMPLES_PER_READ = 1024
_FLAGS: tuple[Name, ...] = ("is_init", "step_count", ("next", "terminated"), ("next", "truncated"))


class DatasetStorage(TensorStorage):  # type: ignore[misc]
    """A read-only storage that reads a sample when a sampler draws it.

    It is a TensorStorage because a ReplayBuffer knows how to collate only TorchRL's own kinds.
    """

    ndim, initialized, device = 1, True, torch.device("cpu")
    _is_full = False  # a full storage is taken for a ring, whose last episode joins its first
    _last_cursor = None

    def __init__(self, dataset: Any, view: View) -> None:
        Storage.__init__(self, len(dataset))
        self._dataset, self._everything = dataset, _Everything(dataset, view)

    # TensorStorage's own would share or copy tensors that are not there.
    __getstate__, __setstate__ = Storage.__getstate__, Storage.__setstate__
    _share_memory_, _fork_safe = Storage._share_memory_, Storage._fork_safe
    _content_devices, flatten = Storage._content_devices, Storage.flatten

    def __len__(self) -> int:
        return len(self._dataset)

    def __repr__(self) -> str:
        return f"{self._dataset!r}.as_storage()"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    _total_shape = shape

    @cached_property
    def _storage(self) -> TensorDict:
        """Samplers look here for the keys that mark episodes."""
        keys = [
            key
            for key in (*Timeline.USUAL_IDS, Timeline.USUAL_END, "is_init")
            if key in self._everything
        ]
        return TensorDict({key: self._everything[key] for key in keys}, self.shape)

    def __getitem__(self, index: Any) -> Any:
        """A buffer asks for `[:]` as its sampler does, but its transform needs real samples."""
        caller = sys._getframe(1).f_locals.get("self")
        is_transformed = isinstance(caller, ReplayBuffer) and len(caller._transform or ())
        return self._dataset[index] if is_transformed and type(index) is slice else self.get(index)

    def get(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            return self._everything[index]
        if isinstance(index, slice) and index == slice(None):
            return self._everything
        if getattr(index, "ndim", 0) > 1:
            return self._dataset[index.reshape(-1)].reshape(*index.shape, *self._sample_size())
        return self._dataset[index]

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def state_dict(self) -> dict[str, Any]:
        """The shards are the state, so a buffer's checkpoint holds none of them."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self.set()

    def set(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a storage of shards is read-only; write new ones with ShardWriter")

    _empty = set

    def dumps(self, path: Any) -> None:
        """As with `state_dict`, there is nothing to save."""

    def loads(self, path: Any) -> None:
        if any(Path(path).glob("*")):
            self.set()

    def _sample_size(self) -> torch.Size:
        return torch.Size(self._dataset[0].batch_size)


class _Everything:
    """What `storage[:]` gives. A sampler asks it for a key on every call, which is read once."""

    def __init__(self, dataset: Any, view: View) -> None:
        self._dataset, self._view = dataset, view
        self._columns: dict[Name, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def __contains__(self, key: Name) -> bool:
        key = flat_key(key)
        if self._is_stored(key):
            return True
        with suppress(SampleError):
            return len(self) > 0 and len(values_of(batch_of([self._first]), key)) > 0
        return False

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str | tuple):
            return self._dataset[key]
        if (key := flat_key(key)) not in self._columns:
            if key not in self:
                raise KeyError(key)
            self._columns[key] = self._stored(key) if self._is_stored(key) else self._mapped(key)
        return self._columns[key]

    def get(self, key: Name, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def keys(self, *args: Any, **options: Any) -> Any:
        return self._first.keys(*args, **options)

    @cached_property
    def _first(self) -> Any:
        return self._dataset[0]

    @cached_property
    def _steps(self) -> Table | None:
        """If each sample is a step."""
        table = self._view.table
        if table is None:
            return None
        ranges = table.ranges
        is_step = ranges.kind == "steps" if ranges else not table.snapshot.timeline.has_wide_rows
        return Steps(self._view).table if is_step else None

    def _is_stored(self, key: Name) -> bool:
        """A mark of episodes is taken as it is stored, or any `map` would read all the data."""
        is_mark = key in (*Timeline.USUAL_IDS, Timeline.USUAL_END, *_FLAGS)
        return is_mark and self._steps is not None and self._steps.is_stored(key)

    def _stored(self, key: Name) -> torch.Tensor:
        steps = self._steps
        assert steps is not None
        field = StepField(steps, key)
        column = torch.cat([_tensor(field.at(steps.numbers(c))) for c in field.chunks(len(self))])
        if steps is self._view.table:
            return column
        rows, _ = steps.snapshot.timeline.place(steps.numbers())  # of a wrapped buffer
        return column[torch.from_numpy(rows.argsort())]

    def _mapped(self, key: Name) -> torch.Tensor:
        """No other field is read, unless a function needs it."""
        fields = self._view.fields_for([key])
        chunks = chunks_of(len(self), _SAMPLES_PER_READ)
        batches = (self._view.take(Request(chunk, fields=fields or None)) for chunk in chunks)
        return torch.cat([_tensor(values_of(batch, key)) for batch in batches])


def _tensor(values: Any) -> torch.Tensor:
    return torch.stack(list(map(torch.as_tensor, values))) if type(values) is list else values

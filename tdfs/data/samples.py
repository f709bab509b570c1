"""What `__getitems__` returns: a list of samples that are not built unless someone looks."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Protocol


class LazyBatch(Protocol):
    """Samples that have been read, to be taken one by one or all together."""

    def __len__(self) -> int: ...

    def sample(self, position: int) -> Any: ...

    def collated(self) -> Any:
        """The batch, or None if the only way to it is to collate the samples."""


class Samples(UserList[Any]):
    """A TensorDict for each sample costs more than reading it, and collation needs none."""

    def __init__(self, items: Iterable[Any] | None = None, batch: LazyBatch | None = None):
        self._batch = batch
        self._first: Any = None
        self._looks_at_first = 0
        if batch is None:
            self.data = list(items or ())

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        batch, self._batch = self._batch, None
        assert batch is not None
        samples = [] if self._first is None else [self._first]
        return samples + [batch.sample(at) for at in range(len(samples), len(batch))]

    def __len__(self) -> int:
        return len(self.data if self._batch is None else self._batch)

    def __getitem__(self, index: Any) -> Any:
        if self._batch and type(index) is int and index == 0:
            self._looks_at_first += 1
            if self._first is None:
                self._first = self._batch.sample(0)
            return self._first
        return self.data[index]

    def __iter__(self) -> Any:
        return iter(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def __copy__(self) -> "Samples":
        return Samples(self.data)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For `collate_fn=torch.stack`."""
        return function(*(list(a) if isinstance(a, cls) else a for a in args), **kwargs or {})

    def one_by_one(self) -> Iterator[Any]:
        """For a caller that takes each sample once. They are not kept."""
        if batch := self.untouched_batch(harmless_looks=0):
            return (batch.sample(at) for at in range(len(batch)))
        return iter(self.data)

    def untouched_batch(self, *, harmless_looks: int) -> LazyBatch | None:
        """The batch behind the samples, if none of them can have been changed."""
        return self._batch if self._looks_at_first <= harmless_looks else None

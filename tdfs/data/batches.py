"""A batch on its way to collation: a list of samples that are not built unless someone looks."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

ALREADY_BUILT = "a function has been given the samples"


class NotByColumnError(Exception):
    """Says why a batch can only be made from its samples. `collate` logs that, and does so."""


class Routes(NamedTuple):
    """The two ways to take samples that have been read. Each may be called many times.

    `by_column` gives what collating them would, or raises NotByColumnError. Its argument says that
    padding follows, so that a TensorDict may hold tensors that do not stack as opaque values.
    """

    length: int
    by_sample: Callable[[], Iterator[Any]]
    by_column: Callable[[bool], Any]


class Samples(UserList[Any]):
    """The samples of one read.

    A TensorDict for each sample costs more than reading it, and collation needs none. So the list
    holds only its `Routes` until it is used as a list.
    """

    def __init__(self, items: Iterable[Any] = (), *, routes: Routes | None = None) -> None:
        self._routes = routes
        self._first: list[Any] = []
        self._looks_at_first = 0
        if routes is None:
            self.data = list(items)

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        assert self._routes is not None
        samples = [*self._first, *islice(self._routes.by_sample(), len(self._first), None)]
        self._routes = None
        return samples

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For a `collate_fn` that asks `isinstance(samples, list)`.

        A subclass of list would not do: C code would find it empty, and say nothing.
        """
        return list

    def __len__(self) -> int:
        return len(self.data) if self._routes is None else self._routes.length

    def __getitem__(self, index: Any) -> Any:
        """Torch looks at the first sample to learn its type, which must not build the others."""
        if self._routes is None or type(index) is not int or index != 0:
            return self.data[index]
        self._looks_at_first += 1
        self._first = self._first or list(islice(self._routes.by_sample(), 1))
        return self._first[0]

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

    @property
    def is_lazy(self) -> bool:
        """Whether no sample has been built yet."""
        return self._routes is not None and not self._first

    def built_so_far(self) -> list[Any]:
        """For a look that builds nothing and changes nothing."""
        return self.data if self._routes is None else self._first

    def for_collation(self) -> "Samples | BuiltSamples":
        """What a `collate_fn` is given: a real list, unless there is a route by column to keep."""
        return BuiltSamples(self.data) if self._routes is None else self

    def by_sample(self) -> Iterator[Any]:
        """For a caller that takes each sample once. They are not kept."""
        return self._routes.by_sample() if self._routes and self.is_lazy else iter(self.data)

    def by_column(self, *, harmless_looks: int = 0, keeps_ragged: bool = False) -> Any:
        """The collated batch, made without its samples, if none of them can have been changed."""
        if self._routes is None or self._looks_at_first > harmless_looks:
            raise NotByColumnError(ALREADY_BUILT)
        return self._routes.by_column(keeps_ragged)


class _MarkedList(list[Any]):
    """A list that tdfs knows for its own. It reaches the trainer from a worker as a plain one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class BuiltSamples(_MarkedList):
    """The samples of a read that a function has already been given."""


class Ragged(_MarkedList):
    """Values that would not stack."""

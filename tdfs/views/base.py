"""`View`: numbers and seeds in, columns out."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer import Index, Snapshot, Subset
from indexer.batch import Batch
from indexer.errors import QueryError
from indexer.schema import FieldName, Integers, Selection
from tdfs.arguments import NamedFunction
from tdfs.batches.columns import Name, SampleError, clash, paths_of
from tdfs.batches.samples import each_sample
from tdfs.decoding.seeds import Seeds
from tdfs.views.table import Table


class Request(NamedTuple):
    """Some samples of a view.

    Attributes:
        seeds: For their random crops. With None, those come from torch's generator.
        fields: The names in the view's schema that are needed, if not all. Others may come too.
        one_by_one: Each sample will be done with before the next is looked at, so that large
            values need not all be decoded at once.
    """

    numbers: Integers
    seeds: Seeds | None = None
    fields: frozenset[FieldName] | None = None
    one_by_one: bool = False

    def wants(self, name: FieldName) -> bool:
        return self.fields is None or name in self.fields


class FieldInfo(NamedTuple):
    """What is known of a field without reading it."""

    stored_as: FieldName = ()  # nothing for one that a view adds
    is_image: bool = False
    may_be_numeric: bool = True


ViewSchema: TypeAlias = Mapping[FieldName, FieldInfo]


class Origin(NamedTuple):
    """A stored sample that a view reads. `steps` are those of the episode or slice it begins."""

    snapshot: Snapshot
    number: int
    selection: Selection
    steps: range | None = None


class View:
    """A dataset that is like its first parent in all that a subclass leaves alone.

    A view changes nothing once it is made, and making one reads no sample. Its attributes are
    pickled with it. To write one:

    - If it changes what samples hold, give it `take` and `schema`, as `Rename` has.
    - If it keeps some of them in their order, use `filter.filtered`, which needs no class.
    - If it gives them other numbers, also set `table` to None and give it `__len__`, `origins`,
      `identity`, `earlier_identities` and `shard_starts`, as `Packed` has. Otherwise `where`, `get`
      and a loader's state would go by its parent's numbers.
    - If its constructor sets an attribute below other than `name`, or works anything out from its
      parent, give it `over`.

    Attributes:
        name: For errors and `repr`, such as "rename(image)".
        table: What the index knows of its samples. A mix has none, nor have packed rows.
        is_endless: It has other samples in each epoch, which are numbered on past its length.
        is_batchwise: A sample depends on those that it is read with.
        fills: What each padded field is filled with.
        on_error: What the end of the chain does about a sample that will not decode.
    """

    name = ""
    parents: tuple["View", ...] = ()
    table: Table | None = None
    is_endless = False
    is_batchwise = False
    fills: Mapping[str, Any] = {}
    on_error: Any = None

    def __init__(self, parent: "View") -> None:
        self.parents, self.table, self.is_endless = (parent,), parent.table, parent.is_endless
        self.is_batchwise, self.fills = parent.is_batchwise, parent.fills
        self.on_error = parent.on_error

    @property
    def parent(self) -> "View":
        return self.parents[0]

    def __repr__(self) -> str:
        return f"{self.parent!r}.{self.name}" if self.name else repr(self.parent)

    # What most views say for themselves

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def schema(self) -> ViewSchema | None:
        """The samples' fields, apart from their key. None if only reading would tell."""
        return self.parent.schema

    def take(self, request: Request) -> Batch:
        return self.parent.take(request)

    def over(self, *parents: "View") -> "View":
        """The same view of newer data. By default a copy, with the new parent's attributes."""
        view = copy.copy(self)
        View.__init__(view, *parents)
        return view

    # Shorter ways to what `take` gives, which few views have

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        """One sample, for which the fixed costs of a batch may be ten times those of the read."""
        return next(each_sample(self.take(Request(np.array([number]), seeds))))

    def take_steps(self, request: Request, places: Integers) -> Batch | None:
        """One step of each sample, if that can be read without the others."""
        return None

    # What is asked of the whole chain

    def refreshed(self, latest: Callable[[Index], Index]) -> "View":
        """The same chain over the latest build of each index."""
        return self.over(*(parent.refreshed(latest) for parent in self.parents))

    def origins(self, number: int) -> list[Origin]:
        """The first is where the sample is said to be. Raises `TypeError` if it is in no shard."""
        return self.parent.origins(number)

    def having(self, names: Sequence[Name]) -> Subset | None:
        """The samples of the whole index that have any of these stored fields; None for all."""
        return self.parent.having(names)

    def functions(self) -> list[NamedFunction]:
        """The user's code that reading runs."""
        return [function for parent in self.parents for function in parent.functions()]

    @property
    def classes(self) -> list[Any] | None:
        return self.parent.classes

    def identity(self) -> str:
        """Equal for views with the same samples in the same order, however they are decoded."""
        return self.parent.identity() if self.table is None else self.table.identity()

    def earlier_identities(self, length: int) -> Iterable[str] | None:
        """What `identity` may have been at this length, if new samples are known to come last."""
        return (self.parent if self.table is None else self.table).earlier_identities(length)

    def shard_starts(self) -> Integers | None:
        """The position of each shard's first sample and then the length, if they are in order."""
        if self.table is not None:
            return self.table.shard_starts()
        return self.parent.shard_starts() if len(self.parents) == 1 else None

    # For subclasses and their callers

    def table_for(self, method: str) -> Table:
        if self.table is None:
            raise TypeError(
                f"a mix has no index of its own, nor have packed rows; use {method} on its sources"
            )
        return self.table

    def fields_for(self, names: Iterable[Name]) -> frozenset[FieldName]:
        """Those of its schema that must be read to get these keys."""
        paths = paths_of(names)
        return frozenset(n for n in self.schema or () if any(overlaps(n, path) for path in paths))

    def describe(self, number: int) -> str:
        """Which sample it is, for an error."""
        try:
            snapshot, stored, *_ = self.origins(number)[0]
        except TypeError:
            return f"sample {number % len(self)}"
        location = snapshot.locate(stored)
        return f"{location.shard}: sample {location.key!r}"

    def error_for(self, number: int, cause: str, field: str | None = None) -> QueryError:
        """The error for a sample that this view cannot be applied to."""
        error = QueryError(f"{self.describe(number)}: {self.name}: {cause}")
        error.field = field
        try:
            snapshot, stored, *_ = self.origins(number)[0]
        except TypeError:
            return error
        place = snapshot.error_place(stored)
        error.shard, error.key = place["shard"], place["key"]
        return error

    @contextmanager
    def naming_samples(self, numbers: Integers) -> Iterator[None]:
        """`numbers` are those of the samples in the batch that is being changed."""
        try:
            yield
        except SampleError as error:
            raise self.error_for(int(numbers[error.position]), str(error), error.field) from None

    def check_new_fields(self, names: Iterable[FieldName], remedy: str) -> None:
        """Refuses at once to hide a field of the parent, if its fields are known."""
        taken = {name[0] for name in self.parent.schema or ()}
        for top in sorted(taken.intersection(name[0] for name in names)):
            error = QueryError(f"{self.name}: {clash(top, remedy)}")
            error.field = top
            raise error


def overlaps(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether one of two nested keys is the other, or is inside it."""
    return first[: len(second)] == second[: len(first)]


def cannot_refresh(view: object, call: str, given: str) -> QueryError:
    return QueryError(
        f"{view!r} cannot be refreshed: {call} was given {given}, from which nothing follows for "
        "new samples. Refresh the dataset before it, or use keys or a column"
    )


def add_place(error: Exception, place: str) -> None:
    """Notes where a user's function raised. A StopIteration is replaced at once."""
    if isinstance(error, StopIteration):  # whoever is iterating would take it for the end
        raise RuntimeError(f"StopIteration was raised {place}") from error
    error.add_note(place)

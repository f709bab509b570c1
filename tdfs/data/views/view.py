"""Views: some of a dataset's samples, passed through some steps."""

import math
from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from indexer.errors import QueryError
from indexer.layout import Integers
from indexer.reading.keys import Location
from tdfs.data.arguments import integer, proportion
from tdfs.data.base import BatchedDataset, fetch
from tdfs.data.samples import Samples
from tdfs.data.spawning import NamedFunction
from tdfs.data.views.fields import Choice, alternatives
from tdfs.data.views.scope import Scope
from tdfs.data.views.steps import (
    Function,
    Map,
    MapBatches,
    MapDict,
    Rename,
    Step,
    ToTuple,
    takes_samples_one_by_one,
)


class Viewable(BatchedDataset):
    """A dataset that views can be made of. Making one reads no sample and changes nothing."""

    _scope: Scope | None = None  # a mix has none

    def where(self, condition: str, /, *parameters: Any, **named: Any) -> "View":
        """The samples for which an SQL condition on `key`, `shard`, `size` or a column holds.

        `parameters` fill each `?` in it, or `named` each `:name`.
        """
        if not isinstance(condition, str):
            raise TypeError(f"where takes SQL, such as 'label = 3', not {condition!r:.80}")
        if parameters and named:
            raise TypeError("where takes parameters by position or by name, not both")
        return self._narrowed(self._scope_for("where").where(condition, named or parameters))

    def having(self, *fields: Choice) -> "View":
        """The samples that have all these fields. "jpg;png" asks for either."""
        if not fields:
            raise TypeError("having needs at least one field")
        return self._narrowed(self._scope_for("having").having(list(map(alternatives, fields))))

    def split(self, /, *, seed: int = 0, **fractions: float) -> dict[str, "View"]:
        """Parts of about these fractions, by name. Adding shards moves no sample between them."""
        fractions = {name: proportion(name, value) for name, value in fractions.items()}
        if not math.isclose(sum(fractions.values()), 1, abs_tol=1e-6):
            raise ValueError(f"the fractions of a split must add up to 1, not {fractions}")
        scopes = self._scope_for("split").split(fractions, integer("seed", seed))
        return {name: self._narrowed(scope) for name, scope in scopes.items()}

    def map(self, function: Function) -> "View":
        """Each sample passed through a function."""
        return self._then(Map(function))

    def map_dict(self, /, **functions: Function) -> "View":
        """The named fields each passed through a function."""
        return self._then(MapDict(functions))

    def map_batches(self, function: Function) -> "View":
        """Each collated batch passed through a function. One sample is a batch of one."""
        return self._then(MapBatches(function))

    def rename(self, /, *, keep: bool = True, **fields: Choice) -> "View":
        """Fields under new names, as in `image="jpg;png"`. `keep=False` drops the others."""
        return self._then(Rename(fields, keep))

    def to_tuple(self, *fields: Choice) -> "View":
        """Each sample as a tuple of these fields."""
        return self._then(ToTuple(fields))

    def column(self, name: str) -> NDArray[Any]:
        """Each sample's value of a column that `where` knows, from the index alone."""
        return self._scope_for("column").column(name)

    def get(self, key: str, *, shard: str | None = None) -> Any:
        """The sample with this key, which is SHARD/ROW outside tar and zip."""
        return self[self._scope_for("get").find(key, shard)]

    def locate(self, index: SupportsIndex) -> Location:
        """The shard, row and key of a sample, and its index in the whole dataset."""
        return self._locate(self._number(index))

    @cached_property
    def classes(self) -> list[str]:
        """The folder that each label stands for."""
        if (classes := self._classes()) is None:
            raise AttributeError(
                "only a dataset with labels='folder' has classes; in a mix, all must have the same"
            )
        return classes

    @abstractmethod
    def _locate(self, number: int) -> Location: ...

    @abstractmethod
    def _classes(self) -> list[str] | None: ...

    def _narrowed(self, scope: Scope) -> "View":
        return View(self, scope, ())

    def _then(self, step: Step) -> "View":
        return View(self, self._scope, (step,))

    def _scope_for(self, method: str) -> Scope:
        if self._scope is None:
            raise TypeError(f"a mix has no index of its own; use {method} on its sources")
        return self._scope


class View(Viewable):
    """However long the chain, a view has one source, one subset of it, and a list of steps."""

    def __init__(self, source: Viewable, scope: Scope | None, steps: tuple[Step, ...]) -> None:
        self._source, self._scope, self._steps = source, scope, steps
        self._is_endless = source._is_endless

    def __len__(self) -> int:
        return len(self._source if self._scope is None else self._scope)

    def __repr__(self) -> str:
        steps = "".join(f".{step.name}" for step in self._steps)
        return f"<{len(self)} samples of {self._source!r}{steps}>"

    def _read(self, numbers: Integers, one_by_one: bool = False) -> Samples:
        one_by_one = takes_samples_one_by_one(self._steps, afterwards=one_by_one)
        samples = fetch(self._source, self._in_source(numbers), one_by_one)
        for step in self._steps:
            samples = step.apply(samples, partial(self._describe, numbers))
        return samples

    def _in_source(self, numbers: Integers) -> Integers:
        return numbers if self._scope is None else self._scope.numbers(numbers)

    def _describe(self, numbers: Integers, position: int) -> str:
        try:
            location = self._locate(int(numbers[position]))
        except TypeError:  # it is from a source of a mix that has no shards
            return f"sample {numbers[position] % len(self)}"
        return f"{location.shard}: sample {location.key!r}"

    def _locate(self, number: int) -> Location:
        return self._source._locate(int(self._in_source(np.array([number]))[0]))

    def _identity(self) -> str:
        return self._source._identity() if self._scope is None else self._scope.identity()

    def _functions(self) -> list[NamedFunction]:
        own = [function for step in self._steps for function in step.functions]
        return [*self._source._functions(), *own]

    def _classes(self) -> list[str] | None:
        return getattr(self._source, "classes", None)

    def _narrowed(self, scope: Scope) -> "View":
        return View(self._source, scope, self._steps)

    def _then(self, step: Step) -> "View":
        return View(self._source, self._scope, (*self._steps, step))


def shard_starts(dataset: Any) -> Integers:
    """The position of each shard's first sample, and then the length."""
    if not isinstance(dataset, Viewable) or dataset._scope is None:
        raise ValueError(
            "window= needs an IndexedShardDataset or a view of one, whose samples are in shard "
            f"order; a {type(dataset).__name__} is neither"
        )
    starts = dataset._scope.shard_starts()
    if starts[-1] != len(dataset):
        raise QueryError(f"window= cannot be used: {dataset!r} has a length unlike its index's")
    return starts

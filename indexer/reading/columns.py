"""The columns of an index, and SQL over them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.database import lookup
from indexer.database import query as queries
from indexer.database.stopping import ReasonToStop
from indexer.reading import column_arrays, partners, subsets
from indexer.reading.shards import OpenShards
from indexer.reading.subsets import Subset
from indexer.schema import Integers


class Columns:
    """`extra` are more columns, each computed from a sample's key."""

    def __init__(
        self, shards: OpenShards, sizes: Callable[[Integers], Integers] | None = None
    ) -> None:
        self._catalog, self._sizes = shards.catalog, sizes

    @property
    def names(self) -> list[str]:
        """Every column of the `samples` view."""
        return lookup.column_names(self._catalog)

    @property
    def declared(self) -> dict[str, str]:
        """Those that are not built in, each with where it comes from."""
        return self._catalog.columns

    def array(
        self,
        name: str,
        subset: Subset | None = None,
        extra: queries.KeyColumns = queries.NO_COLUMNS,
    ) -> NDArray[Any]:
        """int64 or uint64 for integers; float64, with NaN for NULL, for others; or objects."""
        return column_arrays.read_column(self._catalog, name, subset, extra)

    def at(self, name: str, numbers: Integers) -> list[Any]:
        """For one batch. A sample with no value has None."""
        return lookup.look_up(self._catalog, name, numbers)

    def chunks(
        self, name: str, extra: queries.KeyColumns = queries.NO_COLUMNS
    ) -> Iterator[tuple[Integers, Sequence[Any]]]:
        """Sample numbers, and their values exactly as they are stored."""
        return queries.column_chunks(self._catalog, name, extra)

    def holds_text(self, name: str, extra: queries.KeyColumns = queries.NO_COLUMNS) -> bool:
        return column_arrays.holds_text(self._catalog, name, extra)

    def with_large_integers(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Some stored values of a column, with the integers that are stored as text restored."""
        return column_arrays.with_large_integers(self._catalog, name, values)

    def one_key_of_each_folder(self) -> Iterator[tuple[str, str]]:
        """With its shard's name."""
        return queries.one_key_of_each_folder(self._catalog)

    def advice(self) -> list[str]:
        """Warnings of values that SQL would compare in a way that nobody means."""
        return column_arrays.column_advice(self._catalog)

    def query(
        self, sql: str, parameters: queries.Parameters = (), *, stop: ReasonToStop | None = None
    ) -> AbstractContextManager[queries.Result]:
        """A SELECT over the public views. It ends with an error once `stop` gives a reason."""
        return queries.run_query(self._catalog, sql, parameters, stop=stop)

    def query_dicts(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[dict[str, Any]]:
        """Each row by the names of its columns. A second column called `a` is `a_2`."""
        return queries.query_dicts(self._catalog, sql, parameters)

    def matches(self, condition: str, *, stop: ReasonToStop | None = None) -> Iterator[Integers]:
        """The numbers of the samples that meet a condition, as they are found."""
        return queries.matching_numbers(self._catalog, condition, stop=stop)

    @property
    def matches_are_in_order(self) -> bool:
        """The view goes through the shards by id, and comes to rows without records last."""
        ids, starts, _, has_records, *_ = self._catalog.arrays
        return bool((np.diff(ids) > 0).all() and has_records[np.diff(starts) > 0].all())

    def where(
        self,
        condition: str,
        parameters: queries.Parameters = (),
        *,
        extra: queries.KeyColumns = queries.NO_COLUMNS,
        added: Mapping[str, NDArray[Any]] = queries.NO_COLUMNS,
    ) -> Subset:
        """`added` are more columns, each with a value for every sample of the index."""
        return subsets.matching(self._catalog, condition, parameters, extra=extra, added=added)

    def with_keys(self, keys: Sequence[str]) -> tuple[Subset, list[str]]:
        """The samples that have any of the keys, and the keys that no sample has."""
        return subsets.with_keys(self._catalog, keys)

    def partners(
        self, subset: Subset | None, right: "Columns", right_subset: Subset | None
    ) -> NDArray[Any]:
        """For each sample of this whole index, the place of its key in the right subset, or -1."""
        return partners.find_partners(self._catalog, subset, right._catalog, right_subset)

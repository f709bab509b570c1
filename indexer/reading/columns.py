"""The columns of an index, and SQL over them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from indexer.database import lookup, query
from indexer.reading import column_arrays, partners, subsets
from indexer.reading.shards import OpenShards
from indexer.reading.subsets import Subset
from indexer.schema import Integers


class Columns:
    """`extra` are more columns, each computed from a sample's key."""

    def __init__(self, shards: OpenShards) -> None:
        self._catalog = shards.catalog

    @property
    def names(self) -> list[str]:
        """Every column of the `samples` view."""
        return lookup.column_names(self._catalog)

    @property
    def declared(self) -> dict[str, str]:
        """Those that are not built in, each with where it comes from."""
        return self._catalog.columns

    def array(
        self, name: str, subset: Subset | None = None, extra: query.KeyColumns = query.NO_COLUMNS
    ) -> NDArray[Any]:
        """int64 or uint64 for integers; float64, with NaN for NULL, for others; or objects."""
        return column_arrays.read_column(self._catalog, name, subset, extra)

    def at(self, name: str, numbers: Integers) -> list[Any]:
        """For one batch. A sample with no value has None."""
        return lookup.look_up(self._catalog, name, numbers)

    def chunks(
        self, name: str, extra: query.KeyColumns = query.NO_COLUMNS
    ) -> Iterator[tuple[Integers, Sequence[Any]]]:
        """Sample numbers, and their values exactly as they are stored."""
        return query.column_chunks(self._catalog, name, extra)

    def holds_text(self, name: str, extra: query.KeyColumns = query.NO_COLUMNS) -> bool:
        return column_arrays.holds_text(self._catalog, name, extra)

    def with_large_integers(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Some stored values of a column, with the integers that are stored as text restored."""
        return column_arrays.with_large_integers(self._catalog, name, values)

    def one_key_of_each_folder(self) -> Iterator[tuple[str, str]]:
        """With its shard's name."""
        return query.one_key_of_each_folder(self._catalog)

    def where(
        self,
        condition: str,
        parameters: query.Parameters = (),
        *,
        extra: query.KeyColumns = query.NO_COLUMNS,
        added: Mapping[str, NDArray[Any]] = query.NO_COLUMNS,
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

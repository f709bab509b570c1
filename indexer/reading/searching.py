"""A `where` condition whose first matches can be used while it still runs."""

from collections.abc import Iterator

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.query import ReasonToStop, matching_numbers
from indexer.reading.subsets import Subset
from indexer.schema import Integers

_MOST_EARLY_MATCHES = 1 << 16


class Search:
    """The samples that meet a condition. One thread runs it, and others may look on.

    Attributes:
        found: How many match so far.
        first: The lowest numbers that match, as far as they are certain yet.
    """

    def __init__(self, catalog: Catalog, condition: str) -> None:
        self._catalog, self._condition = catalog, condition
        self.found = 0
        self.first: Integers = np.zeros(0, np.int64)

    def run(self, stop: ReasonToStop) -> Subset:
        return Subset.of(len(self._catalog), self._matches(stop))

    def _matches(self, stop: ReasonToStop) -> Iterator[Integers]:
        # The view goes through the shards by id, and comes to rows without records last.
        ids, starts, _, has_records, *_ = self._catalog.arrays
        is_in_order = (np.diff(ids) > 0).all() and has_records[np.diff(starts) > 0].all()
        for numbers in matching_numbers(self._catalog, self._condition, stop=stop):
            if is_in_order and self.found < _MOST_EARLY_MATCHES:
                self.first = np.concatenate([self.first, numbers])
            self.found += len(numbers)
            yield numbers

"""One column of the `samples` view as an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.reading import query
from indexer.reading.catalog import Catalog
from indexer.reading.subsets import Subset
from indexer.tables import quoted


def read_column(
    catalog: Catalog, name: str, subset: Subset | None, extra: query.KeyColumns
) -> NDArray[Any]:
    """int64 for integers; float64 for other numbers, with NaN for NULL; otherwise objects."""
    values = np.empty(len(catalog if subset is None else subset), object)
    # Without its table, SQLite would take an unknown quoted name for a string.
    selected = f"number, samples.{quoted(name)}"
    for rows in query.sample_rows(catalog.database, selected, extra=extra):
        numbers, found = zip(*rows, strict=True)
        places, chunk = np.array(numbers), np.array(found, object)
        if subset is not None:
            kept = subset.holds(places)
            places, chunk = subset.count_below(places[kept]), chunk[kept]
        values[places] = chunk
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values.astype(np.int64)
    return values.astype(np.float64) if kinds <= {int, float, type(None)} else values

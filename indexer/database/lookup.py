"""Until its last users have moved to `Snapshot.columns`."""

from typing import Any

from indexer.reading.column_arrays import columns_of


def column_names(catalog: Any) -> Any:
    return columns_of(catalog).names


def look_up(catalog: Any, name: str, numbers: Any) -> Any:
    return columns_of(catalog).at(name, numbers)

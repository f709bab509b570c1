"""Until its last users have moved to `Snapshot.columns`."""

from typing import Any

from indexer.reading.column_arrays import columns_of

NO_PARTNER = -1


def find_partners(left: Any, left_subset: Any, right: Any, right_subset: Any) -> Any:
    return columns_of(left).partners(left_subset, columns_of(right), right_subset)

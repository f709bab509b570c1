"""`Columns` by way of a catalog, until its last users have moved to `Snapshot.columns`."""

from typing import Any


def columns_of(catalog: Any) -> Any:
    from indexer.reading.shards import OpenShards
    from indexer.reading.snapshot import Snapshot

    return Snapshot(OpenShards(catalog)).columns

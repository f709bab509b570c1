"""`Columns` by way of a catalog, until its last users have moved to `Snapshot.columns`."""

from typing import Any


def columns_of(catalog: Any) -> Any:
    from indexer.reading.shards import OpenShards
    from indexer.reading.snapshot import Snapshot

    return Snapshot(OpenShards(catalog)).columns


def read_column(catalog: Any, name: str, subset: Any, extra: Any) -> Any:
    return columns_of(catalog).array(name, subset, extra)


def holds_text(catalog: Any, name: str, extra: Any) -> Any:
    return columns_of(catalog).holds_text(name, extra)


def with_large_integers(catalog: Any, name: str, values: Any) -> Any:
    return columns_of(catalog).with_large_integers(name, values)


def column_advice(catalog: Any) -> Any:
    return columns_of(catalog).advice()

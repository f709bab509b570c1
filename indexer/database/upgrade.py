"""Opening an index of any released format."""

from collections.abc import Callable
from pathlib import Path

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.storage.locations import Access


def open_catalog(path: Path, folder: str | None = None) -> Catalog:
    """The build that is at a path now."""
    return Catalog(path, folder=folder)


def with_scans(catalog: Catalog, location: Callable[[ShardRow], str], access: Access) -> Catalog:
    """The index with what an upgrade could only get from its shards."""
    return catalog

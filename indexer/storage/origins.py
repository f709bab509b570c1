"""From a shard's location to its bytes."""

import os

from indexer.storage.local import LocalFile, LocalFolder
from indexer.storage.stream import Origin, Stamp


def exists(location: str) -> bool:
    return os.path.exists(location)


def open_origin(location: str, known: Stamp | None = None) -> Origin:
    """Open a shard. A `known` stamp that still holds spares reading any of it."""
    return LocalFolder(location) if os.path.isdir(location) else LocalFile(location, known)

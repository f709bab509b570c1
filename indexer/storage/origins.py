"""From a shard's location to its bytes."""

import os

from indexer.storage.local import LocalFile, LocalFolder
from indexer.storage.locations import Access, is_local, is_url
from indexer.storage.stream import Origin, Stamp


def open_origin(location: str, access: Access, known: Stamp | None = None) -> Origin:
    """Open a shard. A `known` stamp that still holds spares reading any of it."""
    if is_local(location):
        return LocalFolder(location) if os.path.isdir(location) else LocalFile(location, known)
    # Importing fsspec would slow every command that has no use for it.
    if is_url(location):
        from indexer.storage.remote.file import RemoteFile

        return RemoteFile(location, access, known)
    from indexer.storage.pipe import PipedFile

    return PipedFile(location, access.command(location), known)

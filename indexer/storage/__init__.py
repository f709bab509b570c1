"""Reading byte ranges, wherever and however the bytes are kept.

`open_origin` turns a shard's location into an `Origin`, which gives its bytes as they are stored.
A `ShardStream` over that gives them decompressed, at the offsets that an index holds.
"""

import os

from indexer.storage.locations import Access, is_local, is_url
from indexer.storage.stream import Origin, Stamp


def open_origin(location: str, access: Access, known: Stamp | None = None) -> Origin:
    """Open a shard. A `known` stamp that still holds spares reading any of it."""
    # Importing NumPy or fsspec would slow every command that has no use for them.
    if is_local(location):
        from indexer.storage.local import LocalFile, LocalFolder

        return LocalFolder(location) if os.path.isdir(location) else LocalFile(location, known)
    if is_url(location):
        from indexer.storage.remote.file import RemoteFile

        return RemoteFile(location, access, known)
    from indexer.storage.pipe import PipedFile

    return PipedFile(location, access.command(location), known)

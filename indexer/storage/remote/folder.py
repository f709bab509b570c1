"""A prefix in a store that is one shard."""

import hashlib
from contextlib import suppress
from functools import cached_property

from indexer.errors import MissingShardError
from indexer.names import to_bytes
from indexer.storage.locations import Access, join
from indexer.storage.remote.file import RemoteFile
from indexer.storage.remote.store import store_for
from indexer.storage.stream import Folder, Stamp


class RemoteFolder(Folder):
    """Its stamp is only of its files' names. A reader takes the index's word for it."""

    is_remote = True

    def __init__(self, location: str, access: Access, known: Stamp | None) -> None:
        self.name, self._access = location, access
        if known and not access.follows_branches:
            self.stamp = known
        else:
            digest = hashlib.sha256(to_bytes("\0".join(self.paths()))).digest()[:16]
            self.stamp = Stamp(0, 0, "", digest)

    def paths(self) -> list[str]:
        return self._paths

    def read_file(self, path: str) -> bytes | None:
        with suppress(MissingShardError):
            file = RemoteFile(join(self.name, f"./{path}"), self._access, None, is_sampled=False)
            return file.read(0, file.size) if file.size else b""
        return None

    @cached_property
    def _paths(self) -> list[str]:
        url = self._access.url(self.name)
        store = store_for(url, self._access.options)
        return sorted(store.files_below(store.pinned(url, self._access), None))

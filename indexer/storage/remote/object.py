"""One version of an object in a store."""

import os
from collections.abc import Iterator, Sequence

from indexer.storage.access import Access
from indexer.storage.remote.clients import store_for
from indexer.storage.remote.store import Range, Store


class RemoteObject:
    """Raises `StaleShardError` rather than give bytes of any other version."""

    def __init__(self, location: str, access: Access) -> None:
        self._url, self._options = access.url(location), access.options
        self._client = os.getpid(), store_for(self._url, self._options)
        self.identity = self._store.identify(self._url)
        self.key = f"{location!r} {self.identity.size} {self.identity.tag!r}"

    def fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        """None of them is empty."""
        return self._store.fetch(self._url, ranges, self.identity) if ranges else []

    def download(self) -> Iterator[bytes]:
        return self._store.download(self._url, self.identity)

    @property
    def _store(self) -> Store:
        if self._client[0] != os.getpid():
            self._client = os.getpid(), store_for(self._url, self._options)
        return self._client[1]

"""Stores of keys in buckets, which are listed a page at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from indexer.errors import SourceError
from indexer.storage.locations import Url
from indexer.storage.remote.store import FolderFilter, Store


class Page(NamedTuple):
    """Part of a listing. The names of folders end in `/`."""

    keys: list[str]
    next_token: str


class BucketStore(Store):
    """A page that fails is asked for again by itself."""

    def is_folder(self, url: str) -> bool:
        if not bucket_and_key(url)[1]:
            return True
        with suppress(SourceError):  # who may not list may still read
            return not Url.parse(url).version and any(self._names(url, "", "/"))
        return False

    def files_below(self, url: str, enters: FolderFilter | None) -> list[str]:
        return super().files_below(url, enters) if enters else list(self._names(url, "", ""))

    def _entries(self, url: str, folder: str) -> list[str]:
        return list(filter(None, self._names(url, folder, "/")))

    def _names(self, url: str, folder: str, delimiter: str) -> Iterator[str]:
        bucket, key = bucket_and_key(url)
        prefix, token = (f"{key.rstrip('/')}/" if key else "") + folder, ""
        while True:
            keys, token = self._attempt(url, partial(self._page, bucket, prefix, delimiter, token))
            yield from (key.removeprefix(prefix) for key in keys)
            if not token:
                return

    @abstractmethod
    def _page(self, bucket: str, prefix: str, delimiter: str, token: str) -> Page: ...


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = Url.parse(url).rest.partition("/")
    return bucket, key

"""Repositories on the Hugging Face Hub: a file of one commit is resolved once, and then is HTTP."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from indexer.errors import MissingShardError, SourceError, stale
from indexer.storage.locations import Access, HubPath
from indexer.storage.remote.http import HttpStore
from indexer.storage.remote.hub_api import (
    WITHOUT_NETRC,
    HubApi,
    HubListings,
    NoSuchRevisionError,
    SharedReplies,
)
from indexer.storage.remote.redirects import is_same_origin
from indexer.storage.remote.retries import StatusError, UnconfirmedError
from indexer.storage.remote.store import (
    FolderFilter,
    Identity,
    Range,
    RangeIgnoredError,
    Response,
)

_T = TypeVar("_T")

_EXPIRED = (400, 401, 403, 404, 410)  # each is some CDN's answer to an old signature
_ADDRESS_SECONDS = 3600  # about as long as the Hub signs one for
_READERS_COMMIT_SECONDS = 60
_LARGEST_GIT_FILE = 10 << 20  # the Hub keeps larger ones at its CDN


class _Pinned(NamedTuple):
    """One version of a file. As a URL, it is what the store's methods are given."""

    location: str
    commit: str
    blob: str

    @classmethod
    def parse(cls, url: str) -> "_Pinned":
        location, _, version = url.rpartition("?at=")
        commit, _, blob = version.partition("&blob=")
        return cls(location, commit, blob)

    @property
    def url(self) -> str:
        return f"{self.location}?at={self.commit}&blob={self.blob}"

    @property
    def place(self) -> HubPath:
        return HubPath.parse(self.location)._replace(revision=self.commit)


class HubStore(HttpStore):
    """A file's tag is its git blob. No reply needs a check of that, since it is of one commit."""

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        super().__init__(HTTPFileSystem, WITHOUT_NETRC)
        self._api, self._replies = HubApi(options), SharedReplies()
        self._listings = HubListings(self._api, self._replies)
        self._addresses: dict[str, URL] = {}
        self._refused: dict[str, URL] = {}
        self._gone: set[str] = set()  # commits
        self._pinning = threading.Lock()
        self._resolving: dict[str, threading.Lock] = {}

    def pinned(self, url: str, access: Access) -> str:
        place = HubPath.parse(url)
        with self._pinning:
            if place.branch not in access.commits:
                access.commits[place.branch] = self._listings.commit(url, place)
        return _Pinned(url, access.commits[place.branch], "").url

    def find(self, url: str, access: Access, indexed: Identity | None) -> tuple[str, Identity]:
        if indexed and not access.follows_branches:
            if indexed.commit:
                return _Pinned(url, indexed.commit, indexed.tag).url, indexed
            self._pin_for_reader(url, access, indexed.size)
        found = self.identify(self.pinned(url, access))
        return _Pinned(url, found.commit, found.tag).url, found

    def identify(self, url: str) -> Identity:
        pinned = _Pinned.parse(url)
        if not (file := self._listings.file(pinned.location, pinned.place)):
            raise MissingShardError(
                f"no such file in commit {pinned.commit}", shard=pinned.location
            )
        return Identity(file.size, file.blob, commit=pinned.commit)

    def tags_served(self, url: str) -> set[str]:
        return {_Pinned.parse(url).blob}

    def is_folder(self, url: str) -> bool:
        pinned = _Pinned.parse(url)
        location, place = pinned.location, pinned.place
        # The listing that a file needs anyway also serves the others of a brace list.
        if (
            place.path
            and "." in place.path.rpartition("/")[2]
            and self._listings.file(location, place)
        ):
            return False
        return not place.path or bool(self.files_below(url, None))

    def files_below(self, url: str, enters: FolderFilter | None) -> list[str]:
        """All of them, since a call for each folder that `enters` would soon use up the quota."""
        pinned = _Pinned.parse(url)
        return self._listings.covering(pinned.location, pinned.place).below(pinned.place.path)

    def fetch(self, url: str, ranges: Sequence[Range], size: int) -> list[Response]:
        address = self._attempt(url, partial(self._address, url))
        # Each request for a file that the Hub serves itself would count against the quota.
        if is_same_origin(address, self._api.endpoint) and size <= _LARGEST_GIT_FILE:
            raise RangeIgnoredError
        return super().fetch(url, ranges, size)

    def _pin_for_reader(self, url: str, access: Access, size: int) -> None:
        """The workers of an index that names no commit share one recent answer, if it fits."""
        place = HubPath.parse(url)
        if place.branch not in access.commits:
            commit = self._listings.commit(url, place, _READERS_COMMIT_SECONDS)
            file = self._listings.file(url, place._replace(revision=commit))
            if file and file.size == size:
                access.commits.setdefault(place.branch, commit)

    def _attempt(self, url: str, request: Callable[[], _T]) -> _T:
        def resolve_and_request() -> _T:
            self._know_address(url)  # here, since the event loop may not wait for a lock
            return request()

        return super()._attempt(_Pinned.parse(url).location, resolve_and_request)

    def _know_address(self, url: str) -> None:
        """Of the threads and processes that lack the file's address, one asks for it."""
        with self._resolving.setdefault(url, threading.Lock()):
            refused = self._refused.pop(url, None)
            if url not in self._addresses or self._addresses[url] == refused:
                pinned = _Pinned.parse(url)
                key = self._api.key("address", *pinned.place._replace(revision=pinned.blob))
                ask, bad = partial(self._resolve, pinned), str(refused or "").encode()
                address = self._replies.get(key, ask, _ADDRESS_SECONDS, bad)
                self._addresses[url] = URL(address.decode(), encoded=True)

    def _resolve(self, pinned: _Pinned) -> bytes:
        location, place = pinned.location, pinned.place
        try:
            if pinned.commit not in self._gone:
                return str(self._api.address(location, place)).encode()
        except NoSuchRevisionError:
            self._gone.add(pinned.commit)
        # Squashing a branch's history removes its commits, and keeps its files.
        for max_age in (_READERS_COMMIT_SECONDS, 0):
            commit = self._listings.commit(location, HubPath.parse(location), max_age)
            if commit not in self._gone:
                file = self._listings.file(location, place._replace(revision=commit))
                if file and file.blob == pinned.blob:
                    return self._resolve(pinned._replace(commit=commit))
        cause = f"the Hub no longer has commit {pinned.commit}, nor this version of the file"
        raise stale(location, cause)

    async def _request(self, method: str, url: str, **headers: str) -> aiohttp.ClientResponse:
        pinned, address = _Pinned.parse(url), self._addresses[url]
        options = self._api.options_for(pinned.location, address, **headers)
        try:
            response = await (await self._session()).request(method, address, options)
        except aiohttp.ClientConnectorError:
            self._refuse(url, address)
            raise
        if response.status in _EXPIRED:
            response.close()
            self._refuse(url, address)
            cause = f"{StatusError(response.status)}, at the address that the Hub gives for it"
            kind = MissingShardError if response.status == HTTPStatus.NOT_FOUND else SourceError
            raise UnconfirmedError(kind(cause, shard=pinned.location))
        return response

    def _refuse(self, url: str, address: URL) -> None:
        if self._addresses[url] is address:  # else it has been renewed meanwhile
            self._refused[url] = address

    def _address(self, url: str) -> URL:
        return self._addresses[url]

    def _identity(self, response: aiohttp.ClientResponse, size: int) -> Identity:
        return Identity(size, "")

"""The commits and files of repositories on the Hub, learnt in as few API calls as may be."""

import json
import os
import struct
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from indexer.storage.cache import Cache
from indexer.storage.locations import HubPath
from indexer.storage.remote.hub_api import COMMIT, HubApi, HubFile

_MOST_FOLDERS = 8  # of one commit, after which one listing of all of it is likely to cost less
_KEPT_SECONDS = 24 * 3600
_KEPT_BYTES = 256 << 20
_TIME = struct.Struct("<d")


class SharedReplies:
    """Replies that count against a quota, kept so that one process asks for all of a user's.

    They have a section of the cache to themselves, since that of data may be turned off.
    """

    def __init__(self) -> None:
        self._cache = Cache("hub", _KEPT_BYTES)
        self._is_private = False
        with suppress(OSError):
            self._cache.folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self._cache.folder.stat()
            self._is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def has(self, key: str) -> bool:
        return self._is_private and self._cache.path(key).exists()

    def get(
        self, key: str, ask: Callable[[], bytes], max_age: float = _KEPT_SECONDS, bad: bytes = b""
    ) -> bytes:
        """The reply that is kept, unless it is too old or is `bad`."""
        if not self._is_private:  # others could read the signed addresses, or plant their own
            return ask()

        def is_usable(stored: bytes) -> bool:
            age = time.time() - _TIME.unpack_from(stored)[0]
            return bool(0 <= age < max_age and stored[_TIME.size :] != bad)

        def ask_and_date() -> bytes:
            reply = ask()
            return _TIME.pack(time.time()) + reply

        return self._cache.get_or_make(key, ask_and_date, is_usable)[_TIME.size :]


class _Question(NamedTuple):
    """What a listing is of."""

    folder: HubPath
    is_deep: bool  # whether it goes into the folders below


class Listing:
    """The files in or below one folder of one commit, by their paths in the repository."""

    def __init__(self, files: dict[str, HubFile]) -> None:
        self.files, self._paths = files, sorted(files)

    def below(self, folder: str) -> list[str]:
        """The paths from this folder."""
        if not folder:
            return self._paths
        first, end = (bisect_left(self._paths, folder + mark) for mark in "/0")  # "0" follows "/"
        return [path[len(folder) + 1 :] for path in self._paths[first:end]]


class HubListings:
    """A commit never changes, so its listings serve every process and every later open."""

    def __init__(self, api: HubApi, replies: SharedReplies) -> None:
        self._api, self._replies = api, replies
        self._listings: dict[_Question, Listing] = {}
        self._folders_listed: Counter[HubPath] = Counter()
        self._lock = threading.Lock()

    def commit(self, location: str, place: HubPath, max_age: float = 0) -> str:
        """The one that the revision names, or did up to `max_age` seconds ago."""
        if COMMIT.fullmatch(place.revision):
            return place.revision
        key = self._api.key("commit", place.branch)
        return self._replies.get(
            key, lambda: self._api.commit(location, place).encode(), max_age
        ).decode()

    def file(self, location: str, place: HubPath) -> HubFile | None:
        folder = place._replace(path=place.path.rpartition("/")[0])
        return self.covering(location, folder, is_deep=False).files.get(place.path)

    def covering(self, location: str, folder: HubPath, *, is_deep: bool = True) -> Listing:
        """A listing of the folder, or a deep one from above it. Its revision is a commit."""
        top, asked = folder._replace(path=""), _Question(folder, is_deep)
        parents = PurePosixPath(folder.path).parents[:-1]
        folders = [folder, *(folder._replace(path=str(path)) for path in parents), top]
        choices = [asked, *(_Question(one, is_deep=True) for one in folders)]
        with self._lock:
            if known := next(filter(None, map(self._listings.get, choices)), None):
                return known
            chosen = next((one for one in choices if self._replies.has(self._key(one))), None)
            if not chosen:
                self._folders_listed[top] += 1
                chosen = asked if self._folders_listed[top] <= _MOST_FOLDERS else choices[-1]
            listing = self._listings[chosen] = self._list(location, chosen)
            return listing

    def _list(self, location: str, question: _Question) -> Listing:
        def ask() -> bytes:
            files: dict[str, HubFile] = {}
            for page in self._api.pages(location, *question):
                files |= page
            return json.dumps(files).encode()

        stored = json.loads(self._replies.get(self._key(question), ask))
        return Listing({path: HubFile(*file) for path, file in stored.items()})

    def _key(self, question: _Question) -> str:
        return self._api.key("listing" if question.is_deep else "files", *question.folder)

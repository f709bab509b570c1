"""What tdfs asks the Hugging Face Hub: a revision's commit, its files, and where each is kept.

huggingface_hub supplies the token and the endpoint. Its own requests would take the token to
whichever host a listing's next page names, and have neither tdfs's time-outs nor its retries.
"""

import json
import os
import re
import struct
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from huggingface_hub import constants
from huggingface_hub.errors import LocalTokenNotFoundError
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]
from yarl import URL

from indexer.errors import MissingShardError, RemoteError, SourceError
from indexer.storage.cache import Cache
from indexer.storage.locations import HubPath
from indexer.storage.remote.http import HttpStore, check_status
from indexer.storage.remote.redirects import MOST_HOPS, is_same_origin, target_of
from indexer.storage.remote.retries import GarbledError, StatusError

_T = TypeVar("_T")

COMMIT = re.compile(r"[0-9a-f]{40}")
# aiohttp refuses to send a token to a host that ~/.netrc has a login for.
WITHOUT_NETRC = {"client_kwargs": {"trust_env": False}}

_TOKEN_ADVICE = "Run `hf auth login`, set HF_TOKEN, or pass storage_options={'token': ...}"
_RESOLVE = "/resolve/"
_MOST_FOLDERS = 8  # of one commit, after which one listing of all of it is likely to cost less
_KEPT_SECONDS = 24 * 3600
_KEPT_BYTES = 256 << 20
_TIME = struct.Struct("<d")


class NoSuchRevisionError(SourceError):
    """The repository is there, but not this branch, tag or commit."""


class HubFile(NamedTuple):
    """A file in a listing."""

    size: int
    blob: str  # git's hash of it, which a commit that leaves the file alone does not change


class HubApi(HttpStore):
    """Each method makes its requests, and fails in the name of `location`."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(HTTPFileSystem, WITHOUT_NETRC)
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self.endpoint, self._token = URL(endpoint), options.get("token")
        self._proxy_for = cache(_proxy_for)
        self._moved: dict[URL, URL] = {}  # renamed repositories, whose redirect costs a request

    def token(self) -> str:
        """Looked up each time, since huggingface_hub renews those that expire."""
        try:
            return (get_token_to_send(self._token) or "").strip()
        except LocalTokenNotFoundError:
            raise SourceError("no Hugging Face token was found", remedy=_TOKEN_ADVICE) from None

    def key(self, *request: str) -> str:
        """For a reply that others may use, if they ask the same Hub with the same token."""
        return repr((str(self.endpoint), self.token(), *request))

    def options_for(self, location: str, address: URL, **headers: str) -> dict[str, Any]:
        """For a request to any host. Only the endpoint's gets the token."""
        if constants.HF_HUB_OFFLINE:
            raise RemoteError("it is not in the cache, and HF_HUB_OFFLINE is set", shard=location)
        if is_same_origin(address, self.endpoint) and (token := self.token()):
            headers["Authorization"] = f"Bearer {token}"
        proxy = self._proxy_for(address.scheme, address.host or "")
        return {"headers": {"Accept-Encoding": "identity", **headers}, "proxy": proxy}

    def commit(self, location: str, place: HubPath) -> str:
        def commit_in(reply: Any) -> str:
            if not COMMIT.fullmatch(reply["sha"]):
                raise ValueError
            return str(reply["sha"])

        address = self._api(place, "revision").with_query(expand="sha")
        return self._json(location, place, address, commit_in)[0]

    def pages(self, location: str, folder: HubPath, is_deep: bool) -> Iterator[dict[str, HubFile]]:
        """The files in a folder, if it is one; with `is_deep`, at any depth below it."""

        def files_in(reply: Any) -> dict[str, HubFile]:
            if not isinstance(reply, list):
                raise TypeError
            files = (entry for entry in reply if entry["type"] == "file")
            return {file["path"]: HubFile(int(file["size"]), file["oid"]) for file in files}

        tree = self._api(folder, "tree", *filter(None, [folder.path]))
        address: URL | None = tree.with_query(recursive=str(is_deep).lower(), expand="false")
        while address:
            try:
                files, address = self._json(location, folder, address, files_in)
            except MissingShardError:
                if address and "cursor" in address.query:
                    raise
                return
            yield files

    def address(self, location: str, file: HubPath) -> URL:
        """Where the file's bytes are: mostly a signed URL at another host.

        The caller tries again, so that it need not hold a lock while it waits for the quota.
        """

        async def ask(hop: URL, options: dict[str, Any]) -> URL | None:
            # Without a Range, to which the signature might be limited.
            async with await (await self._session()).send("HEAD", hop, hop, options) as response:
                if not (target := target_of(hop, response)):
                    _check(location, file, response)
                return target

        prefix = "" if file.kind == "model" else f"{file.kind}s/"
        repository = self.endpoint / f"{prefix}{file.repository}"
        ending = f"{_RESOLVE}{file.revision}/{quote(file.path, errors='surrogateescape')}"
        hop = URL(f"{self._moved.get(repository, repository)}{ending}", encoded=True)
        for _ in range(MOST_HOPS):
            target = self._run(partial(ask, hop, self.options_for(location, hop)))
            if not target or _RESOLVE not in target.raw_path:
                return target or hop
            if is_same_origin(target, self.endpoint) and str(target).endswith(ending):
                self._moved[repository] = URL(str(target).removesuffix(ending), encoded=True)
            hop = target
        raise StatusError(HTTPStatus.FOUND, f"more than {MOST_HOPS} redirects")

    def _api(self, place: HubPath, action: str, *parts: str) -> URL:
        escaped = (quote(p, safe="", errors="surrogateescape") for p in (place.revision, *parts))
        start = self.endpoint / f"api/{place.kind}s/{place.repository}/{action}"
        return start.joinpath(*escaped, encoded=True)

    def _json(
        self, location: str, place: HubPath, address: URL, parse: Callable[[Any], _T]
    ) -> tuple[_T, URL | None]:
        """With the address of the next page, if there is one."""

        async def ask(options: dict[str, Any]) -> tuple[_T, URL | None]:
            async with await (await self._session()).follow("GET", address, options) as response:
                _check(location, place, response)
                body, link = await response.read(), response.links.get("next")
            # A mirror's link may name the Hub itself, so only its query is used.
            following = address.with_query(URL(link["url"]).query) if link else None
            with suppress(ValueError, LookupError, TypeError):
                return parse(json.loads(body)), following
            raise GarbledError("the server's reply is not the JSON that was asked for")

        return self._attempt(
            location, lambda: self._run(partial(ask, self.options_for(location, address)))
        )


def _check(location: str, place: HubPath, response: aiohttp.ClientResponse) -> None:
    """Raises for a refusal, in words that say what to do about it."""
    code, name = response.headers.get("X-Error-Code"), f"the {place.kind} {place.repository}"
    token = response.request_info.headers.get("Authorization", "").removeprefix("Bearer ")
    has_token, said = bool(token), response.headers.get("X-Error-Message", "")
    said = re.sub(rf"(?<!\w){re.escape(token)}(?!\w)", "...", said) if token else said
    reason = f" ({said})" if said else ""
    if code == "RevisionNotFound":
        cause = f"{name} has no branch, tag or commit {place.revision!r}"
        remedy = "If a branch's name has a slash in it, write that as %2F"
        raise NoSuchRevisionError(cause, shard=location, remedy=remedy)
    if code == "GatedRepo":
        remedy = "Ask for access on its page" + ("" if has_token else f". {_TOKEN_ADVICE}")
        cause = "your token has no access to it" if has_token else "no token was found"
        raise SourceError(f"{name} is gated, and {cause}{reason}", shard=location, remedy=remedy)
    if code == "RepoNotFound" or response.status == HTTPStatus.UNAUTHORIZED:
        cause = "your token is not valid for it" if has_token else "no token was found"
        cause = f"{name} does not exist, or it is private and {cause}{reason}"
        raise SourceError(cause, shard=location, remedy=_TOKEN_ADVICE)
    check_status(response, said)


def _proxy_for(scheme: str, host: str) -> str | None:
    return None if proxy_bypass(host) else getproxies().get(scheme)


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


class _ListRequest(NamedTuple):
    """What a listing is of."""

    folder: HubPath
    is_deep: bool  # whether it goes into the folders below


class HubListing:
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
        self._listings: dict[_ListRequest, HubListing] = {}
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

    def covering(self, location: str, folder: HubPath, *, is_deep: bool = True) -> HubListing:
        """A listing of the folder, or a deep one from above it. Its revision is a commit."""
        top, asked = folder._replace(path=""), _ListRequest(folder, is_deep)
        parents = PurePosixPath(folder.path).parents[:-1]
        folders = [folder, *(folder._replace(path=str(path)) for path in parents), top]
        choices = [asked, *(_ListRequest(one, is_deep=True) for one in folders)]
        with self._lock:
            if known := next(filter(None, map(self._listings.get, choices)), None):
                return known
            chosen = next((one for one in choices if self._replies.has(self._key(one))), None)
            if not chosen:
                self._folders_listed[top] += 1
                chosen = asked if self._folders_listed[top] <= _MOST_FOLDERS else choices[-1]
            listing = self._listings[chosen] = self._list(location, chosen)
            return listing

    def _list(self, location: str, request: _ListRequest) -> HubListing:
        def ask() -> bytes:
            files: dict[str, HubFile] = {}
            for page in self._api.pages(location, *request):
                files |= page
            return json.dumps(files).encode()

        stored = json.loads(self._replies.get(self._key(request), ask))
        return HubListing({path: HubFile(*file) for path, file in stored.items()})

    def _key(self, request: _ListRequest) -> str:
        return self._api.key("listing" if request.is_deep else "files", *request.folder)

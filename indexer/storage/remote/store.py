"""Requests to an fsspec file system: retried, and failing in words that hold no credential.

The one private name of fsspec that tdfs uses is here, in `store_for`.
"""

import os
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from http import HTTPStatus
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, TypeVar

import fsspec
from fsspec.asyn import reset_lock
from fsspec.config import apply_config
from fsspec.core import strip_protocol

from indexer.errors import SourceError, StaleShardError, TdfsError, stale
from indexer.extras import import_extra
from indexer.limits import MAX_KEY_DEPTH
from indexer.storage.locations import Access, StorageOptions, Url, is_on_hub, public
from indexer.storage.remote.retries import Retries, StatusError, UnconfirmedError, setting
from indexer.storage.stream import MOST_AT_ONCE, thread_map

_T = TypeVar("_T")

_ENVIRONMENT_PREFIXES = ("AWS_", "HF_", "STORAGE_EMULATOR_", "TDFS_")
_TAG_NAMES = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")


class _Kind(NamedTuple):
    """A store that has a class of its own, in a module of this package, and what it needs."""

    module: str
    name: str
    extra: str = ""
    libraries: tuple[str, ...] = ()


_S3 = _Kind("s3", "S3Store", "s3", ("s3fs",))
_HTTP = _Kind("http", "HttpStore", "http", ("aiohttp",))
_HUB = _Kind("hub", "HubStore", "hub", ("aiohttp", "huggingface_hub"))
_GCS, _SFTP = _Kind("gcs", "GcsStore"), _Kind("sftp", "SftpStore")
_AZURE = _Kind("azure", "AzureStore")
_ANY = _Kind("store", "Store")
_KINDS = {
    "abfs": _AZURE,
    "az": _AZURE,
    "ftp": _Kind("ftp", "FtpStore"),
    "gcs": _GCS,
    "gs": _GCS,
    "http": _HTTP,
    "https": _HTTP,
    "s3": _S3,
    "s3a": _S3,
    "sftp": _SFTP,
    "ssh": _SFTP,
}


class Identity(NamedTuple):
    """What a store says of an object, in place of its bytes."""

    size: int
    tag: str  # changes when the object does; empty if the store keeps none
    mtime: int = 0
    tag_is_time: bool = False  # so that another tag need not mean other bytes
    server: str = ""  # the one that answered, after any redirects
    commit: str = ""  # at which a repository has this version, whatever is pushed to it later


Range: TypeAlias = tuple[int, int]  # start and end
Response: TypeAlias = tuple[bytes, Identity]
FolderFilter: TypeAlias = Callable[[str], bool]  # whether to list a folder, by its path and a `/`


class RangeIgnoredError(Exception):
    """The server answers with the whole object, whatever part is asked for."""


class Store:
    """Any fsspec file system. Subclasses learn an object's identity from each response."""

    transient_errors: tuple[type[Exception], ...] = (OSError, EOFError)
    most_at_once = MOST_AT_ONCE

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        self._filesystem, self._options = filesystem, options
        self._timeout = setting("TDFS_TIMEOUT", 30)
        self._retries = Retries(self.most_at_once, self.transient_errors, self._explain)
        self._fs = self._connect()

    def pinned(self, url: str, access: Access) -> str:
        """The URL for the other methods. A store with commits gives all of `access` the same."""
        return url

    def find(self, url: str, access: Access, indexed: Identity | None) -> tuple[str, Identity]:
        """The URL to read an object at, and what it is. `indexed` is what an index expects."""
        found = self.identify(url)
        if indexed and (indexed.size != found.size or found.tag not in indexed.tag):
            found = self.identify(url)  # one reply is too little to go by
        return url, found

    def identify(self, url: str) -> Identity:
        return self._attempt(url, lambda: self._identify(url))

    def tags_served(self, url: str) -> set[str]:
        """The tags that the URL answers with now: one, unless it has mirrors."""
        return {self.identify(url).tag}

    def fetch(self, url: str, ranges: Sequence[Range], size: int) -> list[Response]:
        """At least the start of each range of an object of this size, all at once."""

        def finish(job: tuple[Range, list[Response | BaseException]]) -> Response:
            (start, end), tried = job

            def fetch_once() -> Response:
                response = tried.pop() if tried else self._fetch(url, start, end, size)
                if isinstance(response, BaseException):
                    raise response
                data, found = response
                if found.size != size:
                    raise UnconfirmedError(replaced(public(url)))
                if not 0 < len(data) <= end - start:
                    raise EOFError(f"asked for {end - start} bytes, and was sent {len(data)}")
                return response

            return self._attempt(url, fetch_once)

        firsts = self._try_together(url, ranges, size)
        jobs = [(span, firsts[at : at + 1]) for at, span in enumerate(ranges)]
        is_answered = firsts and all(isinstance(first, tuple) for first in firsts)
        return thread_map(finish, jobs, when=not is_answered)

    def stream(self, url: str, expected: Identity) -> Iterator[bytes] | None:
        """All of an object in one reply, from a store whose servers may ignore ranges."""
        return None

    def is_folder(self, url: str) -> bool:
        def ask() -> bool:
            with self._client() as client, suppress(FileNotFoundError):
                info = client.info(self._path(url))  # `isdir` hides failures
                return bool(info["type"] == "directory")
            return False

        return self._attempt(url, ask)

    def files_below(self, url: str, enters: FolderFilter | None) -> list[str]:
        """Paths from the folder `url`. fsspec's `find` would take a failure for an empty folder."""
        files, folders = [], [""]
        for _depth in range(MAX_KEY_DEPTH):
            listings = zip(folders, thread_map(partial(self._entries, url), folders), strict=True)
            paths = [folder + name for folder, names in listings for name in names]
            files += [path for path in paths if not path.endswith("/")]
            folders = [path for path in paths if path.endswith("/") and "/." not in f"/{path}"]
            folders = list(filter(enters, folders))
        return files

    def _connect(self) -> Any:
        return self._filesystem(**self._tuned(self._options), skip_instance_cache=True)

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def _client(self) -> AbstractContextManager[Any]:
        """The file system, for the length of one request."""
        return nullcontext(self._fs)

    def _path(self, url: str) -> str:
        """What the file system calls the object."""
        return str(strip_protocol(url))

    def _identify(self, url: str) -> Identity:
        with self._client() as client:
            client.invalidate_cache()
            info = client.info(self._path(url))
        tag = next((str(info[name]) for name in _TAG_NAMES if info.get(name)), "")
        return Identity(int(info["size"]), tag)

    def _try_together(
        self, url: str, ranges: Sequence[Range], size: int
    ) -> list[Response | BaseException]:
        """A first try of each range, by a store that needs no thread for each."""
        return []

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        return bytes(self._fs.cat_file(url, start=start, end=end)), self._identify(url)

    def _entries(self, url: str, folder: str) -> list[str]:
        """The names in a folder below `url`. Those of folders end in `/`."""
        return self._attempt(public(url) + folder, lambda: self._list(url, folder))

    def _list(self, url: str, folder: str) -> list[str]:
        path = f"{self._path(url).rstrip('/')}/{folder}"
        with self._client() as client:
            client.invalidate_cache()
            try:
                listing = client.ls(path, detail=True)
            except FileNotFoundError:
                if folder:
                    raise
                return []
        return [
            entry["name"].rstrip("/").rpartition("/")[2] + "/" * (entry["type"] == "directory")
            for entry in listing
            if entry["name"].strip("/") != path.strip("/")
        ]

    def _status(self, error: Exception) -> StatusError | None:
        if isinstance(error, FileNotFoundError):
            return StatusError(HTTPStatus.NOT_FOUND)
        if isinstance(error, PermissionError):
            return StatusError(HTTPStatus.FORBIDDEN)
        return error if isinstance(error, StatusError) else None

    def _attempt(self, url: str, request: Callable[[], _T]) -> _T:
        return self._retries.run(public(url), request)

    def _explain(self, error: Exception) -> StatusError | str:
        if status := self._status(error):
            return status
        if isinstance(error, TimeoutError):
            return f"no answer in {self._timeout:g} seconds (TDFS_TIMEOUT)"
        return _redact(str(error), self._options) or type(error).__name__


class ConnectionStore(Store):
    """Each request has a connection to itself, and one that fails is not used again."""

    most_at_once = 4  # servers limit a user's connections, and each worker has its own

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        self._idle: list[Any] = []
        super().__init__(filesystem, options)

    def _connect(self) -> None:
        """Connecting is part of a request, so that it is retried with it."""

    def _open(self) -> Any:
        return super()._connect()

    def _close(self, client: Any) -> None:
        client.ftp.close()

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            client = self._idle.pop()
        except IndexError:
            client = self._open()
        try:
            yield client
        except BaseException:
            self._close(client)
            raise
        self._idle.append(client)

    def _path(self, url: str) -> str:
        """fsspec would end it at a `#`."""
        return "/" + Url.parse(url).rest.partition("/")[2]


class Page(NamedTuple):
    """Part of a listing. The names of folders end in `/`."""

    keys: list[str]
    next_token: str


class BucketStore(Store):
    """A page that fails is asked for again by itself."""

    def is_folder(self, url: str) -> bool:
        if not self._bucket_and_key(url)[1]:
            return True
        with suppress(SourceError):  # who may not list may still read
            return not Url.parse(url).version and any(self._names(url, "", "/"))
        return False

    def files_below(self, url: str, enters: FolderFilter | None) -> list[str]:
        return super().files_below(url, enters) if enters else list(self._names(url, "", ""))

    def _entries(self, url: str, folder: str) -> list[str]:
        return list(filter(None, self._names(url, folder, "/")))

    def _names(self, url: str, folder: str, delimiter: str) -> Iterator[str]:
        bucket, key = self._bucket_and_key(url)
        prefix, token = (f"{key.rstrip('/')}/" if key else "") + folder, ""
        while True:
            keys, token = self._attempt(url, partial(self._page, bucket, prefix, delimiter, token))
            yield from (key.removeprefix(prefix) for key in keys)
            if not token:
                return

    def _bucket_and_key(self, url: str) -> tuple[str, str]:
        bucket, _, key = Url.parse(url).rest.partition("/")
        return bucket, key

    @abstractmethod
    def _page(self, bucket: str, prefix: str, delimiter: str, token: str) -> Page: ...


class Part(NamedTuple):
    """What a reply's `Content-Range` says."""

    end: int
    size: int | None  # of the object, which a server need not know


def content_range(header: str, start: int | None) -> Part | None:
    """None unless it is one, and from `start` if that is given."""
    match = re.fullmatch(r"bytes[ =](\d+)-(\d+)/(?:(\d+)|\*)", header.strip())
    if not match or start not in (None, int(match[1])):
        return None
    return Part(int(match[2]) + 1, int(match[3]) if match[3] else None)


def replaced(location: str) -> StaleShardError:
    return stale(location, "the object was replaced while it was open")


def _redact(message: str, options: Any) -> str:
    """A library's message, less queries, logins, and whatever the options hold."""
    if isinstance(options, Mapping | list | tuple):
        for value in options.values() if isinstance(options, Mapping) else options:
            message = _redact(message, value)
    elif isinstance(options, str) and len(options) > 3 and "://" not in options:
        message = message.replace(options, "...")
    return re.sub(r"\?\S*|[^\s/'\"]*@", "", message)


_stores: list[tuple[Any, Store]] = []
_inherited: list[tuple[Any, Store]] = []
_lock = threading.Lock()


def store_for(url: str, options: StorageOptions) -> Store:
    """Each process has one store for each protocol and set of options."""
    parsed = Url.parse(url)
    kind = _HUB if is_on_hub(url) else _KINDS.get(parsed.scheme, _ANY)
    if parsed.scheme == "hf" and kind is _ANY and not parsed.rest.startswith("buckets/"):
        cause = "a repository on the Hub is named in full, as in hf://datasets/ORG/NAME"
        raise SourceError(cause, shard=parsed.public)
    for library in kind.libraries:
        import_extra(library, kind.extra, shard=parsed.public)
    try:
        filesystem = fsspec.get_filesystem_class(parsed.scheme)
        # The public `url_to_fs` would connect, even where there is a store already.
        chosen = filesystem._get_kwargs_from_urls(url) | _for_protocol(options, parsed.scheme)
        chosen.pop("url_fragment", None)  # a `#` is part of a name
        settings = [
            item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT_PREFIXES)
        ]
        key = kind, filesystem, chosen, settings
        with _lock:
            store = next((store for known, store in _stores if known == key), None)
            if store is None:
                module = import_module(f"{__package__}.{kind.module}")
                store = getattr(module, kind.name)(filesystem, apply_config(filesystem, chosen))
                _stores.append((key, store))
        return store
    except TdfsError:
        raise
    except ImportError as error:  # fsspec names the package
        cause = str(error)
    except Exception as error:  # noqa: BLE001  (each file system has errors of its own)
        cause = _redact(str(error), options)
    raise SourceError(cause, shard=parsed.public)


def list_files(folder: str, access: Access, enters: FolderFilter | None = None) -> list[str]:
    """The paths of those below a location that ends in `/`."""
    store = store_for(url := access.url(folder), access.options)
    return store.files_below(store.pinned(url, access), enters)


def _for_protocol(options: StorageOptions, scheme: str) -> dict[str, Any]:
    """Options are for every protocol, unless they stand under the name of one."""
    protocols = fsspec.available_protocols()
    common = {name: value for name, value in options.items() if name not in protocols}
    return common | dict(options.get(scheme, {}))


def _disown_stores() -> None:
    """A child shares its parent's sockets and epoll set, so it may not even close them."""
    global _lock
    _inherited.extend(_stores)
    _stores.clear()
    _lock = threading.Lock()
    reset_lock()  # fsspec's own, which its handler of forks leaves as it was


os.register_at_fork(after_in_child=_disown_stores)

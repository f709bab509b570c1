"""Requests to an fsspec file system: retried, and failing in words that hold no credential.

The one private name of fsspec that tdfs uses is here, in `store_for`.
"""

import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple, TypeAlias, TypeVar

import fsspec
from fsspec.config import apply_config
from fsspec.core import strip_protocol

from indexer.errors import MissingShardError, RemoteError, SourceError, TdfsError, stale
from indexer.storage.locations import StorageOptions, Url, is_http, public
from indexer.storage.stream import MOST_AT_ONCE, at_once, in_turn

_T = TypeVar("_T")

_S3 = ("s3", "s3a")
_ENVIRONMENT_PREFIXES = ("AWS_", "TDFS_")
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 30.0
_TAG_NAMES = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CREDENTIALS_ADVICE = "Credentials come from storage_options, the environment or a signed URL"
_jitter = random.SystemRandom()  # leaves the caller's seeded generator alone


class Identity(NamedTuple):
    """What a store says of an object, in place of its bytes."""

    size: int
    tag: str  # changes when the object does; empty if the store keeps none
    mtime: int = 0
    tag_is_time: bool = False  # so that another tag need not mean other bytes


Range: TypeAlias = tuple[int, int]  # start and end
Response: TypeAlias = tuple[bytes, Identity]


class StatusError(Exception):
    """A refusal by any store, as an HTTP status."""

    def __init__(self, status: int, detail: str = "", retry_after: float = 0) -> None:
        self.status, self.detail, self.retry_after = status, detail, retry_after

    def __str__(self) -> str:
        phrase = next((known.phrase for known in HTTPStatus if known == self.status), "")
        return f"{self.status} {phrase}".strip() + (f" ({self.detail})" if self.detail else "")


class RangeIgnoredError(Exception):
    """The server answers with the whole object, whatever part is asked for."""


class Store:
    """Any fsspec file system. Subclasses learn an object's identity from each response."""

    transient_errors: tuple[type[Exception], ...] = (OSError, EOFError)

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        self._timeout = _setting("TDFS_TIMEOUT", 30)
        self._retries = math.floor(_setting("TDFS_RETRIES", 7))
        self._options = options
        self._slots = threading.Semaphore(MOST_AT_ONCE)
        self._fs = filesystem(**self._tuned(options), skip_instance_cache=True)

    def identify(self, url: str) -> Identity:
        return self._attempt(url, lambda: self._identify(url))

    def fetch(self, url: str, ranges: Sequence[Range], expected: Identity) -> list[bytes]:
        """All at once."""

        def finish(job: tuple[Range, list[Response | BaseException]]) -> bytes:
            (start, end), tried = job

            def fetch_once() -> bytes:
                response = tried.pop() if tried else self._fetch(url, start, end)
                if isinstance(response, BaseException):
                    raise response
                data, found = response
                require_same(url, found, expected)
                if len(data) != end - start:
                    raise EOFError(f"a short body: {len(data)} bytes of {end - start}")
                return data

            return self._attempt(url, fetch_once)

        firsts = self._try_together(url, ranges)
        jobs = [(span, firsts[at : at + 1]) for at, span in enumerate(ranges)]
        is_answered = firsts and all(isinstance(first, tuple) for first in firsts)
        return (in_turn if is_answered else at_once)(finish, jobs)

    def download(self, url: str, expected: Identity) -> Iterator[bytes]:
        """All of an object, also from a server that ignores ranges."""
        step = 8 << 20
        for start in range(0, expected.size, step):
            yield from self.fetch(url, [(start, min(start + step, expected.size))], expected)

    def is_folder(self, url: str) -> bool:
        return self._attempt(url, lambda: bool(self._fs.isdir(url)))

    def files_below(self, url: str, depth: int | None) -> list[str]:
        """Paths from the folder `url`, at most `depth` components long."""
        return self._attempt(url, lambda: self._files_below(url, depth))

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def _identify(self, url: str) -> Identity:
        self._fs.invalidate_cache()
        info = self._fs.info(url)
        tag = next((str(info[name]) for name in _TAG_NAMES if info.get(name)), "")
        return Identity(int(info["size"]), tag)

    def _try_together(self, url: str, ranges: Sequence[Range]) -> list[Response | BaseException]:
        """A first try of each range, by a store that needs no thread for each."""
        return []

    def _fetch(self, url: str, start: int, end: int) -> Response:
        return bytes(self._fs.cat_file(url, start=start, end=end)), self._identify(url)

    def _files_below(self, url: str, depth: int | None) -> list[str]:
        self._fs.invalidate_cache()
        prefix = strip_protocol(url).rstrip("/") + "/"
        return [path.removeprefix(prefix) for path in self._fs.find(url, maxdepth=depth)]

    def _status(self, error: Exception) -> StatusError | None:
        if isinstance(error, FileNotFoundError):
            return StatusError(HTTPStatus.NOT_FOUND)
        if isinstance(error, PermissionError):
            return StatusError(HTTPStatus.FORBIDDEN)
        return error if isinstance(error, StatusError) else None

    def _attempt(self, url: str, request: Callable[[], _T]) -> _T:
        for retry in range(self._retries + 1):
            try:
                with self._slots:
                    return request()
            except (TdfsError, RangeIgnoredError):
                raise
            except Exception as error:  # noqa: BLE001  (each store has errors of its own)
                status, is_transient = self._status(error), isinstance(error, self.transient_errors)
                cause = str(status) if status else self._describe(error)
            # Outside the handler, so that no traceback carries the library's own message.
            if status:
                _refuse_unless_passing(public(url), status)
            elif not is_transient:
                raise SourceError(cause, shard=public(url))
            if retry < self._retries:
                delay = _FIRST_DELAY_SECONDS * 2**retry * _jitter.uniform(0.5, 1)
                asked_for = status.retry_after if status else 0
                time.sleep(min(max(delay, asked_for), _LONGEST_DELAY_SECONDS))
        raise RemoteError(f"gave up after {self._retries + 1} tries: {cause}", shard=public(url))

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._timeout:g} seconds (TDFS_TIMEOUT)"
        return _redact(str(error), self._options) or type(error).__name__


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise TdfsError(f"{name} must be a number, not {text!r}")
    return float(text)


def require_same(url: str, found: Identity, expected: Identity) -> None:
    if found.size != expected.size or (found.tag and expected.tag and found.tag != expected.tag):
        raise stale(public(url), "the object was replaced while it was open")


def _redact(message: str, options: Any) -> str:
    """A library's message, less queries, logins, and whatever the options hold."""
    if isinstance(options, Mapping | list | tuple):
        for value in options.values() if isinstance(options, Mapping) else options:
            message = _redact(message, value)
    elif isinstance(options, str) and len(options) > 3 and "://" not in options:
        message = message.replace(options, "...")
    return re.sub(r"\?\S*|[^\s/'\"]*@", "", message)


def _refuse_unless_passing(location: str, error: StatusError) -> None:
    if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        raise stale(location, "the object is shorter than when it was opened")
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise MissingShardError(str(error), shard=location)
    if error.status < 500 and error.status not in _PASSING_STATUSES:
        is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        raise SourceError(
            str(error), shard=location, remedy=_CREDENTIALS_ADVICE if is_denied else ""
        )


_stores: list[tuple[Any, Store]] = []
_inherited: list[tuple[Any, Store]] = []
_lock = threading.Lock()


def store_for(url: str, options: StorageOptions) -> Store:
    """Each process has one store for each protocol and set of options."""
    parsed = Url.parse(url)
    try:
        filesystem = fsspec.get_filesystem_class(parsed.scheme)
        # The public `url_to_fs` would connect, even where there is a store already.
        chosen = filesystem._get_kwargs_from_urls(url) | _for_protocol(options, parsed.scheme)
        settings = [
            item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT_PREFIXES)
        ]
        key = filesystem, chosen, settings
        with _lock:
            store = next((store for known, store in _stores if known == key), None)
            if store is None:
                store = _store_class(parsed)(filesystem, apply_config(filesystem, chosen))
                _stores.append((key, store))
        return store
    except TdfsError:
        raise
    except ImportError as error:
        cause = _missing_extra(parsed) or str(error)
    except Exception as error:  # noqa: BLE001  (each file system has errors of its own)
        cause = _redact(str(error), options)
    raise SourceError(cause, shard=parsed.public)


def _for_protocol(options: StorageOptions, scheme: str) -> dict[str, Any]:
    """Options are for every protocol, unless they stand under the name of one."""
    protocols = fsspec.available_protocols()
    common = {name: value for name, value in options.items() if name not in protocols}
    return common | dict(options.get(scheme, {}))


def _store_class(url: Url) -> type[Store]:
    if url.scheme in _S3:
        from indexer.storage.remote.s3 import S3Store

        return S3Store
    if is_http(url.public):
        from indexer.storage.remote.http import HttpStore

        return HttpStore
    return Store


def _missing_extra(url: Url) -> str | None:
    if url.scheme in _S3:
        return "reading S3 needs the `s3` extra of tdfs: pip install s3fs"
    if is_http(url.public):
        return "reading HTTP needs the `http` extra of tdfs: pip install aiohttp"
    return None


def _disown_stores() -> None:
    """A child shares its parent's sockets and epoll set, so it may not even close them."""
    global _lock
    _inherited.extend(_stores)
    _stores.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_disown_stores)

"""HTTP, on fsspec's session. Its own reads hide the status and ETag that must be checked."""

import asyncio
import os
import re
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, unquote
from urllib.request import getproxies

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from indexer.limits import MAX_KEY_DEPTH
from indexer.storage.compression import CHUNK
from indexer.storage.locations import Url
from indexer.storage.remote.store import (
    Identity,
    Range,
    RangeIgnoredError,
    Response,
    StatusError,
    Store,
    require_same,
)
from indexer.storage.stream import MOST_AT_ONCE

_T = TypeVar("_T")

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_WITHOUT_HEAD = (HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_ENTRY = re.compile(r"[^/.][^/]*/?")  # not hidden, and no deeper than the folder's own


class HttpStore(Store):
    """A web server. Its folders are the pages that list them."""

    transient_errors = (
        OSError,
        EOFError,
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
    )

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        super().__init__(filesystem, options)
        self._in_flight = asyncio.Semaphore(MOST_AT_ONCE)

    def download(self, url: str, expected: Identity) -> Iterator[bytes]:
        response: aiohttp.ClientResponse | None = None
        done, loop = 0, self._fs.loop  # fsspec cannot give it while the interpreter exits

        async def next_chunk() -> bytes:
            nonlocal response
            current, response = response, None  # after a failure, start again
            try:
                if current is None:
                    current = await self._send("GET", url)
                    size = current.content_length
                    found = _identity(current, expected.size if size is None else size)
                    require_same(url, found, expected)
                    for start in range(0, done, CHUNK):
                        await current.content.readexactly(min(CHUNK, done - start))
                chunk = await current.content.readexactly(min(CHUNK, expected.size - done))
            except BaseException:
                if current:
                    current.close()
                raise
            response = current
            return chunk

        try:
            while done < expected.size:
                chunk = self._attempt(url, lambda: self._run(next_chunk))
                done += len(chunk)
                yield chunk
        finally:
            if response:
                loop.call_soon_threadsafe(response.close)

    def is_folder(self, url: str) -> bool:
        return False  # only a trailing slash tells

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        timeout = aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout)
        defaults = {"timeout": timeout, "trust_env": _has_environment()}
        return options | {"client_kwargs": defaults | options.get("client_kwargs", {})}

    def _identify(self, url: str) -> Identity:
        async def identify() -> Identity:
            # A signature is good for one method, and that is GET.
            if not Url.parse(url).query:
                async with await self._request("HEAD", url) as head:
                    if head.status == HTTPStatus.OK and head.content_length:
                        return _identity(head, head.content_length)
                    if not head.history and head.status not in _WITHOUT_HEAD:
                        _check_status(head)
            async with await self._request("GET", url, Range="bytes=0-0") as response:
                if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return _identity(response, 0)
                _check_status(response)
                if response.status == HTTPStatus.PARTIAL_CONTENT:
                    return _identity(response, _content_range(response)[1])
                size = response.content_length
                if size is None:
                    size = sum([len(chunk) async for chunk in response.content.iter_any()])
                return _identity(response, size)

        return self._run(identify)

    def _try_together(self, url: str, ranges: Sequence[Range]) -> list[Response | BaseException]:
        async def try_all() -> list[Response | BaseException]:
            tries = (self._get(url, *span) for span in ranges)
            return await asyncio.gather(*tries, return_exceptions=True)

        return self._run(try_all)

    def _fetch(self, url: str, start: int, end: int) -> Response:
        return self._run(lambda: self._get(url, start, end))

    async def _get(self, url: str, start: int, end: int) -> Response:
        wanted = f"bytes={start}-{end - 1}"
        async with self._in_flight, await self._send("GET", url, Range=wanted) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                raise RangeIgnoredError
            first, size = _content_range(response)
            if first != start:
                raise EOFError(f"asked for bytes from {start}, and was sent them from {first}")
            return await response.read(), _identity(response, size)

    def _files_below(self, url: str, depth: int | None) -> list[str]:
        async def page() -> str:
            async with await self._send("GET", url) as response:
                is_page = response.content_type == "text/html"
                return (await response.read()).decode(errors="replace") if is_page else ""

        folder, found = Url.parse(url), []
        for name in page_entries(folder.public, self._run(page)):
            shown = unquote(name, errors="surrogateescape")
            if not name.endswith("/"):
                found.append(shown)
            elif (left := (MAX_KEY_DEPTH if depth is None else depth) - 1) > 0:
                inner = folder._replace(rest=folder.rest + name).full
                found += [shown + path for path in self._files_below(inner, left)]
        return found

    def _run(self, coroutine: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        result: _T = sync(self._fs.loop, coroutine)
        return result

    async def _send(self, method: str, url: str, **headers: str) -> aiohttp.ClientResponse:
        response = await self._request(method, url, **headers)
        _check_status(response)
        return response

    async def _request(self, method: str, url: str, **headers: str) -> aiohttp.ClientResponse:
        options = dict(self._fs.kwargs)
        # Offsets count stored bytes, so nobody on the way may compress or inflate them.
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        session: aiohttp.ClientSession = await self._fs.set_session()
        return await session.request(method, _encoded(url), auto_decompress=False, **options)


def _has_environment() -> bool:
    """Whether there is a proxy or a netrc file. Looking for each request costs as much as it."""
    netrc = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    return bool(getproxies().keys() - {"no"}) or os.path.exists(netrc)


def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        response.close()
        delay = response.headers.get("Retry-After", "")
        raise StatusError(response.status, retry_after=float(delay) if delay.isdecimal() else 0)


def _content_range(response: aiohttp.ClientResponse) -> tuple[int, int]:
    """Where the body starts, and the size of the object."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match:
        raise ValueError("the server sent a part without saying which")
    return int(match[1]), int(match[2])


def _identity(response: aiohttp.ClientResponse, size: int) -> Identity:
    modified, mtime = response.headers.get("Last-Modified", ""), 0
    with suppress(ValueError):
        mtime = int(parsedate_to_datetime(modified).timestamp())
    tag = response.headers.get("ETag", "").removeprefix("W/")
    return Identity(size, tag or modified, mtime, tag_is_time=not tag)


def _encoded(url: str) -> URL:
    """Escapes that are there already stay as they are, since a signature covers them."""
    return URL(quote(url, safe="%/:=&?~+!$,;'@()*[]", errors="surrogateescape"), encoded=True)


def page_entries(folder: str, page: str) -> list[str]:
    """The names that a folder's page links to, still escaped. Those of folders end in `/`."""
    parser, base, found = _Links(), _encoded(folder), set()
    parser.feed(page)
    for link in parser.links:
        with suppress(ValueError):  # not a URL
            target = str(base.join(_encoded(re.split("[?#]", link)[0])))
            if target.startswith(str(base)):
                found.add(target.removeprefix(str(base)))
    return sorted(filter(_ENTRY.fullmatch, found))


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)

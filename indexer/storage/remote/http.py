"""HTTP, on fsspec's session. Its own reads hide the status and ETag that must be checked."""

import asyncio
import os
import re
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, unquote
from urllib.request import getproxies

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from indexer.storage.compression import CHUNK
from indexer.storage.locations import Url, public
from indexer.storage.remote.redirects import Redirects
from indexer.storage.remote.retries import (
    GarbledError,
    StatusError,
    UnconfirmedError,
    asked_wait,
    timestamp,
)
from indexer.storage.remote.store import (
    Identity,
    Part,
    Range,
    RangeIgnoredError,
    Response,
    Store,
    content_range,
    replaced,
)
from indexer.storage.stream import MOST_AT_ONCE, thread_map

_T = TypeVar("_T")

_MIRROR_PROBES = 16
_NEVER_A_PAGE = re.compile(r"\.(tar|tgz|zip|tdz|mds|parquet|json|sqlite3?|db)(\.\w+)?$")
_PAGE_INSTEAD = "the server sent a web page in place of the file"
_ENTRY = re.compile(r"[^/.][^/]*/?")  # not hidden, and no deeper than the folder's own


async def _is_page(response: aiohttp.ClientResponse) -> bool:
    """Reads some of the body, since some servers call every file HTML and some no page."""
    start = (await response.content.read(64)).lstrip().lower()
    is_html = response.content_type == "text/html"
    return start.startswith(b"<" if is_html else (b"<!doctype html", b"<html"))


class HttpStore(Store):
    """A web server. Its folders are the pages that list them."""

    transient_errors: tuple[type[Exception], ...] = (
        OSError,
        EOFError,
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
        aiohttp.ClientResponseError,
    )

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        super().__init__(filesystem, options)
        self._in_flight = asyncio.Semaphore(MOST_AT_ONCE)
        self._redirects: Redirects | None = None

    def stream(self, url: str, expected: Identity) -> Iterator[bytes]:
        response: aiohttp.ClientResponse | None = None
        done, loop = 0, self._fs.loop  # fsspec cannot give it while the interpreter exits

        async def next_chunk() -> bytes:
            nonlocal response
            current, response = response, None  # after a failure, start again
            try:
                if current is None:
                    current = await self._send(url)
                    await self._require_whole(url, current, expected)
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

    def tags_served(self, url: str) -> set[str]:
        async def ask() -> str:
            redirects, options = (
                await self._session(),
                self._request_options({"Range": "bytes=0-0"}),
            )
            async with await redirects.follow("GET", self._address(url), options) as response:
                check_status(response)
                return self._identity(response, 0).tag

        # All at once, since a load balancer chooses for each connection.
        return set(
            thread_map(lambda _: self._attempt(url, lambda: self._run(ask)), range(_MIRROR_PROBES))
        )

    def is_folder(self, url: str) -> bool:
        return False  # only a trailing slash tells

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        timeout = aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout)
        defaults = {"timeout": timeout, "trust_env": _has_environment()}
        return options | {"client_kwargs": defaults | options.get("client_kwargs", {})}

    def _identify(self, url: str) -> Identity:
        async def identify() -> Identity:
            (await self._session()).forget(self._address(url))
            # A signature is good for one method, and that is GET.
            if not Url.parse(url).query and (found := await self._head(url)):
                return found
            found, is_ranged = await self._probe(url)
            for _ in range(2):  # a 200 may be any page, so two must agree
                previous = found
                if not is_ranged:
                    found, is_ranged = await self._probe(url)
                if found.size == previous.size:
                    break
            return found

        return self._run(identify)

    async def _head(self, url: str) -> Identity | None:
        """None unless the answer is plainly about a file. Servers refuse HEAD in every way."""
        with suppress(aiohttp.ClientError):
            async with await self._request("HEAD", url) as head:
                if head.status == HTTPStatus.TOO_MANY_REQUESTS:
                    check_status(head)
                found = self._identity(head, head.content_length or 0)
                is_file = head.status == HTTPStatus.OK and head.content_type != "text/html"
                return found if is_file and found.size and found.tag else None
        return None

    async def _probe(self, url: str) -> tuple[Identity, bool]:
        """By GET, and whether the server answered with a range."""
        # Where the first byte comes without the size, the place of the last one gives it.
        for wanted, start in (("bytes=0-0", 0), ("bytes=-1", None)):
            async with await self._request("GET", url, Range=wanted) as response:
                if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and start == 0:
                    return self._identity(response, 0), True
                if start is None and response.status != HTTPStatus.PARTIAL_CONTENT:
                    break
                check_status(response)
                if response.status == HTTPStatus.OK:
                    return await self._measure(url, response), False
                part = _part(response, start)
                if part.size or start is None:
                    return self._identity(response, part.size or part.end), True
        async with await self._send(url) as response:
            return await self._measure(url, response), False

    async def _measure(self, url: str, response: aiohttp.ClientResponse) -> Identity:
        if _NEVER_A_PAGE.search(Url.parse(url).rest) and await _is_page(response):
            raise GarbledError(_PAGE_INSTEAD)
        if (size := response.content_length) is None:
            async for _chunk in response.content.iter_any():
                pass
            size = response.content.total_bytes
        return self._identity(response, size)

    def _try_together(
        self, url: str, ranges: Sequence[Range], size: int
    ) -> list[Response | BaseException]:
        async def try_all() -> list[Response | BaseException]:
            tries = (self._get(url, *span, size) for span in ranges)
            return await asyncio.gather(*tries, return_exceptions=True)

        return self._run(try_all)

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        return self._run(lambda: self._get(url, start, end, size))

    async def _get(self, url: str, start: int, end: int, size: int) -> Response:
        wanted = f"bytes={start}-{end - 1}"
        async with self._in_flight, await self._send(url, Range=wanted) as response:
            if response.status == HTTPStatus.OK:
                await self._require_whole(url, response, Identity(size, ""))
                if response.content_length is None and await _is_page(response):
                    raise GarbledError(_PAGE_INSTEAD)
                raise UnconfirmedError(RangeIgnoredError())
            part, data = _part(response, start), await response.read()
            if len(data) != part.end - start:
                raise EOFError(f"a short body: {len(data)} bytes of {part.end - start}")
            return data[: end - start], self._identity(response, part.size or size)

    async def _require_whole(
        self, url: str, response: aiohttp.ClientResponse, expected: Identity
    ) -> None:
        """That a reply without a range is the object, as far as its headers tell."""
        tag, length = self._identity(response, 0).tag, response.content_length
        is_untold_page = length is None and not tag and response.content_type == "text/html"
        if length not in (None, expected.size) or (is_untold_page and expected.tag):
            (await self._session()).forget(self._address(url))
            if await _is_page(response):
                raise GarbledError(_PAGE_INSTEAD)
            raise UnconfirmedError(replaced(public(url)))
        if tag and expected.tag and tag != expected.tag:  # the next reply may be another mirror's
            (await self._session()).forget(self._address(url))
            raise UnconfirmedError(replaced(public(url)), _MIRROR_PROBES)

    def _list(self, url: str, folder: str) -> list[str]:
        top = Url.parse(url)
        inner = top._replace(rest=top.rest + quote(folder, errors="surrogateescape"))

        async def names() -> list[str]:
            async with await self._send(inner.full) as response:
                page = await response.read() if response.content_type == "text/html" else b""
            return page_entries(inner.public, page.decode(errors="replace"))

        found = self._run(names) or self._run(names)  # a maintenance page lists nothing either
        return [unquote(name, errors="surrogateescape") for name in found]

    def _run(self, coroutine: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        result: _T = sync(self._fs.loop, coroutine)
        return result

    async def _send(self, url: str, **headers: str) -> aiohttp.ClientResponse:
        response = await self._request("GET", url, **headers)
        check_status(response)
        return response

    async def _request(self, method: str, url: str, **headers: str) -> aiohttp.ClientResponse:
        redirects = await self._session()
        return await redirects.request(method, self._address(url), self._request_options(headers))

    async def _session(self) -> Redirects:
        session = await self._fs.set_session()
        self._redirects = self._redirects or Redirects(session, self._fs.client_kwargs)
        return self._redirects

    def _address(self, url: str) -> URL:
        return _encoded(url)

    def _request_options(self, headers: dict[str, str]) -> dict[str, Any]:
        options = dict(self._fs.kwargs)
        # Offsets count stored bytes, so nobody on the way may compress or inflate them.
        sent = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        return options | {"headers": sent}

    def _identity(self, response: aiohttp.ClientResponse, size: int) -> Identity:
        modified = response.headers.get("Last-Modified", "")
        tag = response.headers.get("ETag", "").removeprefix("W/")
        server = f"{response.url.host}:{response.url.port}"
        return Identity(size, tag or modified, timestamp(modified), not tag, server)

    def _explain(self, error: Exception) -> StatusError | str:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return StatusError(error.status, "from the proxy")
        if isinstance(error, aiohttp.ClientResponseError):  # whose words hold a redirect's target
            return "the server's reply is not HTTP"
        return super()._explain(error)


def _has_environment() -> bool:
    """Whether there is a proxy or a netrc file. Looking for each request costs as much as it."""
    netrc = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    return bool(getproxies().keys() - {"no"}) or os.path.exists(netrc)


def check_status(response: aiohttp.ClientResponse, reason: str = "") -> None:
    if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        response.close()
        wait = asked_wait(response.status, response.headers)
        raise StatusError(response.status, reason, wait)


def _part(response: aiohttp.ClientResponse, start: int | None) -> Part:
    part = content_range(response.headers.get("Content-Range", ""), start)
    if not part:
        raise GarbledError("the server did not send the range that was asked for")
    return part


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

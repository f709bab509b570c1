"""Web pages: those that list a folder, and those that a server sends in place of a file."""

import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import quote

import aiohttp
from yarl import URL

_ENTRY = re.compile(r"[^/.][^/]*/?")  # not hidden, and no deeper than the folder's own


async def is_page(response: aiohttp.ClientResponse) -> bool:
    """Reads some of the body, since some servers call every file HTML and some no page."""
    start = (await response.content.read(64)).lstrip().lower()
    is_html = response.content_type == "text/html"
    return start.startswith(b"<" if is_html else (b"<!doctype html", b"<html"))


def encoded(url: str) -> URL:
    """Escapes that are there already stay as they are, since a signature covers them."""
    return URL(quote(url, safe="%/:=&?~+!$,;'@()*[]", errors="surrogateescape"), encoded=True)


def page_entries(folder: str, page: str) -> list[str]:
    """The names that a folder's page links to, still escaped. Those of folders end in `/`."""
    parser, base, found = _Links(), encoded(folder), set()
    parser.feed(page)
    for link in parser.links:
        with suppress(ValueError):  # not a URL
            target = str(base.join(encoded(re.split("[?#]", link)[0])))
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

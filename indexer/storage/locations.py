"""Where a shard is, in words that are safe to store and print: a path, a URL or a pipe's name."""

import os
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from indexer.names import normalise

PIPE = "pipe:"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:([^/?]*)@)?(.*)", re.DOTALL)
_HTTP = ("http", "https")


class Url(NamedTuple):
    scheme: str
    rest: str
    login: str = ""  # with its `@`
    query: str = ""  # with its `?`

    @classmethod
    def parse(cls, text: str) -> "Url":
        match = _URL.fullmatch(text)
        assert match
        scheme, login, rest = match[1].lower(), match[2], match[3]
        # Elsewhere, `container@account` is an address and `?` a wildcard.
        if login is not None and scheme not in _HTTP and ":" not in login:
            login, rest = None, f"{login}@{rest}"
        path, mark, query = rest.partition("?")
        if scheme not in _HTTP and "=" not in query:
            path, mark, query = rest, "", ""
        return cls(scheme, path, f"{login}@" if login else "", mark + query)

    @property
    def public(self) -> str:
        return f"{self.scheme}://{self.rest}"

    @property
    def full(self) -> str:
        return f"{self.scheme}://{self.login}{self.rest}{self.query}"


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_http(location: str) -> bool:
    return location.partition("://")[0] in _HTTP


def is_local(location: str) -> bool:
    return not is_url(location) and not location.startswith(PIPE)


def as_local(path: str) -> str:
    """For a file whose name happens to look like a pipe's."""
    return path if is_local(path) else f"./{path}"


def public(source: str) -> str:
    """What a user gave, less anything that may be a credential."""
    if source.startswith(PIPE):
        return f"{PIPE}..."
    return Url.parse(source).public if is_url(source) else source


def join(folder: str, path: str) -> str:
    """The location of `path`, which starts from `folder` unless it is whole by itself."""
    if not is_local(path):
        return path
    if not is_url(folder):
        return os.path.normpath(os.path.join(folder, path))
    scheme, _, rest = folder.partition("://")
    host, _, start = rest.partition("/")
    path = quote(path, errors="surrogateescape") if is_http(folder) else path
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/' + start, path))}"


def as_path(location: str) -> str:
    """The location as an absolute path, which a shard's name is the end of."""
    if is_local(location):
        return location
    if location.startswith(PIPE):
        return f"/pipe/{location.rpartition('/')[2]}"
    rest = location.partition("://")[2]
    return "/" + normalise(unquote(rest, errors="surrogateescape") if is_http(location) else rest)

"""Where a shard is, and what reaching it takes.

A location is a path, a URL or a pipe's name, and is safe to store and print. Credentials and
commands travel beside it in an `Access`, which an index never holds.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from indexer.names import normalise, to_bytes

PIPE = "pipe:"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:([^/?]*)@)?(.*)", re.DOTALL)
_FILE_NAME = re.compile(r"[\w.+-]+\.(?:tar|tgz|zip|tdz|mds)(?:\.\w+)?\b")
_VERSION = re.compile(r"(?<=[?&])(versionId|generation)=([^&]+)&?")  # as S3 and GCS name one
_HTTP = ("http", "https")
_HTTP_QUERY = re.compile(r"\?")
_STORE_QUERY = re.compile(r"\?[^/?=]+=(?!.*/\*)")  # and not a wildcard among `key=value` folders
_HUB_URL = re.compile(
    r"(?i:hf)://(?!buckets/)(?:(dataset|model|space|kernel)s/)?+([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)

StorageOptions: TypeAlias = Mapping[str, Any]


class Url(NamedTuple):
    """A URL in parts, so that those which may hold credentials can be left out."""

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
        query = (_HTTP_QUERY if scheme in _HTTP else _STORE_QUERY).search(rest)
        end = query.start() if query else len(rest)
        return cls(scheme, rest[:end], f"{login}@" if login else "", rest[end:])

    @property
    def public(self) -> str:
        return f"{self.scheme}://{self.rest}"

    @property
    def version(self) -> str:
        """Which of an object's versions the query asks for, if any."""
        match = _VERSION.search(self.query)
        return unquote(match[2]) if match else ""

    @property
    def version_query(self) -> str:
        """The part of the query that is no credential, and that a location keeps."""
        match = _VERSION.search(self.query)
        return f"?{match[1]}={match[2].replace('/', '%2F')}" if match else ""

    @property
    def full(self) -> str:
        return f"{self.scheme}://{self.login}{self.rest}{self.query}"


class HubPath(NamedTuple):
    """A file or folder of a repository, at a branch, a tag or a commit."""

    kind: str  # as in "dataset"
    repository: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        match = _HUB_URL.fullmatch(url)
        assert match
        kind, repository, revision, path = match.groups("")
        path = "/".join(filter(None, path.split("/")))
        return cls(kind or "model", repository, unquote(revision) or "main", path)

    @property
    def branch(self) -> str:
        """The same for all the files of one revision."""
        return f"{self.kind}s/{self.repository}@{self.revision}"


def is_on_hub(location: str) -> bool:
    """Whether it is in a repository. The Hub's buckets have no commits, and are like any store."""
    return _HUB_URL.fullmatch(location) is not None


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
    rest = location.partition("://")[2].removesuffix(Url.parse(location).version_query)
    return "/" + normalise(unquote(rest, errors="surrogateescape") if is_http(location) else rest)


class Command(NamedTuple):
    """The shell command of a `pipe:` source, and the folder that it runs in."""

    text: str
    folder: str


@dataclass(repr=False)
class Access:
    """Credentials and commands that the caller gave, by the location they are for.

    It also keeps the commit that each branch on the Hub was found at, so that all its files agree.
    """

    options: StorageOptions = field(default_factory=dict)
    _urls: dict[str, Url] = field(default_factory=dict)
    _commands: dict[str, Command] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)
    follows_branches: bool = False  # whether `commits` go before those that an index has

    def register(self, source: str) -> str:
        """The location of a URL or `pipe:` source. What it leaves out is kept here."""
        if source.startswith(PIPE):
            return self._register_command(source.removeprefix(PIPE))
        url = Url.parse(source)
        if url.full == url.public:
            return url.public
        # URLs may differ in their queries alone.
        names = (url.public + (f"~{number}" if number > 1 else "") for number in count(1))
        name = next(name for name in names if self._urls.setdefault(name, url) == url)
        self._urls[name + url.version_query] = url
        return name + url.version_query

    def admit_folder(self, source: str) -> str:
        """The same, for a URL whose credentials are for all that lies below it."""
        url = Url.parse(source)
        query = _VERSION.sub("", url.query).rstrip("?&") if url.version else url.query
        folder = url._replace(rest=url.rest.rstrip("/") + "/", query=query)
        if folder.full != folder.public:
            self._urls[folder.public] = folder
        return folder.public

    def url(self, location: str) -> str:
        """With its credentials put back."""
        if location in self._urls:
            return self._urls[location].full
        folder = location
        while "/" in folder:
            folder = folder.rpartition("/")[0]
            if above := self._urls.get(f"{folder}/"):
                version = Url.parse(location).version_query
                rest = location.partition("://")[2].removesuffix(version)
                query = version + above.query.replace("?", "&", 1) if version else above.query
                return above._replace(rest=rest, query=query).full
        return location

    def command(self, location: str) -> Command | None:
        return self._commands.get(location)

    def only(self, location: str) -> "Access":
        """No more than one shard needs, to send along with it."""
        urls = {location: Url.parse(self.url(location))} if is_url(location) else {}
        folders = accumulate(f"{name}/" for name in location.split("/")[:-1])  # for its companions
        urls |= {folder: self._urls[folder] for folder in folders if folder in self._urls}
        command = self.command(location)
        return Access(self.options, urls, {location: command} if command else {}, self.commits)

    def unpinned(self) -> "Access":
        """The same credentials, for a new look at the branches."""
        return replace(self, commits={})

    def with_options(self, options: StorageOptions | None) -> "Access":
        chosen = self.options if options is None else dict(options)
        return replace(self, options=chosen, _urls=dict(self._urls))

    def _register_command(self, text: str) -> str:
        command = Command(text, os.getcwd())
        digest = hashlib.sha256(to_bytes("\0".join(command))).hexdigest()[:16]
        names = _FILE_NAME.findall(re.sub(r"\?\S*", "", text))
        location = f"{PIPE}{digest}/{names[-1] if names else digest}"
        self._commands[location] = command
        return location

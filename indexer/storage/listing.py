"""Files and folders, the same on a disk and in a store: what finding shards is written against."""

import errno
import fnmatch
import glob
import mimetypes
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeVar

from indexer.errors import SourceError, reason
from indexer.names import folder_of, natural_key
from indexer.storage import locations
from indexer.storage.locations import Access, Url, is_on_hub
from indexer.storage.loose import Survey, extensions_of, list_folder, survey_of, visible
from indexer.storage.opening import open_origin
from indexer.storage.stream import Origin

_T = TypeVar("_T")

_WILDCARD = re.compile(r"/[^/]*[*?\[]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_MEDIA_TYPES = ("image/", "audio/", "video/", "text/", "application/json")


class SourcePath(ABC):
    """A file or folder that may hold shards, or say something about them. It need not exist."""

    is_remote = False

    def __init__(self, location: str, access: Access) -> None:
        self.location, self.access = location, access
        self.name = os.path.basename(locations.as_path(location))

    def open(self) -> Origin:
        return open_origin(self.location, self.access)

    @abstractmethod
    def __truediv__(self, path: str) -> "SourcePath": ...

    @property
    @abstractmethod
    def parent(self) -> "SourcePath": ...

    @property
    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def exists(self) -> bool:
        """In a store, as far as its folder has been listed. It makes no request."""

    @abstractmethod
    def children(self) -> list["SourcePath"]:
        """In natural order. Listed once."""

    @abstractmethod
    def survey(self) -> Survey:
        """For a folder that may hold a million files."""

    @abstractmethod
    def subfolders(self) -> list["SourcePath"]: ...

    @abstractmethod
    def _file_names(self) -> list[str]: ...

    def files_with(self, extensions: Container[str]) -> list[str]:
        names = visible(self._file_names())
        return list(compress(names, map(extensions.__contains__, extensions_of(names))))

    @abstractmethod
    def head(self, size: int) -> bytes:
        """The first bytes, to tell the format by. Empty for what cannot be a shard."""

    def real_location(self) -> str:
        """The same for every link to it."""
        return self.location


class DiskPath(SourcePath):
    """An absolute path."""

    # Not `cached_property`, whose lock in Python 3.11 a forked child may find held.
    _is_folder: bool | None = None
    _children: list[SourcePath] | None = None
    _survey: Survey | None = None

    def __truediv__(self, path: str) -> "DiskPath":
        return DiskPath(os.path.normpath(os.path.join(self.location, path)), self.access)

    @property
    def parent(self) -> "DiskPath":
        return DiskPath(os.path.dirname(self.location), self.access)

    @property
    def is_folder(self) -> bool:
        if self._is_folder is None:
            self._is_folder = os.path.isdir(self.location)
        return self._is_folder

    def exists(self) -> bool:
        return os.path.exists(self.location)

    def children(self) -> list[SourcePath]:
        if self._children is None:
            names = sorted(self._listed(os.listdir), key=natural_key)
            self._children = [self / name for name in names]
        return self._children

    def survey(self) -> Survey:
        self._survey = self._survey or self._listed(survey_of)
        return self._survey

    def subfolders(self) -> list[SourcePath]:
        return [self / name for name in sorted(self.survey().folders, key=natural_key)]

    def _file_names(self) -> list[str]:
        return self._listed(list_folder)[0]

    def head(self, size: int) -> bytes:
        with suppress(OSError):
            if os.path.isfile(self.location):  # opening a FIFO would wait for a writer
                with open(self.location, "rb", buffering=0) as file:
                    return file.read(size)
        return b""

    def real_location(self) -> str:
        return os.path.realpath(self.location)

    def _listed(self, look: Callable[[str], _T]) -> _T:
        try:
            return look(self.location)
        except OSError as error:
            raise _cannot_list(self.location, error) from None


@dataclass
class _Listed:
    """A folder of a store, where one name can be a file and a folder at once."""

    files: set[str] = field(default_factory=set)
    folders: dict[str, "_Listed"] = field(default_factory=dict)
    survey: Survey | None = None


class StorePath(SourcePath):
    """A URL or a pipe. One listing of a folder serves all that lies below it."""

    is_remote = True

    def __init__(
        self,
        location: str,
        access: Access,
        parent: "StorePath | None" = None,
        listed: _Listed | None = None,
    ) -> None:
        super().__init__(location, access)
        self._parent, self._listed = parent, listed

    def __truediv__(self, path: str) -> "StorePath":
        name, _, rest = path.partition("/")
        listed = self._listed.folders.get(name) if self._listed and rest else None
        child = self._child(name, listed)
        return child / rest if rest else child

    @property
    def parent(self) -> "StorePath":
        return self._parent or StorePath(folder_of(self.location.rstrip("/")), self.access)

    @property
    def is_folder(self) -> bool:
        return self._listed is not None

    def exists(self) -> bool:
        siblings = self.parent._listed
        return self.is_folder or bool(siblings and self.name in siblings.files)

    def children(self) -> list[SourcePath]:
        listed = self._listed or _Listed()
        found = [self._child(name, None) for name in listed.files]
        found += [self._child(name, below) for name, below in listed.folders.items()]
        return sorted(found, key=lambda child: natural_key(child.name))

    def survey(self) -> Survey:
        listed = self._listed or _Listed()
        listed.survey = listed.survey or Survey.of(list(listed.files), list(listed.folders))
        return listed.survey

    def subfolders(self) -> list[SourcePath]:
        folders = (self._listed or _Listed()).folders
        return [self._child(name, folders[name]) for name in sorted(folders, key=natural_key)]

    def _file_names(self) -> list[str]:
        return list((self._listed or _Listed()).files)

    def head(self, size: int) -> bytes:
        if (mimetypes.guess_type(locations.as_path(self.location))[0] or "").startswith(
            _MEDIA_TYPES
        ):
            return b""  # which saves several requests for each
        origin = self.open()
        return origin.read(0, min(size, origin.size))

    def _child(self, name: str, listed: _Listed | None) -> "StorePath":
        return StorePath(locations.join(self.location, f"./{name}"), self.access, self, listed)


def source_path(location: str, access: Access) -> SourcePath:
    """For a location that is known to be one shard. Nothing is listed."""
    return (DiskPath if locations.is_local(location) else StorePath)(location, access)


def named_path(source: str, access: Access, *, may_be_folder: bool) -> SourcePath:
    """What a user named. Only asking a store tells a prefix from a file, unless it ends in `/`."""
    if locations.is_local(source):
        return DiskPath(absolute(source), access)
    if not locations.is_url(source):
        return StorePath(access.register(source), access)
    may_be_folder = may_be_folder or is_on_hub(source)  # where asking costs no more requests
    if Url.parse(source).rest.endswith("/") or (may_be_folder and _is_folder(source, access)):
        return _list_store(source, None, access)[0]
    return StorePath(access.register(source), access)


def is_pattern(source: str) -> bool:
    if locations.is_url(source):
        return _WILDCARD.search(Url.parse(source).rest) is not None
    return locations.is_local(source) and glob.has_magic(source) and not os.path.lexists(source)


def matches(pattern: str, access: Access) -> tuple[list[SourcePath], SourcePath | None]:
    """In natural order. In a store they are files alone, and come with the folder above them."""
    if locations.is_local(pattern):
        parts = re.split("/+", pattern.lstrip("/"))
        found = sorted(filter(None, _glob("/" * os.path.isabs(pattern), parts)), key=natural_key)
        if not found:
            raise SourceError(f"{pattern}: matches no file")
        return [DiskPath(absolute(match), access) for match in found], None
    from fsspec.utils import glob_translate

    url = Url.parse(pattern)
    wildcard = _WILDCARD.search(url.rest)
    assert wildcard
    top, rest = url.rest[: wildcard.start()], url.rest[wildcard.start() + 1 :]
    levels = [re.compile(glob_translate(part), re.DOTALL) for part in rest.split("/")[:-1]]

    def enters(folder: str) -> bool:
        names = folder.split("/")[:-1]
        return len(names) <= len(levels) and bool(levels[len(names) - 1].match(names[-1]))

    folder, paths = _list_store(
        url._replace(rest=top).full, None if "**" in rest else enters, access
    )
    fits = re.compile(glob_translate(rest), re.DOTALL).match
    found = sorted((p for p in paths if "/." not in f"/{p}" and fits(p)), key=natural_key)
    return [folder / path for path in found], folder


def _glob(path: str, parts: list[str]) -> Iterator[str]:
    """What `glob.glob` finds, but a folder that cannot be read is an error and not empty."""
    try:
        if not parts:
            os.lstat(path or ".")
            yield path
        elif not glob.has_magic(parts[0]):
            yield from _glob(os.path.join(path, parts[0]), parts[1:])
        else:
            yield from _glob_folder(path, os.listdir(path or "."), parts[0], parts[1:])
    except OSError as error:
        if error.errno not in _ABSENT:
            raise _cannot_list(path if parts else os.path.dirname(path), error) from None


def _glob_folder(folder: str, names: list[str], part: str, rest: list[str]) -> Iterator[str]:
    shown = [name for name in names if part.startswith(".") or not name.startswith(".")]
    if part == "**":
        yield from _glob(folder, rest)
    for name in fnmatch.filter(shown, part):
        path = os.path.join(folder, name)
        if part != "**" or not os.path.isdir(path):
            yield from _glob(path, rest)
        else:
            yield from _glob(path, [part, *rest])


def _cannot_list(folder: str, error: OSError) -> SourceError:
    return SourceError(f"{folder or '.'}: cannot list the folder: {reason(error)}")


def absolute(path: str) -> str:
    """Keeps symbolic links, since a shard is known by the name it was given."""
    if ".." in path.split("/"):
        head, _, tail = path.rpartition("..")
        if tail[:1] in ("", "/") and head[-1:] in ("", "/"):
            path = os.path.realpath(head + "..") + tail
    return os.path.abspath(path)


def _is_folder(url: str, access: Access) -> bool:
    from indexer.storage.remote.store import store_for

    store = store_for(url, access.options)
    return store.is_folder(store.pinned(url, access))


def _list_store(
    url: str, enters: Callable[[str], bool] | None, access: Access
) -> tuple[StorePath, list[str]]:
    from indexer.storage.remote.store import list_files

    location = access.admit_folder(url)
    paths = list_files(location, access, enters)
    return listed_folder(location, paths, access), paths


def listed_folder(location: str, paths: list[str], access: Access) -> StorePath:
    """In a store, given the paths of all the files below it."""
    top = _Listed()
    for path in paths:
        *folders, name = path.split("/")
        listed = top
        for folder in filter(None, folders):
            listed = listed.folders.setdefault(folder, _Listed())
        listed.files.update(filter(None, [name]))  # some tools mark a folder with an empty name
    return StorePath(location, access, None, top)

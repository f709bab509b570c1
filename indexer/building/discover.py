"""What a SOURCE means: which shards, in what order, under what names."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from braceexpand import braceexpand

from indexer.database.catalog import Catalog
from indexer.database.connection import SQLITE_MAGIC
from indexer.errors import SourceError, reason
from indexer.formats import FORMATS, detect, mds
from indexer.formats.base import HEAD_BYTES, Format
from indexer.names import INDEX_SUFFIXES, natural_key
from indexer.storage.cache import cache_folder
from indexer.storage.locations import Access, as_local, as_path, is_local, is_url, public
from indexer.storage.mounts import mount_points

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FOLDER_INDEX = "tdfs.sqlite"
_MOST_EXPANSIONS = 1_000_000


class FoundShard(NamedTuple):
    """A shard that the index is to hold."""

    name: str
    location: str
    is_indexed: bool = False  # named by an index, whose word for it is taken


@dataclass
class Found:
    shards: list[FoundShard]
    indexes: list[Catalog]


def items_of(source: Source) -> list[str]:
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not items:
        raise SourceError("the source is an empty list")
    texts = [os.fspath(item) for item in items]
    for text in texts:
        if not text or "\0" in text:
            raise SourceError(f"{public(text)!r} is not a path")
    return list(map(_plain, texts))


def sole_index(items: list[str], access: Access) -> Catalog | None:
    """The index file that the source is, if it is one."""
    is_one_name = len(items) == 1 and (is_local(items[0]) or _braces(items[0]) == items)
    return _open_index(items[0], access) if is_one_name and _is_index(items[0]) else None


def sole_folder(items: list[str]) -> Path | None:
    """The folder of shards that the source is, if it is one."""
    if len(items) == 1 and os.path.isdir(items[0]) and not is_shard_folder(items[0]):
        return Path(items[0]).resolve()
    return None


def indexes_in(items: list[str], access: Access) -> list[Catalog]:
    """For a source that may name nothing but index files."""
    return [_open_index(path, access) for item in items for path, _ in _expand(item, True)]


def find(items: list[str], access: Access) -> Found:
    gathered, walker = _Gathering(), FolderWalker()
    paths = [match for item in items for match in _expand(item, is_alone=len(items) == 1)]
    folders = {os.path.dirname(path) for path, _ in paths if not _is_index_name(path)}
    for path, is_asked_for in paths:
        if os.path.basename(path) == FOLDER_INDEX and os.path.dirname(path) in folders:
            continue  # `shards/*` also matches the folder's own index
        if _is_index(path):
            gathered.add_index(_open_index(path, access))
        elif is_local(path):
            gathered.add_shards(*_shards_at(path, is_asked_for, walker), named_as=path)
        else:
            gathered.add_shards(*_remote_shards_at(path, access), named_as=public(path))
    return gathered.found(", ".join(map(public, items[:3])))


def of_indexes(indexes: list[Catalog]) -> Found:
    gathered = _Gathering()
    for index in indexes:
        gathered.add_index(index)
    return gathered.found(str(indexes[0].path))


def absolute(path: str) -> str:
    """Keeps symbolic links, since a shard is known by the name it was given."""
    if ".." in Path(path).parts:
        head, _, tail = path.rpartition("..")
        if tail[:1] in ("", "/") and head[-1:] in ("", "/"):
            path = os.path.realpath(head + "..") + tail
    return os.path.abspath(path)


class _Gathering:
    """Shards are named by their paths from the deepest folder that holds all the sources."""

    def __init__(self) -> None:
        self._is_indexed: dict[str, bool] = {}
        self._roots: list[str] = []
        self._indexes: list[Catalog] = []

    def add_index(self, index: Catalog) -> None:
        self._indexes.append(index)
        for row in index.shards():
            name, location = row.name, index.location(row)
            self._is_indexed.setdefault(location, True)
            path = as_path(location)
            is_own_name = path.endswith(f"/{name}")
            self._roots.append(path.removesuffix(name) if is_own_name else os.path.dirname(path))

    def add_shards(self, root: str, shards: list[str], named_as: str) -> None:
        self._roots += [root] if shards else []
        for location in shards:
            if self._is_indexed.get(location) is False and location == named_as:
                raise SourceError(f"{location}: the shard is listed twice")
            self._is_indexed[location] = False

    def found(self, source: str) -> Found:
        if not self._is_indexed:
            raise SourceError(
                f"{source}: no shards found (looked for tar, zip, .tdz, memmap and MDS; "
                "`tdfs pack --files` makes shards of loose files)"
            )
        root = os.path.commonpath(self._roots)
        real_root = os.path.realpath(root)
        shards: dict[str, FoundShard] = {}
        for location, is_indexed in self._is_indexed.items():
            path = as_path(location).removeprefix(root).lstrip("/")
            if is_local(location):
                location = os.path.join(real_root, path)
            names = (path + (f"~{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if name not in shards)  # only remote ones clash
            shards[name] = FoundShard(name, location, is_indexed)
        return Found(list(shards.values()), self._indexes)


def _plain(text: str) -> str:
    if text.startswith("file://"):
        path = text.removeprefix("file://")
        return path if os.path.lexists(path) else unquote(path)
    if os.path.lexists(text):
        return as_local(text)
    return os.path.expanduser(text)


def _shards_at(path: str, is_asked_for: bool, walker: "FolderWalker") -> tuple[str, list[str]]:
    """The folder that names start from, and the shards."""
    if os.path.isdir(path) and not is_shard_folder(path):
        return path, list(walker.walk(path))
    folder, name = os.path.split(path)
    if name == mds.MANIFEST and is_asked_for and os.path.isfile(path):
        return folder, mds.listed_paths(folder, has_shards=True) or []
    is_passed_over = os.path.isfile(path) and not is_asked_for and not is_shard_file(path)
    return folder, [] if is_passed_over else [path]


def _remote_shards_at(source: str, access: Access) -> tuple[str, list[str]]:
    if not is_url(source):
        location = access.admit(source)
        return os.path.dirname(as_path(location)), [location]
    from indexer.building.remote_sources import shards_at

    folder, shards = shards_at(source, access)
    return as_path(folder), shards


def _open_index(path: str, access: Access) -> Catalog:
    if not is_url(path):
        return Catalog(Path(path).absolute())
    from indexer.building.remote_sources import fetch_index

    return fetch_index(path, access)


def _expand(item: str, is_alone: bool) -> Iterator[tuple[str, bool]]:
    """Each path, and whether it must be a shard rather than merely may be."""
    if os.path.lexists(item):
        yield absolute(item), is_alone
        return
    for pattern in _braces(item):
        if not is_local(item):
            yield pattern, True
        elif glob.has_magic(pattern) and not os.path.lexists(pattern):
            matches = sorted(glob.glob(pattern, recursive=True), key=natural_key)
            if not matches:
                raise SourceError(f"{pattern}: matches no file")
            yield from ((absolute(match), False) for match in matches)
        elif pattern == item:
            raise SourceError(f"{item}: no such file or folder")
        else:
            yield absolute(pattern), True


def _braces(item: str) -> list[str]:
    patterns = [item]
    with suppress(ValueError):  # unbalanced braces are part of a name
        patterns = list(islice(braceexpand(item, escape=False), _MOST_EXPANSIONS + 1))
    if len(patterns) > _MOST_EXPANSIONS:
        raise SourceError(f"{public(item)}: expands to more than {_MOST_EXPANSIONS:,} names")
    return patterns


def _is_index_name(path: str) -> bool:
    return public(path).endswith(INDEX_SUFFIXES)


def _is_index(path: str) -> bool:
    """Whether it is meant as one; opening it tells whether it is."""
    if not is_local(path):
        return _is_index_name(path)
    return os.path.isfile(path) and (
        _is_index_name(path) or read_head(path).startswith(SQLITE_MAGIC)
    )


def read_head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(HEAD_BYTES)
    return b""


def is_shard_file(path: str) -> bool:
    return detect.promised_format(path) is not None or detect.is_shard(path, read_head(path))


def is_shard_folder(path: str, names: set[str] | None = None) -> bool:
    names = _list(path) if names is None else names
    return any(shard_format.folder_is_shard(path, names) for shard_format in FORMATS.values())


class FolderWalker:
    """Visits each real folder once, however many symbolic links lead to it."""

    def __init__(self) -> None:
        self._off_limits = mount_points() | {os.path.realpath(cache_folder())}
        self._visited: set[str] = set()

    def walk(self, root: str) -> Iterator[str]:
        real = os.path.realpath(root)
        if real not in self._visited:
            self._visited.add(real)
            yield from self._walk(root, _list(root), real)

    def _walk(self, folder: str, names: set[str], real_root: str) -> Iterator[str]:
        listed_formats: list[Format] = []
        for shard_format in FORMATS.values():
            if (listed := shard_format.listed_shards(folder, names)) is not None:
                listed_formats.append(shard_format)
                yield from listed
        for name in sorted((name for name in names if name[0] != "."), key=natural_key):
            path = os.path.join(folder, name)
            promised = detect.promised_format(name)
            if path in self._off_limits:
                continue
            if os.path.isdir(path):
                yield from self._enter(path, real_root)
            elif promised:
                if promised not in listed_formats:  # else the manifest has had its say
                    yield path
            elif os.path.isfile(path) and is_shard_file(path):
                yield path

    def _enter(self, folder: str, real_root: str) -> Iterator[str]:
        real = os.path.realpath(folder)
        leads_up = os.path.commonpath([real, real_root]) == real
        is_recovery_folder = os.path.basename(folder) == "lost+found"
        if real in self._visited or real in self._off_limits or leads_up or is_recovery_folder:
            return
        self._visited.add(real)
        names = _list(folder)
        if is_shard_folder(folder, names):
            yield folder
        else:
            yield from self._walk(folder, names, real_root)


def _list(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError as error:
        raise SourceError(f"{folder}: cannot list the folder: {reason(error)}") from None

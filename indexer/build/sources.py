"""What a SOURCE means: which shards, in what order, under what names."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from braceexpand import braceexpand

from indexer.build.folders import FolderWalker, is_shard_file, is_shard_folder, read_head
from indexer.database import SQLITE_MAGIC, Database
from indexer.errors import SourceError
from indexer.formats import mds_manifest
from indexer.names import natural_key

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FOLDER_INDEX = "tdfs.sqlite"
_INDEX_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_MOST_EXPANSIONS = 1_000_000


class Wanted(NamedTuple):
    """A shard that the index is to hold."""

    name: str
    location: str
    is_indexed: bool = False  # named by an index, whose word for it is taken


@dataclass
class Found:
    shards: list[Wanted]
    indexes: list[Database]


def items_of(source: Source) -> list[str]:
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not items:
        raise SourceError("the source is an empty list")
    texts = [os.fspath(item) for item in items]
    if "" in texts or "\0" in "".join(texts):
        raise SourceError(f"{texts!r} holds something that is not a path")
    return [text if os.path.lexists(text) else os.path.expanduser(text) for text in texts]


def sole_index(items: list[str]) -> Path | None:
    """The index file that the source is, if it is one."""
    return Path(items[0]).absolute() if len(items) == 1 and _is_index_file(items[0]) else None


def sole_folder(items: list[str]) -> Path | None:
    """The folder of shards that the source is, if it is one."""
    if len(items) == 1 and os.path.isdir(items[0]) and not is_shard_folder(items[0]):
        return Path(items[0]).resolve()
    return None


def find(items: list[str]) -> Found:
    walker = FolderWalker()
    locations: dict[str, bool] = {}
    roots, indexes = [], []
    paths = [match for item in items for match in _expand(item, is_alone=len(items) == 1)]
    folders = {os.path.dirname(path) for path, _ in paths if not _is_index_name(path)}
    for path, is_asked_for in paths:
        if os.path.basename(path) == FOLDER_INDEX and os.path.dirname(path) in folders:
            continue  # `shards/*` also matches the folder's own index
        if _is_index_file(path):
            indexes.append(Database(Path(path)))
            for name, location in indexed_shards(indexes[-1]).values():
                locations.setdefault(location, True)
                roots.append(location.removesuffix(name) or location)
        else:
            root, listed = _shards_at(path, is_asked_for, walker)
            roots += [root] if listed else []
            for location in listed:
                if location in locations and not locations[location] and location == path:
                    raise SourceError(f"{location}: the shard is listed twice")
                locations[location] = False
    if not locations:
        raise SourceError(
            f"{', '.join(items[:3])}: no shards found (looked for tar, zip, .tdz, memmap and MDS)"
        )
    return Found(_named(locations, os.path.commonpath(roots)), indexes)


def indexed_shards(database: Database) -> dict[int, tuple[str, str]]:
    """Name and absolute location of each shard of an index."""
    return {
        shard: (row.name, os.path.normpath(database.folder / row.location))
        for shard, row in database.shard_rows().items()
    }


def absolute(path: str) -> str:
    """Keeps symbolic links, since a shard is known by the name it was given."""
    if ".." in Path(path).parts:
        head, _, tail = path.rpartition("..")
        if tail[:1] in ("", "/") and head[-1:] in ("", "/"):
            path = os.path.realpath(head + "..") + tail
    return os.path.abspath(path)


def _named(locations: dict[str, bool], root: str) -> list[Wanted]:
    real_root = os.path.realpath(root)
    names = [location.removeprefix(root).lstrip("/") for location in locations]
    return [
        Wanted(name, os.path.join(real_root, name), is_indexed)
        for name, is_indexed in zip(names, locations.values(), strict=True)
    ]


def _shards_at(path: str, is_asked_for: bool, walker: FolderWalker) -> tuple[str, list[str]]:
    """The folder that names start from, and the shards."""
    if os.path.isdir(path) and not is_shard_folder(path):
        return path, list(walker.walk(path))
    folder, name = os.path.split(path)
    if name == mds_manifest.NAME and is_asked_for and os.path.isfile(path):
        return folder, mds_manifest.listed_paths(folder, has_shards=True) or []
    is_passed_over = os.path.isfile(path) and not is_asked_for and not is_shard_file(path)
    return folder, [] if is_passed_over else [path]


def _expand(item: str, is_alone: bool) -> Iterator[tuple[str, bool]]:
    """Each path, and whether it must be a shard rather than merely may be."""
    if os.path.lexists(item):
        yield absolute(item), is_alone
        return
    patterns = [item]
    with suppress(ValueError):  # unbalanced braces are part of a name
        patterns = list(islice(braceexpand(item, escape=False), _MOST_EXPANSIONS + 1))
    if len(patterns) > _MOST_EXPANSIONS:
        raise SourceError(f"{item}: expands to more than {_MOST_EXPANSIONS:,} names")
    for pattern in patterns:
        if glob.has_magic(pattern) and not os.path.lexists(pattern):
            matches = sorted(glob.glob(pattern, recursive=True), key=natural_key)
            if not matches:
                raise SourceError(f"{pattern}: matches no file")
            yield from ((absolute(match), False) for match in matches)
        elif pattern == item:
            raise SourceError(f"{item}: no such file or folder")
        else:
            yield absolute(pattern), True


def _is_index_name(path: str) -> bool:
    return path.endswith(_INDEX_SUFFIXES)


def _is_index_file(path: str) -> bool:
    """Whether it is meant as one; opening it tells whether it is."""
    return os.path.isfile(path) and (
        _is_index_name(path) or read_head(path).startswith(SQLITE_MAGIC)
    )

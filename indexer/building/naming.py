"""The shards that were found, and the name and the split that each gets in the index."""

import os
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from indexer.building import passed_over
from indexer.building.passed_over import Reason
from indexer.database.catalog import Catalog
from indexer.errors import SourceError
from indexer.formats.base import Format
from indexer.formats.detect import labels
from indexer.formats.registry import known_formats
from indexer.names import folder_of, split_in, splits_of_folders
from indexer.options import BuildOptions
from indexer.storage.globs import Exclusion
from indexer.storage.listing import (
    SourcePath,
)
from indexer.storage.locations import as_path, is_local
from indexer.storage.loose import is_loose


class FoundShard(NamedTuple):
    """A shard that the index is to hold."""

    name: str
    location: str
    is_indexed: bool = False  # named by an index, whose word for it is taken
    endings: tuple[str, ...] = ()  # of a split archive: what each part adds to its location
    split: str | None = None

    @property
    def files(self) -> list[str]:
        return [self.location + ending for ending in self.endings] or [self.location]


@dataclass
class Found:
    """The shards of a source in order, and the index files that it names."""

    shards: list[FoundShard]
    indexes: list[Catalog]
    notes: list[str] = field(default_factory=list)  # on what was passed over
    is_in_order: bool = False  # already, whatever order the index keeps
    outranked: list[FoundShard] = field(default_factory=list)  # by shards of other formats
    metadata: dict[SourcePath, str] | None = None  # tables among loose files, with their folders


class Candidate(NamedTuple):
    path: SourcePath
    must_be_shard: bool  # if not, it is passed over unless it looks like one
    top: SourcePath | None = None  # the folder that its name starts from, if not its own
    is_chosen: bool = False  # named alone or in a list that no shell made, so never a leftover
    endings: tuple[str, ...] = ()
    searched: SourcePath | None = None  # the folder that a glob or a walk found it under
    claimed_by: Format | None = None
    split: str | None = None  # if a manifest gives it one
    is_loose: bool = False  # it is a folder, for the files in it


class Naming:
    """Shards are named by their paths from the deepest folder that holds all the sources."""

    def __init__(self, options: BuildOptions) -> None:
        self._exclusion, self._format = Exclusion(options.exclude), options.format
        self._endings: dict[str, tuple[str, ...]] = {}
        self._is_indexed: dict[str, bool] = {}
        self._splits: dict[str, str | None] = {}
        self._roots: list[str] = []
        self._indexes: list[Catalog] = []

    def add_index(self, index: Catalog) -> None:
        self._indexes.append(index)
        for row in index.shards():
            name, location = row.name, index.location(row)
            if row.inside or self._exclusion.covers(location, location.removesuffix(name)):
                continue  # an inner shard comes and goes with the one that holds it
            if self._format and row.format not in ("", self._format):
                continue
            self._is_indexed.setdefault(location, True)
            self._splits.setdefault(location, row.declared_split)
            self._endings.setdefault(location, tuple(row.part_stamps))
            path = as_path(location)
            is_own_name = path.endswith(f"/{name}")
            self._roots.append(path.removesuffix(name) if is_own_name else os.path.dirname(path))

    def add_shards(self, root: str, shards: list[Candidate], named_as: str) -> None:
        self._roots += [root] if shards else []
        for shard in shards:
            location = shard.path.location
            if shard.path.is_remote and shard.path.is_folder:
                location = location.rstrip("/") + "/"
            self._endings[location], self._splits[location] = shard.endings, shard.split
            if self._is_indexed.get(location) is False and location == named_as:
                raise SourceError(f"{location}: the shard is listed twice")
            self._is_indexed[location] = False

    def folder_of(self, file: SourcePath) -> str:
        """With its slash, as the names of the shards in it start."""
        path = as_path(file.location).removeprefix(os.path.commonpath(self._roots))
        return path.lstrip("/").removesuffix(file.name)

    def found(self, source: str, reasons: dict[SourcePath, Reason]) -> Found:
        notes = passed_over.notes_on(reasons)
        if not self._is_indexed:
            cause = f"no shards found (looked for {labels(known_formats(self._format))})"
            has_files = set(reasons.values()) == {passed_over.NO_SHARD}
            raise SourceError(
                "; ".join([f"{source}: {cause}", *notes]),
                remedy="To take a folder's files as samples, give --format files." * has_files,
            )
        root = os.path.commonpath(self._roots)
        real_root = os.path.realpath(root)
        shards: dict[str, FoundShard] = {}
        for location, is_indexed in self._is_indexed.items():
            path, endings = (
                as_path(location).removeprefix(root).strip("/"),
                self._endings[location],
            )
            split = self._splits[location] or (None if is_loose(location) else split_in(path))
            if is_local(location):
                location = os.path.join(real_root, path)
            names = (path + (f"~{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if name not in shards)  # only remote ones clash
            shards[name] = FoundShard(name, location, is_indexed, endings, split)
        folders = [
            name for name, one in shards.items() if is_loose(one.location) and not one.is_indexed
        ]
        for name, split in zip(
            folders, splits_of_folders(list(map(folder_of, folders))), strict=True
        ):
            shards[name] = shards[name]._replace(split=shards[name].split or split)
        return Found(list(shards.values()), self._indexes, notes)

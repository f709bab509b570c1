"""The shards that were found: their names and splits, and whether they are the dataset."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from indexer.building import passed_over
from indexer.building.attach import TablePlan
from indexer.building.passed_over import CHOOSE_A_FORMAT, Reason, for_each, size_of
from indexer.database.catalog import Catalog
from indexer.errors import SourceError
from indexer.formats.base import Format, Priority
from indexer.formats.detect import labels, priority_by_name
from indexer.formats.files import Files
from indexer.formats.registry import known_formats
from indexer.names import folder_of, split_in, splits_of_folders
from indexer.options import BuildOptions
from indexer.storage.globs import Exclusion
from indexer.storage.listing import SourcePath, source_path
from indexer.storage.locations import Access, as_path, is_local
from indexer.storage.loose import is_loose


class FoundShard(NamedTuple):
    """A shard that the index is to hold."""

    name: str
    location: str
    is_indexed: bool = False  # named by an index, whose word for it is taken
    endings: tuple[str, ...] = ()  # of a split archive: what each part adds to its location
    split: str | None = None

    @property
    def is_loose(self) -> bool:
        return is_loose(self.location)

    @property
    def files(self) -> list[str]:
        """Its file or folder, or its parts. Loose files are not listed until they are scanned."""
        return [] if self.is_loose else [self.location + end for end in self.endings or [""]]

    def local_size(self) -> int:
        """Without opening it, and so 0 unless it is local files."""
        with suppress(OSError):
            return sum(map(os.path.getsize, filter(os.path.isfile, self.files)))
        return 0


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
            path = as_path(location).removeprefix(root).strip("/")
            endings = self._endings[location]
            split = self._splits[location] or (None if is_loose(location) else split_in(path))
            if is_local(location):
                location = os.path.join(real_root, path)
            names = (path + (f"~{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if name not in shards)  # only remote ones clash
            shards[name] = FoundShard(name, location, is_indexed, endings, split)
        loose = [one for one in shards.values() if one.is_loose and not one.is_indexed]
        splits = splits_of_folders([folder_of(one.name) for one in loose])
        for one, split in zip(loose, splits, strict=True):
            shards[one.name] = one._replace(split=one.split or split)
        return Found(list(shards.values()), self._indexes, notes)


# Whether they are the dataset


def without_tables(found: Found, tables: Sequence[TablePlan], last: Catalog | None) -> Found:
    """A file that is attached is no shard, unless all the shards are attached to themselves."""
    attached = _attached(found.shards, tables)
    if not attached:
        return found
    if others := [shard for shard in found.shards if shard.location not in attached]:
        note = f"passed over files that are attached as tables: {len(attached):,}"
        return replace(found, shards=others, notes=[*found.notes, note])
    if last and attached.isdisjoint(map(last.location, last.shards())):
        raise SourceError(f"{min(attached)}: an attached table, and no shards are left beside it")
    return found


def check_outranked(
    found: Found, tables: Sequence[TablePlan], last: Catalog | None, access: Access
) -> None:
    """A zip of scripts must not take the place of a whole dataset."""
    attached = _attached(found.outranked, tables)
    # Nearly every folder has loose files, which matter here only if they were the dataset.
    was_loose = bool(last and last.has_shards_of(Files.name))
    outranked = (one for one in found.outranked if was_loose or not one.is_loose)
    others = [one for one in outranked if one.location not in attached]
    if not others:
        return

    def size(shards: list[FoundShard]) -> int:
        paths = [source_path(file, access) for shard in shards for file in shard.files]
        return sum(for_each(size_of, paths).values())

    rivals = [one for one in others if one.files and priority_by_name(one.name) > Priority.LAST]
    known = set(map(last.location, last.shards())) if last else set()
    if former := [one for one in others if _real(one.location) in known]:
        example, cause = former[0], "were the dataset until now"
    elif rivals and size(rivals) > size(found.shards):
        example, cause = rivals[0], "have more bytes"
    else:
        return
    raise SourceError(
        f"{found.shards[0].location} is a shard, but the files of another format beside it, "
        f"such as {example.name}, {cause}",
        remedy=CHOOSE_A_FORMAT,
    )


def check_still_shards(found: Found, last: Catalog) -> None:
    """When shards go, a stray image must not take their place."""
    now = found.shards[0]
    if now.is_loose and last.shard_count and not (then := last.shard(0)).is_loose:
        cause = f"only loose files are left, and no shard such as {then.name}"
        remedy = "If those are the dataset now, run `tdfs index --format files`."
        raise SourceError(f"{folder_of(now.location)}: {cause}", remedy=remedy)


def _attached(shards: list[FoundShard], tables: Sequence[TablePlan]) -> set[str]:
    files = {file.name for planned in tables for file in planned.files}
    files |= {file.location for planned in tables for file in planned.table.files if file.location}
    names = {file.rpartition("/")[2] for file in files}
    files = set(map(_real, files))
    return {
        shard.location
        for shard in shards
        if shard.location.rpartition("/")[2] in names and _real(shard.location) in files
    }


def _real(location: str) -> str:
    return os.path.realpath(location) if is_local(location) else location

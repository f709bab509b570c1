"""What a SOURCE means: which shards, in what order, under what names."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from braceexpand import braceexpand

from indexer.building import strays
from indexer.building.exclusion import Exclusion
from indexer.building.index_files import FOLDER_INDEXES, is_index_file, open_index
from indexer.building.shard_lists import HUB_FOLDERS, hub_snapshots, wids_shards
from indexer.building.split_archives import split_archives
from indexer.database.catalog import Catalog
from indexer.errors import SourceError
from indexer.formats import is_shard_folder, promised_format
from indexer.formats.base import Format, NotAManifestError
from indexer.formats.registry import format_named
from indexer.names import folder_of, natural_key
from indexer.options import BuildOptions
from indexer.storage.cache import cache_folder
from indexer.storage.listing import SourcePath, absolute, is_pattern, matches, named_path
from indexer.storage.locations import Access, Url, as_path, is_local, is_url, public
from indexer.storage.mounts import mount_points
from indexer.storage.stream import at_once, in_turn

_LOOKED_FOR = "tar, zip, .tdz, memmap, MDS, Parquet, Arrow and TFRecord"
_MOST_EXPANSIONS = 1_000_000
_BY_MANIFEST = {"index.json": format_named("mds")}


class FoundShard(NamedTuple):
    """A shard that the index is to hold."""

    name: str
    location: str
    is_indexed: bool = False  # named by an index, whose word for it is taken
    endings: tuple[str, ...] = ()  # of a split archive: what each part adds to its location

    @property
    def files(self) -> list[str]:
        return [self.location + ending for ending in self.endings] or [self.location]


@dataclass
class Found:
    """The shards of a source in order, and the index files that it names."""

    shards: list[FoundShard]
    indexes: list[Catalog]
    remarks: list[str] = field(default_factory=list)  # on what was passed over


class _Candidate(NamedTuple):
    path: SourcePath
    must_be_shard: bool  # if not, it is passed over unless it looks like one
    top: SourcePath | None = None  # the folder that its name starts from, if not its own
    is_chosen: bool = False  # named alone or in a list that no shell made, so never a leftover
    endings: tuple[str, ...] = ()
    searched: str = ""  # the folder that a glob found it under


def sole_index(items: list[str], access: Access) -> Catalog | None:
    """The index file that the source is, if it is one."""
    is_one_name = len(items) == 1 and (is_local(items[0]) or _braces(items[0]) == items)
    return open_index(items[0], access) if is_one_name and is_index_file(items[0]) else None


def indexes_in(items: list[str], access: Access) -> list[Catalog]:
    """For a source that may name nothing but index files."""
    named = (found for item in items for found in _expand(item, access, is_alone=True))
    return [open_index(n if isinstance(n, str) else n.path.location, access) for n in named]


def find_shards(items: list[str], access: Access, exclude: Sequence[str] = ()) -> Found:
    is_alone = len(items) == 1 or all(public(item).endswith(".json") for item in items)
    named = [found for item in items for found in _expand(item, access, is_alone=is_alone)]
    candidates = [candidate for candidate in named if isinstance(candidate, _Candidate)]
    folders = {candidate.path.parent.location for candidate in candidates}
    exclusion = Exclusion(exclude)
    search, naming = _Search(candidates, exclusion), _Naming(exclusion)
    found = iter(search.shards_of_each(candidates))
    for one in named:
        if isinstance(one, _Candidate):
            naming.add_shards(*next(found), named_as=one.path.location)
        # `shards/*` also matches the folder's own index.
        elif os.path.basename(one) not in FOLDER_INDEXES or folder_of(one) not in folders:
            naming.add_index(open_index(one, access))
    return naming.found(", ".join(map(public, items[:3])), search.passed_over)


def shards_of_indexes(indexes: list[Catalog], exclude: Sequence[str] = ()) -> Found:
    naming = _Naming(Exclusion(exclude))
    for index in indexes:
        naming.add_index(index)
    return naming.found(str(indexes[0].path), {})


def _expand(item: str, access: Access, *, is_alone: bool) -> Iterator[_Candidate | str]:
    """What one item of a source names: possible shards or folders of them, and index files."""
    is_literal = os.path.lexists(item)
    for text in [item] if is_literal else _braces(item):
        if is_pattern(text):
            paths, top = matches(text, access)
            searched = top.location if top else absolute(re.split(r"[^/]*[*?\[]", text)[0])
            for path in paths:
                is_index = not path.is_remote and is_index_file(path.location)
                yield path.location if is_index else _Candidate(path, False, top, searched=searched)
        elif is_local(text) and text == item and not is_literal:
            raise SourceError(f"{item}: no such file or folder")
        elif is_index_file(text):
            yield named_path(text, access, may_be_folder=False).location if is_local(text) else text
        else:
            name = public(text).rpartition("/")[2]
            is_list = name.endswith(".json")
            if is_url(text) and is_list:  # its credentials are for its shards too
                url = Url.parse(text)
                access.admit_folder(url._replace(rest=folder_of(url.rest)).full)
            may_be_folder = not promised_format(name) and name not in _BY_MANIFEST
            path = named_path(text, access, may_be_folder=may_be_folder)
            must_be_shard = is_alone or not is_literal
            listed = wids_shards(path) if is_list and must_be_shard and not path.is_folder else None
            if listed is not None:
                yield from (_Candidate(shard, True, is_chosen=True) for shard in listed)
            else:
                yield _Candidate(path, must_be_shard, is_chosen=is_alone or text != item)


class _Search:
    """Finds the shards in what a source names. Visits a folder once, however many links it has."""

    def __init__(self, named: list[_Candidate], exclusion: Exclusion) -> None:
        self._exclusion = exclusion
        self._off_limits = mount_points() | {os.path.realpath(cache_folder())}
        self._visited: set[str] = set()
        self._named = {candidate.path.location for candidate in named}
        self._listed: set[str] = set()  # manifests whose shards have been given
        self.passed_over: dict[SourcePath, strays.Stray] = {}

    def shards_of_each(self, named: list[_Candidate]) -> list[tuple[str, list[_Candidate]]]:
        """The folder that the shards' names start from, and the shards."""
        found = self._with_parts_joined(list(map(self._unless_excluded, named)))
        everything = [one for _, inside in found for one in inside]
        self._sift([one for one in everything if not one.is_chosen])
        self._settle_what_gives_way(everything)
        return [
            (
                as_path((candidate.top or top).location),
                [one for one in inside if one.path not in self.passed_over],
            )
            for candidate, (top, inside) in zip(named, found, strict=True)
        ]

    def _unless_excluded(self, named: _Candidate) -> tuple[SourcePath, list[_Candidate]]:
        if not self._is_kept(named.path, named.searched):
            return named.path, []
        top, inside = self._candidates_in(named)
        return top, [one for one in inside if one is named or self._is_kept(one.path, top.location)]

    def _is_kept(self, path: SourcePath, top: str = "") -> bool:
        is_excluded = self._exclusion.covers(path.location, top or path.location)
        if is_excluded:
            self.passed_over[path] = strays.EXCLUDED
        return not is_excluded

    def _with_parts_joined(
        self, found: list[tuple[SourcePath, list[_Candidate]]]
    ) -> list[tuple[SourcePath, list[_Candidate]]]:
        """A split archive takes the place of the first of its parts."""
        paths = {one.path.location: one.path for _, inside in found for one in inside}
        parts: dict[str, list[_Candidate]] = {}
        for whole, endings, files in split_archives(paths):
            joined = [_Candidate(whole, True, is_chosen=True, endings=endings)]
            if whole.location in paths:
                self.passed_over |= dict.fromkeys(files, strays.JOINED)
            if whole.location in paths or not self._is_kept(whole):
                joined.clear()
            parts |= dict.fromkeys((file.location for file in files), joined)

        def in_place_of(one: _Candidate) -> list[_Candidate]:
            joined = parts.get(one.path.location)
            return [one] if joined is None else [joined.pop()] if joined else []

        return [(top, [c for one in inside for c in in_place_of(one)]) for top, inside in found]

    def _sift(self, candidates: list[_Candidate]) -> None:
        """Passes over those that are not shards."""
        unsure, tars, leftovers = [], [], []
        for path, must_be_shard, *_ in candidates:
            if (promised := promised_format(path.name)) and promised.gives_way:
                self.passed_over[path] = strays.giving_way(path, promised)
            elif promised:
                tars += [path] if path.name.lower().endswith(".tar") else []
            elif (original := strays.without_leftover_ending(path, self._named)) is None:
                unsure += [] if must_be_shard else [path]
            elif must_be_shard or promised_format(original):
                self.passed_over[path] = strays.LEFTOVER
            else:
                leftovers.append(path)
        # Looking inside a remote file takes several requests, so all are looked at together.
        paths = list(dict.fromkeys([*unsure, *leftovers, *strays.possible_checkpoints(tars)]))
        each = at_once if any(path.is_remote for path in paths) else in_turn
        verdicts = dict(zip(paths, each(strays.look_inside, paths), strict=True))
        for path in leftovers:
            stray = verdicts[path]
            verdicts[path] = stray if stray and not stray.gives_way else strays.LEFTOVER
        self.passed_over |= {path: stray for path, stray in verdicts.items() if stray}

    def _settle_what_gives_way(self, candidates: list[_Candidate]) -> None:
        """Parquet, Arrow and TFRecord files are shards only where there are no others."""
        kept = {one.path: promised_format(one.path.name) for one in candidates}
        kept = {path: promised for path, promised in kept.items() if path not in self.passed_over}
        tables = {path: found for path, found in kept.items() if found and found.gives_way}
        if len(tables) < len(kept):
            self.passed_over |= {path: strays.giving_way(path, f) for path, f in tables.items()}
        else:
            self.passed_over = {p: s for p, s in self.passed_over.items() if not s.gives_way}

    def _candidates_in(self, named: _Candidate) -> tuple[SourcePath, list[_Candidate]]:
        path = named.path
        is_matched = not named.is_chosen and path.name in HUB_FOLDERS  # as by `cache/*`
        if is_matched and path.is_folder and hub_snapshots(path.parent):
            path = path.parent
        if path.is_folder and not is_shard_folder(path):
            top = self._snapshot_in(path) or path
            return top, self._search(top)
        if named.must_be_shard and path.name in _BY_MANIFEST and (path.is_remote or path.exists()):
            return path.parent, self._from_manifest(_BY_MANIFEST[path.name], path.parent)
        promised = None if named.must_be_shard else promised_format(path.name)
        if promised and promised.manifest:
            manifest = (path.parent / promised.manifest).location
            if manifest in self._named:  # as in `mds/*`, which may match a shard in two forms
                is_first = manifest not in self._listed
                self._listed.add(manifest)
                return path.parent, self._from_manifest(promised, path.parent) if is_first else []
        return path.parent, [named._replace(must_be_shard=named.must_be_shard or path.is_folder)]

    def _snapshot_in(self, folder: SourcePath) -> SourcePath | None:
        """What a Hugging Face cache stands for. Its blobs are the same shards again."""
        snapshots = hub_snapshots(folder)
        self.passed_over |= dict.fromkeys(snapshots[1:], strays.OTHER_REVISION)
        return snapshots[0] if snapshots else None

    def _search(self, top: SourcePath) -> list[_Candidate]:
        real = top.real_location()
        if real in self._visited:
            return []
        self._visited.add(real)
        found = list(self._walk(top, real))
        if top.is_remote:  # where a manifest has never decided the order
            found.sort(key=lambda candidate: natural_key(as_path(candidate.path.location)))
        return found

    def _walk(self, folder: SourcePath, real_top: str) -> Iterator[_Candidate]:
        children = [child for child in folder.children() if not child.name.startswith(".")]
        listed_formats = []
        for shard_format in filter(None, (_BY_MANIFEST.get(child.name) for child in children)):
            is_expected = any(promised_format(child.name) is shard_format for child in children)
            # Without such shards beside it, it may be any `index.json`.
            with suppress(*[] if is_expected else [NotAManifestError]):
                yield from self._from_manifest(shard_format, folder)
                listed_formats.append(shard_format)
        own_files = {*FOLDER_INDEXES, *(listed.manifest for listed in listed_formats)}
        for child in children:
            if (
                child.location in self._off_limits
                or child.name in own_files
                or not self._is_kept(child)
            ):
                continue
            if child.is_folder:
                yield from self._enter(child, real_top)
            elif promised_format(child.name) not in listed_formats:  # else the manifest decides
                yield _Candidate(child, False)

    def _enter(self, folder: SourcePath, real_top: str) -> Iterator[_Candidate]:
        real = folder.real_location()
        leads_up = f"{real_top}/".startswith(real.rstrip("/") + "/")
        if real in self._visited or real in self._off_limits or leads_up:
            return
        self._visited.add(real)
        if folder.name == "lost+found":
            return
        if is_shard_folder(folder):
            yield _Candidate(folder, True)
        else:
            yield from self._walk(self._snapshot_in(folder) or folder, real_top)

    @staticmethod
    def _from_manifest(shard_format: Format, folder: SourcePath) -> list[_Candidate]:
        listed = shard_format.claim(folder, BuildOptions()) or []
        return [_Candidate(path, True, is_chosen=True) for path in listed]


class _Naming:
    """Shards are named by their paths from the deepest folder that holds all the sources."""

    def __init__(self, exclusion: Exclusion) -> None:
        self._exclusion = exclusion
        self._endings: dict[str, tuple[str, ...]] = {}
        self._is_indexed: dict[str, bool] = {}
        self._roots: list[str] = []
        self._indexes: list[Catalog] = []

    def add_index(self, index: Catalog) -> None:
        self._indexes.append(index)
        for row in index.shards():
            name, location = row.name, index.location(row)
            if row.inside or self._exclusion.covers(location, location.removesuffix(name)):
                continue  # an inner shard comes and goes with the one that holds it
            self._is_indexed.setdefault(location, True)
            self._endings.setdefault(location, tuple(row.part_stamps))
            path = as_path(location)
            is_own_name = path.endswith(f"/{name}")
            self._roots.append(path.removesuffix(name) if is_own_name else os.path.dirname(path))

    def add_shards(self, root: str, shards: list[_Candidate], named_as: str) -> None:
        self._roots += [root] if shards else []
        for shard in shards:
            location = shard.path.location
            self._endings[location] = shard.endings
            if self._is_indexed.get(location) is False and location == named_as:
                raise SourceError(f"{location}: the shard is listed twice")
            self._is_indexed[location] = False

    def found(self, source: str, passed_over: dict[SourcePath, strays.Stray]) -> Found:
        remarks = strays.remarks_on(passed_over)
        if not self._is_indexed:
            cause = f"no shards found (looked for {_LOOKED_FOR})"
            is_loose = set(passed_over.values()) == {strays.NO_SHARD}
            raise SourceError(
                "; ".join([f"{source}: {cause}", *remarks]),
                remedy="`tdfs pack --files` makes shards of loose files" if is_loose else "",
            )
        root = os.path.commonpath(self._roots)
        real_root = os.path.realpath(root)
        shards: dict[str, FoundShard] = {}
        for location, is_indexed in self._is_indexed.items():
            path, endings = (
                as_path(location).removeprefix(root).lstrip("/"),
                self._endings[location],
            )
            if is_local(location):
                location = os.path.join(real_root, path)
            names = (path + (f"~{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if name not in shards)  # only remote ones clash
            shards[name] = FoundShard(name, location, is_indexed, endings)
        return Found(list(shards.values()), self._indexes, remarks)


def _braces(item: str) -> list[str]:
    patterns = [item]
    with suppress(ValueError):  # unbalanced braces are part of a name
        patterns = list(islice(braceexpand(item, escape=False), _MOST_EXPANSIONS + 1))
    if len(patterns) > _MOST_EXPANSIONS:
        raise SourceError(f"{public(item)}: expands to more than {_MOST_EXPANSIONS:,} names")
    return patterns

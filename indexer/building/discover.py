"""What a SOURCE means: which shards, and in what order."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from indexer.building import loose, passed_over
from indexer.building.found import Candidate, Found, FoundShard, Naming
from indexer.building.index_files import FOLDER_INDEXES, is_index_file, open_index
from indexer.building.manifests import DEFAULT_CONFIG, Manifest, manifest_of, table_with_log
from indexer.building.passed_over import Reason
from indexer.building.sources import HUB_FOLDERS, hub_snapshots, wids_shards
from indexer.building.split_archives import split_archives
from indexer.database.catalog import Catalog
from indexer.errors import SourceError
from indexer.formats.base import Format, NotAManifestError
from indexer.formats.detect import format_by_name, format_of_folder, is_named_as_shard
from indexer.formats.files import Files
from indexer.formats.registry import known_formats
from indexer.names import folder_of, natural_key
from indexer.options import AS_BEFORE, BuildOptions
from indexer.storage.cache import cache_folder
from indexer.storage.globs import Exclusion, expand_braces
from indexer.storage.listing import (
    DiskPath,
    SourcePath,
    absolute,
    is_pattern,
    matches,
    named_path,
)
from indexer.storage.locations import Access, Url, as_path, is_local, is_url, public
from indexer.storage.loose import BELOW, HERE
from indexer.storage.mount_table import mount_points


def sole_index(items: list[str], access: Access) -> Catalog | None:
    """The index file that the source is, if it is one."""
    is_one_name = len(items) == 1 and (is_local(items[0]) or expand_braces(items[0]) == items)
    return open_index(items[0], access) if is_one_name and is_index_file(items[0]) else None


def indexes_in(items: list[str], access: Access) -> list[Catalog]:
    """For a source that may name nothing but index files."""
    named = (found for item in items for found in _expand(item, access, is_alone=True))
    return [open_index(n if isinstance(n, str) else n.path.location, access) for n in named]


def find_shards(items: list[str], access: Access, options: BuildOptions = AS_BEFORE) -> Found:
    is_alone = len(items) == 1 or all(public(item).endswith(".json") for item in items)
    named = [found for item in items for found in _expand(item, access, is_alone=is_alone)]
    candidates = [candidate for candidate in named if isinstance(candidate, Candidate)]
    folders = {candidate.path.parent.location for candidate in candidates}
    search, naming = _Search(candidates, options), Naming(options)
    found = iter(search.shards_of_each(candidates))
    for one in named:
        if isinstance(one, Candidate):
            naming.add_shards(*next(found), named_as=one.path.location)
        # `shards/*` also matches the folder's own index.
        elif os.path.basename(one) not in FOLDER_INDEXES or folder_of(one) not in folders:
            naming.add_index(open_index(one, access))
    source = ", ".join(map(public, items[:3]))
    if "config" in options.given and options.config not in ("", *search.configs):
        cause = f"has no configuration {options.config!r}, since no README.md lists `configs`"
        raise SourceError(f"{source}: {cause}")
    whole = naming.found(source, search.passed_over)
    metadata = {file: naming.folder_of(file) for file in search.metadata}
    notes = whole.notes + search.notes
    return replace(whole, notes=notes, outranked=search.outranked, metadata=metadata)


def shards_of_indexes(indexes: list[Catalog], options: BuildOptions) -> Found:
    naming = Naming(options)
    for index in indexes:
        naming.add_index(index)
    return naming.found(str(indexes[0].path), {})


def shards_in(index: Catalog, *, is_indexed: bool) -> list[FoundShard]:
    """Under the names that they have there."""
    rows = [row for row in index.shards() if not row.inside]
    return [
        FoundShard(r.name, index.location(r), is_indexed, tuple(r.part_stamps), r.declared_split)
        for r in rows
    ]


def _expand(item: str, access: Access, *, is_alone: bool) -> Iterator[Candidate | str]:
    """What one item of a source names: possible shards or folders of them, and index files."""
    is_literal = os.path.lexists(item)
    for text in [item] if is_literal else expand_braces(item):
        if is_pattern(text):
            paths, top = matches(text, access)
            searched = top or DiskPath(absolute(re.split(r"[^/]*[*?\[]", text)[0]), access)
            for path in paths:
                is_index = not path.is_remote and is_index_file(path.location)
                yield path.location if is_index else Candidate(path, False, top, searched=searched)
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
            may_be_folder = not is_named_as_shard(name) and all(
                name != found.manifest for found in known_formats()
            )
            path = named_path(text, access, may_be_folder=may_be_folder)
            must_be_shard = is_alone or not is_literal
            listed = wids_shards(path) if is_list and must_be_shard and not path.is_folder else None
            if listed is not None:
                yield from (Candidate(shard, True, is_chosen=True) for shard in listed)
            else:
                yield Candidate(path, must_be_shard, is_chosen=is_alone or text != item)


class _Search:
    """Finds the shards in what a source names. Visits a folder once, however many links it has."""

    def __init__(self, named: list[Candidate], options: BuildOptions) -> None:
        self._options, self._exclusion = options, Exclusion(options.exclude)
        self._formats = known_formats(options.format)
        self._manifests = {found.manifest for found in self._formats} - {None}
        self._off_limits = mount_points() | {os.path.realpath(cache_folder())}
        self._visited: set[str] = set()
        self._reached_again: dict[str, SourcePath] = {}  # by real location
        self._named = {candidate.path.location for candidate in named}
        self._listed: set[str] = set()  # manifests whose shards have been given
        self._logged: dict[str, str] = {}  # the kind of each folder that is a table with a log
        self.passed_over: dict[SourcePath, Reason] = {}
        self.outranked: list[FoundShard] = []
        self.notes: list[str] = []
        self.metadata: list[SourcePath] = []
        self._takes_loose = options.format in ("", Files.name)
        self.configs = {DEFAULT_CONFIG}  # that have been found
        for folder in {candidate.searched for candidate in named if candidate.searched}:
            self._note_log(folder)

    def shards_of_each(self, named: list[Candidate]) -> list[tuple[str, list[Candidate]]]:
        """The folder that the shards' names start from, and the shards."""
        whole = list(map(self._unless_excluded, named))
        found = self._with_parts_joined(
            [(top, [one for one in inside if not one.is_loose]) for top, inside in whole]
        )
        formats = self._formats_of_shards([one for _, inside in found for one in inside])
        found = self._loose_files(whole, formats) or found
        return [
            (
                as_path((candidate.top or top).location),
                [one for one in inside if one.path not in self.passed_over],
            )
            for candidate, (top, inside) in zip(named, found, strict=True)
        ]

    def _loose_files(
        self,
        found: list[tuple[SourcePath, list[Candidate]]],
        shards: dict[SourcePath, Format | None],
    ) -> list[tuple[SourcePath, list[Candidate]]]:
        """Their shards in place of all others, if they are the dataset."""
        folders = [one.path for _, inside in found for one in inside if one.is_loose]
        files = loose.LooseFolders(folders)
        reasons = set(self.passed_over.values())
        if not (self._options.format or files.are_the_dataset(shards, reasons)):
            self.notes += files.note(shards)
            self.outranked += [FoundShard(HERE, (one / HERE).location) for one in files.leading]
            return []
        if not files.leading:
            return []
        files.check_reached_once(self._reached_again)
        self.passed_over = {p: why for p, why in self.passed_over.items() if why.looks_like_shard}
        self.outranked = [FoundShard(path.name, path.location) for path in shards]
        self.metadata = list(filter(self._is_kept, loose.metadata_in(folders)))
        leading = set(files.leading)
        own = [(top, [one for one in inside if one.path in leading]) for top, inside in found]
        if self._options.key:  # which may join files of several folders
            return [(top, [Candidate(top / BELOW, True)] * bool(inside)) for top, inside in own]
        return [(top, [c._replace(path=c.path / HERE) for c in inside]) for top, inside in own]

    def _formats_of_shards(self, candidates: list[Candidate]) -> dict[SourcePath, Format | None]:
        """Passes over those that are no shards, and then those that other shards outrank."""
        chosen = self._options.format
        formats = {c.path: c.claimed_by or format_by_name(c.path.name, chosen) for c in candidates}
        unsure = {c.path: c.must_be_shard for c in candidates if not (c.is_chosen or c.claimed_by)}
        for path, found in passed_over.classify(
            unsure, formats, self._named, self._options
        ).items():
            if isinstance(found, Reason):
                self.passed_over[path] = found
                del formats[path]
            else:
                formats[path] = found
        for one in candidates:
            if one.searched and one.path in formats and not (one.split or one.claimed_by):
                below = _below(one.searched, one.path)
                if reason := passed_over.by_place(below, formats[one.path]):
                    self.passed_over[one.path] = reason
                    del formats[one.path]
        if not self._options.format:
            outranked = passed_over.outranked(formats)
            self.passed_over |= outranked
            self.outranked = [FoundShard(path.name, path.location) for path in outranked]
        kept = [c.path for c in candidates if not (c.is_chosen or c.path in self.passed_over)]
        self.notes += passed_over.check_series(path.location for path in kept)
        for folder, kind in self._logged.items():
            if any(as_path(path.location).startswith(f"{as_path(folder)}/") for path in kept):
                raise SourceError(
                    f"{folder}: {kind} table, whose log tdfs does not read. Its files may hold "
                    "rows that were deleted",
                    remedy="Export it as plain Parquet files.",
                )
        return {path: found for path, found in formats.items() if path not in self.passed_over}

    def _note_log(self, folder: SourcePath) -> None:
        """It matters only if the table's files turn out to be shards."""
        if kind := table_with_log(folder):
            self._logged[folder.location.rstrip("/")] = kind

    def _unless_excluded(self, named: Candidate) -> tuple[SourcePath, list[Candidate]]:
        if not self._is_kept(named.path, named.searched.location if named.searched else ""):
            return named.path, []
        top, inside = self._candidates_in(named)
        return top, [
            one if one is named else one._replace(searched=named.searched or top)
            for one in inside
            if one is named or self._is_kept(one.path, top.location)
        ]

    def _is_kept(self, path: SourcePath, top: str = "") -> bool:
        is_excluded = self._exclusion.covers(path.location, top or path.location)
        if is_excluded:
            self.passed_over[path] = passed_over.EXCLUDED
        return not is_excluded

    def _with_parts_joined(
        self, found: list[tuple[SourcePath, list[Candidate]]]
    ) -> list[tuple[SourcePath, list[Candidate]]]:
        """A split archive takes the place of the first of its parts."""
        paths = {one.path.location: one.path for _, inside in found for one in inside}
        splits = {one.path.location: one.split for _, inside in found for one in inside}
        parts: dict[str, list[Candidate]] = {}
        for whole, endings, files in split_archives(paths):
            split = splits.get(files[0].location)
            joined = [Candidate(whole, True, endings=endings, split=split)]
            if whole.location in paths:
                self.passed_over |= dict.fromkeys(files, passed_over.JOINED)
            if whole.location in paths or not self._is_kept(whole):
                joined.clear()
            parts |= dict.fromkeys((file.location for file in files), joined)

        def in_place_of(one: Candidate) -> list[Candidate]:
            joined = parts.get(one.path.location)
            return [one] if joined is None else [joined.pop()] if joined else []

        return [(top, [c for one in inside for c in in_place_of(one)]) for top, inside in found]

    def _candidates_in(self, named: Candidate) -> tuple[SourcePath, list[Candidate]]:
        path = named.path
        is_matched = not named.is_chosen and path.name in HUB_FOLDERS  # as by `cache/*`
        if is_matched and path.is_folder and hub_snapshots(path.parent):
            path = path.parent
        if path.is_folder:
            if owner := format_of_folder(path, self._options):
                return path.parent, [named._replace(claimed_by=owner)]
            top = self._snapshot_in(path) or path
            return top, self._search(top)
        is_manifest = path.name in self._manifests and (path.is_remote or path.exists())
        if named.must_be_shard and is_manifest:
            owners = [found for found in self._formats if found.manifest == path.name]
            return path.parent, self._claimed(owners, path.parent, must_be_manifest=True)[0]
        promised = None if named.must_be_shard else format_by_name(path.name)
        if promised in self._formats and promised.manifest:
            manifest = (path.parent / promised.manifest).location
            if manifest in self._named:  # as in `mds/*`, which may match a shard in two forms
                if manifest in self._listed:
                    return path.parent, []
                self._listed.add(manifest)
                return path.parent, self._claimed([promised], path.parent, must_be_manifest=True)[0]
        return path.parent, [named]

    def _snapshot_in(self, folder: SourcePath) -> SourcePath | None:
        """What a Hugging Face cache stands for. Its blobs are the same shards again."""
        snapshots = hub_snapshots(folder)
        self.passed_over |= dict.fromkeys(snapshots[1:], passed_over.OTHER_REVISION)
        return snapshots[0] if snapshots else None

    def _search(self, top: SourcePath) -> list[Candidate]:
        real = top.real_location()
        if real in self._visited:
            return []
        self._visited.add(real)
        found = list(self._walk(top, real))
        if top.is_remote:  # where a manifest has never decided the order
            found.sort(key=lambda candidate: natural_key(as_path(candidate.path.location)))
        return found

    def _walk(self, folder: SourcePath, real_top: str) -> Iterable[Candidate]:
        self._note_log(folder)
        manifest = manifest_of(folder, self._options.config)
        found = self._all_in(folder, real_top)
        return self._listed_by(manifest, folder, list(found)) if manifest else found

    def _listed_by(
        self, manifest: Manifest, folder: SourcePath, found: list[Candidate]
    ) -> list[Candidate]:
        if manifest.file.name == "README.md":
            self.configs.add(self._options.config)
        listed, others = [], []
        for one in found:
            splits = manifest.splits_of(
                _below(folder, loose.example_in(one.path) if one.is_loose else one.path)
            )
            if len(splits) > 1:
                names = " and ".join(sorted(map(str, splits)))
                raise SourceError(
                    f"{manifest.file.location}: puts {one.path.name} in the splits {names}",
                    remedy="Name the files of one split with a glob.",
                )
            listed += [one._replace(split=s or one.split) for s in splits]
            others += [] if splits or one.is_loose else [one.path]
        if self._options.format and not self._options.config:
            named = {format_by_name(one.path.name, self._options.format) for one in listed}
            if named and self._formats[0] not in named:  # it describes the files of another format
                return found
        self.passed_over |= dict.fromkeys(others, passed_over.UNLISTED)
        absent = (folder / name for name in manifest.required if not (folder / name).exists())
        return listed + [Candidate(path, True) for path in absent]

    def _all_in(self, folder: SourcePath, real_top: str) -> Iterator[Candidate]:
        chosen = self._options.format
        names = () if chosen == Files.name else loose.possible_shards(folder, chosen)
        children = [folder / name for name in names]
        children += [child for child in folder.subfolders() if not child.name.startswith(".")]
        children.sort(key=lambda child: natural_key(child.name))
        asked = [
            one for one in self._formats if not one.manifest or (folder / one.manifest).exists()
        ]
        claimed, owners = self._claimed(asked, folder, must_be_manifest=False)
        yield from claimed
        if self._takes_loose and not owners and folder.survey().counts:
            yield Candidate(folder, False, is_loose=True)
        settled = {*FOLDER_INDEXES, *(owner.manifest for owner in owners)}
        taken = {one.path.location for one in claimed}
        for child in children:
            is_settled = child.name in settled or child.location in taken
            if is_settled or child.location in self._off_limits or not self._is_kept(child):
                continue
            if child.is_folder:
                yield from self._enter(child, real_top)
            elif not owners or format_by_name(child.name) not in owners:
                yield Candidate(child, False)

    def _enter(self, folder: SourcePath, real_top: str) -> Iterator[Candidate]:
        real = folder.real_location()
        leads_up = f"{real_top}/".startswith(real.rstrip("/") + "/")
        if real in self._off_limits or leads_up:
            return
        if real in self._visited:
            self._reached_again[real] = folder
            return
        self._visited.add(real)
        if folder.name == "lost+found":
            return
        if owner := format_of_folder(folder, self._options):
            yield Candidate(folder, True, claimed_by=owner)
        else:
            yield from self._walk(self._snapshot_in(folder) or folder, real_top)

    def _claimed(
        self, formats: list[Format], folder: SourcePath, *, must_be_manifest: bool
    ) -> tuple[list[Candidate], list[Format]]:
        """The shards that a folder declares, and the formats whose files are thereby settled."""
        shards, owners = [], []
        for shard_format in formats:
            try:
                paths = shard_format.claim(folder, self._options)
            except NotAManifestError:
                # Without such shards beside it, it may be any `index.json`.
                beside = (format_by_name(child.name) for child in folder.children())
                if must_be_manifest or shard_format in beside:
                    raise
            else:
                shards += [Candidate(path, True, claimed_by=shard_format) for path in paths or ()]
                owners += [] if paths is None else [shard_format]
        return shards, owners


def _below(folder: SourcePath, path: SourcePath) -> str:
    return as_path(path.location).removeprefix(as_path(folder.location)).lstrip("/")

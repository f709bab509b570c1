"""From an archive's members to records: samples by WebDataset's rules, then everything else."""

import json
import re
import stat
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress, count
from typing import Any, TypeVar

import numpy as np

from indexer.formats.contents import Contents, joined_runs
from indexer.formats.listing import Listing, Unpacked
from indexer.layout import Encoding, Field, Integers, Part
from indexer.names import Split, folder_hash, folder_of, split_paths

_T = TypeVar("_T", bound=Hashable)

_METADATA = re.compile(r"__[^/]*__/|(?:.*/)?__MACOSX/", re.DOTALL)
_LEADING_DOT_SLASH = re.compile(r"\A(?:\./)+")


def group_samples(listing: Listing, split: Split) -> Contents:
    """The contents of a tar or plain zip."""
    members = _Members(Unpacked(listing), split)
    contents = Contents(oddities=listing.oddities)
    is_field = members.find_fields()
    sample_keys = members.sample_keys()
    fields = np.flatnonzero(is_field)
    samples = _number_samples(members, list(compress(sample_keys, is_field)), fields)
    contents.samples = int(samples.max(initial=-1)) + 1
    if scattered := len(np.unique(samples[1:][np.diff(samples) < 0])):
        contents.oddities["samples whose members are not adjacent"] = scattered

    rows = np.empty(len(is_field), np.int64)
    rows[fields] = samples
    others = np.flatnonzero(np.logical_not(is_field))
    rows[others] = contents.samples + np.arange(len(others))
    members.add_to(contents, rows, is_field, sample_keys)
    return contents


def add_files(
    contents: Contents, unpacked: Unpacked, split: Split, described: Mapping[str, Field]
) -> None:
    """Add an archive's members for the mount alone, after samples that were found otherwise."""
    members = _Members(unpacked, split)
    rows = contents.samples + np.arange(len(unpacked.paths))
    members.add_to(contents, rows, list(map(described.get, unpacked.paths)), members.keys)
    contents.oddities += unpacked.listing.oddities


class _Members:
    def __init__(self, unpacked: Unpacked, split: Split) -> None:
        self.unpacked, self.listing, self.split = unpacked, unpacked.listing, split
        self.keys, self.suffixes = split_paths(unpacked.paths, split)

    def find_fields(self) -> list[bool]:
        """Which members belong to a sample. Counts the files that do not."""
        listing, paths = self.listing, self.unpacked.paths
        is_field = (np.array(listing.modes, np.int64) >> 12 == stat.S_IFREG >> 12).tolist()
        for member, link in self.unpacked.links.items():
            is_field[member] = bool(link.member)
            if not link.member:
                listing.oddities["symbolic links to no file of their shard, in no sample"] += 1
        joined = "/" + "/".join(paths)
        if "" in self.suffixes or "/." in joined or "/__" in joined:
            for member in compress(count(), list(is_field)):
                if cause := _why_not_a_field(paths[member], self.suffixes[member]):
                    is_field[member] = False
                    listing.oddities[f"{cause}, in no sample"] += 1
        return list(is_field)

    def sample_keys(self) -> list[str]:
        """Keys keep the `/` or `..` that paths in the mount lose."""
        keys = list(self.keys)
        if self.listing.names != self.unpacked.paths:
            for member, name in enumerate(self.listing.names):
                if name.removeprefix("./") != self.unpacked.paths[member]:
                    written = _LEADING_DOT_SLASH.sub("", name)
                    keys[member] = split_paths([written], self.split)[0][0]
        return keys

    def add_to(
        self,
        contents: Contents,
        rows: Integers,
        fields: Sequence[Field | bool | None],
        sample_keys: list[str],
    ) -> None:
        """Add each member to the record of its row. A field of True is named by its suffix."""
        if not len(rows):
            return
        listing = self.listing
        contents.members = len(self.unpacked.visible)
        order = np.argsort(rows, kind="stable")
        first_row = int(rows.min())
        counts = np.bincount(rows - first_row)
        starts = np.cumsum(counts) - counts
        leaders = order[starts].tolist()
        keys = [self.keys[member] for member in leaders]
        contents.base_mtime = listing.mtimes[0]
        mtimes = np.array(listing.mtimes, np.int64)[order] - contents.base_mtime

        columns: dict[str, Sequence[Any]] = {"key": keys, "mtimes": joined_runs(mtimes, counts)}
        if "/" in "".join(keys):
            folders, folder_numbers = _intern(list(map(folder_of, keys)))
            columns["folder"] = np.array(list(map(folder_hash, folders)))[folder_numbers].tolist()
        else:
            columns["folder"] = [0] * len(keys)
        if sample_keys != self.keys:
            written = (sample_keys[member] for member in leaders)
            columns["alias"] = [
                w if w != key else None for w, key in zip(written, keys, strict=True)
            ]
        if self.unpacked.links:
            columns["links"] = self._links(rows - first_row, np.argsort(order), starts)

        layouts = self._layouts(contents, fields, order, starts, counts)
        spans = np.array([listing.offsets, listing.sizes], np.int64).T[order]
        contents.add_records(first_row, layouts, counts, spans, **columns)

    def _layouts(
        self,
        contents: Contents,
        fields: Sequence[Field | bool | None],
        order: Integers,
        starts: Integers,
        counts: Integers,
    ) -> Integers:
        modes = list(self.listing.modes)
        for member in self.unpacked.hidden:
            modes[member] = 0
        kinds, kind_numbers = _intern(
            list(zip(fields, self.suffixes, modes, self.listing.headers, strict=True))
        )
        parts = [
            Part(_named_by(suffix) if field is True else field or None, suffix, mode, header)
            for field, suffix, mode, header in kinds
        ]
        ordered = tuple(kind_numbers[order].tolist())
        bounds = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        layouts, layout_numbers = _intern([ordered[start:end] for start, end in bounds])
        identifiers = [contents.add_layout(tuple(parts[k] for k in layout)) for layout in layouts]
        return np.array(identifiers, np.int64)[layout_numbers]

    def _links(self, records: Integers, places: Integers, starts: Integers) -> list[str | None]:
        by_record: dict[int, dict[int, Any]] = {}
        for member, link in self.unpacked.links.items():
            record = int(records[member])
            by_record.setdefault(record, {})[int(places[member] - starts[record])] = link
        return [json.dumps(by_record[r]) if r in by_record else None for r in range(len(starts))]


def _named_by(suffix: str) -> Field:
    return Field((suffix[1:].lower(),), Encoding.FILE)


def _why_not_a_field(path: str, suffix: str) -> str | None:
    if "__" in path and _METADATA.match(path):
        return "files under __MACOSX/ or __meta__/"
    if path.startswith(".", path.rfind("/") + 1):
        return "dot files"
    return None if suffix else "files with no dot in their name"


def _number_samples(members: _Members, keys: list[str], fields: Integers) -> Integers:
    """The sample of each field, numbered by first member."""
    suffixes = set(members.suffixes)
    if not members.unpacked.hidden and len(suffixes) == len(set(map(str.lower, suffixes))):
        return _intern(keys)[1]  # no key can have a field twice
    latest: dict[str, tuple[int, set[str]]] = {}
    samples, total = [], 0
    for key, member in zip(keys, fields.tolist(), strict=True):
        name = members.suffixes[member].lower()
        if key not in latest or name in latest[key][1]:
            if key in latest:
                members.listing.oddities["samples that repeat a key of their shard"] += 1
            latest[key] = total, set()
            total += 1
        latest[key][1].add(name)
        samples.append(latest[key][0])
    return np.array(samples, np.int64)


def _intern(values: list[_T]) -> tuple[list[_T], Integers]:
    """The distinct values by first appearance, and each value's place among them."""
    numbers = dict(zip(dict.fromkeys(values), count()))
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.int64, len(values))

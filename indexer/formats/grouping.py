"""From an archive's members to records: samples by WebDataset's rules, then everything else."""

import posixpath
import stat
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from indexer.formats import other_formats
from indexer.formats.archive import Listing, Unpacked
from indexer.formats.base import HEAD_BYTES, ScanStream
from indexer.formats.offset_tables import InnerArchive, OffsetScan, Records, by_count
from indexer.formats.path_table import Interned, distinct_codes, intern
from indexer.key_pattern import DOTLESS_FILES, REPEATED_KEYS, KeyPattern, Matched
from indexer.names import (
    METADATA_FOLDER,
    Split,
    folder_of,
    split_path,
    stored_keys,
    without_dot_slash,
)
from indexer.options import BuildOptions
from indexer.records import Link, Part
from indexer.schema import Field, Integers, Kind

INNER_ENDINGS = (".tar", ".zip", ".tdz")


def group_samples(stream: ScanStream, listing: Listing, options: BuildOptions) -> OffsetScan:
    """The contents of a tar or plain zip."""
    members = _Members(Unpacked(listing), options.split)
    contents = OffsetScan(oddities=listing.oddities)
    is_field = members.find_fields(needs_dot=not options.key)
    members.leave_out_dot_folders(is_field)
    inner = members.set_archives_apart(stream, is_field) if options.recursive else []
    if options.key:
        rows = _group_by_pattern(contents, members, is_field, KeyPattern(options.key), stream.name)
    else:
        rows = _group_by_dots(contents, members, is_field)
    contents.inner = [
        InnerArchive(members.unpacked.paths[m], int(rows[m]), listing.offsets[m], listing.sizes[m])
        for m in inner
    ]
    return contents


def _group_by_dots(
    contents: OffsetScan, members: "_Members", is_field: NDArray[np.bool_]
) -> Integers:
    """Gives each member's row. A sample's record also stands for its members in the mount."""
    sample_keys = members.sample_keys()
    samples = _number_samples(members, sample_keys, is_field)
    contents.samples = int(samples.max(initial=-1)) + 1
    if scattered := _count_scattered(samples):
        contents.oddities["samples whose members are not adjacent"] = scattered

    rows = contents.samples + np.cumsum(~is_field) - 1
    rows[is_field] = samples
    suffixes, suffix_numbers = members.suffixes
    fields = [None, *(Field((suffix[1:].lower(),), Kind.FILE) for suffix in suffixes)]
    field_numbers = np.where(is_field, suffix_numbers + 1, 0)
    members.add_to(contents, rows, Interned(fields, field_numbers), sample_keys)
    return np.asarray(rows)


def _group_by_pattern(
    contents: OffsetScan,
    members: "_Members",
    is_field: NDArray[np.bool_],
    pattern: KeyPattern,
    shard: str,
) -> Integers:
    """Gives each member's row. A key says nothing of paths here, so each has a record besides."""
    paths = members.unpacked.paths
    fields = ((member, paths[member]) for member in np.flatnonzero(is_field).tolist())
    samples = pattern.samples(fields, shard, contents.oddities)
    contents.samples, contents.key_columns = len(samples), pattern.values(samples)
    if samples:
        contents.add_records(_matched_records(contents, members.unpacked, samples))
    rows = contents.samples + np.arange(len(paths))
    members.add_to(contents, rows, Interned([None], np.zeros_like(rows)), members.keys)
    return rows


def _matched_records(
    contents: OffsetScan, unpacked: Unpacked, samples: list[list[Matched]]
) -> Records:
    """Their parts are not in the mount, and link to the members that have their bytes."""
    listing = unpacked.listing
    kinds = intern([tuple((m.field, listing.headers[m.member]) for m in s) for s in samples])
    layouts = [
        contents.add_layout(tuple(Part(Field((n,), Kind.FILE), header=h) for n, h in kind))
        for kind in kinds.values
    ]
    owners = {member: link.member for member, link in unpacked.links.items()}
    links = {
        row: {at: Link("", owners.get(m.member, m.path)) for at, m in enumerate(sample)}
        for row, sample in enumerate(samples)
    }
    order = [m.member for sample in samples for m in sample]
    spans = np.column_stack([listing.offsets, listing.sizes])[order]
    keys, aliases = stored_keys([sample[0].key for sample in samples])
    counts = np.array(list(map(len, samples)))
    return Records(0, np.array(layouts)[kinds.numbers], counts, spans, keys, aliases, links=links)


def add_files(
    contents: OffsetScan, unpacked: Unpacked, split: Split, described: Mapping[str, Field]
) -> None:
    """Add an archive's members for the mount alone, after samples that were found otherwise."""
    members = _Members(unpacked, split)
    rows = contents.samples + np.arange(len(unpacked.paths))
    members.add_to(contents, rows, intern(list(map(described.get, unpacked.paths))), members.keys)
    contents.oddities += unpacked.listing.oddities


class _Members:
    def __init__(self, unpacked: Unpacked, split: Split) -> None:
        self.unpacked, self.listing, self.split = unpacked, unpacked.listing, split
        self.keys, self.suffixes = unpacked.table.keys_and_suffixes(split)

    def find_fields(self, *, needs_dot: bool) -> NDArray[np.bool_]:
        """Which members belong to a sample. Counts the files that do not."""
        listing, paths = self.listing, self.unpacked.paths
        is_field = np.asarray(np.array(listing.modes) >> 12 == stat.S_IFREG >> 12)
        for member, link in self.unpacked.links.items():
            is_field[member] = bool(link.member)
            if not link.member:
                listing.oddities["symbolic links to no file of their shard, in no sample"] += 1
        suffixes, numbers = self.suffixes
        may_be_odd = np.array([not suffix for suffix in suffixes], bool)[numbers]
        may_be_odd[self.unpacked.untidy] = True
        for member in np.flatnonzero(is_field & may_be_odd).tolist():
            cause = _why_not_a_field(paths[member], suffixes[int(numbers[member])])
            if cause and (needs_dot or cause != DOTLESS_FILES):
                is_field[member] = False
                listing.oddities[cause] += 1
        return is_field

    def leave_out_dot_folders(self, is_field: NDArray[np.bool_]) -> None:
        """Except those that all files share, as in an archive of `~/.cache/data`."""
        paths = self.unpacked.paths
        dotted = [m for m in self.unpacked.untidy if is_field[m] and "/." in f"/{paths[m]}"]
        if not dotted:
            return
        # macOS adds files of its own beside the top folder.
        folders = {
            f"/{folder_of(path)}"
            for path, mode in zip(paths, self.listing.modes, strict=True)
            if not stat.S_ISDIR(mode) and "/._" not in f"/{path}" and "__MACOSX/" not in path
        }
        shared = posixpath.commonpath(list(folders or "/")).rstrip("/")
        for member in dotted:
            if "/." in f"/{paths[member]}".removeprefix(shared):
                is_field[member] = False
                self.listing.oddities["files in dot folders, in no sample"] += 1

    def set_archives_apart(self, stream: ScanStream, is_field: NDArray[np.bool_]) -> list[int]:
        """The members that are shards. Each is then in no sample, and a folder in the mount."""
        listing, unpacked, inner = self.listing, self.unpacked, []
        for member in np.flatnonzero(is_field).tolist():
            is_own = member not in unpacked.hidden and member not in unpacked.links
            if is_own and unpacked.paths[member].lower().endswith(INNER_ENDINGS):
                head = stream.read(listing.offsets[member], min(HEAD_BYTES, listing.sizes[member]))
                if not other_formats.is_torch_checkpoint(head):
                    is_field[member], listing.modes[member] = False, stat.S_IFDIR | 0o755
                    inner.append(member)
        return inner

    def sample_keys(self) -> Interned[str]:
        """Keys keep the `/` or `..` that paths in the mount lose."""
        names, paths = self.listing.names, self.unpacked.paths
        written = {
            member: split_path(without_dot_slash(names[member]), self.split)[0]
            for member in self.unpacked.untidy
            if names[member].removeprefix("./") != paths[member]
        }
        if not written:
            return self.keys
        # The keys of the mount keep their numbers.
        values, places = intern([*self.keys.values, *written.values()])
        numbers = self.keys.numbers.copy()
        numbers[list(written)] = places[len(self.keys.values) :]
        return Interned(values, numbers)

    def add_to(
        self,
        contents: OffsetScan,
        rows: Integers,
        fields: Interned[Field | None],
        sample_keys: Interned[str],
    ) -> None:
        """Add each member to the record of its row."""
        if not len(rows):
            return
        listing = self.listing
        contents.members = len(self.unpacked.visible)
        contents.base_mtime = listing.mtimes[0]
        order = np.sort(rows << 32 | np.arange(len(rows))) & 0xFFFFFFFF  # a quick stable argsort
        first_row = int(rows.min())
        counts = np.bincount(rows - first_row)
        starts = np.cumsum(counts) - counts
        leaders = order[starts]
        keys, aliases = self.keys.at(leaders), None
        if len(own := np.flatnonzero(sample_keys.numbers[leaders] != self.keys.numbers[leaders])):
            written = np.full(len(keys), None)
            written[own] = sample_keys.at(leaders[own])
            aliases = written.tolist()
        parts, part_numbers = self._parts(fields)
        layouts = np.empty(len(counts), np.int64)
        for records, positions in by_count(counts):
            distinct, numbers = _distinct_rows(part_numbers[order[positions]])
            ids = [contents.add_layout(tuple(parts[part] for part in row)) for row in distinct]
            layouts[records] = np.array(ids)[numbers]
        spans = np.column_stack([listing.offsets, listing.sizes]).take(order, axis=0)
        mtimes = np.array(listing.mtimes)[order] - contents.base_mtime
        links = self._links(rows - first_row, order, starts) if self.unpacked.links else None
        contents.add_records(
            Records(first_row, layouts, counts, spans, keys, aliases, mtimes, links)
        )

    def _parts(self, fields: Interned[Field | None]) -> tuple[list[Part], Integers]:
        modes, suffixes = np.array(self.listing.modes), self.suffixes
        modes[list(self.unpacked.hidden)] = 0
        table = np.array([fields.numbers, suffixes.numbers, modes, self.listing.headers]).T
        rows, numbers = _distinct_rows(table)
        return [Part(fields.values[f], suffixes.values[s], *rest) for f, s, *rest in rows], numbers

    def _links(
        self, records: Integers, order: Integers, starts: Integers
    ) -> dict[int, dict[int, Link]]:
        places = np.argsort(order)
        by_record: dict[int, dict[int, Link]] = {}
        for member, link in self.unpacked.links.items():
            record = int(records[member])
            by_record.setdefault(record, {})[int(places[member] - starts[record])] = link
        return by_record


def _why_not_a_field(path: str, suffix: str) -> str | None:
    if "__" in path and METADATA_FOLDER.match(path):
        return "files under __MACOSX/ or __meta__/, in no sample"
    if path.startswith(".", path.rfind("/") + 1):
        return "dot files, in no sample"
    return None if suffix else DOTLESS_FILES


def _number_samples(
    members: _Members, keys: Interned[str], is_field: NDArray[np.bool_]
) -> Integers:
    """The sample of each field, numbered by first member."""
    names = [suffix.lower() for suffix in members.suffixes.values]
    key_numbers, suffix_numbers = keys.numbers[is_field], members.suffixes.numbers[is_field]
    if not members.unpacked.hidden - {members.unpacked.top} and len(set(names)) == len(names):
        # No key has a field twice.
        return distinct_codes(key_numbers)[1]
    latest: dict[int, tuple[int, set[str]]] = {}
    samples, total = [], 0
    for key, suffix in zip(key_numbers.tolist(), suffix_numbers.tolist(), strict=True):
        if key not in latest or names[suffix] in latest[key][1]:
            if key in latest:
                members.listing.oddities[REPEATED_KEYS] += 1
            latest[key] = total, set()
            total += 1
        latest[key][1].add(names[suffix])
        samples.append(latest[key][0])
    return np.array(samples, np.int64)


def _count_scattered(samples: Integers) -> int:
    """Those whose fields are in more than one run."""
    steps = np.diff(samples, prepend=-1)
    return int((np.bincount(samples[steps != 0]) > 1).sum()) if (steps < 0).any() else 0


def _distinct_rows(matrix: Integers) -> tuple[list[list[int]], Integers]:
    """`intern` for a matrix of numbers from 0. `np.unique` along an axis is far slower."""
    codes, bound = np.zeros(len(matrix), np.int64), 1
    for column in matrix.T:
        radix = int(column.max()) + 1
        if (bound * radix) >> 62:
            codes, bound = np.unique(codes, return_inverse=True)[1], len(matrix)
        codes, bound = codes * radix + column, bound * radix
    firsts, numbers = distinct_codes(codes)
    return matrix[firsts].tolist(), numbers

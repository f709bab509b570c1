"""From an archive's members to records: samples by WebDataset's rules, then everything else."""

import posixpath
import stat
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.formats import foreign
from indexer.formats.archive import Listing, Unpacked
from indexer.formats.base import HEAD_BYTES, Contents, InnerArchive, Records, ScanStream, by_count
from indexer.formats.key_pattern import KeyPattern, Matched
from indexer.layout import Encoding, Field, Integers, Link, Part
from indexer.names import (
    METADATA_FOLDER,
    Rules,
    Split,
    folder_of,
    split_path,
    stored_keys,
    to_bytes,
    to_text,
    without_dot_slash,
)
from indexer.oddities import Oddity

_T = TypeVar("_T", bound=Hashable)
_INNER_ENDINGS = (".tar", ".zip", ".tdz")


class Interned(NamedTuple, Generic[_T]):
    """A list as its distinct values, by first appearance, and each item's place among them."""

    values: list[_T]
    numbers: Integers

    def at(self, positions: Integers | slice = slice(None)) -> list[_T]:
        return list(map(self.values.__getitem__, self.numbers[positions].tolist()))


def intern(values: list[_T]) -> Interned[_T]:
    first_seen: dict[_T, int] = {}
    firsts = np.fromiter(map(first_seen.setdefault, values, count()), np.int64, len(values))
    return Interned(list(first_seen), np.cumsum(firsts == np.arange(len(values)))[firsts] - 1)


def split_paths(paths: list[str], split: Split) -> tuple[Interned[str], Interned[str]]:
    """Keys and suffixes.

    Most shards repeat one run of suffixes, so that only a path of each run needs splitting.
    """
    first_key = split_path(paths[0], split)[0] if paths else ""
    period = next((n for n, p in enumerate(paths) if split_path(p, split)[0] != first_key), 1)
    cycle = [split_path(path, split)[1] for path in paths[:period]]
    # Directories come last, unless the archive lists them.
    end = len(paths) - next((n for n, p in enumerate(reversed(paths)) if "." in p), len(paths))
    leaders = _keys(paths[:end:period], cycle[0], split) if all(cycle) and end else []
    is_cyclic = leaders and all(
        f"{suffix}\0".join([*leaders, ""]) == "\0".join([*paths[at:end:period], ""])
        for at, suffix in enumerate(cycle)
    )
    if not is_cyclic:
        keys, suffixes = map(intern, _split_each(paths, split))
        return keys, suffixes
    runs, places = np.divmod(np.arange(end), period)
    return (
        _spread(leaders, runs, then=paths[end:]),
        _spread(cycle, places, then=[""] * (len(paths) - end)),
    )


def _keys(paths: list[str], likely_suffix: str, split: Split) -> list[str]:
    """If all end in the suffix and have no other dot, either way of splitting cuts there."""
    joined = "\0".join([*paths, ""])
    keys = joined.split(f"{likely_suffix}\0")[:-1]
    is_sure = len(keys) == len(paths) and joined.count(".") == len(paths) * likely_suffix.count(".")
    return keys if is_sure else _split_each(paths, split)[0]


def _spread(values: list[str], positions: Integers, then: list[str]) -> Interned[str]:
    """The values at these positions, followed by `then`."""
    distinct, numbers = intern(values + then)
    return Interned(distinct, np.concatenate([numbers[positions], numbers[len(values) :]]))


def _split_each(paths: list[str], split: Split) -> tuple[list[str], list[str]]:
    """By putting a separator into all of them at once."""
    text = np.frombuffer(to_bytes("\0".join(["", *paths, ""])), np.uint8)
    ends = np.flatnonzero(text == 0)[1:]
    borders = np.flatnonzero((text == 0) | (text == ord("/")))
    name_starts = borders[borders.searchsorted(ends) - 1]
    dots = np.concatenate([[-1], np.flatnonzero(text == ord(".")), [len(text)]])
    cuts = dots[dots.searchsorted(name_starts) if split == "first" else dots.searchsorted(ends) - 1]
    cuts = np.where((name_starts < cuts) & (cuts < ends), cuts, ends)
    pieces = to_text(np.insert(text, cuts, 0).tobytes()).split("\0")
    return pieces[1:-1:2], pieces[2:-1:2]


def group_samples(stream: ScanStream, listing: Listing, rules: Rules) -> Contents:
    """The contents of a tar or plain zip."""
    members = _Members(Unpacked(listing), rules.split)
    contents = Contents(oddities=listing.oddities)
    is_field = members.find_fields(needs_dot=not rules.key)
    if not members.unpacked.has_tidy_names and not stream.has_format_1_rules:
        members.leave_out_dot_folders(is_field)
    inner = members.set_archives_apart(stream, is_field) if rules.recursive else []
    if rules.key:
        rows = _group_by_pattern(contents, members, is_field, KeyPattern(rules.key), stream.name)
    else:
        rows = _group_by_dots(contents, members, is_field)
    contents.inner = [
        InnerArchive(members.unpacked.paths[m], int(rows[m]), listing.offsets[m], listing.sizes[m])
        for m in inner
    ]
    return contents


def _group_by_dots(
    contents: Contents, members: "_Members", is_field: NDArray[np.bool_]
) -> Integers:
    """Gives each member's row. A sample's record also stands for its members in the mount."""
    sample_keys = members.sample_keys()
    samples = _number_samples(members, sample_keys, is_field)
    contents.samples = int(samples.max(initial=-1)) + 1
    if scattered := _count_scattered(samples):
        contents.oddities[Oddity.SCATTERED_SAMPLES] = scattered

    rows = contents.samples + np.cumsum(~is_field) - 1
    rows[is_field] = samples
    suffixes, suffix_numbers = members.suffixes
    fields = [None, *(Field((suffix[1:].lower(),), Encoding.FILE) for suffix in suffixes)]
    field_numbers = np.where(is_field, suffix_numbers + 1, 0)
    members.add_to(contents, rows, Interned(fields, field_numbers), sample_keys)
    return np.asarray(rows)


def _group_by_pattern(
    contents: Contents,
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
    contents: Contents, unpacked: Unpacked, samples: list[list[Matched]]
) -> Records:
    """Their parts are not in the mount, and link to the members that have their bytes."""
    listing = unpacked.listing
    kinds = intern([tuple((m.field, listing.headers[m.member]) for m in s) for s in samples])
    layouts = [
        contents.add_layout(tuple(Part(Field((n,), Encoding.FILE), header=h) for n, h in kind))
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
    contents: Contents, unpacked: Unpacked, split: Split, described: Mapping[str, Field]
) -> None:
    """Add an archive's members for the mount alone, after samples that were found otherwise."""
    members = _Members(unpacked, split)
    rows = contents.samples + np.arange(len(unpacked.paths))
    members.add_to(contents, rows, intern(list(map(described.get, unpacked.paths))), members.keys)
    contents.oddities += unpacked.listing.oddities


class _Members:
    def __init__(self, unpacked: Unpacked, split: Split) -> None:
        self.unpacked, self.listing, self.split = unpacked, unpacked.listing, split
        self.keys, self.suffixes = split_paths(unpacked.paths, split)

    def find_fields(self, *, needs_dot: bool) -> NDArray[np.bool_]:
        """Which members belong to a sample. Counts the files that do not."""
        listing, paths = self.listing, self.unpacked.paths
        is_field = np.asarray(np.array(listing.modes) >> 12 == stat.S_IFREG >> 12)
        for member, link in self.unpacked.links.items():
            is_field[member] = bool(link.member)
            if not link.member:
                listing.oddities[Oddity.BROKEN_SYMLINKS] += 1
        suffixes, numbers = self.suffixes
        may_be_odd = [not suffix or not self.unpacked.has_tidy_names for suffix in suffixes]
        for member in np.flatnonzero(is_field & np.array(may_be_odd, bool)[numbers]).tolist():
            cause = _why_not_a_field(paths[member], suffixes[int(numbers[member])])
            if cause and (needs_dot or cause is not Oddity.DOTLESS_FILES):
                is_field[member] = False
                listing.oddities[cause] += 1
        return is_field

    def leave_out_dot_folders(self, is_field: NDArray[np.bool_]) -> None:
        """Except those that all files share, as in an archive of `~/.cache/data`."""
        paths = self.unpacked.paths
        dotted = [m for m in np.flatnonzero(is_field).tolist() if "/." in f"/{paths[m]}"]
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
                self.listing.oddities[Oddity.DOT_FOLDER_FILES] += 1

    def set_archives_apart(self, stream: ScanStream, is_field: NDArray[np.bool_]) -> list[int]:
        """The members that are shards. Each is then in no sample, and a folder in the mount."""
        listing, unpacked, inner = self.listing, self.unpacked, []
        for member in np.flatnonzero(is_field).tolist():
            is_own = member not in unpacked.hidden and member not in unpacked.links
            if is_own and unpacked.paths[member].lower().endswith(_INNER_ENDINGS):
                head = stream.read(listing.offsets[member], min(HEAD_BYTES, listing.sizes[member]))
                if not foreign.is_torch_checkpoint(head):
                    is_field[member], listing.modes[member] = False, stat.S_IFDIR | 0o755
                    inner.append(member)
        return inner

    def sample_keys(self) -> Interned[str]:
        """Keys keep the `/` or `..` that paths in the mount lose."""
        if self.unpacked.has_tidy_names:
            return self.keys
        keys = self.keys.at()
        for member, name in enumerate(self.listing.names):
            if name.removeprefix("./") != self.unpacked.paths[member]:
                keys[member] = split_path(without_dot_slash(name), self.split)[0]
        return intern(keys)

    def add_to(
        self,
        contents: Contents,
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
        order = np.argsort(rows, kind="stable")
        first_row = int(rows.min())
        counts = np.bincount(rows - first_row)
        starts = np.cumsum(counts) - counts
        keys = self.keys.at(order[starts])
        aliases = None
        if sample_keys is not self.keys:
            written = zip(sample_keys.at(order[starts]), keys, strict=True)
            aliases = [alias if alias != key else None for alias, key in written]
        parts, part_numbers = self._parts(fields)
        layouts = np.empty(len(counts), np.int64)
        for records, positions in by_count(counts):
            distinct, numbers = _distinct_rows(part_numbers[order[positions]])
            ids = [contents.add_layout(tuple(parts[part] for part in row)) for row in distinct]
            layouts[records] = np.array(ids)[numbers]
        spans = np.column_stack([listing.offsets, listing.sizes])[order]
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


def _why_not_a_field(path: str, suffix: str) -> Oddity | None:
    if "__" in path and METADATA_FOLDER.match(path):
        return Oddity.METADATA_FILES
    if path.startswith(".", path.rfind("/") + 1):
        return Oddity.DOT_FILES
    return None if suffix else Oddity.DOTLESS_FILES


def _number_samples(
    members: _Members, keys: Interned[str], is_field: NDArray[np.bool_]
) -> Integers:
    """The sample of each field, numbered by first member."""
    names = [suffix.lower() for suffix in members.suffixes.values]
    key_numbers, suffix_numbers = keys.numbers[is_field], members.suffixes.numbers[is_field]
    if not members.unpacked.hidden - {members.unpacked.top} and len(set(names)) == len(names):
        # No key has a field twice.
        return key_numbers if is_field.all() else intern(key_numbers.tolist()).numbers
    latest: dict[int, tuple[int, set[str]]] = {}
    samples, total = [], 0
    for key, suffix in zip(key_numbers.tolist(), suffix_numbers.tolist(), strict=True):
        if key not in latest or names[suffix] in latest[key][1]:
            if key in latest:
                members.listing.oddities[Oddity.REPEATED_KEYS] += 1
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
    _, firsts, numbers = np.unique(codes, return_index=True, return_inverse=True)
    return matrix[firsts].tolist(), numbers

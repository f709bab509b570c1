"""The files, folders and links of archives by path, and the bytes at any place in a shard."""

import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import TypeAlias

import numpy as np

from indexer.batch import in_chunks
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.errors import StaleShardError
from indexer.key_pattern import KeyPattern
from indexer.names import normalise, split_path
from indexer.reading.keys import Location
from indexer.reading.shards import OpenShards, StoredBytes
from indexer.reading.subsets import Subset
from indexer.records import Record
from indexer.schema import Field, Integers, Kind
from indexer.storage.extents import INDIRECT
from indexer.storage.locations import is_local

_ROWS_AT_ONCE = 4096
# `cat.0.jpg` to `cat.12499.jpg` are one record, which is too long to parse for each of them.
_MANY_PARTS, _CACHED_KEYS = 32, 16


@dataclass(slots=True)  # quicker than a NamedTuple, both to make and to read
class Member:
    """A file, folder or link of an archive."""

    path: str
    mode: int
    mtime: int
    shard: int
    row: int
    offset: int
    size: int
    field: Field | None
    link_text: str

    @property
    def is_tensor(self) -> bool:
        return self.field is not None and self.field.kind == Kind.TENSOR


_Filter: TypeAlias = Callable[[Member], bool] | None


class _MemberTable:
    """The members that pass a filter. A shard of None stands for all, laid over one another."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._base_mtime = cache(lambda shard: catalog.shard(shard).base_mtime)
        self._long_records: dict[tuple[int | None, str], dict[str, Member]] = {}

    def of(self, record: Record) -> list[Member]:
        """The parts of a record that are members."""
        shard, row, key, layout, spans, mtimes, links = record
        base = self._base_mtime(shard)
        return [
            Member(
                key + suffix, mode, base + mtimes[at], shard, row, spans[2 * at],
                spans[2 * at + 1], field, links[at].text if at in links else "",
            )
            for at, (field, suffix, mode, _) in enumerate(layout)
            if mode
        ]  # fmt: skip

    def find(self, shard: int | None, path: str, passes: _Filter) -> Member | None:
        winner = self.siblings(shard, path).get(path)
        if winner and passes and not passes(winner):
            return self._winners(self._with_key(shard, path), passes).get(path)
        return winner

    def siblings(self, shard: int | None, path: str) -> dict[str, Member]:
        """The members that have the same key as a path, by their own paths."""
        key = split_path(path, self._catalog.options.split)[0]
        by_path = self._long_records.get((shard, key))
        if by_path is None:
            records = self._with_key(shard, path)
            by_path = self._winners(records, None)
            if sum(len(record.layout) for record in records) > _MANY_PARTS:
                if len(self._long_records) >= _CACHED_KEYS:
                    self._long_records.clear()
                self._long_records[shard, key] = by_path
        return by_path

    def in_folder(self, shard: int | None, folder: str, passes: _Filter) -> Iterator[Member]:
        records = self._catalog.records_in(shard, folder)
        if shard is None:
            for _, alike in groupby(records, lambda record: record.key):
                yield from self._winners(alike, passes).values()
        else:
            for record in records:
                yield from filter(passes, self.of(record))

    def _with_key(self, shard: int | None, path: str) -> list[Record]:
        key = split_path(path, self._catalog.options.split)[0]
        return self._catalog.records_with_key(shard, key)

    def _winners(self, records: Iterable[Record], passes: _Filter) -> dict[str, Member]:
        """The last shard wins, and a directory beats a file."""
        winners: dict[str, Member] = {}
        for record in sorted(records, key=lambda record: (record.shard, record.row)):
            for member in filter(passes, self.of(record)):
                rival = winners.get(member.path)
                if not rival or stat.S_ISDIR(member.mode) or not stat.S_ISDIR(rival.mode):
                    winners[member.path] = member
        return winners


Place: TypeAlias = tuple[int, int, int]  # a shard's number, a row, and an offset


class Members:
    """What the mount shows of an index. A shard of None stands for all, laid over one another.

    Attributes:
        version: Of a shard. It is the same in two builds only if the shard's bytes are.
    """

    def __init__(self, shards: OpenShards, chosen: Subset | None = None) -> None:
        self._shards, self._table = shards, _MemberTable(shards.catalog)
        self._chosen = None if chosen is None else _Chosen(shards, self._table, chosen)
        self.version = cache(lambda shard: hash(shards[shard].row))

    def of_samples(self, chosen: Subset) -> "Members":
        """Only these samples' files, and the folders that lead to them."""
        return Members(self._shards, chosen)

    # By path

    def find(self, shard: int | None, path: str) -> Member | None:
        member = self._table.find(shard, path, self._filter(shard))
        return member and self._shown(member, shard)

    def find_tensor(self, shard: int | None, stem: str) -> Member | None:
        """The tensor whose bytes are at this path, with whichever extension."""
        tensors = (m for m in self._table.siblings(shard, f"{stem}.npy").values() if m.is_tensor)
        return next((m for m in tensors if m.path.rpartition(".")[0] == stem), None)

    def in_folder(self, shard: int | None, folder: str) -> Iterator[Member]:
        """Always in the same order, and never all in memory at once."""
        for member in self._table.in_folder(shard, folder, self._filter(shard)):
            if stat.S_ISREG(member.mode):
                yield member
            elif shown := self._shown(member, shard):
                yield shown

    def inner_shard(self, member: Member) -> int | None:
        """An archive that is a shard of its own is recorded as a folder that has bytes."""
        if not (stat.S_ISDIR(member.mode) and member.size):
            return None
        outer = self._shards[member.shard].row.name
        return self._shards.catalog.shard_named(f"{outer}/{member.path}")

    def has_shard(self, name: str) -> bool:
        """Whether any of a shard is shown."""
        return not self._chosen or name in self._chosen.paths_to_shards

    def paths(self, location: Location) -> list[str]:
        """Where a sample's bytes are in the mount's `shards` view."""
        catalog = self._shards.catalog
        shard = self._shards[int(catalog.place(np.array([location.index]))[0][0])]
        if not shard.row.members:
            return [f"{location.shard}/{location.row}"]
        if not shard.format.has_keys:  # each of its files holds a part of every sample
            return [location.shard]
        (record,) = catalog.records(shard.number, [location.row])
        paths = [member.path for member in self._table.of(record)]
        paths = paths or [link.member for link in record.links.values()]
        return [f"{location.shard}/{path}" for path in paths]

    def _filter(self, shard: int | None) -> _Filter:
        if self._chosen is None:
            return None
        return self._chosen.has_member if shard is None else self._chosen.has_member_or_shard

    def _shown(self, member: Member, shard: int | None) -> Member | None:
        if shard is None and self.inner_shard(member) is not None:
            return None  # its files are at the top, like any other shard's
        is_link = stat.S_ISLNK(member.mode)
        if is_link and self._chosen and self._shards[member.shard].format.has_keys:
            # What it leads to may belong to a sample that is left out.
            return replace(member, mode=stat.S_IFREG | 0o444)
        return member

    # By place

    def place_of(self, value: object) -> Place | None:
        """Of a value of `Snapshot.read_lazily`, if it is a span of its shard."""
        if not isinstance(value, StoredBytes):
            return None
        return value.shard.number, value.row, value.offset

    def check(self, place: Place, size: int) -> None:
        """Raises unless the shard is still the one that was indexed."""
        try:
            self._check(place, size)
        except StaleShardError:
            self._shards[place[0]].close()  # it may have been touched, or restored
            self._check(place, size)

    def read(self, place: Place, start: int, size: int) -> bytes:
        shard, row, offset = place
        return self._shards[shard].read(row, offset + start, size)

    def read_many(
        self, shard: int, rows: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        """Of one shard, with no `check` before it."""
        opened, distinct = self._shards[shard], sorted(set(rows))
        try:
            return opened.stream_for(distinct).read_many(offsets, sizes)
        except StaleShardError:
            opened.close()
            return opened.stream_for(distinct).read_many(offsets, sizes)

    def is_cheap(self, place: Place) -> bool:
        """Whether reading there is sure to download and decompress nothing."""
        shard, _, offset = place
        return offset < INDIRECT and shard in self._plain_shards

    def _check(self, place: Place, size: int) -> None:
        shard, row, offset = place
        stream = self._shards[shard].stream_for((row,))
        stream.origin.check()
        if offset >= INDIRECT:  # in a directory shard, only reading checks the file
            stream.read(offset, min(size, 1))

    @cached_property
    def _plain_shards(self) -> set[int]:
        return {
            number
            for number, row in enumerate(self._shards.catalog.shards())
            if row.inflated_size is None and not row.inside and is_local(self._shards.location(row))
        }


class _Chosen:
    """Which members belong to some samples. It keeps no object for any of them."""

    def __init__(self, shards: OpenShards, table: _MemberTable, chosen: Subset) -> None:
        self._shards, self._table, self._chosen = shards, table, chosen
        self._bits = chosen.words.tobytes()
        self._starts: list[int] = shards.catalog.starts.tolist()
        self._counts: list[int] = np.diff(chosen.count_below(shards.catalog.starts)).tolist()
        self._hashes: dict[int, Integers] = {}
        rows = zip(shards.catalog.shards(), self._counts, strict=True)
        self.paths_to_shards = {p for row, count in rows if count for p in _with_folders(row.name)}

    def has_member_or_shard(self, member: Member) -> bool:
        """Or whether it is, or leads to, an inner archive that has a chosen sample."""
        path = f"{self._shards[member.shard].row.name}/{member.path}"
        return path in self.paths_to_shards or self.has_member(member)

    def has_member(self, member: Member) -> bool:
        """Whether it is a chosen sample's file, or a folder above one of its own shard."""
        if not self._counts[member.shard]:
            return False
        shard = self._shards[member.shard]
        if not shard.format.has_keys:  # each of its files holds a part of every sample
            return True
        if member.row < shard.row.samples and not stat.S_ISDIR(member.mode):
            number = self._starts[member.shard] + member.row
            return bool(self._bits[number >> 3] >> (number & 7) & 1) and member.field is not None
        return _is_among(self._path_hashes(member.shard), member.path)

    def _path_hashes(self, shard: int) -> Integers:
        """Of the chosen samples' folders and, under `--key`, of their files."""
        if shard not in self._hashes:
            is_by_pattern = bool(self._shards.catalog.options.key)
            pieces = self._matched_files(shard) if is_by_pattern else self._folders(shard)
            self._hashes[shard] = _sorted_hashes(
                {above for path in paths for above in _with_folders(path)} for paths in pieces
            )
        return self._hashes[shard]

    def _folders(self, shard: int) -> Iterator[set[str]]:
        for records in self._chosen_records(shard):
            members = (member for record in records for member in self._table.of(record))
            yield {member.path.rpartition("/")[0] for member in members if member.field}

    def _matched_files(self, shard: int) -> Iterator[set[str]]:
        """Here files have records of their own, so each is known by its key, field and bytes."""
        catalog = self._shards.catalog
        pattern = KeyPattern(catalog.options.key)
        parts = _sorted_hashes(
            {
                (record.key, part.field.path, offset)
                for record in records
                for part, offset in zip(record.layout, record.spans[::2], strict=True)
                if part.field
            }
            for records in self._chosen_records(shard)
        )

        def is_part(member: Member) -> bool:
            found = pattern.key_and_field(member.path)
            return bool(found and _is_among(parts, (normalise(found[0]), found[1:], member.offset)))

        for records in catalog.records_from(shard, self._shards[shard].row.samples):
            yield {m.path for record in records for m in self._table.of(record) if is_part(m)}

    def _chosen_records(self, shard: int) -> Iterator[list[Record]]:
        first, end = self._starts[shard : shard + 2]
        for some in in_chunks(range(first, end), _ROWS_AT_ONCE):
            numbers = np.arange(some.start, some.stop)
            rows = numbers[self._chosen.holds(numbers)] - first
            yield self._shards.catalog.records(shard, rows.tolist())


def _sorted_hashes(pieces: Iterable[Iterable[object]]) -> Integers:
    """A set of values, in eight bytes for each."""
    hashes = [np.fromiter(map(hash, piece), np.int64) for piece in pieces]
    return np.unique(np.concatenate([np.empty(0, np.int64), *hashes]))


def _is_among(hashes: Integers, value: object) -> bool:
    place = hashes.searchsorted(hash(value))
    return bool(place < len(hashes) and hashes[place] == hash(value))


def _with_folders(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]

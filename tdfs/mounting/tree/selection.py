"""Which files and folders belong to some of an index's samples."""

import stat
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from indexer import Integers, KeyPattern, Member, OpenShards, Record, Subset, members_of, normalise

_ROWS_AT_ONCE = 4096


class Selection:
    """Chosen samples, as the tree asks about them. It keeps a bit for each, and no object."""

    def __init__(self, shards: OpenShards, chosen: Subset) -> None:
        self._shards, self._chosen = shards, chosen
        self._bits = chosen.words.tobytes()
        self._starts: list[int] = shards.catalog.starts.tolist()
        self._counts: list[int] = np.diff(chosen.count_below(shards.catalog.starts)).tolist()
        self._hashes: dict[int, Integers] = {}

    def has_sample(self, number: int) -> bool:
        return bool(self._bits[number >> 3] >> (number & 7) & 1)

    def has_any(self, numbers: range) -> bool:
        before, after = self._chosen.count_below(np.array([numbers.start, numbers.stop]))
        return bool(after > before)

    def has_member(self, member: Member) -> bool:
        """Whether it is a chosen sample's file, or a folder above one of its own shard."""
        if not self._counts[member.shard]:
            return False
        shard = self._shards[member.shard]
        if not shard.format.has_keys:  # each of its files holds a part of every sample
            return True
        if member.row < shard.row.samples and not stat.S_ISDIR(member.mode):
            is_chosen = self.has_sample(self._starts[member.shard] + member.row)
            return is_chosen and member.field is not None
        return _is_among(self._path_hashes(member.shard), member.path)

    def leads_to_shard(self, name: str) -> bool:
        """Whether a path of the `shards` view is, or is above, a shard with a chosen sample."""
        return name in self._paths_to_shards

    @cached_property
    def _paths_to_shards(self) -> set[str]:
        rows = zip(self._shards.catalog.shards(), self._counts, strict=True)
        return {path for row, count in rows if count for path in _with_folders(row.name)}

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
            members = (member for record in records for member in members_of(record))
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
            yield {m.path for record in records for m in members_of(record) if is_part(m)}

    def _chosen_records(self, shard: int) -> Iterator[list[Record]]:
        first, end = self._starts[shard : shard + 2]
        for start in range(first, end, _ROWS_AT_ONCE):
            numbers = np.arange(start, min(start + _ROWS_AT_ONCE, end))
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

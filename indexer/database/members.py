"""Finding and listing archive members by path, in one shard or across all."""

import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TypeAlias

from indexer.database.catalog import Catalog
from indexer.names import folder_hash, folder_of, split_path
from indexer.records import Record
from indexer.schema import Field, Kind

_PAGE = 512
# `cat.0.jpg` to `cat.12499.jpg` are one record, which is too long to parse for each of them.
_CROWD, _REMEMBERED_CROWDS = 32, 16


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


Filter: TypeAlias = Callable[[Member], bool] | None


class MemberTable:
    """The members that pass a filter. A shard of None stands for all, laid over one another."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._base_mtime = cache(lambda shard: catalog.shard(shard).base_mtime)
        self._crowded: dict[tuple[int | None, str], dict[str, Member]] = {}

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

    def find(self, shard: int | None, path: str, passes: Filter) -> Member | None:
        winner = self.siblings(shard, path).get(path)
        if winner and passes and not passes(winner):
            return self._winners(self._with_key(shard, path), passes).get(path)
        return winner

    def siblings(self, shard: int | None, path: str) -> dict[str, Member]:
        """The members that have the same key as a path, by their own paths."""
        key = split_path(path, self._catalog.options.split)[0]
        by_path = self._crowded.get((shard, key))
        if by_path is None:
            records = self._with_key(shard, path)
            by_path = self._winners(records, None)
            if sum(len(record.layout) for record in records) > _CROWD:
                if len(self._crowded) >= _REMEMBERED_CROWDS:
                    self._crowded.clear()
                self._crowded[shard, key] = by_path
        return by_path

    def in_folder(self, shard: int | None, folder: str, passes: Filter) -> Iterator[Member]:
        if shard is None:
            for _, records in groupby(self._in_key_order(folder), lambda record: record.key):
                yield from self._winners(records, passes).values()
        else:
            for record in self._in_row_order(shard, folder):
                yield from filter(passes, self.of(record))

    def _with_key(self, shard: int | None, path: str) -> list[Record]:
        key = split_path(path, self._catalog.options.split)[0]
        return self._catalog.records_with_key(shard, key)

    def _winners(self, records: Iterable[Record], passes: Filter) -> dict[str, Member]:
        """The last shard wins, and a directory beats a file."""
        winners: dict[str, Member] = {}
        for record in sorted(records, key=lambda record: (record.shard, record.row)):
            for member in filter(passes, self.of(record)):
                rival = winners.get(member.path)
                if not rival or stat.S_ISDIR(member.mode) or not stat.S_ISDIR(rival.mode):
                    winners[member.path] = member
        return winners

    def _in_row_order(self, shard: int, folder: str) -> Iterator[Record]:
        # The top is left out of `records_by_folder`, since most shards have everything there.
        in_folder = "folder = ? AND folder <> 0" if folder_hash(folder) else "+folder = ?"
        pages = self._catalog.records_from(shard, 0, in_folder, folder_hash(folder), step=_PAGE)
        return (r for page in pages for r in page if folder_of(r.key) == folder)  # hashes collide

    def _in_key_order(self, folder: str) -> Iterator[Record]:
        records = self._catalog.records_by_key(folder_hash(folder), _PAGE)
        return (record for record in records if folder_of(record.key) == folder)

"""Finding and listing archive members by path, in one shard or across all."""

import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from indexer.database.catalog import Catalog
from indexer.database.connection import text_parameter
from indexer.names import folder_hash, folder_of, split_path
from indexer.records import Record
from indexer.schema import Field

_PAGE = 512
_WITH_KEY = "folder = ? AND key = CAST(? AS TEXT) AND id BETWEEN ? AND ?"
_EVERY_ID = 0, (1 << 63) - 1
# `cat.0.jpg` to `cat.12499.jpg` are one record, which is too long to parse for each of them.
_CROWD, _REMEMBERED_CROWDS = 32, 16


@dataclass(slots=True)  # quicker than a NamedTuple, both to make and to read
class Member:
    """A file, folder or link of an archive."""

    path: str
    mode: int
    mtime: int  # less the shard's `base_mtime`
    shard: int
    row: int
    offset: int
    size: int
    field: Field | None
    link_text: str


def members_of(record: Record) -> list[Member]:
    """The parts of a record that the mount shows."""
    shard, row, key, layout, spans, mtimes, links = record
    return [
        Member(
            key + suffix, mode, mtimes[at], shard, row, spans[2 * at], spans[2 * at + 1], field,
            links[at].text if at in links else "",
        )
        for at, (field, suffix, mode, _) in enumerate(layout)
        if mode
    ]  # fmt: skip


def find_member(catalog: Catalog, shard: int | None, path: str) -> Member | None:
    """With no shard, the member that wins when all shards are laid over one another."""
    key = split_path(path, catalog.options.split)[0]
    by_path: dict[str, Member] | None = catalog.crowded_keys.get((shard, key))
    if by_path is None:
        ids = _EVERY_ID if shard is None else catalog.id_range(shard)
        folder = folder_hash(folder_of(path))
        records = catalog.records_where(_WITH_KEY, folder, text_parameter(key), *ids)
        by_path = _winners(records)
        if sum(len(record.layout) for record in records) > _CROWD:
            if len(catalog.crowded_keys) >= _REMEMBERED_CROWDS:
                catalog.crowded_keys.clear()
            catalog.crowded_keys[shard, key] = by_path
    return by_path.get(path)


def find_merged_member(
    catalog: Catalog, path: str, competes: Callable[[Member], bool]
) -> Member | None:
    """The member that wins among those that compete, when all shards are laid over one another."""
    winner = find_member(catalog, None, path)
    if winner is None or competes(winner):
        return winner
    key, folder = split_path(path, catalog.options.split)[0], folder_hash(folder_of(path))
    records = catalog.records_where(_WITH_KEY, folder, text_parameter(key), *_EVERY_ID)
    return _winners(records, competes).get(path)


def members_in(catalog: Catalog, shard: int, folder: str) -> Iterator[Member]:
    first, last = catalog.id_range(shard)
    # The top is left out of `records_by_folder`, since most shards have everything there.
    in_folder = "folder = ? AND folder <> 0" if folder_hash(folder) else "+folder = ?"
    condition = f"{in_folder} AND id BETWEEN ? AND ? ORDER BY id LIMIT {_PAGE}"
    while records := catalog.records_where(condition, folder_hash(folder), first, last):
        for record in records:
            if folder_of(record.key) == folder:  # hashes collide
                yield from members_of(record)
        first = catalog.record_id(records[-1]) + 1


def merged_members_in(
    catalog: Catalog, folder: str, competes: Callable[[Member], bool] | None = None
) -> Iterator[Member]:
    for _, records in groupby(_in_key_order(catalog, folder), lambda record: record.key):
        yield from _winners(records, competes).values()


def _winners(
    records: Iterable[Record], competes: Callable[[Member], bool] | None = None
) -> dict[str, Member]:
    """The last shard wins, and a directory beats a file."""
    winners: dict[str, Member] = {}
    for record in sorted(records, key=lambda record: (record.shard, record.row)):
        for member in filter(competes, members_of(record)):
            rival = winners.get(member.path)
            if not rival or stat.S_ISDIR(member.mode) or not stat.S_ISDIR(rival.mode):
                winners[member.path] = member
    return winners


def _in_key_order(catalog: Catalog, folder: str) -> Iterator[Record]:
    key, after = "", -1
    condition = f"folder = ? AND (key, id) > (CAST(? AS TEXT), ?) ORDER BY key, id LIMIT {_PAGE}"
    while records := catalog.records_where(
        condition, folder_hash(folder), text_parameter(key), after
    ):
        yield from (record for record in records if folder_of(record.key) == folder)
        key, after = records[-1].key, catalog.record_id(records[-1])

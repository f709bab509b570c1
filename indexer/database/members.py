"""Finding and listing archive members by path, in one shard or across all."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass

from indexer.database.catalog import Catalog
from indexer.database.connection import text_parameter
from indexer.database.rows import ROW_BITS
from indexer.layout import Field, Record
from indexer.names import folder_hash, folder_of, split_path

_PAGE = 512

_IN_SHARD = "folder = ? AND key = CAST(? AS TEXT) AND id BETWEEN ? AND ?"
# The last shard wins, and a directory beats a file.
_IN_ANY_SHARD = f"""id = (
    SELECT r.id FROM records AS r CROSS JOIN parts AS p ON p.layout = r.layout
    WHERE r.folder = ? AND r.key = CAST(? AS TEXT) AND p.suffix = CAST(? AS TEXT) AND p.mode
    ORDER BY p.mode >> 12 = {stat.S_IFDIR >> 12} DESC, r.id DESC LIMIT 1
)"""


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
    key, suffix = split_path(path, catalog.options.split)
    place = folder_hash(folder_of(path)), text_parameter(key)
    if shard is None:
        records = catalog.records_where(_IN_ANY_SHARD, *place, text_parameter(suffix))
    else:
        records = catalog.records_where(_IN_SHARD, *place, *catalog.id_range(shard))
    return next((m for record in records for m in members_of(record) if m.path == path), None)


def members_in(catalog: Catalog, shard: int, folder: str) -> Iterator[Member]:
    first, last = catalog.id_range(shard)
    # The top is left out of `records_by_folder`, since most shards have everything there.
    in_folder = "folder = ? AND folder <> 0" if folder_hash(folder) else "+folder = ?"
    condition = f"{in_folder} AND id BETWEEN ? AND ? ORDER BY id LIMIT {_PAGE}"
    while records := catalog.records_where(condition, folder_hash(folder), first, last):
        for record in records:
            if folder_of(record.key) == folder:  # hashes collide
                yield from members_of(record)
        first = _id(records[-1]) + 1


def merged_members_in(catalog: Catalog, folder: str) -> Iterator[Member]:
    winners: dict[str, Member] = {}
    key = None
    for record in _in_key_order(catalog, folder):
        if record.key != key:
            yield from winners.values()
            winners, key = {}, record.key
        for member in members_of(record):
            rival = winners.get(member.path)
            if not rival or stat.S_ISDIR(member.mode) or not stat.S_ISDIR(rival.mode):
                winners[member.path] = member
    yield from winners.values()


def _in_key_order(catalog: Catalog, folder: str) -> Iterator[Record]:
    key, after = "", -1
    condition = f"folder = ? AND (key, id) > (CAST(? AS TEXT), ?) ORDER BY key, id LIMIT {_PAGE}"
    while records := catalog.records_where(
        condition, folder_hash(folder), text_parameter(key), after
    ):
        yield from (record for record in records if folder_of(record.key) == folder)
        key, after = records[-1].key, _id(records[-1])


def _id(record: Record) -> int:
    return record.shard << ROW_BITS | record.row

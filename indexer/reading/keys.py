"""Between sample numbers and keys."""

from typing import NamedTuple, SupportsIndex

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.connection import text_parameter
from indexer.database.rows import ROW_BITS, ROW_MASK
from indexer.errors import SampleKeyError
from indexer.names import folder_hash, folder_of, normalise
from indexer.reading.indices import to_number
from indexer.reading.shard import Shard

_LISTED_IN_ERRORS = 5


class Location(NamedTuple):
    """Where a sample is: its number in the whole dataset, its shard, its row there, and its key."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    shard: str
    row: int
    key: str


def locate(catalog: Catalog, index: SupportsIndex) -> Location:
    number = to_number(index, len(catalog))
    shards, rows = catalog.place(np.array([number]))
    shard, row = catalog.shard(int(shards[0])), int(rows[0])
    key = f"{shard.row.name}/{row}"
    if shard.format.has_keys:
        query = "SELECT coalesce(alias, key) FROM records WHERE id = ?"
        found = catalog.database.rows(query, shard.number << ROW_BITS | row)
        if not found:
            raise catalog.database.damaged(f"sample {number} has no record")
        key = found[0][0]
    return Location(number, shard.row.name, row, key)


def find_all(catalog: Catalog, key: str, shard_name: str | None = None) -> list[Location]:
    """Every sample with this key, in order."""
    places = sorted(_by_stored_key(catalog, key) + _by_shard_and_row(catalog, key))
    found = [
        Location(int(catalog.arrays.starts[number]) + row, shard.row.name, row, key)
        for number, row in places
        if row < (shard := catalog.shard(number)).row.samples and _is_meant(shard, shard_name)
    ]
    # `a.tar` is that shard alone if there is one, and otherwise any `folder/a.tar`.
    return [place for place in found if place.shard == shard_name] or found


def find(catalog: Catalog, key: str, shard_name: str | None = None) -> Location:
    found = find_all(catalog, key, shard_name)
    if not found:
        where = f" in {shard_name}" if shard_name else ""
        raise SampleKeyError(f"{catalog.database.path}: no sample has the key {key!r}{where}")
    if len(found) > 1:
        listed = ", ".join(f"{at.index} in {at.shard}" for at in found[:_LISTED_IN_ERRORS])
        is_one_shard = len({at.shard for at in found}) == 1
        raise SampleKeyError(
            f"{catalog.database.path}: the key {key!r} is ambiguous: {len(found)} samples have it "
            f"({listed}). {'Use' if is_one_shard else 'Name the shard, or use'} a sample's number."
        )
    return found[0]


def _is_meant(shard: Shard, name: str | None) -> bool:
    return name is None or shard.location == name or f"/{shard.row.name}".endswith(f"/{name}")


def _by_stored_key(catalog: Catalog, key: str) -> list[tuple[int, int]]:
    path = normalise(key)
    found = catalog.database.rows(
        "SELECT id, coalesce(alias, key) FROM records WHERE folder = ? AND key = CAST(? AS TEXT)",
        folder_hash(folder_of(path)),
        text_parameter(path),
    )
    written = key.removeprefix("./")
    return [(at >> ROW_BITS, at & ROW_MASK) for at, stored in found if stored == written]


def _by_shard_and_row(catalog: Catalog, key: str) -> list[tuple[int, int]]:
    name, _, row = key.rpartition("/")
    if not row.isdecimal() or len(row) > 18:
        return []
    shards = catalog.database.shard_rows("name = CAST(? AS TEXT) AND samples", text_parameter(name))
    return [(number, int(row)) for number in shards if not catalog.shard(number).format.has_keys]

"""From what users name samples by, numbers and keys, to the samples, and back."""

from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from indexer.batch import to_number
from indexer.database.catalog import Catalog
from indexer.errors import SampleKeyError
from indexer.names import to_text
from indexer.reading.shards import OpenShards, Shard
from indexer.schema import KEY_FIELD, Field

_LISTED_IN_ERRORS = 5


class Location(NamedTuple):
    """Where a sample is: its number in the whole dataset, its shard, its row there, and its key."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    shard: str
    row: int
    key: str


def location_of(shards: OpenShards, index: SupportsIndex) -> Location:
    catalog = shards.catalog
    number = to_number(index, len(catalog))
    places, rows = catalog.place(np.array([number]))
    shard, row = shards[int(places[0])], int(rows[0])
    key = f"{shard.row.name}/{row}"
    if shard.has_keys:
        key = to_text(catalog.keys(shard.number, range(row, row + 1))[0])
    return Location(number, shard.row.name, row, key)


def samples_with_key(shards: OpenShards, key: str, shard_name: str | None = None) -> list[Location]:
    """Every sample with this key, in order."""
    places = sorted(shards.catalog.with_key(key) + _by_shard_and_row(shards, key))
    found = [
        Location(int(shards.catalog.starts[number]) + row, shard.row.name, row, key)
        for number, row in places
        if row < (shard := shards[number]).row.samples and _is_meant(shard, shard_name)
    ]
    # `a.tar` is that shard alone if there is one, and otherwise any `folder/a.tar`.
    return [place for place in found if place.shard == shard_name] or found


def sample_with_key(shards: OpenShards, key: str, shard_name: str | None = None) -> Location:
    found = samples_with_key(shards, key, shard_name)
    if not found:
        where = f" in {shard_name}" if shard_name else ""
        cause = f"no sample has the key {key!r}{where}"
        if any(field.name == (KEY_FIELD,) for field in shards.catalog.fields):
            cause += f". To go by the field {KEY_FIELD}, index with --key-field {KEY_FIELD}"
        raise key_error(shards.catalog, key, cause)
    if len(found) > 1:
        listed = ", ".join(f"{at.index} in {at.shard}" for at in found[:_LISTED_IN_ERRORS])
        is_one_shard = len({at.shard for at in found}) == 1
        raise key_error(
            shards.catalog,
            key,
            f"the key {key!r} is ambiguous: {len(found)} samples have it "
            f"({listed}). {'Use' if is_one_shard else 'Name the shard, or use'} a sample's number.",
        )
    return found[0]


def key_error(catalog: Catalog, key: str, cause: str) -> SampleKeyError:
    error = SampleKeyError(f"{catalog.path}: {cause}")
    error.key = key
    return error


def _is_meant(shard: Shard, name: str | None) -> bool:
    return name is None or shard.location == name or f"/{shard.row.name}".endswith(f"/{name}")


def _by_shard_and_row(shards: OpenShards, key: str) -> list[tuple[int, int]]:
    name, _, row = key.rpartition("/")
    number = shards.catalog.shard_named(name) if row.isdecimal() and len(row) <= 18 else None
    if number is None or not shards[number].row.samples or shards[number].has_keys:
        return []
    return [(number, int(row))]


def error_place(shards: OpenShards, number: int, field: Field | None) -> dict[str, Any]:
    _, _, row, key = location_of(shards, number)
    shard = shards[int(shards.catalog.place(np.array([number]))[0][0])]
    return {
        "shard": shard.location,
        "key": key,
        "row": None if shard.has_keys else row,
        "field": field and "/".join(field.name),
    }

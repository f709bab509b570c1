"""From what users name samples by, numbers and keys, to the samples, and back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from indexer.batch import to_number
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.errors import SampleKeyError
from indexer.names import to_text, without_extensions
from indexer.reading.shards import OpenShards, Shard
from indexer.schema import KEY_FIELD, Field, Integers

_LISTED_IN_ERRORS = 5


class Location(NamedTuple):
    """Where a sample is: its number in the whole dataset, its shard, its row there, and its key."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    shard: str
    row: int
    key: str


class RowKeys:
    """SHARD/ROW has more or fewer folders before it, as the source is spelled, merged or grown."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._names = catalog, dict[str, str]()

    def own(self, key: str) -> str:
        """A key as this index spells it."""
        name, _, row = key.rpartition("/")
        if not name or not row.isdecimal() or not self._paths:
            return key
        if name not in self._names:
            paths = self._paths.get(name.rpartition("/")[2], {})
            found = [
                own for own, ends in paths.items() if any(e.endswith(f"/{name}") for e in ends)
            ]
            if len(found) > 1 and name not in found:
                cause = f"the key {key!r} is ambiguous: it may be in {found[0]} or {found[1]}"
                raise _key_error(self._catalog, key, f"{cause}. Put its folder before it")
            self._names[name] = found[0] if len(found) == 1 else name
        return f"{self._names[name]}/{row}"

    @cached_property
    def _paths(self) -> dict[str, dict[str, tuple[str, str]]]:
        """By file name, and then by name in the index."""
        catalog, paths = self._catalog, dict[str, dict[str, tuple[str, str]]]()
        for row in catalog.shards():
            if row.samples and not catalog.has_keys(row):
                same = paths.setdefault(row.name.rpartition("/")[2], {})
                same[row.name] = f"/{row.name}", catalog.location(row)
        return paths


def numbers_of(old: Catalog, new: Catalog, rewritten_rows: bool) -> Integers:
    """The number that each sample of an earlier build has now, or -1.

    A shard is followed through a rename by its content, and a sample through a repack by its key.
    A row with no key is followed by its place if its shard is compressed, or, with
    `rewritten_rows`, saved again.
    """
    now = np.full(len(old), -1)
    gone, came = ({n: row for n, row in enumerate(c.shards()) if row.samples} for c in (old, new))
    olds, news = dict(gone), dict(came)

    def pairs(same: Callable[[ShardRow], object]) -> Iterator[tuple[int, int]]:
        known = {same(row): number for number, row in came.items()}
        for number in [number for number, row in gone.items() if same(row) in known]:
            if (other := known.pop(same(gone[number]), None)) is not None:
                del gone[number], came[other]
                yield number, other

    def by_row(one: int, other: int) -> None:
        rows = np.arange(min(olds[one].samples, news[other].samples))
        now[old.starts[one] + rows] = new.starts[other] + rows

    def by_key(ones: Iterable[int], others: Iterable[int]) -> None:
        (before, keys), (after, later) = _hashed_keys(old, ones), _hashed_keys(new, others)
        _, here, there = np.intersect1d(keys, later, return_indices=True)
        now[before[here]] = after[there]

    for pair in pairs(lambda row: (row.location, row.size, row.fingerprint)):
        by_row(*pair)
    for pair in pairs(lambda row: (row.samples, row.size, row.fingerprint or row.location)):
        by_row(*pair)
    changed = [dict(gone), dict(came)]
    in_place = list(pairs(lambda row: row.location))
    converted = dict(pairs(lambda row: (without_extensions(row.location), row.samples)))
    by_key(*changed)
    for one, other in [*in_place, *converted.items()]:  # keys may be repeated in other shards
        if old.has_keys(olds[one]):
            by_key([one], [other])
        elif rewritten_rows or one in converted:
            by_row(one, other)
    return now


def _hashed_keys(catalog: Catalog, shards: Iterable[int]) -> tuple[Integers, Integers]:
    """The numbers of the samples that have keys, and a hash of each."""
    numbers, hashes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for shard in shards:
        if catalog.has_keys(row := catalog.shard(shard)):
            numbers.append(catalog.starts[shard] + np.arange(row.samples))
            hashes.append(np.array(list(map(hash, catalog.keys(shard, range(row.samples))))))
    return np.concatenate(numbers), np.concatenate(hashes)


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
    places = shards.catalog.with_key(key)
    is_own = places or shards.catalog.shard_named(key.rpartition("/")[0]) is not None
    spelled = key if is_own else RowKeys(shards.catalog).own(key)  # which looks at every shard
    places = sorted(places + _by_shard_and_row(shards, spelled))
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
        raise _key_error(shards.catalog, key, cause)
    if len(found) > 1:
        listed = ", ".join(f"{at.index} in {at.shard}" for at in found[:_LISTED_IN_ERRORS])
        is_one_shard = len({at.shard for at in found}) == 1
        raise _key_error(
            shards.catalog,
            key,
            f"the key {key!r} is ambiguous: {len(found)} samples have it "
            f"({listed}). {'Use' if is_one_shard else 'Name the shard, or use'} a sample's number.",
        )
    return found[0]


def _key_error(catalog: Catalog, key: str, cause: str) -> SampleKeyError:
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

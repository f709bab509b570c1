"""Dealing samples into parts by a hash, which no other shard has a say in.

Like a shuffle, the hash never changes once released: that would leak test data into training.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer.formats import FORMATS
from indexer.layout import Integers
from indexer.names import to_bytes
from indexer.permutation import scramble
from indexer.reading.catalog import Catalog
from indexer.reading.subsets import Subset
from indexer.tables import ROW_BITS, ShardRow

_ROWS_PER_QUERY = 65_536
_KEYS = "SELECT CAST(coalesce(alias, key) AS BLOB) FROM records WHERE id BETWEEN ? AND ?"


def partition(catalog: Catalog, fractions: Sequence[float], *seed: int) -> list[Subset]:
    edges = np.cumsum(fractions)
    edges /= edges[-1]
    parts = (
        (numbers, edges.searchsorted((hashes >> np.uint64(11)) / 2.0**53, "right"))
        for numbers, hashes in _hashes(catalog, seed)
    )
    return Subset.several(len(catalog), len(fractions), parts)


def _hashes(catalog: Catalog, seed: Sequence[int]) -> Iterator[tuple[Integers, NDArray[np.uint64]]]:
    for number, shard in catalog.database.shard_rows("samples").items():
        salt = _salt(shard, seed)
        for first in range(0, shard.samples, _ROWS_PER_QUERY):
            rows = np.arange(first, min(first + _ROWS_PER_QUERY, shard.samples))
            has_keys = FORMATS[shard.format].has_keys
            names = _key_hashes(catalog, number, rows) if has_keys else rows.astype(np.uint64)
            yield catalog.arrays.starts[number] + rows, scramble(scramble(names) ^ salt)


def _salt(shard: ShardRow, seed: Sequence[int]) -> np.uint64:
    # The folders in a shard's name change when a shard from outside them is added.
    name = to_bytes("/".join([*map(str, seed), shard.name.rpartition("/")[2]]))
    # Without their content, `0/episode.tdz` and `1/episode.tdz` would all be one sample.
    is_nameless = shard.samples == 1 and not FORMATS[shard.format].has_keys
    return np.uint64(xxhash.xxh64_intdigest(name + (shard.fingerprint if is_nameless else b"")))


def _key_hashes(catalog: Catalog, shard: int, rows: Integers) -> NDArray[np.uint64]:
    first, last = (shard << ROW_BITS | int(row) for row in (rows[0], rows[-1]))
    keys = catalog.database.rows(f"{_KEYS} ORDER BY id", first, last)
    if len(keys) != len(rows):
        raise catalog.database.damaged("records are missing")
    return np.fromiter((xxhash.xxh64_intdigest(key) for (key,) in keys), np.uint64, len(keys))

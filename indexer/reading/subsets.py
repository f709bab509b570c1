"""Some of an index's samples, in two bits for each sample of the whole."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.database.rows import ROW_BITS, ROW_MASK, ShardRow, quoted
from indexer.formats import FORMATS
from indexer.layout import FieldName, Integers
from indexer.names import to_bytes
from indexer.permutation import scramble

_WORD_BITS = 64
_ROWS_PER_QUERY = 65_536
_OF_LAYOUTS = """
SELECT id FROM records WHERE id BETWEEN ? AND ? AND layout IN (SELECT value FROM json_each(?))
"""
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)

_KEYS = "SELECT CAST(coalesce(alias, key) AS BLOB) FROM records WHERE id BETWEEN ? AND ?"


class Subset:
    """Sample numbers in ascending order. `words` has a row of 8 bytes for each 64 samples."""

    def __init__(self, words: NDArray[np.uint8]) -> None:
        self.words = words
        counts = _BITS_SET[words].sum(axis=1, dtype=np.int64)
        self._before = np.concatenate([[0], counts.cumsum()])

    @classmethod
    def of(cls, total: int, chunks: Iterable[Integers]) -> "Subset":
        """From numbers below `total`, in any order."""
        return cls.several(total, 1, ((numbers, 0) for numbers in chunks))[0]

    @classmethod
    def several(
        cls, total: int, count: int, chunks: Iterable[tuple[Integers, Integers | int]]
    ) -> list["Subset"]:
        """From numbers, and which of `count` subsets each belongs to."""
        words = np.zeros((count, total // _WORD_BITS + 1, _WORD_BITS // 8), np.uint8)
        for numbers, owners in chunks:
            bits = (1 << (numbers & 7)).astype(np.uint8)
            np.bitwise_or.at(words.reshape(-1), owners * words[0].size + (numbers >> 3), bits)
        return list(map(cls, words))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (zlib.compress(self.words.tobytes(), 1),)

    def __len__(self) -> int:
        return int(self._before[-1])

    def __and__(self, other: "Subset") -> "Subset":
        return Subset(self.words & other.words)

    def __getitem__(self, positions: Integers) -> Integers:
        """The sample number at each position."""
        words = self._before.searchsorted(positions, "right") - 1
        seen = self._bits(words).cumsum(axis=1, dtype=np.uint8)
        bits: Integers = (seen > (positions - self._before[words])[:, None]).argmax(axis=1)
        return words * _WORD_BITS + bits

    def holds(self, numbers: Integers) -> NDArray[np.bool_]:
        bits: Integers = self.words.reshape(-1)[numbers >> 3] >> (numbers & 7) & 1
        return bits.astype(bool)

    def count_below(self, numbers: Integers) -> Integers:
        """For a sample that is in the subset, this is its position."""
        words, bits = np.divmod(numbers, _WORD_BITS)
        lower = self._bits(words) & (np.arange(_WORD_BITS) < bits[:, None])
        counts: Integers = self._before[words] + lower.sum(axis=1, dtype=np.int64)
        return counts

    def _bits(self, words: Integers) -> NDArray[np.uint8]:
        return np.unpackbits(self.words[words], axis=1, bitorder="little")


def _unpickle(compressed: bytes) -> Subset:
    return Subset(np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(-1, _WORD_BITS // 8))


def matching(
    catalog: Catalog,
    condition: str,
    parameters: query.Parameters = (),
    *,
    extra: query.KeyColumns = query.NO_COLUMNS,
) -> Subset:
    """The samples for which an SQL condition on the `samples` view holds."""
    chunks = query.sample_rows(catalog.database, "number", condition, parameters, extra=extra)
    return Subset.of(len(catalog), map(_integers, chunks))


def with_fields(catalog: Catalog, choices: Sequence[frozenset[FieldName]]) -> Subset:
    """The samples that have at least one field of each choice."""

    @cache
    def fits(*layouts: int) -> bool:
        parts = chain.from_iterable(map(catalog.layout, filter(None, layouts)))
        names = {part.field.name for part in parts if part.field}
        return all(choice & names for choice in choices)

    def chunks() -> Iterator[Integers]:
        starts, grids, has_records = catalog.arrays
        for shard, samples in enumerate(np.diff(starts).tolist()):
            used = _layouts_of(catalog, shard) if has_records[shard] else [0]
            fitting = [layout for layout in used if fits(int(grids[shard]), layout)]
            for first in range(0, samples if fitting else 0, _ROWS_PER_QUERY):
                rows = np.arange(first, min(first + _ROWS_PER_QUERY, samples))
                if fitting != used:
                    rows = _rows_with_layouts(catalog, shard, rows, fitting)
                yield starts[shard] + rows

    return Subset.of(len(catalog), chunks())


def _layouts_of(catalog: Catalog, shard: int) -> list[int]:
    sql = "SELECT layout FROM layout_uses WHERE shard = ? AND samples"
    return [layout for (layout,) in catalog.database.rows(sql, shard)]


def _rows_with_layouts(
    catalog: Catalog, shard: int, rows: Integers, layouts: list[int]
) -> Integers:
    first, last = (shard << ROW_BITS | int(row) for row in (rows[0], rows[-1]))
    found = catalog.database.rows(_OF_LAYOUTS, first, last, json.dumps(layouts))
    return _integers(found) & ROW_MASK


def _integers(rows: list[tuple[int]]) -> Integers:
    return np.fromiter(chain.from_iterable(rows), np.int64, len(rows))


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


def read_column(
    catalog: Catalog, name: str, subset: Subset | None, extra: query.KeyColumns
) -> NDArray[Any]:
    """int64 for integers; float64 for other numbers, with NaN for NULL; otherwise objects."""
    values = np.empty(len(catalog if subset is None else subset), object)
    # Without its table, SQLite would take an unknown quoted name for a string.
    selected = f"number, samples.{quoted(name)}"
    for rows in query.sample_rows(catalog.database, selected, extra=extra):
        numbers, found = zip(*rows, strict=True)
        places, chunk = np.array(numbers), np.array(found, object)
        if subset is not None:
            kept = subset.holds(places)
            places, chunk = subset.count_below(places[kept]), chunk[kept]
        values[places] = chunk
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values.astype(np.int64)
    return values.astype(np.float64) if kinds <= {int, float, type(None)} else values

"""Some of an index's samples, in two bits for each sample of the whole."""

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer.batch import in_chunks
from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow, stored_integer
from indexer.names import to_bytes
from indexer.reading.shards import OpenShards, Shard
from indexer.records import Layout
from indexer.schema import FieldName, Integers

_WORD_BITS = 64
_BYTES_PER_TAKE = 4 << 20
_ROWS_PER_QUERY = 65_536
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_SET_BITS = [[bit for bit in range(8) if byte >> bit & 1] for byte in range(256)]
_RUNNING_SUM = np.uint64(0x0101010101010101)  # times this, each byte adds up those below it
# For each byte, where its bits are set, highest first.
_FROM_THE_TOP = np.array(
    [sorted(range(8), key=lambda bit: -(byte & 1 << bit)) for byte in range(256)], np.int64
)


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

    @classmethod
    def of_mask(cls, mask: NDArray[np.bool_]) -> "Subset":
        """From a truth value for each sample of the whole."""
        words = np.zeros((len(mask) // _WORD_BITS + 1, _WORD_BITS // 8), np.uint8)
        packed = np.packbits(mask, bitorder="little")
        words.reshape(-1)[: len(packed)] = packed
        return cls(words)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (zlib.compress(self.words.tobytes(), 1),)

    def __len__(self) -> int:
        return int(self._before[-1])

    def __and__(self, other: "Subset") -> "Subset":
        return Subset(self.words & other.words)

    def __or__(self, other: "Subset") -> "Subset":
        return Subset(self.words | other.words)

    def __sub__(self, other: "Subset") -> "Subset":
        return Subset(self.words & ~other.words)

    def __getitem__(self, positions: Integers) -> Integers:
        """The sample number at each position."""
        if len(positions) > _ROWS_PER_QUERY:  # each takes 64 bytes or more on the way
            return np.concatenate([self[half] for half in np.array_split(positions, 2)])
        words = self._before.searchsorted(positions, "right") - 1
        ranks, own = positions - self._before.take(words), self.words.take(words, axis=0)
        seen = (_BITS_SET.take(own).view("<u8") * _RUNNING_SUM).view(np.uint8)
        places = (seen > ranks.astype(np.uint8)[:, None]).argmax(axis=1)
        chosen = places + np.arange(0, own.size, own.shape[1])
        bits = _FROM_THE_TOP[own.take(chosen), seen.take(chosen) - ranks - 1]
        numbers: Integers = words * _WORD_BITS + places * 8 + bits
        return numbers

    def number_at(self, position: int) -> int:
        """`subset[positions]` for one, where NumPy takes ten times as long."""
        before = self._before.data
        word = bisect_right(before, position) - 1
        rank = position - before[word]
        for place, byte in enumerate(self.words[word].tobytes()):
            bits = _SET_BITS[byte]
            if rank < len(bits):
                return int(word * _WORD_BITS + place * 8 + bits[rank])
            rank -= len(bits)
        raise IndexError(f"there is no position {position} among {len(self)} samples")

    def position_of(self, number: int) -> int | None:
        """None for a sample that is not in the subset."""
        word, bit = divmod(number, _WORD_BITS)
        bits = int.from_bytes(self.words[word].tobytes(), "little")
        below = (bits & (1 << bit) - 1).bit_count()
        return int(self._before[word]) + below if bits >> bit & 1 else None

    def holds(self, numbers: Integers) -> NDArray[np.bool_]:
        bits: Integers = self.words.reshape(-1)[numbers >> 3] >> (numbers & 7) & 1
        return bits.astype(bool)

    def count_below(self, numbers: Integers) -> Integers:
        """For a sample that is in the subset, this is its position."""
        if len(numbers) > _ROWS_PER_QUERY:
            return np.concatenate([self.count_below(half) for half in np.array_split(numbers, 2)])
        words, bits = np.divmod(numbers, _WORD_BITS)
        unpacked = np.unpackbits(self.words[words], axis=1, bitorder="little")
        lower = unpacked & (np.arange(_WORD_BITS) < bits[:, None])
        counts: Integers = self._before[words] + lower.sum(axis=1, dtype=np.int64)
        return counts


def _unpickle(compressed: bytes) -> Subset:
    return Subset(np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(-1, _WORD_BITS // 8))


def having(shards: OpenShards, choices: Sequence[frozenset[FieldName]]) -> Subset:
    """The samples that have at least one field of each choice."""
    catalog = shards.catalog

    @cache
    def fits(layout: Layout) -> bool:
        names = {part.field.name for part in layout if part.field}
        return all(choice & names for choice in choices)

    def rows_of(shard: int, samples: int) -> Iterator[Integers]:
        if catalog.arrays.has_reader[shard]:
            found = (_rows_having(shards[shard], choice) for choice in choices)
            yield reduce(partial(np.intersect1d, assume_unique=True), found, np.arange(samples))
            return
        used = catalog.sample_layouts(shard)
        fitting = [number for number, layout in used.items() if fits(layout)]
        for rows in in_chunks(range(samples if fitting else 0), _ROWS_PER_QUERY):
            if len(fitting) == len(used):
                yield np.arange(rows.start, rows.stop)
            else:
                yield catalog.rows_with_layouts(shard, rows, fitting)

    bounds = enumerate(pairwise(catalog.starts.tolist()))
    chunks = (a + rows for shard, (a, b) in bounds for rows in rows_of(shard, b - a))
    return Subset.of(len(catalog), chunks)


def _rows_having(shard: Shard, names: frozenset[FieldName]) -> Integers:
    """The shard is read only if some of its rows have a field and others may not."""
    samples = shard.row.samples
    counts = [count for field, count in shard.scan().fields.items() if field.name in names]
    if samples in counts or not counts:
        return np.arange(samples if counts else 0)

    def find() -> Integers:
        has_any = np.zeros(samples, bool)
        step = max(1, samples * _BYTES_PER_TAKE // max(1, shard.row.size))
        for rows in in_chunks(np.arange(samples), step):
            for _, _, positions in shard.take(rows, names):
                has_any[rows if positions is None else rows[positions]] = True
        return np.flatnonzero(has_any)

    return shard.found_once(f"rows with {sorted(names)}", find)


def partition(catalog: Catalog, fractions: Sequence[float], *seed: int) -> list[Subset]:
    """Deals samples into parts by a hash, which no other shard has a say in.

    Like a shuffle, the hash never changes once released: that would leak test data into training.
    """
    return parts_by_hash(len(catalog), fractions, _hashes(catalog, seed))


def partition_by(
    catalog: Catalog,
    values: Iterable[tuple[Integers, Sequence[Any]]],
    fractions: Sequence[float],
    *seed: int,
) -> list[Subset]:
    """Deals samples by a hash of their values alone, which come with their numbers.

    Samples with no value have nothing in common, so each goes where `partition` puts it.
    """
    salt = xxhash.xxh64_intdigest("/".join(map(str, seed)).encode())
    lacks_value = np.zeros(len(catalog), bool)

    def hashes() -> Iterator[tuple[Integers, NDArray[np.uint64]]]:
        for numbers, chunk in values:
            texts = list(map(_spelling, chunk))
            has_value = np.array([text is not None for text in texts], bool)
            lacks_value[numbers[~has_value]] = True
            hashed = [xxhash.xxh64_intdigest(text, salt) for text in texts if text is not None]
            yield numbers[has_value], np.array(hashed, np.uint64)

    parts = parts_by_hash(len(catalog), fractions, hashes())
    if not lacks_value.any():
        return parts
    loners, alone = Subset.of_mask(lacks_value), partition(catalog, fractions, *seed)
    return [part | (other & loners) for part, other in zip(parts, alone, strict=True)]


def _spelling(value: Any) -> bytes | None:
    """1, 1.0 and "1" are one value, since a column's type may change as its data grows."""
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        value = stored_integer(int(value))
    return to_bytes(str(value))


def parts_by_hash(
    total: int, fractions: Sequence[float], hashed: Iterable[tuple[Integers, NDArray[np.uint64]]]
) -> list[Subset]:
    edges = np.cumsum(fractions)
    edges /= edges[-1]
    parts = (
        (numbers, edges.searchsorted((hashes >> np.uint64(11)) / 2.0**53, "right"))
        for numbers, hashes in hashed
    )
    return Subset.several(total, len(fractions), parts)


def _hashes(catalog: Catalog, seed: Sequence[int]) -> Iterator[tuple[Integers, NDArray[np.uint64]]]:
    for number, shard in enumerate(catalog.shards()):
        for rows in in_chunks(range(shard.samples), _ROWS_PER_QUERY):
            names = np.arange(rows.start, rows.stop, dtype=np.uint64)
            numbers = catalog.starts[number] + names.astype(np.int64)
            if catalog.has_keys(shard):
                names[:] = list(map(xxhash.xxh64_intdigest, catalog.keys(number, rows)))
            yield numbers, scramble(scramble(names) ^ _salt(catalog, shard, seed))


def _salt(catalog: Catalog, shard: ShardRow, seed: Sequence[int]) -> np.uint64:
    # The folders in a shard's name change when a shard from outside them is added.
    name = to_bytes("/".join([*map(str, seed), shard.name.rpartition("/")[2]]))
    # Without their content, `0/episode.tdz` and `1/episode.tdz` would all be one sample.
    is_nameless = shard.samples == 1 and not catalog.has_keys(shard)
    return np.uint64(xxhash.xxh64_intdigest(name + (shard.fingerprint if is_nameless else b"")))


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: each bit of a result depends on every bit of its value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)

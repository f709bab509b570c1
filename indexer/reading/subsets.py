"""Some of an index's samples, in two bits for each sample of the whole."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.layout import Integers
from indexer.reading import query
from indexer.reading.catalog import Catalog

_WORD_BITS = 64
_ROWS_PER_FETCH = 16_384
_BITS_SET = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Subset:
    """Sample numbers in ascending order. `words` has a row of 8 bytes for each 64 samples."""

    def __init__(self, words: NDArray[np.uint8]) -> None:
        self.words = words
        counts = _BITS_SET[words].sum(axis=1, dtype=np.int64)
        self._before = np.concatenate([[0], counts.cumsum()])

    @classmethod
    def of(cls, total: int, chunks: Iterable[Integers]) -> "Subset":
        """From numbers below `total`, in any order."""
        words = np.zeros((total // _WORD_BITS + 1, _WORD_BITS // 8), np.uint8)
        for numbers in chunks:
            np.bitwise_or.at(words.reshape(-1), numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
        return cls(words)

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

    def count_below(self, numbers: Integers) -> Integers:
        """For a sample that is in the subset, this is its position."""
        words, bits = np.divmod(numbers, _WORD_BITS)
        lower = self._bits(words) & (np.arange(_WORD_BITS) < bits[:, None])
        counts: Integers = self._before[words] + lower.sum(axis=1, dtype=np.int64)
        return counts

    def _bits(self, words: Integers) -> NDArray[np.uint8]:
        return np.unpackbits(self.words[words], axis=1, bitorder="little")


def matching(
    catalog: Catalog, condition: str, parameters: Sequence[Any] | Mapping[str, Any] = ()
) -> Subset:
    """The samples for which an SQL condition on the `samples` view holds."""

    def chunks() -> Iterator[Integers]:
        sql = f"SELECT number FROM samples WHERE (\n{condition}\n)"  # it may end in a comment
        with query.run(catalog.database, sql, parameters) as cursor:
            while rows := cursor.fetchmany(_ROWS_PER_FETCH):
                yield np.fromiter(chain.from_iterable(rows), np.int64, len(rows))

    return Subset.of(len(catalog), chunks())

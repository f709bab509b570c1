"""Pairing the samples of two indexes by key.

Both sides' keys are dealt into piles in a temporary file, equal keys to the same pile. Each pile
fits in memory, where the keys themselves are compared, so no hash ever stands in for a key.
"""

import pickle
import tempfile
from collections.abc import Iterator
from itertools import pairwise, repeat
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.errors import QueryError, reason
from indexer.names import to_text
from indexer.reading.subsets import Subset
from indexer.schema import Integers

NO_PARTNER = -1

_KEYS_IN_MEMORY = 1 << 17


def find_partners(
    left: Catalog, left_subset: Subset | None, right: Catalog, right_subset: Subset | None
) -> NDArray[Any]:
    """For each sample of the whole left index, the place in the right subset of its key."""
    partners = np.full(len(left), NO_PARTNER, np.int32 if len(right) < 1 << 31 else np.int64)
    count = len(right if right_subset is None else right_subset) // _KEYS_IN_MEMORY + 1
    try:
        with tempfile.TemporaryFile() as file:
            rights = _deal(right, right_subset, count, file)
            lefts = _deal(left, left_subset, count, file)
            for left_pile, right_pile in zip(lefts, rights, strict=True):
                by_key = _by_key(right, right_subset, _take(file, right_pile))
                for numbers, keys in _take(file, left_pile):
                    partners[numbers] = list(map(by_key.get, keys, repeat(NO_PARTNER)))
    except OSError as error:
        cause = f"cannot keep the keys of a join in the temporary folder (TMPDIR): {reason(error)}"
        raise QueryError(f"{left.path}: {cause}") from None
    return partners


def _deal(catalog: Catalog, subset: Subset | None, count: int, file: IO[bytes]) -> list[list[int]]:
    """For each pile, the offsets in the file at which its pieces start."""
    piles: list[list[int]] = [[] for _ in range(count)]
    for numbers, chunk in query.key_chunks(catalog, _KEYS_IN_MEMORY):
        owners = np.fromiter(map(hash, chunk), np.int64, len(chunk)) % count
        order = owners.argsort(kind="stable")
        if subset is not None:
            order = order[subset.holds(numbers[order])]
        keys, edges = np.array(chunk, object), owners[order].searchsorted(np.arange(count + 1))
        for pile, (start, stop) in zip(piles, pairwise(edges.tolist()), strict=True):
            if len(own := order[start:stop]):
                pile.append(file.tell())
                pickle.dump((numbers[own], keys[own].tolist()), file)
    return piles


def _take(file: IO[bytes], pile: list[int]) -> Iterator[tuple[Integers, list[bytes]]]:
    for offset in pile:
        file.seek(offset)
        yield pickle.load(file)


def _by_key(
    catalog: Catalog, subset: Subset | None, pieces: Iterator[tuple[Integers, list[bytes]]]
) -> dict[bytes, int]:
    by_key: dict[bytes, int] = {}
    for numbers, keys in pieces:
        places = numbers if subset is None else subset.count_below(numbers)
        kept = np.array(list(map(by_key.setdefault, keys, places.tolist())))
        for at in np.flatnonzero(kept != places)[:1]:
            twins = np.array([kept[at], places[at]])
            raise _repeated(catalog, to_text(keys[at]), twins if subset is None else subset[twins])
    return by_key


def _repeated(catalog: Catalog, key: str, numbers: Integers) -> QueryError:
    shards, rows = catalog.place(numbers)
    places = zip(shards.tolist(), rows.tolist(), strict=True)
    listed = " and ".join(f"row {row} of {catalog.shard(shard).name}" for shard, row in places)
    error = QueryError(
        f"{catalog.path}: the key {key!r} is repeated on the right of a join, in {listed}. "
        "Leave one out with `where` or `exclude`"
    )
    error.key = key
    return error

"""Matching many keys at once with an index's samples, for `select`, `exclude` and `join`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.database.catalog import Catalog
from indexer.database.key_join import RepeatedKeyError, samples_with_keys
from indexer.errors import QueryError
from indexer.reading.keys import RowKeys
from indexer.reading.passes import digest_of, remembered
from indexer.reading.subsets import Subset
from indexer.schema import Integers


def with_keys(catalog: Catalog, keys: Sequence[str]) -> tuple[Subset, list[str]]:
    distinct = list(dict.fromkeys(map(RowKeys(catalog).own, keys)))
    is_unknown = np.ones(len(distinct), bool)

    def found() -> Iterator[Integers]:
        for numbers, places in samples_with_keys(catalog, [distinct]):
            is_unknown[places] = False
            yield numbers

    return Subset.of(len(catalog), found()), list(compress(distinct, is_unknown))


def partners(
    left: Catalog,
    subset: Subset | None,
    right: Catalog,
    right_subset: Subset | None,
    right_keys: Iterable[Sequence[str]],
) -> NDArray[Any]:
    """`right_keys` are not read if the cache has the answer."""
    dtype = np.int32 if len(right) < 1 << 31 else np.int64

    def find() -> NDArray[Any]:
        found: NDArray[Any] = np.full(len(left), -1, dtype)
        try:
            for numbers, places in samples_with_keys(left, right_keys):
                is_in = True if subset is None else subset.holds(numbers)
                found[numbers] = np.where(is_in, places, -1)
        except RepeatedKeyError as error:
            raise _repeated(right, right_subset, *error.args) from None
        return found

    question = "partners", digest_of(subset), right.build_id, digest_of(right_subset)
    return remembered(left, question, dtype, find)


def _repeated(catalog: Catalog, subset: Subset | None, key: str, *places: int) -> QueryError:
    twins = np.array(places) - 1
    shards, rows = catalog.place(twins if subset is None else subset[twins])
    names = (catalog.shard(shard).name for shard in shards.tolist())
    listed = " and ".join(f"row {row} of {name}" for row, name in zip(rows, names, strict=True))
    error = QueryError(
        f"{catalog.path}: the key {key!r} is repeated on the right of a join, "
        f"in {listed}. Leave one out with `where` or `exclude`"
    )
    error.key = key
    return error

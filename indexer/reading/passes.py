"""The results of passes over a large index, which ranks and restarts share through the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from indexer.database.catalog import Catalog
from indexer.reading.subsets import Subset
from indexer.storage.cache import Cache

_FEWEST_SAMPLES = 100_000  # below which a pass is too quick to be worth a file


def remembered(
    catalog: Catalog, question: object, dtype: DTypeLike, find: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    """Flat and read-only. The `repr` of `question` names all else that it depends on, if it can."""
    if question is None or len(catalog) < _FEWEST_SAMPLES:
        return find().ravel()
    key = f"pass {catalog.build_id} {question!r}"
    return np.frombuffer(Cache.for_results().mapped(key, lambda: find().ravel().data), dtype)


def remembered_subsets(
    catalog: Catalog, question: object, find: Callable[[], list[Subset]]
) -> list[Subset]:
    words = remembered(catalog, question, np.uint8, lambda: np.stack([s.words for s in find()]))
    return list(map(Subset, words.reshape(-1, len(catalog) // 64 + 1, 8)))


def digest_of(subset: Subset | None) -> str:
    return "all" if subset is None else xxhash.xxh3_128_hexdigest(subset.words.tobytes())

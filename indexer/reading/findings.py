"""Numbers that are worked out from a shard's values, and kept in the disk cache."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from indexer.reading.shards import Shard
from indexer.schema import Integers
from indexer.storage.cache import Cache


def found_once(shard: Shard, question: str, find: Callable[[], Integers]) -> Integers:
    """What `find` gives for this version of a shard. Of ranks that ask together, one calls it."""
    answer = cache(lambda: find().astype("<i8").tobytes())

    def chunks() -> Iterator[bytes]:
        yield answer()

    row = shard.row
    key = f"finding {shard.location!r} {row.stamp} {row.samples} {row.ring} {question}"
    try:
        entry = Cache().ensure(key, chunks())
        (stored,) = entry.read_many([0], [entry.size])
    except OSError:
        stored = answer()
    return np.frombuffer(stored, "<i8")

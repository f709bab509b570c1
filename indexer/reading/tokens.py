"""Lengths and parts of the documents in token files, which may be too long to read whole."""

import numpy as np

from indexer.reading.fetch import fetch
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.schema import FieldName, Integers


def token_counts(shards: OpenShards, numbers: Integers, name: FieldName) -> Integers:
    counts = np.zeros(len(numbers), np.int64)
    for group in locate(shards, numbers, frozenset([name]), with_keys=False).groups:
        counts[group.positions] = group.sizes[:, 0] // np.dtype(group.fields[0].dtype).itemsize
    return counts


def read_tokens(
    shards: OpenShards, numbers: Integers, name: FieldName, skips: Integers, counts: Integers
) -> Integers:
    """So many tokens of each document after so many, end to end."""
    located, groups = locate(shards, numbers, frozenset([name]), with_keys=False), []
    for group in located.groups:
        width, own = np.dtype(group.fields[0].dtype).itemsize, group.positions[:, None]
        groups.append(
            group._replace(offsets=group.offsets + skips[own] * width, sizes=counts[own] * width)
        )
    batch = fetch(shards, located._replace(groups=groups))
    if len(batch.columns) == 1:
        ((field, pieces, _),) = batch.columns
        return np.frombuffer(b"".join(pieces), field.dtype).astype(np.int64)
    arrays = (np.frombuffer(piece, field.dtype) for ((field, piece),) in batch.samples())
    return np.concatenate([np.empty(0, np.int64), *arrays], dtype=np.int64)

"""`split`: parts that follow from a hash. A change to it would leak test data into training."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer import Subset, scramble
from indexer.errors import QueryError, TdfsWarning
from indexer.names import to_bytes
from tdfs.arguments import integer, proportion
from tdfs.batches.columns import spelled
from tdfs.views.base import View
from tdfs.views.boundaries import usual_keys
from tdfs.views.filter import Filter
from tdfs.views.table import Ranges, Table


def split(view: View, fractions: Mapping[str, Any], seed: int, by: str | None) -> dict[str, View]:
    if not isinstance(by, str | None):
        raise TypeError(f"by= takes the name of a column, not {by!r}; no part can be called 'by'")
    fractions = {name: proportion(name, value) for name, value in fractions.items()}
    if not math.isclose(sum(fractions.values()), 1, abs_tol=1e-6):
        raise ValueError(f"the fractions of a split must add up to 1, not {fractions}")
    rule = partial(_part, fractions, integer("seed", seed), by)
    tables = _parts(view.table_for("split"), *rule.args)
    return {name: Filter(view, partial(rule, name), table) for name, table in tables.items()}


def _part(fractions: dict[str, float], seed: int, by: str | None, name: str, view: View) -> Table:
    return _parts(view.table_for("split"), fractions, seed, by)[name]


def _parts(
    table: Table, fractions: dict[str, float], seed: int, by: str | None
) -> dict[str, Table]:
    names = sorted(fractions)  # so that the order of the arguments does not matter
    shares = [fractions[name] for name in names]
    deeper, stored = replace(table, splits=table.splits + 1), table.stored
    if by is None and table.ranges and table.ranges.kind != "steps":
        parts = list(map(deeper.within, _deal_episodes(table, table.ranges, shares, seed)))
    else:
        if by is None:
            _warn_of_leak(table)
        elif table.has_column(by) and not stored.has_column(by):
            raise QueryError(f"split(by={by!r}) needs a column of the rows, not an added array")
        values = None if by is None else stored.column(by).chunks(stored)
        subsets = table.snapshot.partition(shares, seed, table.splits, by=values)
        parts = list(map(deeper.starting_in, subsets))
    return {name: parts[names.index(name)] for name in fractions}


def _warn_of_leak(table: Table) -> None:
    if keys := usual_keys(table):
        warnings.warn(
            f"{table.index.path}: the data has episodes, by its key {spelled(keys[0])!r}, and "
            "this split puts steps of one episode in several parts. Use episodes().split(...), or "
            "by= with a column such as 'shard'",
            TdfsWarning,
            stacklevel=5,
        )


def _deal_episodes(table: Table, ranges: Ranges, shares: list[float], seed: int) -> list[Subset]:
    edges = np.cumsum(shares)
    fractions = (_episode_hashes(table, ranges, seed) >> np.uint64(11)) / 2**53
    parts = (edges / edges[-1]).searchsorted(fractions, "right")
    dealt = ((numbers, parts[ranges.runs(numbers)]) for numbers in table.chunks())
    return Subset.several(table.total, len(shares), dealt)


def _episode_hashes(table: Table, ranges: Ranges, seed: int) -> NDArray[np.uint64]:
    """No other shard than an episode's first has a say in it."""
    # Files in many folders may all be `episode.tdz`, so their content has a say too.
    names = (
        to_bytes(f"{seed}/{table.splits}/{row.name.rpartition('/')[2]}") + row.fingerprint
        for row in table.snapshot.shards()
    )
    salts = np.array(list(map(xxhash.xxh64_intdigest, names)), np.uint64)
    bounds = table.snapshot.timeline.shard_starts
    shards = bounds.searchsorted(ranges.starts, "right") - 1
    return scramble(scramble((ranges.starts - bounds[shards]).astype(np.uint64)) ^ salts[shards])

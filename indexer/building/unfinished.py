"""Shards that are still being copied, which must not stop a reader from using the build it has."""

import os
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from indexer.building.discover import FoundShard
from indexer.building.plan import Planned, as_indexed
from indexer.building.workers import scan_all
from indexer.database.catalog import Catalog
from indexer.database.rows import Options, Scanned
from indexer.oddities import Oddity
from indexer.storage.locations import Access, is_local

# A shard that fails is taken to be unfinished for this long after its last change.
_PATIENCE_SECONDS = 600
# A tar that is cut between two members reads well, as do some that will never have an end mark.
_PATIENCE_FOR_AN_END_SECONDS = 30
_SIGNS_OF_A_CUT = (Oddity.NO_END_MARK, Oddity.ZERO_TAIL)
_MOST_LOOKED_AT = 32  # whose scans are held in memory together


class Sifted(NamedTuple):
    """A plan without what is unfinished."""

    steps: list[Planned]
    scans: dict[str, Scanned]  # of the finished ones, by location, so that none is scanned twice
    put_off: dict[str, str]  # why, by location


def sift_unfinished(
    steps: list[Planned], previous: Catalog, options: Options, access: Access
) -> Sifted:
    """Scans the shards that changed last. One that is unfinished stays as `previous` has it."""
    ages = {wanted: _seconds_since_change(wanted) for wanted, known in steps if not known}
    recent = [
        shard for shard in sorted(ages, key=ages.__getitem__) if ages[shard] < _PATIENCE_SECONDS
    ]
    del recent[_MOST_LOOKED_AT:]
    scans, put_off = {}, {}
    lenient = replace(options, on_error="skip")
    with closing(scan_all(recent, lenient, access, jobs=None, executor=None)) as results:
        for shard, scan in zip(recent, results, strict=True):
            signs = [sign.value for sign in _SIGNS_OF_A_CUT if sign in scan.row.oddity_counts()]
            if scan.row.error is not None:
                put_off[shard.location] = scan.row.error
            elif signs and ages[shard] < _PATIENCE_FOR_AN_END_SECONDS:
                put_off[shard.location] = "it does not end as a finished tar does"
            elif not any(inner.row.error for inner in scan.inner):
                scans[shard.location] = scan
    earlier = as_indexed(previous) if put_off else {}
    kept = [
        Planned(step.wanted, earlier[step.wanted.location])
        if step.wanted.location in put_off
        else step
        for step in steps
        if step.wanted.location not in put_off or step.wanted.location in earlier
    ]
    return Sifted(kept, scans, put_off)


def _seconds_since_change(shard: FoundShard) -> float:
    """An object in a store appears whole or not at all."""
    with suppress(OSError):
        if is_local(shard.location):
            return min(abs(time.time() - os.stat(file).st_ctime) for file in shard.files)
    return float("inf")

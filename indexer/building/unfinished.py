"""Shards and tables that are still being written, which must not stop a reader."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from indexer import tables
from indexer.building.attaching import TableStep
from indexer.building.plan import Planned, as_indexed
from indexer.building.workers import scan_all
from indexer.database.catalog import Catalog
from indexer.database.rows import Scanned
from indexer.errors import SourceError, StaleShardError
from indexer.oddities import Oddity
from indexer.options import BuildOptions
from indexer.storage.locations import Access, is_local
from indexer.storage.stream import Origin
from indexer.units import counted

# A file that fails is taken to be unfinished for this long after its last change.
_PATIENCE_SECONDS = 600
# A tar that is cut between two members reads well, as do some that will never have an end mark.
# So it is with a CSV file and the end of its last line.
_PATIENCE_FOR_AN_END_SECONDS = 30
_SIGNS_OF_A_CUT = (Oddity.NO_END_MARK, Oddity.ZERO_TAIL, Oddity.NO_END_OF_STREAM)
_NO_END = "it does not end as a finished shard does"
_MOST_HELD_SAMPLES = 1_000_000  # in scans that wait in memory; later ones are made again


class Sifted(NamedTuple):
    """A plan without what is unfinished."""

    steps: list[Planned]
    scans: dict[str, Scanned]  # of the finished ones, by location, so that none is scanned twice
    put_off: dict[str, str]  # why, by location


def sift_unfinished(
    steps: list[Planned], previous: Catalog, options: BuildOptions, access: Access
) -> Sifted:
    """Scans the shards that changed lately. One that is unfinished stays as `previous` has it."""
    ages = {wanted: _seconds_since_change(wanted.files) for wanted, known in steps if not known}
    recent = [shard for shard, age in ages.items() if age < _PATIENCE_SECONDS]
    scans, put_off, room = {}, {}, _MOST_HELD_SAMPLES
    lenient = replace(options, on_error="skip")
    with closing(scan_all(recent, lenient, access, jobs=None, executor=None)) as results:
        for shard, scan in zip(recent, results, strict=True):
            may_be_cut = any(sign in scan.row.oddity_counts() for sign in _SIGNS_OF_A_CUT)
            if scan.row.error is not None:
                put_off[shard.location] = scan.row.error
            elif may_be_cut and ages[shard] < _PATIENCE_FOR_AN_END_SECONDS:
                put_off[shard.location] = _NO_END
            elif _is_key_of_a_tensordict(shard.location):
                put_off[shard.location] = "the TensorDict around it has no meta.json yet"
            elif room > 0 and not any(inner.row.error for inner in scan.inner):
                scans[shard.location] = scan
                room -= sum(each.row.samples for each in (scan, *scan.inner))
    earlier = as_indexed(previous) if put_off else {}
    kept = [
        Planned(step.wanted, earlier[step.wanted.location])
        if step.wanted.location in put_off
        else step
        for step in steps
        if step.wanted.location not in put_off or step.wanted.location in earlier
    ]
    return Sifted(kept, scans, put_off)


def sift_unfinished_tables(steps: list[TableStep]) -> tuple[list[TableStep], dict[str, str]]:
    """Tries the files that changed last. Also says why each one is put off, by location."""
    sifted, put_off = [], dict[str, str]()
    for step in steps:
        causes = {file: _why_unfinished(file, step.table.on) for file in recent_files(step)}
        unfinished = {file: cause for file, cause in causes.items() if cause}
        sifted.append(step.without(unfinished) if unfinished else step)
        put_off |= {file.name: cause for file, cause in unfinished.items()}
    return sifted, put_off


def recent_files(step: TableStep) -> list[Origin]:
    """Those of a table that may still be being written, if there are values to go on with."""
    changed = step.changed_files if step.donor else []
    return [file for file in changed if _seconds_since_change([file.name]) < _PATIENCE_SECONDS]


def possible_cuts(steps: list[Planned], built: Catalog) -> Iterator[str]:
    """A warning of the shards that were scanned and taken in, though they may be cut short."""
    scanned = {wanted.location for wanted, known in steps if not known}
    rows = (row for row in built.shards() if built.location(row) in scanned)
    cut = [row for row in rows if any(sign in row.oddity_counts() for sign in _SIGNS_OF_A_CUT)]
    if cut:
        more = f" (as with {counted(len(cut) - 1, 'other shard')})" if cut[1:] else ""
        yield (
            f"{built.location(cut[0])}: taken in, though {_NO_END}{more}. If it was cut short, "
            "it lacks samples, and its last sample may lack fields"
        )


def _is_key_of_a_tensordict(location: str) -> bool:
    """A nested key's folder looks like a shard until the `meta.json` above it has been copied."""
    above = Path(location).parent
    return (
        os.path.isdir(location)
        and any(above.glob("*.memmap"))
        and not (above / "meta.json").exists()
    )


def _why_unfinished(file: Origin, on: str) -> str | None:
    try:
        rows = sum(len(chunk[on]) for read in tables.read_files([file], on) for chunk in read)
        if _seconds_since_change([file.name]) >= _PATIENCE_FOR_AN_END_SECONDS:
            return None
        if tables.may_end_within_a_value(file):
            return "its last line has no line break"
    except (SourceError, StaleShardError) as error:
        return error.cause.removeprefix(f"{file.name}: ")
    return None if rows else "it has no rows"


def _seconds_since_change(locations: Iterable[str]) -> float:
    """An object in a store appears whole or not at all. A part of an archive may be yet to come."""
    ages = [float("inf")]
    for location in filter(is_local, locations):
        with suppress(OSError):
            ages.append(abs(time.time() - os.stat(location).st_ctime))
    return min(ages)

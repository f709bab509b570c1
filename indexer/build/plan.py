"""Deciding which shards an earlier index can vouch for, and which must be scanned."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from indexer.build.sources import Wanted
from indexer.database import Database
from indexer.errors import TdfsError
from indexer.storage.origins import open_origin
from indexer.tables import Options, ShardRow


class Known(NamedTuple):
    """A shard as an existing index has it."""

    database: Database
    shard: int
    row: ShardRow


class Step(NamedTuple):
    wanted: Wanted
    known: Known | None  # None if the shard must be scanned


def make_plan(shards: list[Wanted], donors: Iterable[Database], options: Options) -> list[Step]:
    by_location: dict[str, list[Known]] = {}
    for donor in donors:
        if donor.options.scans_like(options):
            for shard, row in donor.shard_rows().items():
                if not row.error or options.on_error == "skip":
                    location = os.path.normpath(donor.folder / row.location)
                    by_location.setdefault(location, []).append(Known(donor, shard, row))
    return [
        Step(wanted, _choose(wanted, by_location.get(wanted.location, []))) for wanted in shards
    ]


def is_fulfilled(plan: list[Step], index: Database, options: Options) -> bool:
    """Whether `index` already is what the plan would build."""
    return (
        index.options == options
        and index.rows("SELECT count(*) FROM shard_files") == [(len(plan),)]
        and all(
            known and (known.database, known.shard, known.row.name) == (index, shard, wanted.name)
            for shard, (wanted, known) in enumerate(plan)
        )
    )


def _choose(wanted: Wanted, candidates: list[Known]) -> Known | None:
    if wanted.is_indexed and candidates:
        # Indexes named in the source come last, and are believed.
        return next(k for k in candidates if k.row[2:] == candidates[-1].row[2:])
    return next((known for known in candidates if _is_unchanged(wanted.location, known.row)), None)


def _is_unchanged(location: str, row: ShardRow) -> bool:
    try:
        now = open_origin(location, row.stamp).stamp
    except TdfsError:
        return bool(row.error) and not row.fingerprint  # it could not be opened then either
    return now._replace(version="") == row.stamp._replace(version="")

"""Deciding which shards an earlier index can vouch for, and which must be scanned."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from indexer.building.discover import Wanted
from indexer.building.scan import Scan
from indexer.database.connection import Database
from indexer.database.rows import Options, ShardRow
from indexer.errors import RemoteError, TdfsError
from indexer.storage.locations import Access, is_url
from indexer.storage.origins import open_origin
from indexer.storage.threads import at_once, in_turn

_IN_DOUBT = "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"


class Known(NamedTuple):
    """A shard as an existing index has it."""

    database: Database
    shard: int
    row: ShardRow


class Step(NamedTuple):
    wanted: Wanted
    known: Known | None  # None if the shard must be scanned


def make_plan(
    shards: list[Wanted], donors: Iterable[Database], options: Options, access: Access
) -> list[Step]:
    by_location: dict[str, list[Known]] = {}
    for donor in donors:
        if donor.options.scans_like(options):
            for shard, row in donor.shard_rows().items():
                if not row.error or options.on_error == "skip":
                    location = donor.locate(row.location)
                    by_location.setdefault(location, []).append(Known(donor, shard, row))

    def step(wanted: Wanted) -> Step:
        return Step(wanted, _choose(wanted, by_location.get(wanted.location, []), access))

    is_remote = by_location and any(is_url(wanted.location) for wanted in shards)
    return (at_once if is_remote else in_turn)(step, shards)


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


def _choose(wanted: Wanted, candidates: list[Known], access: Access) -> Known | None:
    if wanted.is_indexed and candidates:
        # Indexes named in the source come last, and are believed.
        return next(k for k in candidates if k.row[2:] == candidates[-1].row[2:])
    return next((k for k in candidates if _is_unchanged(wanted.location, k.row, access)), None)


def _is_unchanged(location: str, row: ShardRow, access: Access) -> bool:
    try:
        now = open_origin(location, access, row.stamp if row.fingerprint else None).stamp
    except RemoteError:
        raise
    except TdfsError:
        return bool(row.error) and not row.fingerprint  # it could not be opened then either
    return now._replace(version="") == row.stamp._replace(version="")


class EarlierHashes:
    def __init__(self, donors: Iterable[Database]) -> None:
        self._by_location: dict[str, Known] = {}
        for donor in (donor for donor in donors if donor.options.hashes):
            for shard, row in donor.shard_rows("error IS NULL").items():
                self._by_location.setdefault(donor.locate(row.location), Known(donor, shard, row))

    def kept_in(self, scan: Scan) -> Scan:
        """A shard of the same size and sampled blocks is taken for the same shard."""
        row, known = scan.row, self._by_location.get(scan.row.location)
        if not known or (known.row.size, known.row.fingerprint) != (row.size, row.fingerprint):
            return scan
        stored = known.database.rows("SELECT digests FROM hashes WHERE shard = ?", known.shard)
        if scan.digests is None or stored in ([], [(scan.digests,)]):
            return scan
        oddities = json.dumps(json.loads(row.oddities) | {_IN_DOUBT: 1})
        return replace(scan, row=row._replace(oddities=oddities), digests=stored[0][0])


def hashed_again_if_in_doubt(step: Step) -> Step:
    wanted, known = step
    is_in_doubt = known and not wanted.is_indexed and _IN_DOUBT in json.loads(known.row.oddities)
    return Step(wanted, None) if is_in_doubt else step

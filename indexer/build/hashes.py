"""Keeping a shard's hashes through a rescan, or a damaged copy would vouch for itself."""

import json
from collections.abc import Iterable
from dataclasses import replace

from indexer.build.plan import Known, Step
from indexer.build.scan import Scan
from indexer.database import Database

_IN_DOUBT = "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"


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

"""Indexing on one core."""

import contextlib
import io
import sqlite3
import subprocess
from pathlib import Path

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads


def index(workloads: Workloads) -> Rows:
    yield _row(workloads, "small", workloads.small(), 3 * workloads.small_samples)
    yield _row(workloads, "large", workloads.large(), 3 * workloads.large_samples)


def _row(workloads: Workloads, name: str, shards: list[Path], members: int) -> Row:
    mine, peers = workloads.scratch("tdfs"), workloads.scratch("ratarmount")
    ours = timed(
        lambda: tdfs.build_index(shards, output=mine / "index", jobs=1),
        before=lambda: workloads.scratch("tdfs"),
    )

    def ratarmount() -> Measure:
        from ratarmountcore.mountsource.formats.tar import SQLiteIndexedTar

        def build() -> None:
            for shard in shards:
                with contextlib.redirect_stdout(io.StringIO()):
                    path = str(peers / shard.name)
                    SQLiteIndexedTar(str(shard), writeIndex=True, indexFilePath=path).close()

        theirs = timed(build, before=lambda: workloads.scratch("ratarmount"))
        ours()
        theirs()
        require_equal(
            _query(mine / "index", "SELECT path, offset, size FROM members"),
            set().union(
                *(_query(peers / s.name, "SELECT name, offset, size FROM files") for s in shards)
            ),
            "where the members are",
        )
        return theirs

    def tar() -> None:
        for shard in shards:
            subprocess.run(["tar", "-tf", shard], stdout=subprocess.DEVNULL, check=True)

    beside = [
        Peer("ratarmount", ratarmount, pairs=3, warm_up=False, our_runs=8),
        Peer("`tar -t`", lambda: timed(tar), "floors", pairs=9),
    ]
    return Row(f"Index {name} tars, one core, members", ours, beside, members)


def _query(database: Path, query: str) -> set[object]:
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return set(connection.execute(query))

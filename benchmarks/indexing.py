"""Indexing on one core."""

import contextlib
import io
import sqlite3
import subprocess
from pathlib import Path

from ratarmountcore.mountsource.formats.tar import SQLiteIndexedTar

import tdfs
from benchmarks.harness import Results, averaged, compare, require_equal, timed
from benchmarks.workloads import LARGE_SAMPLES, SMALL_SAMPLES, Workloads


def index(workloads: Workloads) -> Results:
    yield from _index(workloads, "small", workloads.small(), 3 * SMALL_SAMPLES)
    yield from _index(workloads, "large", workloads.large(), 3 * LARGE_SAMPLES)


def _index(workloads: Workloads, name: str, shards: list[Path], members: int) -> Results:
    mine, peers = workloads.scratch("tdfs"), workloads.scratch("ratarmount")

    def ratarmount() -> None:
        for shard in shards:
            with contextlib.redirect_stdout(io.StringIO()):
                path = str(peers / shard.name)
                SQLiteIndexedTar(str(shard), writeIndex=True, indexFilePath=path).close()

    def tar() -> None:
        for shard in shards:
            subprocess.run(["tar", "-tf", shard], stdout=subprocess.DEVNULL, check=True)

    ours = timed(
        lambda: tdfs.build_index(shards, output=mine / "index", jobs=1),
        before=lambda: workloads.scratch("tdfs"),
    )
    theirs = timed(ratarmount, before=lambda: workloads.scratch("ratarmount"))
    work = f"Index {name} tars, one core, members"
    yield compare(work, "ratarmount", averaged(ours, 8), theirs, members)
    require_equal(
        _rows(mine / "index", "SELECT path, offset, size FROM members"),
        set().union(
            *(_rows(peers / s.name, "SELECT name, offset, size FROM files") for s in shards)
        ),
        "where the members are",
    )
    yield compare(work, "`tar -t`", ours, timed(tar), members)


def _rows(database: Path, query: str) -> set[object]:
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return set(connection.execute(query))

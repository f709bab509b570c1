"""Data that grows."""

import os
import shutil

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads


def grow(workloads: Workloads) -> Rows:
    """The shards are links to one of 10,000 small samples, so that millions take no room."""
    per_shard, shards = workloads.sized(10_000), workloads.sized(200)
    (source,) = workloads.small(1, per_shard)
    folder = workloads.scratch("grow")

    def add_a_shard() -> None:
        (folder / f"shard-{len(list(folder.glob('*.tar'))):05}.tar").symlink_to(source)
        os.sync()  # or one side would wait for what the other left unwritten

    for _ in range(shards):
        add_a_shard()
    index = tdfs.build_index(folder).path
    copy = workloads.scratch("grow-copy") / "index.sqlite"

    def refresh() -> None:
        found = len(tdfs.build_index(folder))
        require_equal(found, per_shard * len(list(folder.glob("*.tar"))), "the samples")

    def copy_and_sync() -> None:
        with shutil.copyfile(index, copy).open("rb") as file:
            os.fsync(file.fileno())

    def copying() -> Measure:
        return timed(copy_and_sync, lambda: (copy.unlink(missing_ok=True), os.sync()))

    peer = Peer("copying and syncing the index file", copying, "floors")
    yield Row("Adding one shard to 2 million samples", timed(refresh, add_a_shard), [peer])

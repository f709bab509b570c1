"""Data that grows."""

import os
import shutil
import tarfile

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads


def grow(workloads: Workloads) -> Rows:
    """The old shards are links to one, so that millions take no room. New ones have new keys."""
    per_shard, shards = workloads.sized(10_000), workloads.sized(200)
    (source,) = workloads.small(1, per_shard)
    folder = workloads.scratch("grow")

    def add_a_shard() -> None:
        number = len(list(folder.glob("*.tar")))
        with tarfile.open(source) as old, tarfile.open(folder / f"{number:05}.tar", "w") as new:
            for member in old:
                data, member.name, member.pax_headers = (
                    old.extractfile(member),
                    f"{number}-{member.name}",
                    {},
                )
                new.addfile(member, data)
        os.sync()  # or one side would wait for what the other left unwritten

    for number in range(shards):
        (folder / f"{number:05}.tar").symlink_to(source)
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

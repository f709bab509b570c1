"""Data that grows."""

import os
import shutil
import tarfile

import numpy as np

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads

_WARMED_BYTES = 2 << 30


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
        _settle()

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
        return timed(copy_and_sync, lambda: (copy.unlink(missing_ok=True), _settle()))

    peer = Peer("copying and syncing the index file", copying, "floors")
    yield Row("Adding one shard to 2 million samples", timed(refresh, add_a_shard), [peer])


def _settle() -> None:
    """Gives both sides an idle disk, and memory that has been in use.

    A virtual machine hands idle memory back to its host, and takes ten times as long to write to
    that. The copy would reuse the pages of the last one, while a refresh needs new ones.
    """
    os.sync()
    np.ones(_WARMED_BYTES, np.uint8)

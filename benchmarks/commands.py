"""The command line, from the start of its process to the end."""

import subprocess
import sys

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads

TDFS = [sys.executable, "-m", "tdfs"]  # unlike the installed script, this follows the checkout


def ls(workloads: Workloads) -> Rows:
    shards, index = workloads.small(), workloads.scratch("ls") / "index.sqlite"
    tdfs.build_index(shards, output=index).close()
    command = [*TDFS, "ls", index]

    def python() -> Measure:
        listed = subprocess.check_output(command, text=True).split()
        require_equal(listed, [shard.name for shard in shards], "the shards")
        return timed(lambda: subprocess.check_output([sys.executable, "-c", "pass"]))

    ours = timed(lambda: subprocess.check_output(command))
    peer = Peer("Python doing nothing", python, "floors", pairs=9)
    yield Row("`tdfs ls` of an index of 10 shards", ours, [peer])

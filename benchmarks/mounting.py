"""The mounts, each mounted afresh for every measurement so that the kernel remembers nothing."""

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from benchmarks.harness import Measure, Results, compare, require_equal, timed
from benchmarks.workloads import Workloads

_BIN = Path(sys.executable).parent
_LIBRARIES = {3: "libfuse3.so.3", 2: "libfuse.so.2"}
_COMMANDS = {
    "`ls -l`": "ls -l | awk 'NR > 1 {print $5, $NF}'",
    "`cat` all": "find . -type f | sort | xargs cat",
}


def mount(workloads: Workloads) -> Results:
    shard, point = workloads.small()[0], workloads.scratch("mountpoint")
    peer_index = workloads.scratch("ratarmount") / "index"
    unpacked = workloads.scratch("unpacked")
    subprocess.run(["tar", "-xf", shard], cwd=unpacked, check=True)
    ours = [_BIN / "tdfs", "mount", shard, point]
    theirs = [_BIN / "ratarmount", "--index-file", peer_index, shard, point]
    for name, command in _COMMANDS.items():
        outputs: set[bytes] = set()
        for version, library in _LIBRARIES.items():
            with mock.patch.dict(os.environ, FUSE_LIBRARY_PATH=library):
                mine = _while_mounted(ours, _shell(command, point / shard.name, outputs))
                peers = _while_mounted(theirs, _shell(command, point, outputs))
                work = f"Mount of 30,000 files, {name}, libfuse {version}"
                yield compare(work, "ratarmount", mine, peers, rounds=3)
                if version == 3:
                    plain = timed(_shell(command, unpacked, outputs))
                    yield compare(work, "the files unpacked", mine, plain, rounds=3)
        require_equal(len(outputs), 1, f"the output of {command}")


def start(workloads: Workloads) -> Results:
    """From the command to the first byte, with every index built."""
    shards, point = workloads.small(1000), workloads.scratch("mountpoint")
    peer_indexes, name = workloads.scratch("ratarmount"), "000054321.jpg"
    ours = [_BIN / "tdfs", "mount", "--view", "merged", shards[0].parent, point]
    # By default it keeps no index of a small shard, and first lists every shard.
    best = ["--index-minimum-file-count", "0", "--union-mount-cache-max-depth", "0"]
    theirs = [_BIN / "ratarmount", *best, "--index-folders", peer_indexes, *shards, point]
    outputs: set[bytes] = set()

    def measure(command: list[Path | str]) -> float:
        def work() -> None:
            start_mount(command)
            _shell(f"cat {name}", point, outputs)()

        try:
            return timed(work)()
        finally:
            end_mount(point)

    work = "Mount 1,000 indexed shards and `cat` one file"
    yield compare(work, "ratarmount", lambda: measure(ours), lambda: measure(theirs), rounds=3)
    require_equal(len(outputs), 1, name)
    require_equal(len(list(peer_indexes.iterdir())), len(shards), "the number of indexes")


def _shell(command: str, folder: Path, outputs: set[bytes]) -> Callable[[], None]:
    def run() -> None:
        done = subprocess.run(command, shell=True, cwd=folder, stdout=subprocess.PIPE, check=True)
        outputs.add(hashlib.sha256(done.stdout).digest())

    return run


def _while_mounted(command: list[Path | str], work: Callable[[], None]) -> Measure:
    def measure() -> float:
        start_mount(command)
        try:
            return timed(work)()
        finally:
            end_mount(command[-1])

    return measure


def start_mount(command: list[Path | str]) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    while not os.path.ismount(command[-1]):
        time.sleep(0.005)


def end_mount(point: Path | str) -> None:
    subprocess.run(["fusermount3", "-u", point], check=True)
    time.sleep(0.3)  # lets the daemon finish

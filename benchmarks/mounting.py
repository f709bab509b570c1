"""The mounts, each mounted afresh for every measurement so that the kernel remembers nothing."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.harness import Measure, Results, compare, require_equal, timed
from benchmarks.workloads import Workloads

_BIN = Path(sys.executable).parent
_LIBRARIES = {3: "libfuse3.so.3", 2: "libfuse.so.2"}
_COMMANDS = {"`ls -l`": "ls -l", "`cat` all": "find . -type f | sort | xargs cat"}
_CHECK = "ls -l | awk 'NR > 1 {print $5, $NF}' && find . -type f | sort | xargs cat"
_KERNEL_CACHING = ["-o", "kernel_cache,entry_timeout=86400,attr_timeout=86400"]


def mount(workloads: Workloads) -> Results:
    shard, point = workloads.small()[0], workloads.scratch("mountpoint")
    peer_index = workloads.scratch("ratarmount") / "index"
    unpacked = workloads.scratch("unpacked")
    subprocess.run(["tar", "-xf", shard], cwd=unpacked, check=True)
    ours = [_BIN / "tdfs", "mount", shard, point]
    theirs = [_BIN / "ratarmount", *_KERNEL_CACHING, "--index-file", peer_index, shard, point]
    expected = _output(_CHECK, unpacked)
    for version, library in _LIBRARIES.items():
        with mock.patch.dict(os.environ, FUSE_LIBRARY_PATH=library):
            sides = (ours, point / shard.name), (theirs, point)
            for mounter, folder in sides:
                with _mounted(mounter):
                    require_equal(_output(_CHECK, folder), expected, "the files")
            for name, command in _COMMANDS.items():
                work = f"Mount of 30,000 files, {name}, libfuse {version}"
                mine, peers = (_on_new_mount(m, _silently(command, folder)) for m, folder in sides)
                yield compare(work, "ratarmount", mine, peers)
                if version == 3:
                    plain = _silently(command, unpacked)
                    yield compare(work, "the files unpacked", mine, plain, rounds=3)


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
            outputs.add(_output(f"cat {name}", point))

        try:
            return timed(work)()
        finally:
            end_mount(point)

    work = "Mount 1,000 indexed shards and `cat` one file"
    yield compare(work, "ratarmount", lambda: measure(ours), lambda: measure(theirs), rounds=3)
    require_equal(len(outputs), 1, name)
    require_equal(len(list(peer_indexes.iterdir())), len(shards), "the number of indexes")


def _output(command: str, folder: Path) -> bytes:
    return subprocess.check_output(command, shell=True, cwd=folder)


def _silently(command: str, folder: Path) -> Measure:
    """A reader of the output would be woken for every file, and take a core from the work."""
    return timed(lambda: _output(f"{command} > /dev/null", folder))


def _on_new_mount(command: list[Path | str], measure: Measure) -> Measure:
    def on_mount() -> float:
        with _mounted(command):
            return measure()

    return on_mount


@contextmanager
def _mounted(command: list[Path | str]) -> Iterator[None]:
    start_mount(command)
    try:
        yield
    finally:
        end_mount(command[-1])


def start_mount(command: list[Path | str]) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    while not os.path.ismount(command[-1]):
        time.sleep(0.005)


def end_mount(point: Path | str) -> None:
    subprocess.run(["fusermount3", "-u", point], check=True)
    time.sleep(0.3)  # lets the daemon finish

"""How costs grow. Each figure comes from a new process, so that peak memory is its own."""

import json
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from tensordict import TensorDict

import tdfs
from benchmarks.commands import TDFS
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads

_PROBE = """
import json, random, sys, time
from pathlib import Path
from tdfs import Index, build_index

def memory(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000

step, folder, path = sys.argv[1:]
start = time.perf_counter()
if step == "build":
    build_index(folder, output=path, jobs=1)
    found = {"Indexing, one core, s": time.perf_counter() - start}
    found["Indexing, peak memory, MB"] = memory("VmHWM")
else:
    index = Index(path)
    index.read([len(index) - 1])
    found = {"Opening the index and reading a sample, ms": 1000 * (time.perf_counter() - start)}
    for _ in range(400 if len(index) > 10_000 else 4):
        index.read([random.randrange(len(index)) for _ in range(256)])
    found["Reader's private memory after shuffled batches, MB"] = memory("RssAnon")
print(json.dumps(found))
"""
_HUGE_ROW_BYTES = 1 << 20


def scale(workloads: Workloads) -> Rows:
    yield _ten_times_as_many(workloads)
    yield from _extremes(workloads)


def _ten_times_as_many(workloads: Workloads) -> Row:
    (source,) = workloads.small(1, workloads.sized(10_000))

    def linked(shards: int) -> Measure:
        """Hard links to one shard, so that millions of samples take no room."""
        links = workloads.made(f"linked-{shards}", lambda to: hard_links(to, source, shards))
        return partial(_probe, workloads, links)

    peer = Peer("10 million", lambda: linked(workloads.sized(1000)), "scale")
    return Row("1 million samples", linked(workloads.sized(100)), [peer], pairs=3)


def _extremes(workloads: Workloads) -> Rows:
    """Each beside the ten shards of `small`, to show that no cost explodes."""
    usual = Peer("small", lambda: partial(_probe, workloads, workloads.small()), "extremes")

    def row(case: str, shards: list[Path]) -> Row:
        return Row(case, partial(_probe, workloads, shards), [usual], pairs=1)

    tars, members, rows = map(workloads.sized, (20_000, 2_000_000, 4400))
    yield row("20,000 tars of 5 samples", workloads.small(tars, 5 * tars))
    crowd = workloads.made(f"crowd-{members}", lambda to: _crowd(to, members))
    yield row("One tar of 2 million members in one directory, two a sample", crowd)
    huge = workloads.made(f"huge-{rows}", lambda to: _huge(to, rows))
    _check_the_far_end(huge[0], rows)
    yield row("One `.tdz` of 4.6 GB", huge)


def wide(workloads: Workloads) -> Rows:
    shards = workloads.small(1, 500)

    def filtering(columns: int) -> Measure:
        index = tdfs.build_index(shards, output=workloads.scratch(f"wide-{columns}") / "i.sqlite")
        keys = [index.locate(number).key for number in range(len(index))]
        table = pa.table({"key": keys} | {f"c{n}": range(len(keys)) for n in range(columns)})
        dataset = tdfs.IndexedShardDataset(index.attach(table))
        require_equal(len(dataset.where("c0 < 100")), 100, "how many samples match")
        return timed(lambda: dataset.where("c0 < 100"))

    peer = Peer("an index with one column", partial(filtering, 1), "floors")
    yield Row("`where` on one of 900 columns, 500 samples", filtering(900), [peer])


def _probe(workloads: Workloads, shards: list[Path]) -> dict[str, float]:
    index, found = workloads.scratch("scale") / "index.sqlite", {}
    for step in ("build", "read"):
        command = [sys.executable, "-c", _PROBE, step, shards[0].parent, index]
        found |= json.loads(subprocess.check_output(command))
    summary = json.loads(subprocess.check_output([*TDFS, "info", "--json", index]))
    return found | {"Index for each member, B": index.stat().st_size / summary["members"]}


def hard_links(folder: Path, source: Path, shards: int) -> None:
    for shard in range(shards):
        (folder / f"shard-{shard:05}.tar").hardlink_to(source)


def _crowd(folder: Path, members: int) -> None:
    with (folder / "shard.tar").open("wb") as file:
        for number in range(members):
            name = f"all/{number // 2:09}.{('cls', 'jpg')[number % 2]}"
            file.write(tarfile.TarInfo(name).tobuf(tarfile.USTAR_FORMAT))
        file.write(bytes(1024))


def _huge(folder: Path, count: int) -> None:
    rows = torch.arange(count)
    entries = {"filler": rows.to(torch.uint8)[:, None].expand(-1, _HUGE_ROW_BYTES), "row": rows}
    TensorDict(entries, [count]).save(folder / "shard.tdz")


def _check_the_far_end(shard: Path, rows: int) -> None:
    last = tdfs.IndexedShardDataset(shard)[-1]
    found = int(last["row"]), last["filler"].unique().tolist()
    require_equal(found, (rows - 1, [(rows - 1) % 256]), "the last row")

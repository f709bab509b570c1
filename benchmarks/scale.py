"""How costs grow. Each figure comes from a new process, so that peak memory is its own."""

import json
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path

import torch
from tensordict import TensorDict

import tdfs
from benchmarks.harness import Result, Results, require_equal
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
_ROUNDS = 3
_CROWD = 2_000_000
_HUGE_ROWS, _HUGE_ROW_BYTES = 4400, 1 << 20


def scale(workloads: Workloads) -> Results:
    folders = [workloads.linked(shards)[0].parent for shards in (1000, 100)]
    rounds = [[_probe(workloads, folder) for folder in folders] for _ in range(_ROUNDS)]
    for name in rounds[0][0]:
        pairs = [(large[name], small[name]) for large, small in rounds]
        large, small = (f"{statistics.median(side):,.1f}" for side in zip(*pairs, strict=True))
        ratios = [ten / one for ten, one in pairs]
        spread = min(ratios), max(ratios)
        work = f"10 million samples: {name}"
        yield Result(work, "1 million", large, small, statistics.median(ratios), spread)


def extremes(workloads: Workloads) -> Results:
    """Each beside the ten shards of `small`, to show that no cost explodes."""
    usual = _probe(workloads, workloads.small()[0].parent)
    cases = {
        "20,000 shards": workloads.small(20_000),
        "One tar of 2 million members in one directory": workloads.made("crowd", _crowd),
        "One .tdz of 4.6 GB": workloads.made("huge", _huge),
    }
    for case, shards in cases.items():
        for name, value in _probe(workloads, shards[0].parent).items():
            ratio = value / usual[name]
            figures = f"{value:,.1f}", f"{usual[name]:,.1f}"
            yield Result(f"{case}: {name}", "small", *figures, ratio, (ratio, ratio))
    _check_the_far_end(cases["One .tdz of 4.6 GB"][0])


def _probe(workloads: Workloads, folder: Path) -> dict[str, float]:
    index, found = workloads.scratch("scale") / "index.sqlite", {}
    for step in ("build", "read"):
        command = [sys.executable, "-c", _PROBE, step, folder, index]
        found |= json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    info = [sys.executable, "-m", "tdfs", "info", "--json", index]
    summary = json.loads(subprocess.run(info, stdout=subprocess.PIPE, check=True).stdout)
    return found | {"Bytes of index a member": index.stat().st_size / summary["members"]}


def _crowd(folder: Path) -> None:
    with (folder / "shard.tar").open("wb") as file:
        for number in range(_CROWD):
            name = f"all/{number // 2:09}.{('cls', 'jpg')[number % 2]}"
            file.write(tarfile.TarInfo(name).tobuf(tarfile.USTAR_FORMAT))
        file.write(bytes(1024))


def _huge(folder: Path) -> None:
    rows = torch.arange(_HUGE_ROWS)
    entries = {"filler": rows.to(torch.uint8)[:, None].expand(-1, _HUGE_ROW_BYTES), "row": rows}
    TensorDict(entries, [_HUGE_ROWS]).save(folder / "shard.tdz")


def _check_the_far_end(shard: Path) -> None:
    last = tdfs.IndexedShardDataset(shard)[-1]
    found = int(last["row"]), last["filler"].unique().tolist()
    require_equal(found, (_HUGE_ROWS - 1, [(_HUGE_ROWS - 1) % 256]), "the last row")

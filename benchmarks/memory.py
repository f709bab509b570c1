"""A worker's private memory over an epoch. Each side runs in a new process, as a job would."""

import io
import multiprocessing
import tarfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler

import tdfs
from benchmarks.harness import Peer, Row, Rows, require_equal
from benchmarks.workloads import BATCH, Workloads

SAMPLES = 500_000
SHARDS = 10
WARM_BATCHES = 100  # by then the worker has imported what it needs and filled its caches


class ListedMembers(Dataset[int]):
    """The usual way to read tars at random: a Python list with an entry for each sample."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self.members = []
        for shard in shards:
            with tarfile.open(shard) as archive:
                self.members += [(shard, m.name, m.offset_data, m.size) for m in archive]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Any:
        shard, name, offset, size = self.members[index]
        with open(shard, "rb", buffering=0) as file:
            file.seek(offset)
            return {"__key__": name, "cls": int(file.read(size))}


def memory(workloads: Workloads) -> Rows:
    samples, warm_batches = workloads.sized(SAMPLES), workloads.sized(WARM_BATCHES)
    shards = workloads.made(f"labels-{samples}", lambda to: _write_tars(to, samples))
    tdfs.build_index(shards).close()

    def measure(is_peer: bool) -> dict[str, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            start, end = pool.submit(_epoch, shards, samples, warm_batches, is_peer).result()
        return {f"After {warm_batches} batches, MB": start, f"After {samples:,} samples, MB": end}

    peer = Peer(
        "a list of members and DistributedSampler", lambda: partial(measure, True), "memory"
    )
    yield Row("A worker's private memory", partial(measure, False), [peer], pairs=1)


def _epoch(
    shards: Sequence[Path], samples: int, warm_batches: int, is_peer: bool
) -> tuple[float, float]:
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    if is_peer:
        listed = ListedMembers(shards)
        loader = DataLoader(listed, BATCH, sampler=DistributedSampler(listed, 1, 0), **options)
    else:
        loader = tdfs.make_loader(tdfs.IndexedShardDataset(shards), batch_size=BATCH, **options)
    start, total = 0.0, 0
    for step, batch in enumerate(loader):
        total += int(batch["cls"].sum())
        if step == warm_batches:
            start = _worker_megabytes()
    require_equal(total, sum(range(samples)), "an epoch's samples")
    return start, _worker_megabytes()


def _worker_megabytes() -> float:
    """Pages that the worker has allocated or copied from its parent; not those of mapped files."""
    (worker,) = multiprocessing.active_children()
    kibibytes, is_shared = 0, False
    for line in Path(f"/proc/{worker.pid}/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            is_shared = rest[0].endswith("s")  # a shared mapping is the kernel's page cache
        elif first == "Private_Dirty:" and not is_shared:
            kibibytes += int(rest[0])
    return kibibytes * 1024 / 1e6


def _write_tars(folder: Path, samples: int) -> None:
    for shard in range(SHARDS):
        path = folder / f"shard-{shard:05}.tar"
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(shard * samples // SHARDS, (shard + 1) * samples // SHARDS):
                member, content = tarfile.TarInfo(f"{number:09}.cls"), b"%d" % number
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

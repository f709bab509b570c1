"""Shuffled reads without a DataLoader."""

import os
import resource
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any

import tensordict
import torch

import tdfs
from benchmarks.harness import Measure, Results, compare, require_equal, timed
from benchmarks.peers import import_streaming, open_wids, wids_bytes
from benchmarks.workloads import ROLLOUT_ROWS, SMALL_SAMPLES, Workloads, shuffled_batches

_COLD_BATCHES = 20


def epoch(
    read: Callable[[list[int]], object],
    batches: list[list[int]],
    before: Callable[[], object] = lambda: None,
) -> Measure:
    def run() -> None:
        for batch in batches:
            read(batch)

    return timed(run, before)


class PreadLoop:
    """The least that reading can cost: offsets in RAM, every shard open, and nothing checked."""

    def __init__(self, index: tdfs.Index) -> None:
        with closing(sqlite3.connect(index.path)) as connection:
            members = connection.execute("SELECT shard, path, offset, size FROM members").fetchall()
        shards = {shard for shard, *_ in members}
        self.descriptors = {s: os.open(index.path.parent / s, os.O_RDONLY) for s in shards}
        samples: dict[str, list[tuple[str, int, int, int]]] = {}
        for shard, path, offset, size in members:
            key, _, field = path.partition(".")
            samples.setdefault(key, []).append((field, self.descriptors[shard], size, offset))
        self._samples = list(samples.values())

    def read(self, batch: list[int]) -> list[dict[str, bytes]]:
        return [
            {field: os.pread(fd, size, offset) for field, fd, size, offset in self._samples[number]}
            for number in batch
        ]


def read(workloads: Workloads) -> Results:
    shards, batches = workloads.small(), shuffled_batches(SMALL_SAMPLES)
    index, peer = tdfs.build_index(shards), open_wids(shards, [])
    loop = PreadLoop(index)
    require_equal(index.read(batches[0]), [wids_bytes(peer[i]) for i in batches[0]], "samples")
    require_equal(index.read(batches[0]), loop.read(batches[0]), "samples")
    ours = epoch(index.read, batches)
    theirs = epoch(lambda batch: [peer[i] for i in batch], batches)
    work = "`Index.read`, shuffled batches of 256, samples"
    yield compare(work, "wids, every shard open", ours, theirs, SMALL_SAMPLES)
    yield compare(work, "a bare `pread` loop", ours, epoch(loop.read, batches), SMALL_SAMPLES)


def shards(workloads: Workloads) -> Results:
    many, few = (tdfs.build_index(workloads.small(count)) for count in (2000, 10))
    batches, limits = shuffled_batches(SMALL_SAMPLES), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        require_equal(many.read(batches[0]), few.read(batches[0]), "samples")
        yield compare(
            "`Index.read` in 2,000 shards, `ulimit -n 1024`, samples",
            "tdfs on 10 shards",
            epoch(many.read, batches),
            epoch(few.read, batches),
            SMALL_SAMPLES,
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def cold(workloads: Workloads) -> Results:
    index = tdfs.build_index(workloads.small())
    loop, batches = PreadLoop(index), shuffled_batches(SMALL_SAMPLES)[:_COLD_BATCHES]

    def drop_pages() -> None:
        index.close()
        with index.path.open("rb") as file:
            for fd in (*loop.descriptors.values(), file.fileno()):
                os.fdatasync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    yield compare(
        "Cold page cache, shuffled, samples",
        "a bare `pread` loop",
        epoch(index.read, batches, drop_pages),
        epoch(loop.read, batches, drop_pages),
        sum(map(len, batches)),
    )


def mds(workloads: Workloads) -> Results:
    folder, batches = workloads.mds()[0].parent, shuffled_batches(SMALL_SAMPLES)
    dataset, peer = tdfs.IndexedShardDataset(folder), import_streaming().LocalDataset(str(folder))
    batch, samples = dataset[batches[0]], [peer[i] for i in batches[0]]
    for field in ("jpg", "json", "cls"):
        found = batch[field].tolist() if field == "cls" else batch[field]
        require_equal(found, [sample[field] for sample in samples], field)
    yield compare(
        "Shuffled MDS batches of 256, decoded, samples",
        "streaming's LocalDataset",
        epoch(dataset.__getitem__, batches),
        epoch(lambda batch: [peer[i] for i in batch], batches),
        SMALL_SAMPLES,
    )


def tdz(workloads: Workloads) -> Results:
    shards = workloads.rollouts()
    dataset = tdfs.IndexedShardDataset(shards)
    loaded = [tensordict.load(shard) for shard in shards]
    in_memory = torch.cat(loaded)

    def shard_by_shard(batch: list[int]) -> Any:
        numbers, order = torch.tensor(batch).sort()
        owners, counts = (numbers // ROLLOUT_ROWS).unique_consecutive(return_counts=True)
        rows = (numbers % ROLLOUT_ROWS).split(counts.tolist())
        parts = [loaded[shard][own] for shard, own in zip(owners.tolist(), rows, strict=True)]
        return torch.cat(parts)[order.argsort()]

    batches = shuffled_batches(len(dataset))
    require_equal(bool((dataset[batches[0]] == shard_by_shard(batches[0])).all()), True, "rows")
    ours, work = epoch(dataset.__getitem__, batches), "Shuffled .tdz batches of 256, rows"
    yield compare(
        work, "tensordict, shard by shard", ours, epoch(shard_by_shard, batches), len(dataset)
    )
    from_memory = epoch(lambda batch: in_memory[torch.tensor(batch)], batches)
    yield compare(work, "one TensorDict in RAM", ours, from_memory, len(dataset))

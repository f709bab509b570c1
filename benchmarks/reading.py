"""Shuffled reads without a DataLoader."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensordict
import torch
import wids

import tdfs
from benchmarks.harness import Measure, Results, compare, require_equal, timed
from benchmarks.workloads import ROLLOUT_ROWS, SMALL_SAMPLES, Workloads, shuffled_batches


def epoch(read: Callable[[list[int]], object], batches: list[list[int]]) -> Measure:
    def run() -> None:
        for batch in batches:
            read(batch)

    return timed(run)


def open_wids(shards: list[Path], transformations: list[Any]) -> Any:
    """With every shard open, read where it lies, and nothing decoded."""
    listed = [{"url": str(shard), "nsamples": SMALL_SAMPLES // len(shards)} for shard in shards]
    with contextlib.redirect_stderr(io.StringIO()):
        return wids.ShardListDataset(
            listed, lru_size=len(shards), localname=str, transformations=transformations
        )


def wids_bytes(sample: dict[str, Any]) -> dict[str, bytes]:
    return {name[1:]: file.getvalue() for name, file in sample.items() if name[0] == "."}


def read(workloads: Workloads) -> Results:
    shards, batches = workloads.small(), shuffled_batches(SMALL_SAMPLES)
    index, peer = tdfs.build_index(shards), open_wids(shards, [])
    require_equal(index.read(batches[0]), [wids_bytes(peer[i]) for i in batches[0]], "samples")
    ours = epoch(index.read, batches)
    theirs = epoch(lambda batch: [peer[i] for i in batch], batches)
    work = "`Index.read`, shuffled batches of 256, samples"
    yield compare(work, "wids, every shard open", ours, theirs, SMALL_SAMPLES)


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

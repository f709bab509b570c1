"""Shuffled epochs through a stock DataLoader."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import tdfs
from benchmarks.harness import Measure, Results, compare, require_equal, timed
from benchmarks.peers import open_wids, wids_bytes
from benchmarks.workloads import PHOTOS, SMALL_SAMPLES, Workloads, shuffled_batches


def loader(workloads: Workloads) -> Results:
    shards, batches = workloads.small(), shuffled_batches(SMALL_SAMPLES)
    for workers in (0, 2):
        ours = _loader(tdfs.IndexedShardDataset(shards, decode=False), batches, workers)
        theirs = _loader(open_wids(shards, [wids_bytes]), batches, workers)
        fields = ("jpg", "cls", "json")
        require_equal(*([list(next(iter(s))[f]) for f in fields] for s in (ours, theirs)), "bytes")
        yield compare(
            f"DataLoader, `decode=False`, {workers} workers, samples",
            "wids, every shard open",
            _epoch(ours, fields),
            _epoch(theirs, fields),
            SMALL_SAMPLES,
        )


def jpeg(workloads: Workloads) -> Results:
    shards, batches = workloads.photos(), shuffled_batches(PHOTOS, 64)
    photos = tdfs.IndexedShardDataset(shards, decode="pil", transform=_pair)
    # New workers for each round: two alike can differ by more than the two sides do.
    ours, theirs = (
        DataLoader(dataset, batch_sampler=batches, num_workers=2)
        for dataset in (photos, _LooseFiles(shards[0].parent / "loose"))
    )
    require_equal(all(map(torch.equal, next(iter(ours)), next(iter(theirs)))), True, "pixels")
    work = "JPEG decode and resize, 2 workers, images"
    yield compare(
        work, "loose files", _epoch(ours, (0, 1)), _epoch(theirs, (0, 1)), PHOTOS, rounds=9
    )


class _LooseFiles(Dataset):
    def __init__(self, folder: Path) -> None:
        self._paths = sorted(map(str, folder.iterdir()))

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        with Image.open(self._paths[number]) as image:
            return _resized(image), number % 1000


def _pair(sample: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _resized(sample["jpg"]), sample["cls"]


def _resized(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image.resize((224, 224), Image.Resampling.BILINEAR)))


def _loader(dataset: Any, batches: list[list[int]], workers: int) -> DataLoader:
    return DataLoader(
        dataset, batch_sampler=batches, num_workers=workers, persistent_workers=workers > 0
    )


def _epoch(batches: DataLoader, fields: tuple[Any, ...]) -> Measure:
    """Takes every field out of each batch, so that no work is left for later."""

    def run() -> None:
        for batch in batches:
            for field in fields:
                batch[field][-1]

    return timed(run)

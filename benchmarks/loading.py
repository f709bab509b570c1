"""Shuffled epochs through a stock DataLoader."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.peers import open_wids, wids_bytes
from benchmarks.workloads import Workloads, shuffled_batches

_FIELDS = ("jpg", "cls", "json")


def loader(workloads: Workloads) -> Rows:
    for workers in (0, 2):
        yield _undecoded(workloads.small(), workloads.small_samples, workers)


def _undecoded(shards: list[Path], samples: int, workers: int) -> Row:
    batches = shuffled_batches(samples)
    ours = _loader(tdfs.IndexedShardDataset(shards, decode=False), batches, workers)

    def wids() -> Measure:
        theirs = _loader(open_wids(shards, [wids_bytes], samples), batches, workers)
        require_equal(*([list(next(iter(s))[f]) for f in _FIELDS] for s in (ours, theirs)), "bytes")
        return _epoch(theirs, _FIELDS)

    work = f"DataLoader, `decode=False`, {workers} workers, samples"
    return Row(work, _epoch(ours, _FIELDS), [Peer("wids, every shard open", wids)], samples)


def jpeg(workloads: Workloads) -> Rows:
    shards, batches = workloads.photos(), shuffled_batches(workloads.photo_count, 64)
    photos = tdfs.IndexedShardDataset(shards, decode="pil", transform=_pair)
    # New workers for each round: two alike can differ by more than the two sides do.
    ours = DataLoader(photos, batch_sampler=batches, num_workers=2)

    def loose_files() -> Measure:
        files = _LooseFiles(shards[0].parent / "loose")
        theirs = DataLoader(files, batch_sampler=batches, num_workers=2)
        require_equal(all(map(torch.equal, next(iter(ours)), next(iter(theirs)))), True, "pixels")
        return _epoch(theirs, (0, 1))

    work, peer = (
        "JPEG decode and resize, 2 workers, images",
        Peer("loose files", loose_files, pairs=9),
    )
    yield Row(work, _epoch(ours, (0, 1)), [peer], len(photos))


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

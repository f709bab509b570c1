"""The data, written once by the formats' own writers and kept for later runs."""

import io
import random
import shutil
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from tensordict import TensorDict

from benchmarks.peers import import_streaming

SMALL_SAMPLES = 100_000
LARGE_SAMPLES = 10_000
ROLLOUT_ROWS = 20_000
PHOTOS = 4_000
BATCH = 256


class Workloads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def small(self, shards: int = 10) -> list[Path]:
        """Three members and about 2 KB a sample."""
        return self.made(f"small-{shards}", lambda to: _tars(to, SMALL_SAMPLES, shards, 2000))

    def large(self) -> list[Path]:
        """Three members and about 110 KB a sample."""
        return self.made("large", lambda to: _tars(to, LARGE_SAMPLES, 10, 110_000))

    def rollouts(self) -> list[Path]:
        return self.made("rollouts", _rollouts)

    def mds(self) -> list[Path]:
        """The samples of `small`, as MDS."""
        return self.made("mds", _mds)

    def photos(self) -> list[Path]:
        """JPEGs of 500 x 375 pixels in tars, and the same as loose files in `loose/`."""
        return self.made("photos", _photos)

    def linked(self, shards: int) -> list[Path]:
        """Hard links to one shard of `small`, so that millions of samples take no room."""
        source = self.small()[0]
        return self.made(
            f"linked-{shards}",
            lambda to: [(to / f"shard-{n:05}.tar").hardlink_to(source) for n in range(shards)],
        )

    def scratch(self, name: str) -> Path:
        """An empty folder."""
        folder = self.folder / "scratch" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def made(self, name: str, write: Callable[[Path], object]) -> list[Path]:
        folder = self.folder / name
        if not folder.exists():
            partial = self.scratch(name)
            write(partial)
            partial.rename(folder)
        return sorted(folder.glob("shard*"))


def shuffled_batches(samples: int, size: int = BATCH) -> list[list[int]]:
    order = random.Random(0).sample(range(samples), samples)
    return [order[start : start + size] for start in range(0, samples, size)]


def _samples(count: int, size: int) -> Iterator[dict[str, Any]]:
    generator = random.Random(0)
    for number in range(count):
        yield {
            "__key__": f"{number:09}",
            "jpg": generator.randbytes(int(size * generator.uniform(0.75, 1.25))),
            "cls": number % 1000,
            "json": {"id": number, "width": 256},
        }


def _tars(folder: Path, count: int, shards: int, size: int) -> None:
    _write_tars(folder, _samples(count, size), shards, count // shards)


def _write_tars(folder: Path, samples: Iterator[dict[str, Any]], shards: int, each: int) -> None:
    for shard in range(shards):
        with webdataset.TarWriter(str(folder / f"shard-{shard:05}.tar")) as writer:
            for sample in islice(samples, each):
                writer.write(sample)


def _mds(folder: Path) -> None:
    columns = {"jpg": "bytes", "cls": "int", "json": "json"}
    with import_streaming().MDSWriter(
        out=str(folder), columns=columns, size_limit="20mb"
    ) as writer:
        for sample in _samples(SMALL_SAMPLES, 2000):
            writer.write(sample)


def _photos(folder: Path) -> None:
    def samples() -> Iterator[dict[str, Any]]:
        generator = np.random.default_rng(0)
        for number in range(PHOTOS):
            coarse, jpeg = generator.integers(256, size=(60, 80, 3), dtype=np.uint8), io.BytesIO()
            Image.fromarray(coarse).resize((500, 375)).save(jpeg, "jpeg", quality=90)
            (folder / "loose" / f"{number:09}.jpg").write_bytes(jpeg.getvalue())
            yield {"__key__": f"{number:09}", "jpg": jpeg.getvalue(), "cls": number % 1000}

    (folder / "loose").mkdir()
    _write_tars(folder, samples(), 4, PHOTOS // 4)


def _rollouts(folder: Path) -> None:
    torch.manual_seed(0)
    for shard in range(10):
        rollout = {
            "obs": {
                "state": torch.randn(ROLLOUT_ROWS, 64),
                "pixels": torch.randint(256, (ROLLOUT_ROWS, 3, 16, 16), dtype=torch.uint8),
            },
            "action": torch.randn(ROLLOUT_ROWS, 8),
            "reward": torch.randn(ROLLOUT_ROWS),
            "done": torch.rand(ROLLOUT_ROWS) < 0.01,
        }
        TensorDict(rollout, [ROLLOUT_ROWS]).save(folder / f"shard-{shard:05}.tdz")

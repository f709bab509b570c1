"""The data, written once by the formats' own writers and kept for later runs."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
import webdataset
from tensordict import TensorDict

SMALL_SAMPLES = 100_000
LARGE_SAMPLES = 10_000
ROLLOUT_ROWS = 20_000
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


def _tars(folder: Path, samples: int, shards: int, size: int) -> None:
    generator = random.Random(0)
    for shard in range(shards):
        with webdataset.TarWriter(str(folder / f"shard-{shard:05}.tar")) as writer:
            for number in range(shard * samples // shards, (shard + 1) * samples // shards):
                sample = {
                    "__key__": f"{number:09}",
                    "jpg": generator.randbytes(int(size * generator.uniform(0.75, 1.25))),
                    "cls": number % 1000,
                    "json": {"id": number, "width": 256},
                }
                writer.write(sample)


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

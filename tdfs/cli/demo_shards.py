"""The shards that `tdfs demo` shows, and its epoch over them."""

import io
import json
import tarfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from tensordict import TensorDict
from torch.utils.data import DataLoader, DistributedSampler

from tdfs.dataset.dataset import IndexedShardDataset

_SHARDS, _ROWS, _RANKS = 3, 200, 2
_SHAPES = ("ellipse", "rectangle")


def write_shards(folder: Path) -> None:
    """Files that are already there are left alone."""
    for shard in range(_SHARDS):
        for path, writer in [
            (folder / "images" / f"shapes-{shard:03}.tar", _write_images),
            (folder / "rollouts" / f"rollout-{shard:03}.tdz", _write_rollout),
        ]:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                writer(path, shard)


def read_epoch(folder: Path) -> Iterator[str]:
    dataset = IndexedShardDataset(sorted(folder.glob("*.t[ad][rz]")))
    for rank in range(_RANKS):
        sampler: DistributedSampler[TensorDict] = DistributedSampler(dataset, _RANKS, rank)
        with warnings.catch_warnings(action="ignore"):  # on one core, torch advises one worker
            batches = list(DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=2))
        count = sum(map(len, batches))
        yield f"rank {rank}: {count} of {len(dataset)} samples in {len(batches)} batches"
    for key, value in batches[0].items(include_nested=True, leaves_only=True):
        yield f"batch[{key!r}]: {value.dtype} {list(value.shape)}"


def _write_images(path: Path, shard: int) -> None:
    with tarfile.open(path, "w") as archive:
        for number in range(shard * _ROWS, (shard + 1) * _ROWS):
            label, radius = number % len(_SHAPES), 4 + number % 11
            image, png = Image.new("RGB", (32, 32)), io.BytesIO()
            box = 16 - radius, 16 - radius, 16 + radius, 16 + radius
            getattr(ImageDraw.Draw(image), _SHAPES[label])(box, fill=(255, number % 256, 64))
            image.save(png, "png")
            description = json.dumps({"shape": _SHAPES[label], "radius": radius}) + "\n"
            fields = {"png": png.getvalue(), "cls": b"%d" % label, "json": description.encode()}
            for field, data in fields.items():
                member = tarfile.TarInfo(f"{number:06}.{field}")
                member.size, member.mtime = len(data), int(time.time())
                archive.addfile(member, io.BytesIO(data))


def _write_rollout(path: Path, shard: int) -> None:
    generator = torch.Generator().manual_seed(shard)
    state = torch.randn(_ROWS + 1, 8, generator=generator).cumsum(0).round(decimals=2)
    rollout = {
        "obs": {"state": state[:-1]},
        "action": torch.randint(4, (_ROWS,), generator=generator),
        "next": {"obs": {"state": state[1:]}, "reward": -state[1:].norm(dim=1)},
    }
    TensorDict(rollout, batch_size=[_ROWS]).save(path)

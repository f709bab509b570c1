"""Train a classifier on scikit-learn's digits, stored as a tarred folder of PNG files.

    torchrun --standalone --nproc-per-node 2 train_digits.py digits/

Stop it at any time and run it again, with any number of processes: it goes on from its last
checkpoint, and each epoch still trains on every sample once.
"""

import argparse
import io
import tarfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from tensordict import TensorDict
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import tdfs

SHARDS = 4
STEPS_BETWEEN_CHECKPOINTS = 10


def write_shards(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        with tarfile.open(partial / f"digits-{shard}.tar", "w") as archive:
            for number in range(shard, len(digits.images), SHARDS):
                png = io.BytesIO()
                Image.fromarray((digits.images[number] * 15).astype("uint8")).save(png, "png")
                member = tarfile.TarInfo(f"{digits.target[number]}/{number:04}.png")
                member.size = png.tell()
                archive.addfile(member, io.BytesIO(png.getvalue()))
    partial.rename(folder)


def to_features(batch: TensorDict) -> TensorDict:
    return batch.set("features", batch["png"][:, 0].flatten(1) / 120 - 1)


def save(path: Path, checkpoint: dict[str, object]) -> None:
    """By rename, so that a kill leaves either the old checkpoint or the new one."""
    torch.save(checkpoint, path.with_suffix(".partial"))
    path.with_suffix(".partial").rename(path)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader[TensorDict]) -> float:
    correct = torch.tensor(0)
    for batch in loader:
        correct += (model(batch["features"]).argmax(1) == batch["label"]).sum()
    dist.all_reduce(correct)
    return correct.item() / len(loader.dataset)


def train(
    folder: Path, epochs: int, after_step: Callable[[int, TensorDict], None] | None = None
) -> None:
    dist.init_process_group("gloo")
    is_first = dist.get_rank() == 0
    if is_first and not (folder / "shards").exists():
        write_shards(folder / "shards")
    dist.barrier()

    dataset = tdfs.IndexedShardDataset(folder / "shards", labels="folder")
    parts = dataset.map_batches(to_features).split(train=0.8, val=0.2)
    loaders = tdfs.make_loader(parts, batch_size=16, num_workers=1, pad=False)
    loader = loaders["train"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(dataset.classes)))
    step, path = 0, folder / "checkpoint.pt"
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
        step = checkpoint["step"]
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        with parallel.join():  # without padding, a rank may have one batch more than another
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(parallel(batch["features"]), batch["label"]).backward()
                optimizer.step()
                step += 1
                if is_first and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                    states = {"model": model.state_dict(), "loader": loader.state_dict()}
                    save(path, {"step": step, **states})
                if after_step:
                    after_step(step, batch)
        score = accuracy(model, loaders["val"])
        if is_first:
            print(f"epoch {epoch}: held-out accuracy {score:.1%}", flush=True)
    del parallel  # torch can deadlock if this outlives the group
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a classifier on handwritten digits.")
    parser.add_argument("folder", type=Path, help="where the shards and the checkpoint go")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.epochs)

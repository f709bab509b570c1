"""Train on scraped images as img2dataset wrote them, in buckets of one aspect ratio.

    torchrun --standalone --nproc-per-node 2 train_scraped.py FOLDER

FOLDER has the layout of scraped images in docs/images.md. The model learns to predict each
image's latent from its pixels. Stop it at any time and run it again, with any number of processes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tdfs

STEPS_BETWEEN_CHECKPOINTS = 2


def train(
    folder: Path, epochs: int, after_step: Callable[[int, TensorDict], None] | None = None
) -> None:
    dist.init_process_group("gloo")

    # Every rank may do this: one of them writes, and the others find it done.
    index = tdfs.Index(folder / "cc").attach(folder / "cc" / "*.parquet")
    index = index.attach(folder / "captions.csv", prefix="new_")
    dataset = tdfs.IndexedShardDataset(index).where("similarity > 0.3")
    dataset = dataset.exclude((folder / "takedowns.txt").read_text().split())
    dataset = dataset.with_columns("new_caption").join(folder / "latents")
    parts = dataset.on_error("replace", limit=0.1).split(train=0.9, val=0.1, by="sha256")
    aspects = (parts["train"].column("width") / parts["train"].column("height")).round(1)
    loader = tdfs.make_loader(parts["train"], batch_size=4, bucket_by=aspects, num_workers=1)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    step, path = 0, folder / "checkpoint.pt"
    if path.exists():
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
        step = checkpoint["step"]
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(parallel(batch["jpg"] / 255), batch["latent.npy"]).backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0 and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                states = {"step": step, "model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(states, path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
            if after_step:
                after_step(step, batch)
    del parallel  # torch can deadlock if this outlives the group
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on scraped images, in buckets.")
    parser.add_argument("folder", type=Path, help="where the dataset is, and the checkpoint goes")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.epochs)

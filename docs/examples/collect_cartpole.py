"""Collect CartPole episodes in one process while another trains on slices of them.

    python collect_cartpole.py FOLDER

The model learns to predict the next observation from the last few steps. At each epoch, the
trainer takes in the shards that have been finished since the last. It needs gymnasium.
"""

import argparse
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import tdfs

EPISODES_IN_A_SHARD = 20
STEPS_IN_A_SLICE = 4


class Epoch(NamedTuple):
    """What the trainer reports."""

    slices: int
    loss: float


def play(environment: gymnasium.Env) -> TensorDict:
    """One episode of random actions."""
    observations, actions, is_over = [environment.reset()[0]], [], False
    while not is_over:
        actions.append(int(environment.action_space.sample()))
        observation, _, terminated, truncated, _ = environment.step(actions[-1])
        observations.append(observation)
        is_over = terminated or truncated
    seen, length = torch.from_numpy(np.stack(observations)), len(actions)
    after = {"observation": seen[1:], "done": torch.arange(length) == length - 1}
    steps = {"observation": seen[:-1], "action": torch.tensor(actions), "next": after}
    return TensorDict(steps, [length])


def collect(folder: Path, has_a_shard: Event, must_stop: Event) -> None:
    environment = gymnasium.make("CartPole-v1")
    while not must_stop.is_set():
        with tdfs.ShardWriter(folder / "cartpole-%06d.tdz", append=True) as writer:
            for _ in range(EPISODES_IN_A_SHARD):
                writer.extend(play(environment))
        has_a_shard.set()
        time.sleep(0.2)  # CartPole is far quicker than any environment worth saving


def train(folder: Path) -> Iterator[Epoch]:
    """Goes on for as long as it is asked for epochs."""
    slices = tdfs.IndexedShardDataset(folder).episodes().slices(STEPS_IN_A_SLICE)
    model = nn.Sequential(nn.Flatten(), nn.Linear(STEPS_IN_A_SLICE * 5, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for seed in itertools.count():
        slices, losses = slices.refreshed(), []
        for batch in tdfs.make_loader(slices, batch_size=32, seed=seed):
            history = torch.cat([batch["observation"], batch["action"][..., None]], dim=-1)
            loss = nn.functional.mse_loss(model(history), batch["next", "observation"][:, -1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield Epoch(len(slices), float(np.mean(losses)))


@contextmanager
def collecting(folder: Path) -> Iterator[None]:
    """Runs the collector beside the `with` block, which starts once there is a shard."""
    context = multiprocessing.get_context("spawn")
    has_a_shard, must_stop = context.Event(), context.Event()
    collector = context.Process(target=collect, args=(folder, has_a_shard, must_stop))
    collector.start()
    try:
        while not has_a_shard.wait(1):
            if not collector.is_alive():
                raise RuntimeError("the collector failed")
        yield
    finally:
        must_stop.set()
        collector.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Collect CartPole episodes, and train on them.")
    parser.add_argument("folder", type=Path, help="where the shards go")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    with collecting(arguments.folder):
        for epoch in itertools.islice(train(arguments.folder), arguments.epochs):
            print(f"{epoch.slices} slices, loss {epoch.loss:.5f}", flush=True)

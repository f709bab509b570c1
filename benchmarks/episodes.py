"""Slices of episodes, beside TorchRL's own replay buffer."""

from pathlib import Path

import torch
from tensordict import TensorDict

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.workloads import BATCH, Workloads, shuffled_batches

_LENGTH, _BATCHES, _SHARDS = 16, 200, 10


def slices(workloads: Workloads) -> Rows:
    count = workloads.sized(2_000)
    flat = workloads.made(f"episodes-{count}", lambda folder: _write(folder, count, False))
    yield _row(workloads, flat, count, f"in {_SHARDS} shards")
    apart = workloads.made(f"episode-files-{count}", lambda folder: _write(folder, count, True))
    yield _row(workloads, apart, count, "in a file each")


def _row(workloads: Workloads, shards: list[Path], count: int, layout: str) -> Row:
    dataset = tdfs.IndexedShardDataset(shards).episodes().slices(_LENGTH)
    batches = [b for b in shuffled_batches(len(dataset))[:_BATCHES] if len(b) == BATCH]

    def slice_sampler() -> Measure:
        from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

        steps = _steps(count)
        # One row to spare, or the sampler would also look for an episode round the end.
        storage = LazyMemmapStorage(len(steps) + 1, scratch_dir=workloads.scratch("episodes"))
        ids = ("collector", "traj_ids")
        sampler = SliceSampler(slice_len=_LENGTH, traj_key=ids, cache_values=True)
        buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH * _LENGTH)
        buffer.extend(steps)
        ours = dataset[batches[0]]
        theirs = storage[ours["step"][:, :1] + torch.arange(_LENGTH)]
        require_equal(bool((ours == theirs).all()), True, "slices")
        return epoch(lambda _: buffer.sample(), batches)

    peer = Peer("TorchRL's SliceSampler on LazyMemmapStorage", slice_sampler)
    work = f"Batches of {BATCH} slices of {_LENGTH} steps from {count:,} episodes {layout}, slices"
    return Row(work, epoch(dataset.__getitem__, batches), [peer], BATCH * len(batches))


def _steps(episodes: int) -> TensorDict:
    """Episodes of 20 to 200 steps, with the fields of a small control task."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(20, 201, (episodes,), generator=generator)
    ids = torch.arange(episodes).repeat_interleave(lengths)
    state = torch.randn(len(ids) + 1, 4, generator=generator)
    step = torch.arange(len(ids))
    done = (step == lengths.cumsum(0)[ids] - 1)[:, None]
    fields = {
        "step": step,
        "observation": state[:-1],
        "action": torch.randint(2, ids.shape, generator=generator),
        "collector": {"traj_ids": ids},
        "next": {"observation": state[1:], "reward": done.logical_not().float(), "done": done},
    }
    return TensorDict(fields, ids.shape)


def _write(folder: Path, episodes: int, a_file_each: bool) -> None:
    steps = _steps(episodes)
    lengths = steps["collector", "traj_ids"].bincount().tolist()
    for number, part in enumerate(steps.split(lengths) if a_file_each else steps.chunk(_SHARDS)):
        part.save(folder / f"shard-{number:04}.tdz")

"""Rollouts whose steps say where they belong, and what plain indexing makes of them."""

import torch
from tensordict import TensorDict


def rollout(lengths, first_id=0):
    """Episodes end to end. `t` counts within an episode, and `uid` never repeats."""
    counts = torch.tensor(lengths)
    ids = torch.arange(len(lengths)).repeat_interleave(counts)
    t = torch.cat([torch.arange(length) for length in lengths])
    uid = (ids + first_id) * 1000 + t
    fields = {
        "uid": uid,
        "t": t,
        "observation": torch.stack([uid * 0.5, -uid], 1),
        "action": (uid % 7).to(torch.int16),
        "collector": {"traj_ids": ids + first_id},
        "next": {"done": (t == counts[ids] - 1)[:, None], "reward": t[:, None] / 4},
    }
    return TensorDict(fields, [len(t)])


def save(folder, parts):
    for number, part in enumerate(parts):
        part.contiguous().save(folder / f"part-{number:03}.tdz")
    return folder


def episodes_in(lanes):
    """Each lane is steps in the order of time. An episode ends where `uid` does not go on."""
    found = []
    for lane in lanes:
        uids = lane["uid"].tolist()
        starts = [i for i in range(len(uids)) if i == 0 or uids[i] != uids[i - 1] + 1]
        found += [lane[a:b] for a, b in zip(starts, [*starts[1:], len(uids)], strict=True)]
    return found


def assert_same(got, expected):
    assert got.batch_size == expected.batch_size
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        torch.testing.assert_close(got[key], value, rtol=0, atol=0)

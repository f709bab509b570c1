"""Episodes among the other views, under loaders, and in a TorchRL buffer."""

import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tdfs import (
    CheckpointError,
    DecodeError,
    IndexedShardDataset,
    TdfsError,
    TdfsWarning,
    make_loader,
    mix,
)
from tests.episodes.rollouts import assert_same, rollout, save

VIEWS = {
    "steps": lambda ds: ds.steps(),
    "episodes": lambda ds: ds.episodes(),
    "slices": lambda ds: ds.episodes().slices(3),
    "padded": lambda ds: ds.episodes().slices(3, pad=True),
    "offsets": lambda ds: ds.episodes().slices({"action": iter([-1, 0])}),
}
each_view = pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)


def uids(samples):
    return [sample["uid"].tolist() for sample in samples]


@each_view
def test_workers_pickles_and_resuming(dataset, make):
    view = make(dataset)
    expected = uids(view)
    assert uids(pickle.loads(pickle.dumps(view))) == expected
    batches = DataLoader(view, batch_size=4, num_workers=1)
    assert [uid for batch in batches for uid in uids(batch)] == expected
    assert len(view[[]]) == 0

    whole = list(map(uids, make_loader(view, batch_size=2, seed=1, window=2)))
    first, second = (make_loader(make(dataset), batch_size=2, seed=1, window=2) for _ in "ab")
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(map(uids, second)) == whole[1:]
    with pytest.raises(CheckpointError):
        make_loader(dataset.episodes().slices(2), batch_size=2).load_state_dict(first.state_dict())


@each_view
def test_other_views_follow(dataset, make):
    view = make(dataset)
    expected, weights = uids(view), np.arange(len(view))
    chained = view.rename(id="uid").with_columns(w=weights, file="shard").select([0, 2, 4])
    assert [sample["id"].tolist() for sample in chained.exclude([1])] == expected[0:5:4]
    assert chained.column("w").tolist() == chained[:]["w"].tolist() == [0, 2, 4]
    later = view.where("shard = 'part-001.tdz'")
    assert uids(later) == expected[-len(later) :]
    assert later.locate(0).shard == "part-001.tdz" != view.locate(-len(later) - 1).shard
    assert sorted(uids(mix([view, later]))) == sorted(expected + uids(later))


@each_view
def test_dicts(dataset, folder, make):
    dicts, view = make(IndexedShardDataset(folder, as_dict=True)), make(dataset)
    for index in (2, [2, 2]):
        torch.testing.assert_close(dicts[index], view[index].to_dict())
    assert type(next(iter(DataLoader(dicts, batch_size=2)))) is dict


@each_view
def test_refreshing_takes_in_new_episodes(dataset, folder, make):
    view = make(dataset)
    loader = make_loader(view, batch_size=1)
    next(iter(loader))
    rollout([4], 9).save(folder / "part-002.tdz")
    grown = view.refreshed()
    assert uids(grown) == uids(make(IndexedShardDataset(folder))) != uids(view)
    resumed = make_loader(grown, batch_size=1)
    resumed.load_state_dict(loader.state_dict(), allow_growth=True)
    assert [len(list(resumed)) for _ in "ab"] == [len(view) - 1, len(grown)]


def test_other_views_go_before(dataset, data):
    steps = dataset.steps().with_columns(rtg=np.arange(24.0)).rename(id="uid")
    assert steps.episodes().total("rtg").tolist() == [10, 5, 90, 48, 123]
    assert steps.episodes().slices({"id": [0, 1]})[5]["id"].tolist() == [1000, 1000]
    assert steps.episodes()[3]["rtg"].tolist() == [15, 16, 17]
    ids, ts = dataset.to_tuple("uid", "t").episodes().slices(6)[[0, 4]]
    assert ids[:, 0].tolist() == [2000, 4000]
    assert ts.tolist() == [list(range(6))] * 2
    assert dataset.with_columns("shard").episodes()[3]["shard"] == ["part-001.tdz"] * 3


def test_whole_episodes_are_padded_into_a_batch(dataset):
    batch = dataset.episodes().to_tuple("t")[[0, 1]]
    assert [t.tolist() for t in batch[0]] == [[0, 1, 2, 3, 4], [0]]
    batch = dataset.episodes().rename(t="t", keep=False).padded(t=-1)[[3, 1]]
    assert batch["t"].tolist() == [[0, 1, 2], [0, -1, -1]]


def test_a_bad_step_costs_its_slices(dataset):
    def check(step):
        if step["uid"] == 2000:
            raise DecodeError("bad")
        return step

    slices = dataset.steps().map(check).on_error("skip").episodes().slices(6)
    with pytest.warns(TdfsWarning, match="skipped"):
        assert slices[[0, 1]]["uid"][:, 0].tolist() == [2001]


def test_a_split_keeps_episodes_whole_and_in_their_parts(folder):
    episodes = IndexedShardDataset(save(folder, rollout([3] * 200).split(250))).episodes()
    parts = episodes.split(train=0.75, val=0.25)
    train, val = (set(part.total("collector/traj_ids") // 3) for part in parts.values())
    assert train | val == set(range(200))
    assert not train & val
    assert 30 < len(val) < 70
    slices = episodes.slices(2).split(train=0.75, val=0.25)["val"]
    assert uids(slices) == uids(parts["val"].slices(2))
    rollout([3] * 20, 200).save(folder / "a-first.tdz")
    assert set(parts["val"].refreshed().total("collector/traj_ids") // 3) & set(range(200)) == val


@pytest.fixture
def torchrl():
    return pytest.importorskip("torchrl.data")


def test_a_buffer_samples_steps(dataset, data, torchrl, reads, tmp_path):
    buffer = torchrl.TensorDictReplayBuffer(storage=dataset.steps().as_storage(), batch_size=2)
    batch = pickle.loads(pickle.dumps(buffer)).sample()
    assert_same(batch.exclude("index"), data[batch["index"]])
    assert sum(reads) == data[:2].bytes()
    buffer.load_state_dict(buffer.state_dict())
    buffer.dumps(tmp_path / "checkpoint")
    buffer.loads(tmp_path / "checkpoint")
    with pytest.raises(TypeError, match="read-only"):
        buffer.extend(data)


@pytest.mark.parametrize("keys", [{}, {"traj_key": "collector/traj_ids"}, {"end_key": "next/done"}])
def test_a_slice_sampler_draws_what_it_would_from_memory(dataset, data, torchrl, reads, keys):
    def buffer(storage):
        named = {option: tuple(key.split("/")) for option, key in keys.items()}
        return torchrl.ReplayBuffer(
            storage=storage,
            sampler=torchrl.SliceSampler(slice_len=3, **named),
            batch_size=6,
            generator=torch.Generator().manual_seed(0),
        )

    ours, theirs = buffer(dataset.steps().as_storage()), buffer(torchrl.LazyTensorStorage(25))
    theirs.extend(data)
    for _ in range(5):
        reads.clear()
        assert_same(ours.sample(), theirs.sample())
    assert sum(reads) <= 2 * data[:6].bytes()  # the sampler looks at the steps, then the buffer


def test_a_buffer_of_slices(dataset, torchrl):
    buffer = torchrl.ReplayBuffer(storage=dataset.episodes().slices(4).as_storage())
    assert buffer.sample(5)["uid"].diff().tolist() == [[1, 1, 1]] * 5


def test_the_extra_is_named(dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl", None)
    with pytest.raises(TdfsError, match=r"tdfs\[torchrl\]"):
        dataset.as_storage()

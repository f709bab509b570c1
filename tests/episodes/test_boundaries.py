"""What marks episodes, what finding them costs, and the errors."""

import json
import warnings

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from tdfs import IndexedShardDataset, QueryError, ShardWriter, build_index
from tests.episodes.rollouts import rollout, save


def test_both_usual_keys_apply_unless_one_is_named(folder):
    fields = {"episode": [0, 0, 0, 1, 1, 1], "next": {"done": [0, 1, 0, 0, 0, 0]}}
    dataset = IndexedShardDataset(save(folder, TensorDict(fields, [6]).split(4)), fields="episode")
    assert dataset.episodes().lengths.tolist() == [2, 1, 3]
    assert dataset.episodes(by="episode").lengths.tolist() == [3, 3]
    assert dataset.episodes(end=("next", "done")).lengths.tolist() == [2, 4]
    assert dataset.episodes(by="shard").lengths.tolist() == [4, 2]
    assert dataset.episodes(by="shard", end="next/done").lengths.tolist() == [2, 2, 2]


def test_rows_of_a_tar(folder):
    with ShardWriter(f"{folder}/%d.tar", max_samples=4) as writer:
        for n, run in enumerate("aaabbbbc"):
            fields = {"run.txt": run, "json": {"run": run, "last": n == 4}, "npy": np.full(2, n)}
            writer.write({"__key__": f"{n}", **fields})
    dataset = IndexedShardDataset(
        build_index(folder, columns={"run": "json.run", "last": "json.last"})
    )
    assert dataset.episodes(by="run.txt").lengths.tolist() == [3, 4, 1]
    assert dataset.episodes(by="run", end="last").lengths.tolist() == [3, 2, 2, 1]
    episodes = dataset.episodes(by="run")
    assert episodes.column("run").tolist() == ["a", "b", "c"]
    assert episodes.total("npy").tolist() == [[3, 3], [18, 18], [7, 7]]
    assert episodes.total("last").tolist() == [0, 1, 0]
    batch = episodes.where("run = 'b'").slices(3)[:]
    assert batch["__key__"] == [["3", "4", "5"], ["4", "5", "6"]]
    assert batch["npy"][..., 0].tolist() == [[3, 4, 5], [4, 5, 6]]
    with pytest.raises(QueryError, match="one value a step"):
        dataset.episodes(by="json")
    with pytest.raises(QueryError, match="true or false"):
        dataset.episodes(end="run.txt")


def test_text_and_nested_batches_in_rows_of_steps(folder):
    data = TensorDict(
        {"agents": TensorDict({"x": torch.arange(12).view(2, 3, 2)}, [2, 3, 2])}, [2, 3]
    )
    data["task"] = "sort"
    data["word"] = NonTensorStack(NonTensorStack(*"aab"), NonTensorStack(*"cdd"))
    data.save(folder / "a.tdz")
    dataset = IndexedShardDataset(folder)
    assert dataset.episodes().lengths.tolist() == [3, 3]
    assert dataset.episodes(by="word").lengths.tolist() == [2, 1, 1, 2]
    for source in (dataset, dataset.map(lambda row: row)):
        batch = source.episodes().slices(2)[[1, 2]]
        assert batch["word"] == [["a", "b"], ["c", "d"]]
        assert batch[0, 1]["task"] == "sort"
        assert batch["agents"].batch_size == (2, 2, 2)
        assert batch["agents", "x"].tolist() == [[[2, 3], [4, 5]], [[6, 7], [8, 9]]]


def test_finding_reads_only_the_key_and_only_of_new_shards(folder, reads):
    save(folder, rollout([30, 50]).split(40))
    assert len(IndexedShardDataset(folder).episodes(end="next/done")) == 2
    assert reads == [40, 40]
    reads.clear()
    rollout([7], 2).save(folder / "part-002.tdz")
    assert len(IndexedShardDataset(folder).episodes(end="next/done")) == 3
    assert reads == [7]


def test_a_rewritten_shard_is_read_again_and_no_cache_is_needed(folder, monkeypatch):
    assert IndexedShardDataset(save(folder, [rollout([3, 5])])).episodes().lengths[0] == 3
    assert IndexedShardDataset(save(folder, [rollout([5, 3])])).episodes().lengths[0] == 5
    monkeypatch.setenv("TDFS_CACHE_SIZE", "0")
    assert IndexedShardDataset(save(folder, [rollout([6, 2])])).episodes().lengths[0] == 6


@pytest.mark.parametrize("shape", [(5000,), (2, 2500)])
def test_a_slice_is_one_read_of_its_steps_for_each_field(folder, reads, shape):
    data = rollout([5000]).select("uid", "observation").reshape(shape)
    episodes = IndexedShardDataset(save(folder, [data])).episodes(by="shard")
    assert episodes.slices(16)[[7, 900]]["uid"][:, 0].tolist() == [7, 900]
    assert reads == [16 * 8] * 4
    reads.clear()
    episodes.slices({"observation": range(4)})[100]
    assert sorted(reads) == [8, 4 * 8]


def test_errors_name_the_key(dataset):
    with pytest.raises(QueryError, match="no sample has a field 'trajectory'") as caught:
        dataset.episodes(by="trajectory")
    assert caught.value.field == "trajectory"
    with pytest.raises(QueryError, match=r"part-000.tdz.*one value a step.*\[2\]") as caught:
        dataset.episodes(end="observation")
    assert caught.value.field == "observation"
    with pytest.raises(QueryError, match="'next' is not one value a step"):
        dataset.episodes(by="next")
    with pytest.raises(QueryError, match="no episode has 10 steps; the longest has 9"):
        dataset.episodes().slices(10)
    with pytest.raises(QueryError, match="no sample has a field 'pixels'"):
        dataset.episodes().slices({"pixels": [0]})
    with pytest.raises(QueryError, match="no sample has a field 'reward'"):
        dataset.episodes().total("reward")
    with pytest.raises(ValueError, match="positive"):
        dataset.episodes().slices(0)
    with pytest.raises(ValueError, match="always padded"):
        dataset.episodes().slices({"action": [0]}, pad=True)
    with pytest.raises(TypeError, match="already episodes"):
        dataset.episodes().episodes()


def test_a_shard_without_the_key_is_named_unless_the_view_leaves_it_out(folder):
    dataset = IndexedShardDataset(save(folder, [rollout([2, 2]), rollout([3]).select("uid")]))
    with pytest.raises(QueryError, match=r"part-001.tdz: nothing marks its episodes"):
        dataset.episodes()
    with pytest.raises(QueryError, match=r"part-001.tdz.*next/done.*no such value"):
        dataset.episodes(end="next/done")
    assert dataset.having("t").episodes().lengths.tolist() == [2, 2]


def test_a_split_of_steps_is_refused(dataset):
    with pytest.raises(QueryError, match=r"episodes\(\).split"):
        dataset.steps().split(train=0.5, val=0.5)
    with warnings.catch_warnings(action="error"):
        dataset.split(train=0.5, val=0.5, by="shard")
        dataset.episodes().slices(2).split(train=0.5, val=0.5)


def wrapped(folder, **options):
    torchrl = pytest.importorskip("torchrl.data")
    buffer = torchrl.TensorDictReplayBuffer(storage=torchrl.LazyTensorStorage(8), **options)
    for chunk in rollout([11]).split(3):
        buffer.extend(chunk)
    buffer.dumps(folder / "buffer")
    return folder


def test_a_writer_that_ranks_rows_has_no_oldest_one(folder):
    state = wrapped(folder) / "buffer/writer/metadata.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"rank_key": "t"}))
    assert IndexedShardDataset(folder).steps()[:]["t"].tolist() == [8, 9, 10, 3, 4, 5, 6, 7]

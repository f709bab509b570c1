"""`as_dict=True` and `padded`."""

import json

import numpy as np
import pytest
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, default_collate

from tdfs import IndexedShardDataset, QueryError, collate, make_loader, mix
from tests.support.shards import rollout, write_samples

WAVES = [torch.arange(2.0 * length).reshape(length, 2) for length in (3, 0, 5, 1)]


@pytest.fixture
def shard(tmp_path):
    written = [
        {
            "__key__": f"k{n}",
            "npy": wave.numpy(),
            "cls": n,
            "json": {"box": [n, n]},
            "ids.json": json.dumps(list(range(n))).encode(),
            "npz": {"a": np.full(2, n)},
        }
        for n, wave in enumerate(WAVES)
    ]
    return write_samples(tmp_path / "a.tar", written)


def values(batch):
    if isinstance(batch, torch.Tensor):
        return "tensor", batch.tolist()
    if isinstance(batch, dict | TensorDictBase):
        return {key: values(batch[key]) for key in batch.keys()}  # noqa: SIM118
    return list(map(values, batch)) if isinstance(batch, list) else batch


def batches_by_every_way(view):
    count = len(view)
    yield view[:]
    yield collate(list(view.__getitems__(list(range(count)))))
    yield from DataLoader(view, count)
    yield from make_loader(view, batch_size=count, shuffle=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda d: d,
        lambda d: d.map(lambda sample: {**sample}),
        lambda d: d.map_batches(lambda batch: batch).where("1"),
        lambda d: d.rename(x="json").rename(json="x"),
        lambda d: d.map_batches(lambda batch: batch).rename(x="json").map(dict).rename(json="x"),
    ],
)
def test_dict_batches_stack_tensors_and_list_the_rest(make, shard):
    view = make(IndexedShardDataset(shard, as_dict=True))
    expected = {
        "__key__": ["k0", "k1", "k2", "k3"],
        "npy": WAVES,
        "cls": torch.arange(4),
        "json": [{"box": [n, n]} for n in range(4)],
        "ids.json": [list(range(n)) for n in range(4)],
        "npz": {"a": torch.arange(4).repeat(2, 1).T},
    }
    assert all(isinstance(value, dict) for value in (view[0], view[0]["npz"]))
    one_by_one = [collate(list(view)), *DataLoader(ConcatDataset([view]), 4)]
    for batch in [*batches_by_every_way(view), *one_by_one, *DataLoader(view, 4, num_workers=1)]:
        assert (type(batch), set(map(type, batch))) == (dict, {str})
        assert values(batch) == values(expected)


def test_a_subclass_may_copy_a_sample(shard):
    class Copying(IndexedShardDataset):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "one": 1}

    (batch,) = DataLoader(Copying(shard, as_dict=True), 4)
    assert (batch["json"][3], batch["one"].tolist()) == ({"box": [3, 3]}, [1] * 4)


def test_other_dicts_are_collated_by_torch_as_before(shard):
    made = IndexedShardDataset(shard, transform=lambda s: {"json": s["json"], "npy": s["npy"]})
    with pytest.raises(RuntimeError, match="equal size"):
        next(iter(DataLoader(made, 4)))
    assert values(default_collate([{"a": [1]}, {"a": [2]}])) == {"a": [("tensor", [1, 2])]}


def test_nested_keys_are_nested_dicts(tmp_path):
    rollout(4).save(tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz", as_dict=True)
    for batch in batches_by_every_way(dataset):
        assert (type(batch["obs"]), values(batch)) == (dict, values(rollout(4)))
    for obs, step in batches_by_every_way(dataset.to_tuple("obs", "step")):
        assert (values(obs), step.tolist()) == (values(rollout(4)["obs"]), [0, 1, 2, 3])


def test_a_lazy_stack_is_a_list_of_dicts(tmp_path):
    agents = lazy_stack([TensorDict(x=torch.ones(2, n), batch_size=[2]) for n in (1, 2)], 1)
    TensorDict(agents=agents, batch_size=[2]).save(tmp_path / "a.tdz")
    sample = IndexedShardDataset(tmp_path / "a.tdz", as_dict=True)[0]
    assert values(sample) == {"agents": [{"x": ("tensor", [1])}, {"x": ("tensor", [1, 1])}]}


def test_a_missing_field_is_none(tmp_path):
    written = [{"__key__": "a", "cls": 1}, {"__key__": "b", "txt": "hi"}]
    dataset = IndexedShardDataset(write_samples(tmp_path / "a.tar", written), as_dict=True)
    for batch in batches_by_every_way(dataset):
        assert (values(batch["cls"]), batch["txt"]) == ([("tensor", 1), None], [None, "hi"])


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("step", [lambda d: d, lambda d: d.map(lambda s: s)], ids=["lazy", "built"])
def test_padding_is_that_of_pad_sequence(as_dict, step, shard):
    dataset = step(IndexedShardDataset(shard, as_dict=as_dict))
    view = dataset.rename(wav="npy", ids="ids.json").padded(wav=-1.0).padded(ids=-100)
    for batch in batches_by_every_way(view):
        assert torch.equal(batch["wav"], pad_sequence(WAVES, True, -1.0))
        assert batch["wav_length"].tolist() == [3, 0, 5, 1]
        assert batch["ids"][:3].tolist() == [[-100] * 3, [0, -100, -100], [0, 1, -100]]
    assert (view[0]["wav"].shape, view[0]["wav_length"]) == ((3, 2), 3)
    for wav, lengths in batches_by_every_way(view.to_tuple("wav", "wav_length").exclude([2])):
        assert (wav.shape, lengths.tolist()) == ((3, 3, 2), [3, 0, 1])
    mixed = mix([view.select([0, 1]), view.select([2, 3])])
    for batch in batches_by_every_way(mixed):
        order = batch["cls"].tolist()
        assert torch.equal(batch["wav"], pad_sequence([WAVES[n] for n in order], True, -1.0))
        assert batch["wav_length"].tolist() == [len(WAVES[n]) for n in order]


def test_other_ragged_fields_stay_as_they_are(shard):
    batch = IndexedShardDataset(shard).rename(a="npy", b="npy").padded(a=0)[:]
    assert [len(sample["b"]) for sample in batch] == [3, 0, 5, 1]
    assert batch["a"].shape == (4, 5, 2)


@pytest.mark.parametrize("as_dict", [False, True])
def test_padding_follows_all_other_views(as_dict, shard):
    dataset = IndexedShardDataset(shard, as_dict=as_dict, fields=["npy", "json"])
    view = dataset.on_error("skip").with_columns("key", "row").join(dataset, prefix="r_")
    view = mix([view.select([0]), view.exclude([0])]).rename(wav="npy").padded(wav=0, r_npy=0)
    (batch,) = DataLoader(view.to_tuple("wav", "r_npy", "key"), 4)
    assert batch[0].shape == (4, 5, 2)
    assert torch.equal(batch[0], batch[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.padded(wav=0), "'k0': padded.wav.: it has no field 'wav'"),
        (lambda d: d.padded(cls=0), "its cls is no array of numbers with a dimension"),
        (lambda d: d.padded(**{"npz/a": 0.5}), "int64, which cannot hold 0.5"),
        (lambda d: d.map_dict(npy=torch.t).padded(npy=0), "'k1'.* only the first dimension"),
        (lambda d: d.padded(npy=0).padded(npy=0), "already has a field 'npy_length'"),
    ],
)
def test_what_cannot_be_padded_is_named(make, message, shard):
    with pytest.raises(QueryError, match=message):
        make(IndexedShardDataset(shard))[:]


def test_padding_needs_a_number(shard):
    for fills in ({}, {"npy": "0"}):
        with pytest.raises(TypeError, match="pad"):
            IndexedShardDataset(shard).padded(**fills)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("which", [0, slice(None)])
def test_padding_bytes_points_to_a_decoder(tmp_path, as_dict, which):
    write_samples(tmp_path / "a.tar", [{"__key__": k, "wav": b"RIFF" + k.encode()} for k in "ab"])
    with pytest.raises(QueryError, match=r"its wav is bytes.*decode=") as caught:
        IndexedShardDataset(tmp_path / "a.tar", as_dict=as_dict).padded(wav=0.0)[which]
    assert "RIFF" not in str(caught.value)

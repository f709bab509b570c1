"""Errors from reading a dataset hold their shard, key and field as data."""

import pytest
from torch.utils.data import DataLoader

from tdfs import DecodeError, IndexedShardDataset, QueryError, SampleKeyError, mix
from tests.support.shards import write_tar


@pytest.fixture
def shard(folder):
    return write_tar(folder / "a.tar", {"j.cls": b"1", "k.cls": b"2", "k.png": b"no image"})


def place(kind, read):
    with pytest.raises(kind) as caught:
        read()
    return caught.value.shard, caught.value.key, caught.value.field


def test_a_field_that_does_not_decode(shard):
    dataset = IndexedShardDataset(shard)
    for view in (dataset, dataset.map(dict)):
        assert place(DecodeError, lambda view=view: view[:]) == (str(shard), "k", "png")


def test_a_step_that_does_not_fit(shard):
    dataset = IndexedShardDataset(shard, fields=["cls"]).where("key = 'k'")
    missing = mix([dataset]).to_tuple(("obs", "x"))
    assert place(QueryError, lambda: missing[:]) == (str(shard), "k", "obs/x")
    assert place(QueryError, lambda: dataset.map(lambda _: None)[0]) == (str(shard), "k", None)


def test_a_source_without_shards():
    assert place(QueryError, lambda: mix([[{"a": 1}]]).to_tuple("b")[0]) == (None, None, "b")


def test_a_key_outside_the_view(shard):
    view = IndexedShardDataset(shard).where("key = 'k'")
    assert place(SampleKeyError, lambda: view.get("j")) == (None, "j", None)


def test_a_member_that_would_hide_the_key(folder):
    shard = write_tar(folder / "a.tar", {"a.__key__": b"other"})
    assert place(QueryError, lambda: IndexedShardDataset(shard)[0]) == (str(shard), "a", "__key__")


def test_an_error_that_torch_rebuilt_knows_no_place(shard):
    batches = iter(DataLoader(IndexedShardDataset(shard), 2, num_workers=1))
    assert place(DecodeError, lambda: next(batches)) == (None, None, None)
    assert list(batches) == []


def test_an_error_from_a_transform_is_its_own_and_names_the_sample(shard):
    dataset = IndexedShardDataset(shard, transform=lambda sample: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=r"in transform, on a\.tar: sample 'j'"):
        dataset[0]

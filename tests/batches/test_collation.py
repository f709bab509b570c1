"""Batches hold what torch would make of the same samples, in whatever order they come."""

from collections import OrderedDict, UserDict
from itertools import permutations
from types import MappingProxyType

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils import pin_memory
from torch.utils.data._utils.collate import default_collate_fn_map

from tdfs import IndexedShardDataset, QueryError, collate, make_loader, mix
from tests.support.compare import plain
from tests.support.shards import rollout, write_tar


@tensorclass
class Pair:
    x: torch.Tensor
    name: str
    unset: torch.Tensor | None = None


def pair(number):
    return Pair(x=number * torch.ones(2), name=f"n{number}", batch_size=[])


@pytest.fixture
def dataset(samples, folder):
    return IndexedShardDataset(folder)


@pytest.fixture
def steps(tmp_path):
    rollout(4).save(tmp_path / "steps.tdz")
    return IndexedShardDataset(tmp_path / "steps.tdz")


def first_batches(view):
    yield view[:3]
    yield next(iter(DataLoader(view, 3)))
    yield next(iter(make_loader(view, batch_size=3, shuffle=False, num_workers=1)))


def test_tensorclasses_are_stacked(dataset):
    expected = plain(torch.stack([pair(number) for number in range(3)]))
    for batch in first_batches(dataset.map(lambda sample: pair(int(sample["cls"])))):
        assert (type(batch), plain(batch)) == (Pair, expected)
    for batch in first_batches(dataset.map_dict(cls=lambda number: pair(int(number)))):
        assert (type(batch), plain(batch["cls"])) == (TensorDict, expected)
    whole = dataset.map_batches(lambda batch: torch.stack([pair(int(n)) for n in batch["cls"]]))
    assert plain(whole[2]) == plain(pair(2))


def test_tensorclasses_that_differ_stay_a_list():
    pairs = [pair(1), Pair(x=torch.ones(3), name="", batch_size=[])]
    assert [len(item.x) for item in collate(pairs)] == [2, 3]


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, MappingProxyType])
def test_mappings_of_tensors_are_stacked(kind, dataset):
    def tokens(number):
        return kind({"ids": number + torch.arange(2), "more": {"mask": number > 0}})

    expected = default_collate([tokens(number) for number in torch.arange(3)])
    whole = dataset.map(lambda sample: tokens(sample["cls"]))[:3]
    assert type(whole) is type(expected)
    in_field = dataset.map_dict(cls=tokens)
    fields = [batch["cls"] for batch in first_batches(in_field)]
    for batch in (whole, *fields, in_field.to_tuple("cls")[:3][0]):
        assert torch.equal(batch["ids"], expected["ids"])
        assert torch.equal(batch["more"]["mask"], expected["more"]["mask"])


def test_a_dict_without_tensors_stays_whole(dataset):
    assert dataset.map_dict(cls=lambda n: {"n": int(n)})[:2]["cls"] == [{"n": 0}, {"n": 1}]


def test_a_collate_fn_gets_a_list(dataset):
    ragged = dataset.map(lambda sample: torch.ones(int(sample["cls"]) + 1))
    for view in (ragged, Subset(ragged, range(3))):
        batch = next(iter(DataLoader(view, 3, collate_fn=torch.nested.nested_tensor)))
        assert [len(row) for row in batch.unbind()] == [1, 2, 3]
    for view in (dataset, dataset.to_tuple("cls"), mix([dataset]), ragged):
        assert all(DataLoader(view, 7, collate_fn=lambda samples: isinstance(samples, list)))


def test_other_peoples_values_are_left_to_torch(dataset):
    first_batch = next(iter(DataLoader(dataset, 2)))
    assert first_batch["cls"].tolist() == [0, 1]
    assert not {dict, TensorDict, tuple} & default_collate_fn_map.keys()
    assert pin_memory.pin_memory.__module__.startswith("torch.")


def test_a_stock_loader_promotes_nothing(folder):
    for dtype in (torch.int32, torch.float64):
        TensorDict(x=torch.ones(1, dtype=dtype), batch_size=[1]).save(folder / f"{dtype}.tdz")
    dataset = IndexedShardDataset(folder)
    for view in (dataset, ConcatDataset([dataset]), dataset.map(TensorDict.clone)):
        (batch,) = DataLoader(view, 2)
        assert [row["x"].dtype for row in batch] == [torch.float64, torch.int32]


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_null_is_absent_from_a_sample_and_none_in_a_batch(as_dict, tmp_path):
    columns = {"n": [1, None, 3], "text": [None, "b", None], "all": [0.5, 1.5, 2.5]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    dataset = IndexedShardDataset(tmp_path / "a.parquet", as_dict=as_dict)
    assert [sorted(sample.keys()) for sample in dataset][:2] == [["all", "n"], ["all", "text"]]
    assert "text" not in dataset[[0, 2]].keys()  # noqa: SIM118
    for view in (dataset, dataset.map(lambda sample: sample), ConcatDataset([dataset])):
        for batch in (collate(list(view)), *DataLoader(view, 3)):
            assert [None if n is None else int(n) for n in batch["n"]] == columns["n"]
            assert (batch["text"], batch["all"].tolist()) == (columns["text"], columns["all"])


def test_keys_do_not_depend_on_the_order_of_a_batch(folder):
    write_tar(folder / "a.tar", {"j.cls": b"1", "k.cls": b"2"})
    TensorDict({"x": torch.zeros(1)}, [1]).save(folder / "b.tdz")
    for fields in (["__key__"], ["cls"], None):
        dataset = IndexedShardDataset(folder, fields=fields)
        for order in permutations(range(3)):
            keys = [dict(row.to_dict()).get("__key__") for row in dataset[list(order)]]
            assert keys == [["j", "k", None][number] for number in order]


@pytest.mark.parametrize("lazy", [False, True])
def test_the_dimensions_of_a_sample_keep_their_names(lazy, tmp_path):
    agents = TensorDict({"y": torch.zeros(4, 3, 2)}, [4, 3, 2], names=[None, "time", "agent"])
    saved = TensorDict({"x": torch.zeros(4, 3), "n": agents}, [4, 3], names=[None, "time"])
    (lazy_stack(saved.unbind(0)) if lazy else saved).save(tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz")
    for view in (
        dataset,
        IndexedShardDataset(tmp_path / "a.tdz", fields=[("n", "y")]),
        dataset.map(lambda sample: sample),
        dataset.map_dict(x=torch.neg).rename(z="x"),
        mix([dataset, dataset]),
    ):
        for batch in first_batches(view):
            assert (batch.names, batch["n"].names) == (saved.names, agents.names)


@pytest.mark.parametrize("key", [("obs", "state"), (("obs",), "state")])
@pytest.mark.parametrize("form", [TensorDict.copy, TensorDict.to_dict])
def test_steps_take_nested_keys(key, form, steps):
    view, state = steps.map(form), rollout(4)["obs", "state"]
    assert torch.equal(view.having(key).to_tuple(key, ("step",))[:][0], state)
    assert torch.equal(view.map_dict(**{"obs/state": torch.neg})[:]["obs"]["state"], -state)
    moved = view.rename(new=key)[:]
    assert torch.equal(moved["new"], state)
    assert list(moved["obs"].keys()) == ["pixels"]


def test_fields_may_be_one_nested_key(steps):
    def leaves(fields):
        return set(IndexedShardDataset(steps.index, fields=fields)[0].keys(True, True))

    assert leaves(("obs", "state")) == {("obs", "state")}
    assert leaves(("obs", "step")) == {("obs", "state"), ("obs", "pixels"), "step"}
    assert leaves([("step",), ("__key__",)]) == {"step"}
    with pytest.raises(QueryError, match="stat"):
        leaves(("obs", "stat"))

"""`IndexedShardDataset`, read directly."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
import tensordict
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch.utils.data import default_collate

from tdfs import Index, IndexedShardDataset, TdfsError, collate
from tests.support.compare import plain
from tests.support.shards import numbered_tar, rollout, write_samples, write_tar
from tests.support.tools import bytes_read, python


@pytest.fixture
def dataset(samples, folder):
    return IndexedShardDataset(folder)


@pytest.fixture
def rollouts(folder):
    parts = [rollout(rows, first) for rows, first in [(40, 0), (0, 40), (25, 40)]]
    for number, part in enumerate(parts):
        part.save(folder / f"r-{number}.tdz")
    return torch.cat(parts)


@pytest.mark.parametrize("index", [12, -18, np.int32(12), np.uint64(12), torch.tensor(12)])
def test_one_sample(index, dataset, samples):
    sample = dataset[index]
    assert (type(sample), sample.batch_size) == (TensorDict, ())
    assert (sample["__key__"], sample["bin"], sample["cls"].item()) == (
        "000012",
        samples[12]["bin"],
        12,
    )


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([27, 3, 27, -1], [27, 3, 27, 29]),
        (slice(25, None, 2), [25, 27, 29]),
        (range(9, 11), [9, 10]),
        (np.array([11, 2], np.uint8), [11, 2]),
        (torch.tensor([5]), [5]),
        ([torch.tensor(5), np.int64(1)], [5, 1]),
        (np.arange(30) % 20 == 1, [1, 21]),
    ],
)
def test_batches(indices, expected, dataset):
    batch = dataset[indices]
    assert batch["cls"].tolist() == expected
    assert batch["__key__"] == [f"{n:06}" for n in expected]


def test_an_empty_batch(dataset):
    assert (dataset[[]].batch_size, dataset.index.read([])) == ((0,), [])


@pytest.mark.parametrize("index", [30, -31, [0, 30], [1 << 70], np.array([1 << 63], np.uint64)])
def test_past_the_end(index, dataset):
    with pytest.raises(IndexError, match="there are 30 samples"):
        dataset[index]


@pytest.mark.parametrize("index", [1.0, None, [1.5], "000001", [[1]]])
def test_what_is_no_index(index, dataset):
    with pytest.raises(TypeError, match=r"integer|number"):
        dataset[index]


def test_get_and_locate(samples, folder):
    numbered_tar(folder / "sub" / "t.tar", [12])
    rollout(3).save(folder / "u.tdz")
    dataset = IndexedShardDataset(folder)
    assert dataset.get("000021")["cls"] == 21
    assert dataset.get("000012", shard="t.tar")["cls"] == 12
    assert dataset.get("u.tdz/2")["step"] == 2
    assert dataset.locate(12) == (12, "s-1.tar", 2, "000012")
    assert dataset.locate(-1)._asdict() == {
        "index": 33,
        "shard": "u.tdz",
        "row": 2,
        "key": "u.tdz/2",
    }
    with pytest.raises(TdfsError, match=r"ambiguous.*12 in s-1\.tar, 30 in sub/t\.tar"):
        dataset.get("000012")
    for absent in ("nothing", "u.tdz/3", "meta", "s-0.tar/1"):
        with pytest.raises(KeyError, match="no sample has the key"):
            dataset.get(absent)


def test_rows_across_tensordict_shards(rollouts, folder):
    order = torch.randperm(65, generator=torch.Generator().manual_seed(0)).repeat(20)
    assert plain(IndexedShardDataset(folder)[order]) == plain(rollouts[order])
    assert (
        Index(folder).read([50])[0]["obs/state"] == rollouts["obs", "state"][50].numpy().tobytes()
    )


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        (["step"], ["step"]),
        ("obs", [("obs", "pixels"), ("obs", "state")]),
        ([("obs", "state"), "step"], [("obs", "state"), "step"]),
        (["obs/state"], [("obs", "state")]),
    ],
)
def test_fields(fields, keys, rollouts, folder):
    assert plain(IndexedShardDataset(folder, fields=fields)[3]) == plain(rollouts.select(*keys)[3])


def test_only_the_chosen_bytes_are_read(folder):
    numbered_tar(folder / "a.tar", range(20), size=500_000)
    dataset = IndexedShardDataset(folder, fields=["cls", "__key__"])
    dataset[0]
    before = bytes_read()
    assert set(dataset[:].keys()) == {"cls", "__key__"}
    assert bytes_read() - before < 100_000


def test_an_unknown_field_is_an_error_at_construction(samples, folder):
    with pytest.raises(TdfsError, match=r"'cl'\. Did you mean 'cls'\? The fields are: bin, cls"):
        IndexedShardDataset(folder, fields=["cl"])


def test_nested_turns_dots_into_nesting(tmp_path):
    state = np.arange(3)
    sample = {"__key__": "a", "obs.state.npy": state, "obs.note.txt.gz": "hi", "cls": 1}
    tar = write_samples(tmp_path / "a.tar", [sample | {"seg.txt": "x", "seg.json": [1]}])
    found = IndexedShardDataset(tar, nested=True)[[0]]
    assert (found["obs", "state"].tolist(), found["obs", "note"]) == ([[0, 1, 2]], ["hi"])
    assert (found["cls"], found["seg", "txt"], found["seg", "json"]) == (1, ["x"], [[1]])
    for fields in ([("obs", "state")], ["obs.state.npy"]):
        chosen = IndexedShardDataset(tar, nested=True, fields=fields)[0]
        assert (set(chosen.keys()), set(chosen["obs"].keys())) == ({"obs", "__key__"}, {"state"})


@pytest.mark.parametrize("indices", [3, [3] * 20])
def test_returned_tensors_are_the_callers_own(indices, rollouts, folder):
    dataset = IndexedShardDataset(folder)
    dataset[indices]["obs", "state"].view(-1, 5)[0].zero_()
    assert plain(dataset[indices]) == plain(rollouts[indices])


RAGGED = {
    "shapes": [{"npy": np.zeros(2)}, {"npy": np.zeros(3)}],
    "dtypes": [{"npy": np.zeros(2, "int32")}, {"npy": np.zeros(2, "float32")}],
    "fields": [{"cls": 1}, {"cls": 2, "txt": "more"}],
}
DENSE = {
    "alike": [{"npy": np.zeros(2), "txt": "same"}, {"npy": np.ones(2), "txt": "same"}],
    "opaque": [{"json": {"a": 1.5}}, {"json": [1, 2]}],
}


@pytest.mark.parametrize("case", [*RAGGED, *DENSE])
def test_every_way_of_collating_agrees(case, tmp_path):
    written = [{"__key__": str(n), **sample} for n, sample in enumerate((RAGGED | DENSE)[case])]
    dataset = IndexedShardDataset(write_samples(tmp_path / "a.tar", written))
    batch = dataset[[1, 0]]
    assert type(batch) is (LazyStackedTensorDict if case in RAGGED else TensorDict)
    assert [plain(row) for row in batch] == [plain(dataset[1]), plain(dataset[0])]
    assert batch["__key__"] == ["1", "0"]
    for function in (collate, default_collate):
        assert plain(function(dataset.__getitems__([1, 0]))) == plain(batch)
        assert plain(function([dataset[1], dataset[0]])) == plain(batch)


def test_opaque_values_come_back_unchanged(tmp_path):
    values = [{"a": {"b": 1}}, [1, 2], [3, 4], 0.1, None, "text", []]
    members = {
        f"{n}.json": repr(v).replace("'", '"').replace("None", "null").encode()
        for n, v in enumerate(values)
    }
    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", members))
    assert [sample["json"] for sample in dataset] == dataset[:]["json"] == values
    assert [type(sample["json"]) for sample in dataset] == list(map(type, values))
    assert dataset[[1, 2]].get("json").batch_size == (2,)


def test_a_transform_may_return_anything(samples, folder):
    def transform(sample):
        return sample["cls"] * 2, {"size": len(sample["bin"]), "key": sample["__key__"]}

    dataset = IndexedShardDataset(folder, transform=transform)
    assert dataset[4] == (8, {"size": 100, "key": "000004"})
    for doubled, rest in (dataset[[4, 5]], default_collate(dataset.__getitems__([4, 5]))):
        assert (doubled.tolist(), rest["size"].tolist()) == ([8, 10], [100, 100])
        assert list(rest["key"]) == ["000004", "000005"]


def test_it_pickles_small_also_after_reading(dataset):
    expected = plain(dataset[:])
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 700
    assert plain(pickle.loads(pickled)[:]) == expected


def test_threads_may_share_an_index(samples, folder):
    index = Index(folder)
    batches = [[n % 30, n * 7 % 30] for n in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(index.read, batches)) == [[samples[n] for n in b] for b in batches]


@pytest.mark.slow
def test_5000_shards_under_ulimit_256(folder):
    numbered_tar(folder / "0.tar", [7])
    rollout(2).save(folder / "1.tdz")
    for shard in range(2, 5000):
        suffix = (".tar", ".tdz")[shard % 2]
        (folder / f"{shard}{suffix}").hardlink_to(folder / f"{shard % 2}{suffix}")
    code = """
        import resource, sys, tdfs
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        samples = tdfs.Index(sys.argv[1]).read(slice(None))
        print(sum(s.get("cls") == b"7" for s in samples), sum("step" in s for s in samples))
        print("torch" in sys.modules)
    """
    assert python(code, folder).split() == ["2500", "5000", "False"]


def save_and_load(batch, folder):
    batch.save(folder)
    return tensordict.load(folder)


def assign(batch, folder):
    batch["txt"][1] = "changed"
    return batch


USES = {
    "index": lambda batch, _: batch[torch.tensor([2, 0])],
    "row": lambda batch, _: batch[1],
    "cat": lambda batch, _: torch.cat([batch, batch]),
    "stack": lambda batch, _: torch.stack([batch, batch]),
    "reshape": lambda batch, _: batch.reshape(2, 2),
    "to": lambda batch, _: batch.to("cpu"),
    "clone": lambda batch, _: batch.clone(),
    "lock": lambda batch, _: batch.lock_(),
    "names": lambda batch, _: batch.refine_names("rows"),
    "deepcopy": lambda batch, _: copy.deepcopy(batch),
    "pickle": lambda batch, _: pickle.loads(pickle.dumps(batch)),
    "assign": assign,
    "save": save_and_load,
}


@pytest.mark.parametrize("use", USES)
def test_a_batch_behaves_as_one_that_tensordict_stacked(use, tmp_path):
    values = [{"txt": f"text {n}", "json": {"n": [n]}} for n in range(4)]
    write_samples(tmp_path / "a.tar", ({"__key__": str(n), **v} for n, v in enumerate(values)))
    ours = IndexedShardDataset(tmp_path / "a.tar")[:].exclude("__key__")
    entries = {
        field: tensordict.NonTensorStack(*(tensordict.NonTensorData(v[field]) for v in values))
        for field in ("json", "txt")
    }
    theirs = tensordict.TensorDict(entries, [4])
    assert plain(USES[use](ours, tmp_path / "ours")) == plain(
        USES[use](theirs, tmp_path / "theirs")
    )


@pytest.mark.parametrize("numbers", [[2**60 + 1, 0.5], [2**63, 1], [Decimal(1), Decimal(2)]])
def test_numbers_that_no_tensor_holds_stay_a_list(numbers):
    batch = collate(numbers)
    assert isinstance(batch, list)
    assert batch == numbers


@pytest.mark.parametrize("numbers", [[1, 2], [0.5, 1], [True, False]])
def test_other_numbers_are_collated_as_by_torch(numbers):
    assert plain(collate(numbers)) == plain(default_collate(numbers))


def test_a_member_cannot_hide_the_key(folder):
    write_tar(folder / "a.tar", {"a.__key__": b"other", "a.cls": b"1"})
    with pytest.raises(TdfsError, match="would hide"):
        IndexedShardDataset(folder)[0]
    assert IndexedShardDataset(folder, fields=["cls"])[0]["__key__"] == "a"


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_record_array_keeps_names_that_are_not_latin(tmp_path):
    saved = np.ones(2, [("温度", "f4")])
    write_samples(tmp_path / "a.tar", [{"__key__": "a", "npy": saved}])
    assert IndexedShardDataset(tmp_path / "a.tar")[0]["npy"].dtype == saved.dtype

"""Views, with WebDataset's pipeline as the oracle for the steps that it has too."""

import operator
import pickle
import threading

import numpy as np
import pytest
import torch
import webdataset
from tensordict import TensorDict, TensorDictBase
from torch.utils.data import DataLoader

from tdfs import IndexedShardDataset, TdfsError, TdfsWarning, collate, make_loader
from tests.support.compare import plain
from tests.support.shards import image_bytes, numbered_tar, rollout, write_samples, write_tar


@pytest.fixture
def dataset(samples, folder):
    return IndexedShardDataset(folder)


@pytest.fixture
def varied(folder):
    """Samples with `a.txt`, `b.txt` or both."""
    texts = [{"a.txt": "a0"}, {"b.txt": "b1"}, {"a.txt": "a2", "b.txt": "b2"}]
    samples = [{"__key__": f"k{n}", "cls": n, "json": {"n": [n]}, **t} for n, t in enumerate(texts)]
    return write_samples(folder / "a.tar", samples)


def python_values(value):
    if isinstance(value, dict | TensorDictBase):
        hidden = ("__url__", "__local_path__")
        return {key: python_values(value[key]) for key in value.keys() if key not in hidden}  # noqa: SIM118
    if isinstance(value, tuple | list):
        return [python_values(part) for part in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def double(batch):
    return batch.set("cls", batch["cls"] * 2)


PIPELINES = {
    "rename": lambda d: d.rename(text="b.txt;a.txt", label="cls"),
    "rename to a list's first": lambda d: d.rename(text=["a.txt", "b.txt"]),
    "rename and drop": lambda d: d.rename(keep=False, label="cls", again="cls"),
    "swap": lambda d: d.rename(cls="json", json="cls"),
    "to_tuple": lambda d: d.to_tuple("a.txt;b.txt", "cls", "__key__", "json"),
    "to_tuple of one string": lambda d: d.to_tuple("cls b.txt;a.txt"),
    "map_dict": lambda d: d.map_dict(cls=lambda n: int(n) + 0.1, json=lambda j: [j, "x"]),
    "map to a dict": lambda d: d.map(lambda s: {"n": int(s["cls"])}).rename(m="n").map_dict(m=str),
    "map a tuple": lambda d: d.rename(y="cls").to_tuple("y").map(lambda t: t[0] + 1),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_steps_mean_what_they_do_in_webdataset(name, varied):
    theirs = PIPELINES[name](webdataset.WebDataset(str(varied), shardshuffle=False).decode())
    ours = PIPELINES[name](IndexedShardDataset(varied))
    assert python_values(list(ours)) == python_values(list(theirs))


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("numbers", [[2, 2], [2, 0, 1]], ids=["alike", "ragged"])
def test_a_batch_is_its_samples_collated(numbers, name, varied):
    def described(batch):
        if isinstance(batch, TensorDictBase):
            return type(batch), [python_values(row) for row in batch]
        return type(batch), python_values(batch)

    view = PIPELINES[name](IndexedShardDataset(varied))
    expected = described(collate([view[number] for number in numbers]))
    assert described(view[numbers]) == expected
    assert (
        described(next(iter(DataLoader(view, 3, sampler=numbers, collate_fn=collate)))) == expected
    )


def test_nested_keys(tmp_path):
    saved = rollout(4)
    saved.save(tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz")
    expected = TensorDict(t=saved["step"], x=saved["obs", "state"], batch_size=[4])
    expected["obs", "pixels"] = saved["obs", "pixels"]
    view = dataset.rename(t="step", x=("obs", "state"))
    assert plain(view[:]) == plain(collate(list(view))) == plain(expected)
    negated = dataset.map_dict(**{"obs/state": operator.neg}).to_tuple("obs/state", "obs")
    state, node = negated[:]
    assert state.tolist() == node["state"].tolist() == (-saved["obs", "state"]).tolist()


@pytest.mark.parametrize(
    "function",
    [
        double,
        lambda b: (b["cls"] * 2, list(b["__key__"])),
        lambda b: [b["cls"] * 2, b["cls"]],
        lambda b: {"x": b["cls"] * 2, "key": list(b["__key__"])},
    ],
)
def test_map_batches_gives_the_same_to_every_caller(function, dataset):
    sizes = []
    view = dataset.map_batches(lambda batch: sizes.append(len(batch)) or function(batch))
    expected = python_values(function(dataset[:2]))
    assert python_values(view[:2]) == expected
    assert python_values(next(iter(DataLoader(view, 2)))) == expected
    assert python_values(next(iter(make_loader(view, batch_size=2, shuffle=False)))) == expected
    assert python_values(collate([view[0], view[1]])) == expected
    assert sizes == [2, 2, 2, 1, 1]


def test_map_batches_may_return_anything_to_make_loader(dataset):
    view = dataset.map_batches(lambda batch: {"total": batch["cls"].sum()})
    assert [int(b["total"]) for b in make_loader(view, batch_size=20, shuffle=False)] == [190, 245]
    with pytest.raises(TypeError, match="without a row for each of its 1 samples"):
        view[0]


def test_a_view_is_a_dataset(dataset):
    view = dataset.map(double).where("row >= 8").rename(y="cls").where("shard != 's-0.tar'")
    assert (len(view), len(dataset)) == (4, 30)
    assert view[[3, 0, 3]]["y"].tolist() == [58, 36, 58]
    assert view[-1]["y"] == view.get("000029")["y"] == 58
    assert len(view[[]]) == 0
    assert tuple(view.locate(2)) == (28, "s-2.tar", 8, "000028")
    assert view.column("row").tolist() == [8, 9, 8, 9]
    with pytest.raises(IndexError):
        view[4]
    with pytest.raises(KeyError, match="not in this view"):
        view.get("000009")
    with pytest.raises(KeyError, match="no sample has the key"):
        view.get("x")


def test_a_view_settles_which_of_two_equal_keys_is_meant(folder):
    write_tar(folder / "a.tar", {"k.cls": b"1"})
    write_tar(folder / "b.tar", {"k.cls": b"2"})
    dataset = IndexedShardDataset(folder)
    assert dataset.where("shard = 'b.tar'").get("k")["cls"] == 2
    with pytest.raises(KeyError, match="ambiguous"):
        dataset.where("1").get("k")


def test_views_honour_a_subclass_and_a_transform(samples, folder):
    class Shifted(IndexedShardDataset):
        def __getitem__(self, index):
            return {"n": super().__getitem__(index)["cls"] + 100}

    view = Shifted(folder, transform=double).where("row = 1").to_tuple("n")
    assert view[:][0].tolist() == [102, 122, 142]


def test_having(varied):
    dataset = IndexedShardDataset(varied, fields=["cls"])
    for fields, expected in [
        (["a.txt"], [0, 2]),
        (["a.txt", "b.txt", "__key__"], [2]),
        (["jpg;b.txt", "cls"], [1, 2]),
    ]:
        assert dataset.having(*fields)[:]["cls"].tolist() == expected
    assert len(IndexedShardDataset(varied, nested=True).having("b")) == 2
    with pytest.raises(TdfsError, match="no sample has a field 'jsn'"):
        dataset.having("jsn")


def split_keys(source, **options):
    parts = IndexedShardDataset(source).split(**{"train": 0.7, "val": 0.3} | options)
    return {name: set(view.column("key")) for name, view in parts.items()}


def test_a_split_is_a_partition_in_proportion(folder):
    numbered_tar(folder / "a.tar", range(1000), size=1)
    rollout(70_000).select("step").save(folder / "b.tdz")
    dataset = IndexedShardDataset(folder)
    parts = dataset.split(train=0.7, val=0.2, test=0.1, none=0)
    numbers = {name: view.column("number") for name, view in parts.items()}
    assert sorted(np.concatenate(list(numbers.values()))) == list(range(71_000))
    for name, share in [("train", 0.7), ("val", 0.2), ("test", 0.1), ("none", 0)]:
        assert len(numbers[name]) / 71_000 == pytest.approx(share, abs=0.006)
        assert (numbers[name] < 1000).sum() / 1000 == pytest.approx(share, abs=0.05)
    halves = parts["test"].split(a=0.5, b=0.5)
    assert len(halves["a"]) / len(parts["test"]) == pytest.approx(0.5, abs=0.03)
    assert len(pickle.dumps(parts["val"])) < 71_000 // 8 + 2000


def test_adding_shards_moves_no_sample(tmp_path):
    numbered_tar(tmp_path / "new" / "s.tar", range(100, 200))
    numbered_tar(tmp_path / "old" / "s.tar", range(100))
    before, after = split_keys(tmp_path / "old"), split_keys(tmp_path)
    for name, keys in before.items():
        assert keys == {key for key in after[name] if int(key) < 100}
    assert sorted(map(int, before["val"]))[:6] == [1, 2, 3, 11, 14, 19]
    assert split_keys(tmp_path, seed=1) != after
    swapped = IndexedShardDataset(tmp_path).split(val=0.3, train=0.7)
    assert set(swapped["val"].column("key")) == after["val"]


def test_shards_of_one_sample_and_one_name_are_still_split(folder):
    for number in range(20):
        TensorDict(n=torch.tensor(number)).memmap(folder / str(number) / "episode")
    assert all(split_keys(folder).values())


def test_folder_labels(folder):
    png = image_bytes(np.zeros((2, 2, 3), np.uint8))
    write_tar(folder / "a.tar", dict.fromkeys(["./train/dog/1.png", "train/b10/1.png"], png))
    write_tar(folder / "b.tar", {"val/dog/2.PNG": png, "b9/3.jpg": png, "é\udcff/4.png": png})
    dataset = IndexedShardDataset(folder, labels="folder", fields=["png", "jpg", "label"])
    assert dataset.classes == ["b10", "b9", "dog", "é\udcff"]
    images, labels = dataset.to_tuple("jpg;png", "label")[:]
    assert images.shape == (5, 3, 2, 2)
    assert labels.tolist() == dataset.column("label").tolist() == [2, 0, 2, 1, 3]
    dogs = pickle.loads(pickle.dumps(dataset.where("label = ?", 2)))
    assert (dogs.classes, dogs[:]["label"].tolist()) == (dataset.classes, [2, 2])
    assert IndexedShardDataset(folder, labels="folder", transform=dict)[1]["label"] == 0
    assert not hasattr(IndexedShardDataset(folder), "classes")


@pytest.mark.parametrize(
    ("members", "message"),
    [({"a/1.txt": b"", "2.txt": b""}, "'2' is in no folder"), ({"a/1.label": b""}, "own field")],
)
def test_folder_labels_are_never_guessed(members, message, tmp_path):
    with pytest.raises(TdfsError, match=message):
        IndexedShardDataset(write_tar(tmp_path / "a.tar", members), labels="folder")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.map("flip"), "map needs a function, not 'flip'"),
        (lambda d: d.map_dict(cls=3), r"map_dict\(cls=\) needs a function"),
        (lambda d: d.map_batches(None), "map_batches needs a function"),
        (lambda d: d.rename(y=3), "a field is named like"),
        (lambda d: d.to_tuple(), "at least one field"),
        (lambda d: d.where(len), "where takes SQL"),
        (lambda d: d.split(train=0.9, val=0.2), "add up to 1"),
        (lambda d: d.split(train=1.1, val=-0.1), "val must be a finite number"),
    ],
)
def test_a_bad_step_is_refused_at_once(make, message, dataset):
    with pytest.raises((TypeError, ValueError), match=message):
        make(dataset)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.rename(x="jpg;png"), r"rename\(x\): it has no field 'jpg' or 'png'"),
        (lambda d: d.to_tuple("jpg"), "it has no field 'jpg', only bin, cls, __key__"),
        (lambda d: d.map_dict(jpg=len), "it has no field 'jpg'"),
        (lambda d: d.map(print), r"map\(print\): it gave None"),
        (lambda d: d.to_tuple("cls").rename(y="cls"), "it is a tuple, which has no fields"),
    ],
)
def test_a_step_that_does_not_fit_names_the_sample(make, message, dataset):
    with pytest.raises(TdfsError, match=f"s-1.tar: sample '000012': .*{message}"):
        make(dataset)[[12, 13]]


def test_a_functions_own_error_says_where_it_happened(dataset):
    with pytest.raises(ZeroDivisionError, match=r"in map_dict\(cls\), on s-0.tar: sample '000000'"):
        dataset.map_dict(cls=lambda n: 1 // int(n))[[1, 0]]


def test_what_will_not_pickle_is_named_before_training(dataset, folder):
    spawned = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "spawn"}
    for data, options, place in [
        (dataset.map_dict(cls=lambda n: n).where("1"), {}, r"map_dict\(cls=\): .*<lambda>"),
        (IndexedShardDataset(folder, transform=threading.Lock().acquire), {}, "transform"),
        (IndexedShardDataset(folder, decode={"bin": lambda b: b}), {}, r"decode\['bin'\]"),
        (dataset, {"collate_fn": lambda samples: samples}, "collate_fn"),
    ]:
        with pytest.raises(TypeError, match=f"^{place}.* cannot be pickled"):
            make_loader(data, **spawned, **options)
    with pytest.raises(TypeError, match=r"^map: .*<lambda> cannot be pickled"):
        iter(DataLoader(dataset.map(lambda sample: sample), **spawned))
    forked = spawned | {"multiprocessing_context": "fork"}
    assert sum(make_loader(dataset.map(lambda _: 1), **forked)).tolist() == [15, 15]


@pytest.mark.slow
def test_a_view_works_in_a_spawned_worker(dataset):
    view = dataset.having("bin").where("row = 3").map_dict(cls=operator.neg).to_tuple("cls")
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "shuffle": False}
    assert python_values(list(make_loader(view, batch_size=3, **options))) == [[[-3, -13, -23]]]


@pytest.mark.parametrize("ragged", [False, True])
def test_json_in_a_tuple_stays_one_entry_for_each_sample(ragged, tmp_path):
    values = [["a1", "a2"], ["b1", "b2"], {"box": [1, 2]}, {"box": [3, 4]}, [], []]
    written = [
        {"__key__": str(n), "json": value, "npy": np.zeros(1 + n * ragged)}
        for n, value in enumerate(values)
    ]
    view = IndexedShardDataset(write_samples(tmp_path / "a.tar", written)).to_tuple("json", "npy")
    for loader in (make_loader(view, batch_size=2, shuffle=False), DataLoader(view, 2)):
        assert [batch[0] for batch in loader] == [values[:2], values[2:4], values[4:]]


@pytest.mark.parametrize("method", ["map", "map_dict"])
def test_large_values_are_decoded_as_a_function_needs_them(method, tmp_path):
    events = []
    members = {f"{n}.{'ab'[n % 2]}.bin": bytes([n]) * (1 << 20) for n in range(12)}

    def decode(raw):
        events.append("decode")
        return raw[0]

    def use(value):
        events.append("use")
        return value

    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", members), decode={"bin": decode})
    view = dataset.where("row > 0").rename(x="a.bin;b.bin").with_columns("row")
    batch = (view.map(use) if method == "map" else view.map_dict(x=use))[:]
    assert [int(x) for x in batch["x"]] == list(range(1, 12))
    assert events.count("decode") == 11
    assert events.index("use") < 8


def test_a_single_class_is_warned_of(tmp_path):
    write_tar(tmp_path / "a.tar", {"cat/images/0.txt": b"", "dog/images/0.txt": b""})
    with pytest.warns(TdfsWarning, match="one class.*'images'"):
        IndexedShardDataset(tmp_path / "a.tar", labels="folder")


def test_a_class_inside_another_is_warned_of(tmp_path):
    write_tar(tmp_path / "a.tar", {"cat/boxes.txt": b"", "cat/images/0.txt": b""})
    with pytest.warns(TdfsWarning, match="'cat/images/0' is a folder in that of 'cat/boxes'"):
        IndexedShardDataset(tmp_path / "a.tar", labels="folder")

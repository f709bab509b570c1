"""What a dataset makes of shards and columns as classes, and of keys from a field."""

import pickle

import pytest
import torch
from tensordict import TensorDict

from tdfs import IndexedShardDataset, QueryError, SampleKeyError, build_index
from tests.support.shards import write_tar


def test_labels_by_shard(folder, tmp_path):
    inner = {
        f"{name}.tar": write_tar(tmp_path / name, {f"{n}.txt": name.encode() for n in range(2)})
        for name in ("n9", "n10", "a")
    }
    write_tar(folder / "all.tar", {name: path.read_bytes() for name, path in inner.items()})
    ds = IndexedShardDataset(build_index(folder, recursive=True), labels="shard")
    assert ds.classes == ["all.tar/a.tar", "all.tar/n10.tar", "all.tar/n9.tar"]
    batch = pickle.loads(pickle.dumps(ds))[[5, 0, 2]]
    assert (list(batch["txt"]), batch["label"].tolist()) == (["n10", "a", "n9"], [1, 0, 2])
    assert list(ds.where("label = 2")[:]["txt"]) == ["n9", "n9"]
    assert ds.column("label").tolist() == [0, 0, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("group", "classes", "labels"), [(r"\d+", [9, 10], [1, 0, 1]), (r"\w+", ["10", "9"], [0, 1, 0])]
)
@pytest.mark.parametrize("name", ["kind", "label"])
@pytest.mark.filterwarnings("ignore:.*numbers written as text")
def test_labels_by_column(folder, group, classes, labels, name):
    write_tar(folder / "a.tar", dict.fromkeys(["10/a.txt", "9/b.txt", "10/c.txt"], b"x"))
    index = build_index(folder, key=rf"(?P<{name}>{group})/(?P<key>\w)")
    ds = IndexedShardDataset(index, labels=name)
    assert (ds.classes, ds[:]["label"].tolist(), ds[1]["label"]) == (classes, labels, labels[1])
    assert len(ds.where("label = 1")) == sum(labels)


def test_a_label_needs_a_column_with_every_value(folder):
    write_tar(folder / "a.tar", dict.fromkeys(["cat/a.txt", "b.txt"], b"x"))
    index = build_index(folder, key=r"(?:(?P<kind>\w+)/)?(?P<key>\w)\.")
    with pytest.raises(QueryError, match="no value for 1 sample, such as 'b'"):
        IndexedShardDataset(index, labels="kind")
    with pytest.raises(QueryError, match=r"The columns are .*kind"):
        IndexedShardDataset(index, labels="kinds")


def test_splits_and_joins_follow_the_key_field(tmp_path):
    datasets = []
    for name, ids in {"up": torch.arange(100, 160), "down": torch.arange(159, 99, -1)}.items():
        TensorDict({"id": ids, name: ids}, [60]).memmap(tmp_path / name / "rows")
        datasets.append(IndexedShardDataset(build_index(tmp_path / name, key_field="id")))
    up, down = datasets
    parts = [set(ds.split(a=0.5, b=0.5)["a"][:]["id"].tolist()) for ds in datasets]
    assert parts[0] == parts[1]
    assert up.locate(3).key == "103"
    with pytest.raises(SampleKeyError):
        up.get("rows/3")
    assert up.join(down, prefix="r_")[:]["r_down"].tolist() == list(range(100, 160))

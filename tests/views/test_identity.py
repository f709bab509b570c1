"""A sample keeps its key, its partner, its part and its label, or that is an error."""

import gzip
import shutil

import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict

from tdfs import (
    CheckpointError,
    IndexedShardDataset,
    QueryError,
    SampleKeyError,
    ShardWriter,
    build_index,
    make_loader,
)
from tests.support.shards import numbered_tar, write_tar


def rows(path, numbers, field="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    TensorDict({field: torch.tensor(list(numbers))}, [len(numbers)]).save(path)
    return path.parent


def halves(dataset, **options):
    return dataset.split(train=0.5, val=0.5, **options)


def test_a_rows_key_outlasts_another_spelling_of_its_source(folder):
    a, b = rows(folder / "a/0.tdz", range(3)), rows(folder / "b/1.tdz", range(3, 6))
    alone, both = IndexedShardDataset(a), IndexedShardDataset([a, b])
    assert both.exclude([alone.locate(1).key])[:]["x"].tolist() == [0, 2, 3, 4, 5]
    assert both.get(alone.locate(1).key)["x"] == alone.get(both.locate(1).key)["x"] == 1
    with pytest.raises(SampleKeyError):
        alone.get("b/0.tdz/1")
    twins = IndexedShardDataset([a, rows(folder / "c/0.tdz", range(6, 9))])
    with pytest.raises(SampleKeyError, match="ambiguous"):
        twins.exclude([alone.locate(1).key])


def test_an_excluded_row_does_not_come_back_under_a_new_name(folder):
    train = IndexedShardDataset(rows(folder / "0.tdz", range(3))).exclude(["0.tdz/1"])
    rows(folder / "1.tdz", [3])
    train = train.refreshed()
    assert train[:]["x"].tolist() == [0, 2, 3]
    (folder / "0.tdz").rename(folder / "2.tdz")
    with pytest.raises(QueryError, match="old key"):
        train.refreshed()


@pytest.mark.parametrize("suffix", ["tdz", "mds"])
def test_rows_with_keys_are_joined_only_by_them(folder, suffix):
    for name, order in ("x", [0, 1, 2]), ("y", [2, 0, 1]):
        with ShardWriter(f"{folder}/{name}/%d.{suffix}") as writer:
            for n in order:
                writer.write({"__key__": f"img{n}", name: n})
    with pytest.raises(QueryError, match="key_field='__key__'"):
        IndexedShardDataset(folder / "x").join(folder / "y", how="left")
    left, right = (build_index(folder / name, key_field="__key__") for name in "xy")
    assert IndexedShardDataset(left).join(right)[:]["y"].tolist() == [0, 1, 2]


def test_a_join_by_position_needs_shards_of_one_name_and_length(folder):
    left = IndexedShardDataset(rows(folder / "x/0.tdz", range(3)))
    assert left.join(rows(folder / "y/0.tdz", [4, 5, 6], "y"))[1]["y"] == 5
    for path, count in ("short/0.tdz", 2), ("other/1.tdz", 3):
        with pytest.raises(QueryError, match="key_field="):
            left.join(rows(folder / path, range(count), "y"), how="left")


def compress(path):
    path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def repack(path):
    path.unlink()
    numbered_tar(path.with_name("x.tar"), range(40, 55))
    numbered_tar(path.with_name("y.tar"), range(55, 80))


@pytest.mark.parametrize("change", [compress, repack, lambda p: p.rename(p.with_name("z.tar"))])
def test_a_refresh_moves_no_sample_to_another_part(folder, change):
    numbered_tar(folder / "0.tar", range(40))
    dataset = IndexedShardDataset(folder)
    train, by_key = halves(dataset)["train"].where("row >= 0"), halves(dataset, by="key")["train"]
    numbered_tar(folder / "1.tar", range(40, 80))
    train, by_key = train.refreshed(), by_key.refreshed()
    change(folder / "1.tar")
    with pytest.raises(QueryError, match="into or out of the part 'train'"):
        train.refreshed()
    assert sorted(by_key.refreshed().column("key")) == sorted(by_key.column("key"))


def test_rows_may_come_and_go_but_not_be_renamed(folder):
    rows(folder / "0.tdz", range(40))
    train = halves(IndexedShardDataset(rows(folder / "1.tdz", range(40, 80))))["train"]
    kept = {x for x in train[:]["x"].tolist() if x >= 40}
    (folder / "0.tdz").unlink()
    rows(folder / "2.tdz", range(80, 120))
    train = train.refreshed()
    assert {x for x in train[:]["x"].tolist() if x < 80} == kept
    (folder / "1.tdz").rename(folder / "3.tdz")
    with pytest.raises(QueryError, match=r"3\.tdz"):
        train.refreshed()


def test_a_copy_of_a_shard_is_not_split(folder):
    numbered_tar(folder / "0.tar", range(5))
    shutil.copy(folder / "0.tar", folder / "0 copy.tar")
    dataset = IndexedShardDataset(folder)
    with pytest.raises(QueryError, match="is a copy of"):
        halves(dataset)
    assert sum(map(len, halves(dataset.where("shard = '0.tar'")).values())) == 5


def test_a_split_by_a_table_needs_each_samples_row(folder, tmp_path):
    numbered_tar(folder / "0.tar", range(4))
    table = pa.table({"key": ["000000", "000001", "000002"], "who": ["a", "b", None]})
    with pytest.warns(UserWarning, match="no partner"):
        dataset = IndexedShardDataset(build_index(folder).attach(table))
    joined = dataset.join(dataset.where("row < 2"), how="left", prefix="r_")
    for view, by, key in (dataset, "who", "000003"), (joined, "r_who", "000002"):
        with pytest.raises(QueryError, match="has no row") as caught:
            halves(view, by=by)
        assert caught.value.key == key
    assert sum(map(len, halves(dataset.exclude([3]), by="who").values())) == 3


@pytest.mark.parametrize("new", ["ant", "cow", "elk"])
def test_growth_changes_no_label(folder, new):
    write_tar(folder / "0.tar", {f"{kind}/{n}.cls": b"1" for kind in ("cat", "dog") for n in "ab"})
    before = make_loader(IndexedShardDataset(folder, labels="folder"), batch_size=1)
    next(iter(before))
    write_tar(folder / "1.tar", {f"{new}/a.cls": b"1"})
    after = make_loader(IndexedShardDataset(folder, labels="folder"), batch_size=1)
    if new == "elk":
        after.load_state_dict(before.state_dict(), allow_growth=True)
        assert len(list(after)) == 3
    else:
        with pytest.raises(CheckpointError, match="labels"):
            after.load_state_dict(before.state_dict(), allow_growth=True)

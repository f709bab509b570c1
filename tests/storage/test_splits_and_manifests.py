"""Which files a source declares as data, and the splits that they are in."""

import copy
import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import (
    Index,
    IndexedShardDataset,
    QueryError,
    SourceError,
    TdfsWarning,
    build_index,
    make_loader,
)
from tests.support.hub import URL
from tests.support.shards import numbered_tar, write_tar, write_zip
from tests.support.tools import tdfs

CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a-*
  - split: held_out
    path: [en/b.parquet]
- config_name: no
  data_dir: no
---
# Pets
"""


def table(path, x=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"x": x}), path)


def values(source, **options):
    return [sample["x"].item() for sample in IndexedShardDataset(source, **options)]


@pytest.fixture
def repository(folder):
    for x, name in enumerate(["en/a-0", "en/a-1", "en/b", "en/old", "no/train", "no/test"]):
        table(folder / f"{name}.parquet", [x])
    (folder / "README.md").write_text(CARD)
    return folder


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("data/validation-00000-of-00001", "validation"),
        ("val/train-0", "val"),
        ("pets_test2", "test"),
        ("Training/a", "Training"),
        ("split=dev/a", "dev"),
        ("latest/constraint", None),
    ],
)
def test_the_outermost_word_below_the_source_is_the_split(folder, path, split):
    table(folder / "eval" / f"{path}.parquet", [1])
    assert IndexedShardDataset(folder / "eval").splits == ([split] if split else [])


def test_training_samples_come_with_others_only_on_request(folder):
    for x, name in enumerate(["extra", "test", "train-0", "train-1"]):
        table(folder / f"{name}.parquet", [x, x])
    for source in (folder, folder / "*.parquet", build_index(folder).path):
        with pytest.raises(QueryError, match="splits test, train"):
            IndexedShardDataset(source)
    with pytest.raises(QueryError, match="test, train, so not 'val'"):
        IndexedShardDataset(folder, split="val")
    train = IndexedShardDataset(folder, split="train", transform=copy.copy)
    assert pickle.loads(pickle.dumps(train))[:]["x"].tolist() == [2, 2, 3, 3]
    assert train.where("row = 0")[:]["x"].tolist() == [2, 3]
    assert sorted(next(iter(make_loader(train, batch_size=4)))["x"].tolist()) == [2, 2, 3, 3]
    both = IndexedShardDataset(folder, split="all").where("row = 0")
    assert both.column("split").tolist() == [None, "test", "train", "train"]
    assert both.where("split = 'test'")[:]["x"].tolist() == [1]
    table(folder / "train-2.parquet", [4])
    assert train.refreshed()[:]["x"].tolist() == [2, 2, 3, 3, 4]


def test_a_users_column_comes_before_the_split(folder):
    table(folder / "test.parquet", [1])
    index = build_index(folder, columns={"split": "x"})
    assert IndexedShardDataset(index, split="test").column("split").tolist() == [1]


def test_merged_indexes_keep_their_splits_apart(folder, tmp_path):
    for x, name in enumerate(["train", "val"]):
        table(folder / name / "a.parquet", [x])
    parts = [build_index(folder / name).path for name in ("train", "val")]
    tdfs("merge", *parts, "-o", tmp_path / "all.sqlite")
    assert values(tmp_path / "all.sqlite", split="val") == [1]


@pytest.mark.parametrize("labels", ["folder", "kind"])
def test_classes_are_numbered_alike_in_every_split(folder, labels):
    write_tar(folder / "train.tar", {"ant/1.txt": b"ant", "bee/2.txt": b"bee"})
    write_tar(folder / "val.tar", {"bee/3.txt": b"bee"})
    write_tar(folder / "test.tar", {"4.bin": b""})
    build_index(folder, columns={"kind": "txt"})
    val = IndexedShardDataset(folder, split="val", labels=labels)
    assert (val.classes, val[0]["label"], val.column("label").tolist()) == (["ant", "bee"], 1, [1])
    with pytest.raises(QueryError, match="'4'"):
        IndexedShardDataset(folder, split="test", labels=labels)


def test_pack_merges_splits_only_on_request(folder, tmp_path):
    numbered_tar(folder / "train.tar", [0, 1])
    numbered_tar(folder / "val.tar", [2])
    assert "--all-splits" in tdfs("pack", folder, tmp_path / "a/%d.tar", status=1).err
    tdfs("pack", folder, tmp_path / "a/%d.tar", "--where", "split = 'val'")
    tdfs("pack", folder, tmp_path / "b/%d.tar", "--all-splits")
    assert (len(Index(tmp_path / "a")), len(Index(tmp_path / "b"))) == (1, 3)


@pytest.mark.slow
def test_saved_datasets_have_what_load_from_disk_gives(folder):
    from datasets import Dataset, DatasetDict, load_from_disk

    old, new = Dataset.from_dict({"x": [1, 2, 3, 4]}), Dataset.from_dict({"x": [5]})
    DatasetDict(train=old, gone=old).save_to_disk(folder, num_shards={"train": 2, "gone": 1})
    DatasetDict(train=new, held_out=old).save_to_disk(folder)
    saved = load_from_disk(folder)
    assert IndexedShardDataset(folder, split="all").splits == sorted(saved)
    for name, split in saved.items():
        assert values(folder, split=name) == values(folder / name) == list(split["x"])
    (folder / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(SourceError, match="listed, but missing"):
        Index(folder)


@pytest.mark.parametrize("place", ["clone", pytest.param("hub", marks=pytest.mark.slow)])
def test_a_card_gives_configurations_and_their_splits(repository, place, request):
    source = repository
    if place == "hub":
        request.getfixturevalue("hub").push(repository)
        source = URL
    with pytest.raises(SourceError, match="no default configuration; there are en, no"):
        IndexedShardDataset(source, split="train")
    english = IndexedShardDataset(source, config="en", split="train")
    assert values(source, config="no", split="train") == [4]
    assert values(source, config="en", split="held_out") == [2]
    assert english.refreshed()[:]["x"].tolist() == [0, 1]
    assert tdfs("index", source, "--config", "en").out.strip() == str(english.index.path)
    with pytest.raises(SourceError, match="not an index of the configuration 'no'"):
        Index(english.index.path, config="no")
    (repository / "README.md").write_text(CARD.replace("data_dir", "default: true\n  data_dir"))
    if place == "hub":
        request.getfixturevalue("hub").push(repository)
    assert values(source, split="test") == [5]


def test_a_card_that_cannot_be_followed(repository):
    with pytest.raises(SourceError, match="no configuration 'fr'"):
        Index(repository / "en", config="fr")
    for old, new, cause in [("b.parquet", "*", "held_out and train"), ("]", "", "cannot tell")]:
        (repository / "README.md").write_text(CARD.replace(old, new))
        with pytest.raises(SourceError, match=cause):
            Index(repository, config="en")


def test_tfds_lists_its_own_generation(folder):
    for name in ("d-a.tfrecord-00000-of-00001", "d-a.tfrecord-00000-of-00002"):
        table(folder / name, [int(name[-1])])
    info = {"name": "d", "splits": [{"name": "a", "shardLengths": ["1"]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert values(folder, split="a") == [1]


def test_lerobots_other_tables_are_no_data(folder):
    table(folder / "data/chunk-000/file-000.parquet", [1])
    table(folder / "meta/episodes/chunk-000/file-000.parquet", [2])
    pattern = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info = {"codebase_version": "v3.0", "data_path": pattern, "splits": {"train": "0:1"}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    assert values(folder) == values(folder, split="train") == [1]


@pytest.mark.parametrize("spelling", ["", "/t", "/t/**/*.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_with_a_log_is_refused_unless_it_is_beside_the_shards(folder, log, kind, spelling):
    table(folder / "t/data/a.parquet", [1])
    (folder / "t" / log).parent.mkdir()
    (folder / "t" / log).write_text("{}")
    with pytest.raises(SourceError, match=kind):
        Index(f"{folder}{spelling}")
    numbered_tar(folder / "a.tar", [0, 1])
    assert len(Index(folder)) == 2


@pytest.mark.parametrize("spelling", ["", "/*", "/**/*.parquet"])
def test_uncommitted_output_and_metadata_are_no_data(folder, spelling):
    for x, name in enumerate(["part-0", "_temporary/0/part-0", "metadata"]):
        table(folder / "_out" / f"{name}.parquet", [x])
    assert values(f"{folder}/_out{spelling}") == [0]


def test_tables_that_share_no_column(folder):
    table(folder / "a.parquet", text=["a"])
    Index(folder)
    table(folder / "loss.parquet", key=["a.parquet/0"], loss=[0.5])
    with pytest.raises(SourceError, match="share no column"):
        Index(folder)
    assert len(build_index(folder, exclude="loss.*")) == 1


@pytest.mark.parametrize("other", ["00000-of-00003", f"00000-of-00002-{'a' * 16}"])
def test_parts_of_a_series(folder, other):
    table(folder / "a-00000-of-00002.parquet", [1])
    assert values(folder / "a-00000-of-00002.parquet") == [1]
    with pytest.warns(TdfsWarning, match="only 1 of the 2 parts"):
        Index(folder)
    table(folder / f"a-{other}.parquet", [1])
    with pytest.raises(SourceError, match="two generations"):
        Index(folder)


def test_a_small_archive_beside_tables_asks_for_a_format(folder):
    table(folder / "a.parquet", range(100))
    write_zip(folder / "code.zip", {"train.py": b"pass"})
    with pytest.raises(SourceError, match=r"code\.zip.*more bytes.*--format"):
        Index(folder)
    build_index(folder, format="parquet")
    assert values(folder) == list(range(100))
    assert sorted(os.listdir(folder)) == ["a.parquet", "code.zip"]


@pytest.mark.parametrize("name", ["a.parquet", "000000_0"])
def test_the_index_of_tables_is_elsewhere_and_outlives_the_cache(folder, name):
    table(folder / name, [7])
    build_index(folder, columns={"y": "x"})
    tdfs("cache", "clear")
    assert IndexedShardDataset(folder).column("y").tolist() == [7]
    assert os.listdir(folder) == [name]
    own = build_index(folder, output=folder / "_tdfs.sqlite")
    assert Index(folder).path == own.path


def test_a_question_mark_among_partitions_is_a_wildcard(folder):
    import fsspec

    table(folder / "a.parquet", [1])
    top = f"memory://{folder.parent.name}"
    fsspec.filesystem("memory").pipe(
        f"{top}/y=24/m=1/a.parquet", (folder / "a.parquet").read_bytes()
    )
    assert values(f"{top}/y=2?/m=1/*.parquet") == values(f"{top}/?=24/m=?/a.parquet") == [1]


def test_a_long_range_is_refused_before_it_is_counted_out():
    with pytest.raises(SourceError, match="1,000,000"):
        Index("s-{0..99999999999999}.tar")

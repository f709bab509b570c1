"""A folder of loose files is a dataset, with the samples that a tar of it would have."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from tdfs import (
    Index,
    IndexedShardDataset,
    QueryError,
    ShardError,
    SourceError,
    StaleShardError,
    build_index,
)
from tests.support.published import photo, write_file
from tests.support.shards import write_tar
from tests.support.tools import run

YOLO = r"(?P<field>images|labels)/(?P<key>.+)\."


def written(folder, *paths):
    """Each file holds its own path."""
    for path in paths:
        write_file(folder / path, path.encode())
    return folder


def samples(source, **options):
    return list(IndexedShardDataset(source, decode=False, as_dict=True, **options))


def keys(source, **options):
    return [sample["__key__"] for sample in samples(source, **options)]


@pytest.mark.parametrize("key", [None, YOLO])
def test_the_samples_are_those_of_a_tar_of_the_folder(key, tmp_path):
    names = [f"{n}.{end}" for n in ("a", "b.v2", "é 中", "sub/c") for end in ("JPG", "txt")]
    paths = [("images/" if "JPG" in name else "labels/") * bool(key) + name for name in names]
    folder = written(tmp_path / "data", *paths, ".hidden.jpg", ".git/x.jpg")
    run("tar", "--sort=name", "-cf", tmp_path / "a.tar", "-C", folder, ".")
    expected = samples(build_index(tmp_path / "a.tar", split="last", key=key))
    assert len(expected) == 4
    by_key = {sample["__key__"]: sample for sample in samples(build_index(folder, key=key))}
    assert by_key == {sample["__key__"]: sample for sample in expected}


def test_what_only_lies_beside_pictures_is_no_sample(tmp_path):
    pictures = [f"{name}/{n}.png" for name in ("cat", "test_tube", "train", "x", "y") for n in "12"]
    strays = ["README.md", "classes.txt", "cat/Thumbs.db", "x/3.png.part", "notes/a.json", "x/LOG"]
    dataset = IndexedShardDataset(written(tmp_path, *pictures, *strays), labels="folder")
    assert keys(tmp_path) == [path.removesuffix(".png") for path in pictures]
    assert dataset.classes == ["cat", "test_tube", "train", "x", "y"]
    assert sorted(os.listdir(tmp_path)) == sorted({p.split("/")[0] for p in pictures + strays})


def test_texts_alone_are_samples(tmp_path):
    texts = [f"pos/{n:02}.txt" for n in range(20)]
    assert keys(written(tmp_path, *texts, "README.txt")) == [path[:-4] for path in texts]


def test_names_that_differ_only_in_their_ending(tmp_path):
    assert samples(written(tmp_path, "a.jpg", "a.JPG", "a.seg.nii.gz", "a.seg.png")) == [
        {"__key__": "a", "jpg": b"a.JPG"},
        {"__key__": "a", "jpg": b"a.jpg"},
        {"__key__": "a.seg", "nii.gz": b"a.seg.nii.gz", "png": b"a.seg.png"},
    ]
    with pytest.raises(QueryError, match="last dot"):
        build_index(tmp_path, output=tmp_path / "other.sqlite", split="first")


@pytest.mark.parametrize("key", [None, YOLO])
def test_folders_are_splits(key, tmp_path):
    written(tmp_path, *(f"images/{path}.jpg" for path in ("train/1", "train/2", "val/3")))
    index = build_index(tmp_path, key=key)
    assert [key[-1] for key in keys(index, split="train")] == ["1", "2"]
    with pytest.raises(QueryError, match="split="):
        IndexedShardDataset(index)


@pytest.mark.parametrize(("kind", "expected"), [("jpg", "files"), ("npy", "csv")])
def test_loose_files_beside_a_table(kind, expected, tmp_path):
    write_file(tmp_path / "labels.csv", b"name,label\na,1\n")
    for name in "ab":
        write_file(tmp_path / f"{name}.{kind}", bytes(50_000))
    assert list(Index(tmp_path).sql("SELECT format FROM shards")) == [{"format": expected}]


def test_a_small_archive_does_not_take_their_place(tmp_path):
    for name in "ab":
        write_file(tmp_path / f"{name}.jpg", bytes(50_000))
    write_tar(tmp_path / "devkit.tar", {"eval.m": b"1"})
    with pytest.raises(SourceError, match="loose files beside it"):
        Index(tmp_path)
    assert keys(build_index(tmp_path, format="files")) == ["a", "b"]
    assert keys(build_index(tmp_path, format="tar")) == ["eval"]


def test_a_picture_does_not_take_the_place_of_shards(tmp_path):
    tar = write_tar(written(tmp_path, "preview.png") / "a.tar", {"k.txt": b"1"})
    assert keys(tmp_path) == ["k"]
    tar.unlink()
    with pytest.raises(SourceError, match="only loose files are left"):
        Index(tmp_path)


def test_exclude(tmp_path):
    written(tmp_path, "a/1.jpg", "a/2.png", "b/3.jpg")
    assert len(Index(tmp_path)) == 3
    assert keys(build_index(tmp_path, exclude=["*.png", "b"])) == ["a/1"]


def test_files_come_and_go_under_a_reader(tmp_path):
    dataset = IndexedShardDataset(written(tmp_path, "a/1.jpg", "b/2.jpg"), decode=False)
    written(tmp_path, "a/0.jpg", "c/3.jpg")
    (tmp_path / "b/2.jpg").unlink()
    assert dataset[0]["jpg"] == b"a/1.jpg"
    with pytest.raises(StaleShardError, match=r"2\.jpg: the file is gone"):
        dataset[1]
    assert dataset.refreshed().column("key").tolist() == ["a/0", "a/1", "c/3"]


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_changed_file_is_never_served_under_old_columns(is_attached, tmp_path):
    write_file(tmp_path / "a/1.jpg", photo(0, (8, 8)))
    columns = {"width": "jpg.width"}
    index = Index(tmp_path).attach(columns=columns) if is_attached else None
    dataset = IndexedShardDataset(index or build_index(tmp_path, columns=columns))
    (tmp_path / "a/1.jpg").write_bytes(photo(0, (8, 24)))
    with pytest.raises(StaleShardError, match="changed since its columns"):
        dataset[0]
    again = IndexedShardDataset(tmp_path).with_columns("width")[0]
    assert again["width"] == again["jpg"].shape[2] == 24


def test_reopening_lists_only_folders_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("indexer.storage.loose._SETTLED_NS", 0)
    written(tmp_path, *(f"{name}/{n}.jpg" for name in "ab" for n in range(300)))
    Index(tmp_path)
    written(tmp_path, "b/new.jpg")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert len(Index(tmp_path)) == 601
    assert (f"{tmp_path}/a" in listed, f"{tmp_path}/b" in listed) == (False, True)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_the_hubs_metadata_is_attached_and_followed(kind, tmp_path):
    def describe(split, text):
        table = pd.DataFrame({"file_name": ["x/1.png"], "text": [text]})
        options = {"orient": "records", "lines": True} if kind == "jsonl" else {"index": False}
        getattr(table, f"to_{kind.removesuffix('l')}")(
            tmp_path / split / f"metadata.{kind}", **options
        )

    def texts():
        return IndexedShardDataset(tmp_path, split="all").column("text").tolist()

    for split in ("test", "train"):
        write_file(tmp_path / split / "x/1.png", b"")
        describe(split, f"in {split}")
    assert texts() == ["in test", "in train"]
    assert Index(tmp_path).path.stat().st_ino == Index(tmp_path).path.stat().st_ino
    describe("train", "mended")
    assert texts() == ["in test", "mended"]


def test_tables_name_files_by_bare_names_and_whole_paths(tmp_path):
    folder = written(tmp_path / "LJSpeech", "wavs/LJ1.wav", "wavs/LJ2.wav")
    (folder / "metadata.csv").write_text('LJ1|"Well, he said|a\nLJ2|so."|b\n')
    (folder / "wavs/LJ1.wav").write_bytes(bytes(1000))
    with pytest.raises(SourceError, match="names="):
        Index(folder).attach(folder / "metadata.csv", on="id")
    index = Index(folder).attach(folder / "metadata.csv", on="id", names=["id", "text", "plain"])
    rows = ({"audio_filepath": str(folder / f"wavs/LJ{n}.wav"), "n": n} for n in (2, 1))
    (tmp_path / "nemo.json").write_text("\n".join(map(json.dumps, rows)))
    index.attach(tmp_path / "nemo.json", on="audio_filepath")
    dataset = IndexedShardDataset(folder)
    assert dataset.column("text").tolist() == ['"Well, he said', 'so."']
    assert dataset.column("n").tolist() == [1, 2]


def test_the_commands(tmp_path):
    def tdfs(*words):
        return subprocess.run([sys.executable, "-m", "tdfs", *words], capture_output=True)

    folder = written(tmp_path / "data", "a/1.jpg", "a/1.txt")
    assert tdfs("index", folder, "--hash").returncode == 0
    assert tdfs("verify", folder, "--deep").returncode == 0
    (folder / "a/1.txt").write_bytes(b"A/1.txt")
    assert tdfs("verify", folder).returncode == 1


def test_folders_with_the_same_names_in_them_are_no_copies(tmp_path):
    dataset = IndexedShardDataset(written(tmp_path, "cat/0.jpg", "dog/0.jpg"))
    assert sum(map(len, dataset.split(a=0.5, b=0.5).values())) == 2


def test_links(tmp_path):
    folder = written(tmp_path / "pool", "cat/1.jpg", "cat/license.jpg")
    (folder / "cat/gone.jpg").symlink_to("nothing")
    (links := tmp_path / "links").mkdir()
    (links / "a").symlink_to(folder / "cat")
    assert keys(links) == ["a/1", "a/license"]
    assert os.listdir(links) == ["a"]
    (links / "b").symlink_to(folder / "cat")
    with pytest.raises(SourceError, match="b leads to the same files"):
        Index(links)


def test_a_pattern_joins_no_files_of_two_splits(tmp_path):
    written(tmp_path, "train/images/1.jpg", "train/labels/3.txt", "valid/images/3.jpg")
    with pytest.raises(ShardError, match="different splits"):
        build_index(tmp_path, key=YOLO)


def test_a_renamed_folder_keeps_its_keys_and_values(tmp_path):
    folder = written(tmp_path / "old", "images/1.jpg", "labels/1.txt")
    build_index(folder, key=YOLO).attach({"key": ["1"], "score": [7]})
    assert IndexedShardDataset(folder.rename(tmp_path / "new")).column("score").tolist() == [7]


def test_any_metadata_lets_the_folder_open(tmp_path):
    written(tmp_path, "1.jpg", "2.jpg")
    (table := tmp_path / "metadata.csv").write_text("file_name,size,text\n1.jpg,S,a\n1.jpg,M,b\n")
    assert IndexedShardDataset(tmp_path).column("text").tolist() == [["a", "b"], []]
    assert Index(tmp_path).path.stat().st_ino == Index(tmp_path).path.stat().st_ino
    Index(tmp_path).attach(table, on="file_name", many=True, prefix="m_")
    assert IndexedShardDataset(tmp_path).column("m_size").tolist() == [["S", "M"], []]

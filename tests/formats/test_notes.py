"""What scanning says of a shard, and what it costs."""

import gc
import os
import shutil
import warnings
import zipfile

import pytest

from indexer import open_snapshot
from indexer.building.found import FoundShard
from indexer.building.scan import scan_shard
from indexer.options import BuildOptions
from indexer.storage.locations import Access
from tdfs import Index, IndexedShardDataset, TdfsError, TdfsWarning, build_index
from tests.support.shards import numbered_tar, rollout, write_tar, write_zip
from tests.support.tools import FIXTURES, run, tdfs


def summary(source):
    return open_snapshot(source).summary()


def tar_of(folder, names):
    return write_tar(folder / "a.tar", dict.fromkeys(names, b"1"))


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["s/a/1.x", "s/a/.ipynb_checkpoints/1.x", "s/.git/b/2.x"], ["s/a/1"]),
        (
            ["._.cache", ".cache/a/1.x", ".cache/b/1.x", ".cache/.c/1.x"],
            [".cache/a/1", ".cache/b/1"],
        ),
        (["README", ".git/hooks/a.sample"], []),
        (["../a/1.x", "./b/1.x"], ["../a/1", "b/1"]),
    ],
)
def test_dot_folders_below_the_shared_one_hold_no_samples(names, keys, folder):
    index = Index(tar_of(folder, names))
    assert [index.locate(n).key for n in range(len(index))] == keys


@pytest.mark.parametrize("write", [write_tar, write_zip])
def test_depth_has_a_limit(write, folder):
    assert len(Index(write(folder / "a", {"./" + "a/" * 255 + "x.txt": b"1"}))) == 1
    with pytest.raises(TdfsError, match="deeper than the limit of 256"):
        Index(write(folder / "b", {"a/" * 256 + "x.txt": b"1"}))


def test_scattered_samples_are_counted_exactly(folder):
    names = [f"{n}.{field}" for field in "xy" for n in range(7)] + ["whole.x", "whole.y"]
    assert summary(tar_of(folder, names)).oddities == {"samples whose members are not adjacent": 7}


def test_notes_name_their_shards(samples, folder):
    shutil.copy(folder / "s-1.tar", folder / "t.tar")
    numbered_tar(folder / "u.tar", range(50, 150))
    size = (folder / "u.tar").stat().st_size
    os.truncate(folder / "u.tar", 4096 * 10)
    os.truncate(folder / "u.tar", size)
    write_tar(folder / "v.tar", {"a.txt": b""})
    build_index(folder)
    assert summary(folder).oddity_shards == {
        "shards that look identical to an earlier one": ["s-1.tar", "t.tar"],
        "tars that end in a long run of zeros, as an unfinished download does, "
        "and may have been cut short": ["u.tar"],
        "samples whose fields differ from the most common set": ["v.tar"],
    }
    assert "may have been cut short: 1 (see u.tar)" in tdfs("info", folder).out


@pytest.mark.parametrize("blocks", [1, 20, 128, 2048])
def test_the_padding_of_a_large_record_is_no_tail_of_zeros(blocks, folder):
    (folder / "a.txt").write_text("1")
    run("tar", "-b", blocks, "-cf", "a.tar", "a.txt", cwd=folder)
    assert not summary(folder / "a.tar").oddities


def test_no_advice_that_would_part_images_from_their_document(folder):
    names = [
        f"doc{n}.{field}"
        for n in range(50)
        for field in ["json", *(f"{i}.jpg" for i in range(2 if n else 29))]
    ]
    assert summary(tar_of(folder, names)).advice == []


def test_only_a_damaged_shard_is_to_be_replaced(samples, folder):
    (folder / "a.txt").write_text("secret")
    run("zip", "-P", "password", "z.zip", "a.txt", cwd=folder)
    assert "encrypted. Pass --on-error skip" in tdfs("index", folder, status=1).err
    os.truncate(folder / "s-0.tar", 2000)
    assert tdfs("index", folder / "s-0.tar", status=1).err.endswith("Replace the shard.\n")


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["s/a/1.x", "s/b/1.x", "s/LICENSE.txt"], "s/LICENSE"),
        (
            ["a/images/1.x", "b/images/1.x", "a/boxes.x", "b/boxes.x"],
            "in that of .a/box",
        ),
        (["0/a.x", "1/a.x", "2/a.x", "10/a.x"], "'10' has the label 2"),
        (["train/Cat/1.x", "val/cat/1.x", "val/dog/1.x"], "only in case"),
        (
            [
                f"{part}/{kind}/1.x"
                for part in ("train", "val", "test")
                for kind in ("car", "train")
            ],
            None,
        ),
        (["01/a.x", "02/a.x", "10/a.x"], None),
    ],
)
def test_folder_labels_that_look_unintended(names, doubt, folder):
    expected = (
        pytest.warns(TdfsWarning, match=doubt) if doubt else warnings.catch_warnings(action="error")
    )
    with expected:
        IndexedShardDataset(tar_of(folder, names), labels="folder")


def test_scanning_leaves_nothing_for_the_collector(folder):
    rollout(4).memmap(folder / "memmap")
    rollout(4).save(folder / "a.tdz", compression="deflate")
    write_zip(folder / "a.zip", {"a.cls": b"1"}, zipfile.ZIP_DEFLATED)
    for codec in ("", "gz", "bz2", "xz"):
        write_tar(folder / f"a.tar.{codec}", {"a.cls": b"1"}, f"w:{codec}")
    (folder / "cut.tar").write_bytes((folder / "a.tar.").read_bytes()[:600])
    shards = [
        *folder.iterdir(),
        *FIXTURES.glob("format-1/*.t*"),
        *FIXTURES.glob("mds/*/shard.00000*"),
    ]
    options = BuildOptions(hashes=True, columns={"label": "cls"}, on_error="skip")
    for shard in shards:  # the first time imports things
        scan_shard(FoundShard("a", str(shard)), options, Access())
    gc.collect()
    gc.disable()
    try:
        for shard in shards:
            scan_shard(FoundShard("a", str(shard)), options, Access())
            assert gc.collect(0) == 0, shard
    finally:
        gc.enable()

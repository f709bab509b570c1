"""Shards that change after indexing."""

import os
import shutil
import zipfile

import pytest
import torch

from tdfs import Index, IndexedShardDataset, StaleShardError, build_index
from tests.support.shards import (
    CHANGES,
    copy_case,
    numbered_tars,
    overwrite,
    rollout,
    write_tar,
    write_zip,
)
from tests.support.tools import tdfs


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_shard_is_an_error_and_the_others_work(change, is_open, samples, folder):
    index = build_index(folder)
    if is_open:
        index.read([10])
    CHANGES[change](folder / "s-1.tar")
    for _ in range(2):
        with pytest.raises(StaleShardError, match=r"s-1\.tar.*tdfs index"):
            index.read([0, 10])
    assert index.read([0, 20]) == [samples[0], samples[20]]


def test_chmod_and_hard_links_are_no_change(samples, folder, tmp_path):
    index = build_index(folder)
    index.read([0])
    (folder / "s-0.tar").chmod(0o400)
    (tmp_path / "backup").hardlink_to(folder / "s-0.tar")
    assert index.read([0]) == samples[:1]


def test_a_new_time_alone_is_no_error(samples, folder, tmp_path):
    rollout(3).save(folder / "t.tdz")
    rollout(3).memmap(folder / "u")
    write_zip(folder / "v.zip", {"é.txt": b"1" * 99}, zipfile.ZIP_DEFLATED)
    write_tar(folder / "w.tgz", {"n" * 200 + ".txt": b"2"}, "w:gz")
    copy_case("all_encodings", folder)
    expected = build_index(folder).read(slice(None))
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert Index(copy / "tdfs.sqlite").read(slice(None)) == expected
    assert "scanned 8 shards" in tdfs("index", copy).err


@pytest.mark.parametrize("write", [write_tar, write_zip])
@pytest.mark.parametrize("prefix", ["", "long" * 30])
def test_with_a_new_time_each_header_is_checked(write, prefix, folder):
    def padded(*middle):
        """The middle lies between the blocks that the fingerprint samples."""
        return {"a.bin": bytes(100_000), **dict(middle), "z.bin": bytes(900_000)}

    one, two = (f"{prefix}1.txt", b"one"), (f"{prefix}2.txt", b"two")
    shard = write(folder / "shard", padded(one, two))
    index = build_index(folder)
    swapped = write(folder.parent / "swapped", padded(two, one)).read_bytes()
    overwrite(shard, 100_000, swapped[100_000:120_000])
    assert index.read([0]) == [{"bin": bytes(100_000)}]
    with pytest.raises(StaleShardError, match="1 is no longer where it was indexed"):
        index.read([1])


def test_a_mapped_shard_that_shrinks_is_no_sigbus(tmp_path):
    saved = rollout(20_000)
    saved.save(tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz")
    assert torch.equal(dataset[-64:]["step"], saved["step"][-64:])
    os.truncate(tmp_path / "a.tdz", 100)
    with pytest.raises(StaleShardError, match=r"a\.tdz"):
        dataset[-64:]


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "open"])
def test_a_changed_memmap_directory(is_open, folder):
    rollout(4).memmap(folder / "saved")
    index = build_index(folder)
    if is_open:
        index.read([0])
    overwrite(folder / "saved" / "step.memmap", 0, b"!")
    with pytest.raises(StaleShardError, match="saved"):
        index.read([0])


def test_a_cached_shard_that_changes_is_not_served_from_the_cache(folder):
    shard = write_tar(folder / "a.tar.xz", {"a.txt": b"old"}, "w:xz")
    index = build_index(folder)
    index.read([0])
    write_tar(shard, {"a.txt": b"newer"}, "w:xz")
    with pytest.raises(StaleShardError):
        index.read([0])
    assert Index(folder).read([0]) == [{"txt": b"newer"}]


@pytest.mark.parametrize("size", [100, 10_000], ids=["mapped", "opened for the batch"])
@pytest.mark.parametrize("change", CHANGES)
def test_more_shards_than_can_stay_open(change, size, folder, monkeypatch):
    monkeypatch.setattr("indexer.storage.local._MOST_DESCRIPTORS", 2)
    samples = numbered_tars(folder, 5, 3, size)
    index, order = build_index(folder), [3, 14, 0, 4, 9, 7, 12, 3, 1, 10]
    for _ in range(2):
        assert index.read(order) == [samples[number] for number in order]
    CHANGES[change](folder / "s-1.tar")
    with pytest.raises(StaleShardError, match=r"s-1\.tar"):
        index.read(order)
    assert index.read(range(6, 15)) == samples[6:]


def test_a_mapping_does_not_outlive_its_file(tmp_path):
    saved, shard, old = rollout(20), tmp_path / "a.tdz", tmp_path / "old"
    saved.save(shard)
    dataset = IndexedShardDataset(shard)
    dataset[:]
    shard.rename(old)
    shutil.copy2(old, shard)
    for _ in range(3):
        assert torch.equal(dataset[:]["step"], saved["step"])
        overwrite(old, 0, bytes(old.stat().st_size))


@pytest.mark.parametrize("moved", ["", "step.memmap"], ids=["all of it", "one file"])
def test_an_older_memmap_directory_moved_in_while_open(moved, folder, tmp_path):
    rollout(4, first=100).memmap(tmp_path / "older")
    rollout(4).memmap(folder / "saved")
    index = build_index(folder)
    index.read([0], fields=["obs"])
    (folder / "saved" / moved).rename(tmp_path / "aside")
    (tmp_path / "older" / moved).rename(folder / "saved" / moved)
    with pytest.raises(StaleShardError, match="saved"):
        index.read([0], fields=["step"])


@pytest.mark.parametrize("name", ["i.sqlite", "i.db"])
def test_an_index_inside_its_memmap_directory_is_no_change(name, folder):
    rollout(4).memmap(folder)
    assert IndexedShardDataset(build_index(folder, output=folder / name))[3]["step"] == 3


def test_a_rewritten_shard_is_not_served_under_its_old_columns(folder, tmp_path):
    def write(label):
        write_tar(
            folder / "a.tar", {f"{n:04}.cls": label if n == 100 else b"1" for n in range(999)}
        )

    write(b"1")
    path = build_index(folder, columns={"label": "cls"}).path
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    write(b"2")
    with pytest.raises(StaleShardError, match=r"a\.tar.*tdfs index"):
        IndexedShardDataset(path).where("label = 1")[100]
    assert IndexedShardDataset(copy / path.name).where("label = 1")[100]["cls"] == 1
    assert len(IndexedShardDataset(folder).where("label = 1")) == 998

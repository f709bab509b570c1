"""Files that have a shard's size, time and sampled blocks, yet are not the indexed file."""

import os
import random
import shutil

import pytest
import torch
from tensordict import TensorDict

from indexer import Indexer
from indexer.database.catalog import Catalog
from indexer.formats.tar import Tar
from tdfs import Index, IndexedShardDataset, StaleShardError, build_index
from tests.support.compare import node_at
from tests.support.shards import numbered_tar, write_tar

CAPTION = 100  # the sample's number, which lies between the sampled blocks


def write(path, caption, *, in_place=False):
    noise = random.Random(0)
    members = [(f"{n}.bin", noise.randbytes(512)) for n in range(1000)]
    members[CAPTION] = "c.txt", caption
    new = write_tar(path.with_name(".new"), members)
    os.utime(new, (1, 1))
    shutil.copy2(new, path) if in_place else new.replace(path)


def scans(source):
    return Indexer(source).update().scanned


@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.slow
def test_a_shard_replaced_with_its_size_and_time_kept(is_open, in_place, others, folder):
    write(folder / "a.tar", b"a dog")
    for shard in range(others):
        numbered_tar(folder / f"b{shard}.tar", [shard])
    index = Index(build_index(folder).path)
    if is_open:
        assert index.read([CAPTION]) == [{"txt": b"a dog"}]
    write(folder / "a.tar", b"a cat on a sofa", in_place=in_place)
    assert scans(folder) == 1
    with pytest.raises(StaleShardError, match=r"a\.tar: c is no longer"):
        index.read([CAPTION])
    assert Index(folder).read([CAPTION]) == [{"txt": b"a cat on a sofa"}]


@pytest.fixture
def copy(folder, tmp_path):
    write(folder / "a.tar", b"a dog")
    numbered_tar(folder / "b.tar", [7])
    TensorDict({"x": torch.arange(3)}, [3]).memmap(folder / "c")
    build_index(folder)
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def checked(monkeypatch):
    rows, original = [], Tar.headers_match
    monkeypatch.setattr(Tar, "headers_match", lambda *a: rows.append(a[2].row) or original(*a))
    return rows


def test_a_dataset_copied_with_its_index_is_checked_and_not_scanned(copy, checked):
    assert not Indexer(copy).update().is_new
    assert Index(copy).read([CAPTION, -1]) == [{"txt": b"a dog"}, {"x": (2).to_bytes(8, "little")}]
    assert checked == [CAPTION]


def test_a_copy_stays_a_copy_through_refreshes(copy, checked):
    for name in ("d.tar", "e.tar"):
        numbered_tar(copy / name, [1])
        assert scans(copy) == 1
    Index(copy).read([CAPTION, -1])
    assert checked == [CAPTION]
    write(copy / "a.tar", b"a cat on a sofa")
    assert scans(copy) == 1


def test_a_copy_that_proves_false_is_scanned_as_the_error_advises(copy):
    write(copy / "a.tar", b"a cat on a sofa")
    with pytest.raises(StaleShardError, match="run `tdfs index`"):
        Index(copy).read([CAPTION])
    assert build_index(copy).read([CAPTION]) == [{"txt": b"a cat on a sofa"}]


def test_a_copy_that_is_much_read_is_checked_once_for_all_readers(copy, folder, checked):
    for _ in range(2):
        index = Index(copy)
        batches = [range(start, start + 100) for start in range(0, 1000, 100)]
        assert list(map(index.read, batches)) == list(map(Index(folder).read, batches))
    assert len(checked) == 300


def test_the_file_that_was_indexed_has_no_header_checked(samples, folder, checked):
    assert (build_index(folder).read(slice(None)), checked) == (samples, [])


@pytest.mark.parametrize("touch", [lambda p: p.chmod(0o400), lambda p: os.link(p, f"{p}.bak")])
def test_new_attributes_under_a_reader_are_no_error(touch, samples, folder):
    index = build_index(folder)
    file = node_at(index, "s-1.tar/000012.cls")
    assert (index.read(slice(None)), file.read(0, 2)) == (samples, b"12")
    for shard in folder.glob("*.tar"):
        touch(shard)
    assert (file.read(0, 2), index.read(slice(None))) == (b"12", samples)


def test_a_tensordict_whose_description_alone_changed(folder):
    def save(shape):
        leaves = {f"k{n:02}": torch.zeros(2, 2, 3) for n in range(80)}
        TensorDict(leaves | {"k40": {"x": torch.zeros(shape)}}, [2]).memmap(folder / "td")
        for file in (folder / "td").rglob("*"):
            os.utime(file, (1, 1))

    save((2, 2, 3))
    path = build_index(folder).path
    stamp = Catalog(path).shard(0).stamp
    shutil.rmtree(folder / "td")
    save((2, 3, 2))
    with pytest.raises(StaleShardError, match="no longer those that were indexed"):
        IndexedShardDataset(path)[0]
    assert IndexedShardDataset(folder)[0]["k40", "x"].shape == (3, 2)
    assert Catalog(path).shard(0).fingerprint == stamp.fingerprint

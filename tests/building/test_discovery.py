"""Which shards a SOURCE means, and where its index goes."""

import os
import shutil
import sqlite3

import numpy as np
import pytest
import torch

from tdfs import Index, TdfsError, build_index
from tests.support.shards import numbered_tar, rollout


def shards_of(source):
    index = Index(source)
    return list(dict.fromkeys(index.locate(n).shard for n in range(len(index))))


@pytest.fixture
def many(folder):
    for name in ("s-10.tar", "s-2.tar", "s-1.tar", "sub/s-3.tar"):
        numbered_tar(folder / name, [0])
    return folder


def test_a_folder_is_searched_in_natural_order(many):
    assert shards_of(many) == ["s-1.tar", "s-2.tar", "s-10.tar", "sub/s-3.tar"]
    assert Index(many).path == many / "tdfs.sqlite"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("s-2.tar", ["s-2.tar"]),
        ("s-*.tar", ["s-1.tar", "s-2.tar", "s-10.tar"]),
        ("**/s-[13].tar", ["s-1.tar", "sub/s-3.tar"]),
        ("s-{10,1}.tar", ["s-10.tar", "s-1.tar"]),
        ("s-{1..2}.tar", ["s-1.tar", "s-2.tar"]),
        (["sub", "s-2.tar"], ["sub/s-3.tar", "s-2.tar"]),
        (["sub/../s-2.tar", "s-1*"], ["s-2.tar", "s-1.tar", "s-10.tar"]),
    ],
)
def test_other_sources_are_indexed_in_the_cache(source, expected, many, cache, monkeypatch):
    monkeypatch.chdir(many)
    before = sorted(many.rglob("*"))
    assert shards_of(source) == expected
    assert Index(source).path.is_relative_to(cache)
    assert sorted(many.rglob("*")) == before


def test_a_shell_glob_that_takes_in_the_index_and_a_readme(many):
    expected = shards_of(many)
    (many / "README.md").write_text("# Data")
    assert sorted(shards_of(sorted(many.glob("[!.]*")))) == sorted(expected)


def test_an_index_in_a_list_stands_for_its_shards(many):
    first = build_index(many / "sub")
    assert shards_of([first.path, many / "s-1.tar"]) == ["sub/s-3.tar", "s-1.tar"]


def test_formats_are_told_by_content_and_the_rest_is_passed_over(folder):
    numbered_tar(folder / "a.data", [0])
    rollout(2).save(folder / "b.tar", archive=True)
    (folder / "a.parquet").write_bytes(b"PAR1" + bytes(2000))
    (folder / "a_stats.json").write_text("{}")
    (folder / "index.json").write_text('{"title": "not MDS"}')
    (folder / "meta.json").write_text('{"title": "not a TensorDict"}')
    (folder / "zeros.dat").write_bytes(bytes(4096))
    (folder / "._a.tar").write_bytes(b"AppleDouble")
    np.savez(folder / "stats.npz", mean=np.zeros(3))
    torch.save(torch.zeros(3), folder / "model.pt")
    os.mkfifo(folder / "pipe")
    assert shards_of(folder) == ["a.data", "b.tar"]


def test_links_are_followed_but_not_in_circles(folder, tmp_path, monkeypatch):
    for name in ("blobs/abc", "elsewhere/b.tar", "shards/.hidden/c.tar", "shards/cache/d.tar"):
        numbered_tar(tmp_path / name, [0])
    monkeypatch.setenv("TDFS_CACHE_DIR", str(folder / "cache"))
    (folder / "a.tar").symlink_to("../blobs/abc")
    (folder / "linked").symlink_to("../elsewhere")
    (folder / "up").symlink_to("..")
    (tmp_path / "elsewhere" / "back").symlink_to(folder)
    assert shards_of(folder) == ["a.tar", "linked/b.tar"]


@pytest.mark.parametrize(
    "name", ["a b", "50%20", "what?#", 'it\'s "x"', "é☃", "{a,b}[1]", "\udce9"]
)
def test_awkward_paths(name, tmp_path):
    expected = numbered_tar(tmp_path / name / f"{name}.tar", range(2))
    assert shards_of(tmp_path / name) == [f"{name}.tar"]
    expected += numbered_tar(tmp_path / name / "\U0001f600.tar", [2])
    assert Index(tmp_path / name).read(slice(None)) == expected


def test_a_dataset_moves_with_its_index(samples, folder, tmp_path):
    build_index(folder)
    folder.rename(tmp_path / "moved")
    assert Index(tmp_path / "moved" / "tdfs.sqlite").read(slice(None)) == samples


def test_root_repoints_an_index_that_stayed(samples, folder, tmp_path):
    path = build_index(folder, output=tmp_path / "indexes" / "a.sqlite").path
    folder.rename(tmp_path / "moved")
    assert len(Index(path)) == 30
    with pytest.raises(TdfsError, match=r"s-0\.tar: the shard is missing.*root="):
        Index(path).read([0])
    assert Index(path, root=tmp_path / "moved").read(slice(None)) == samples


def test_a_link_to_an_index(samples, folder, tmp_path):
    (tmp_path / "link.sqlite").symlink_to(build_index(folder).path)
    assert Index(tmp_path / "link.sqlite").read([0]) == samples[:1]
    (folder / "tdfs.sqlite").rename(tmp_path / "blob")
    (folder / "tdfs.sqlite").symlink_to(tmp_path / "blob")
    assert Index(folder / "tdfs.sqlite").read([0]) == samples[:1]


def test_a_read_only_folder(samples, folder, cache, monkeypatch):
    build_index(folder, hash=True)
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder)  # root may write anywhere
    assert Index(folder).path == folder / "tdfs.sqlite"
    more = numbered_tar(folder / "s-3.tar", [30])
    index = Index(folder)
    assert index.path.is_relative_to(cache)
    assert index.read(slice(None)) == samples + more
    assert len(Index(folder / "tdfs.sqlite")) == 30


def test_each_mistake_has_its_own_message(many, tmp_path):
    def message(source, **options):
        with pytest.raises(TdfsError) as caught:
            build_index(source, **options)
        return str(caught.value)

    (tmp_path / "empty").mkdir()
    (tmp_path / "text.sqlite").write_text("hello")
    with sqlite3.connect(tmp_path / "other.db") as other:
        other.execute("CREATE TABLE t (x)")
    newer = shutil.copy(build_index(many).path, tmp_path / "newer.sqlite")
    with sqlite3.connect(newer) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "empty: no shards found" in message(tmp_path / "empty")
    assert "nowhere: no such file" in message(tmp_path / "nowhere")
    assert "*.tdz: matches no file" in message(many / "*.tdz")
    assert "s-3.tar: the shard is listed, but missing" in message(many / "s-{1..3}.tar")
    assert "s-1.tar: the shard is listed twice" in message([many / "s-1.tar"] * 2)
    assert "text.sqlite: not a tdfs index (it is not SQLite)" in message(tmp_path / "text.sqlite")
    assert "other.db: not a tdfs index (it is another" in message(tmp_path / "other.db")
    assert "newer version of tdfs (format 99" in message(newer)
    assert "newer version" in message(many, output=newer)
    assert "s-1.tar: not a tdfs index" in message(many, output=many / "s-1.tar")
    assert "this is a folder" in message(many, output=tmp_path)
    assert len(Index(many)) == 4

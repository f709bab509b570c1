"""What a source leaves out, and the lists that other tools write."""

import json
import re
import shutil
import uuid
import warnings

import fsspec
import pytest
import torch

from indexer import Indexer
from tdfs import Index, TdfsError, TdfsWarning, build_index
from tests.support.servers import FileServer
from tests.support.shards import copy_case, numbered_tar
from tests.support.tools import tdfs

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 80\n"


def names(source):
    with warnings.catch_warnings(action="ignore"):
        return [row["name"] for row in Index(source).sql("SELECT name FROM shards")]


@pytest.fixture(params=["disk", "store"])
def place(request):
    """Gives the source for a folder: its path, or the URL of a copy."""
    store, top = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"

    def upload(folder):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            store.pipe(f"{top}/{file.relative_to(folder)}", file.read_bytes())
        return f"memory:/{top}"

    yield str if request.param == "disk" else upload
    if store.exists(top):
        store.rm(top, recursive=True)


@pytest.mark.parametrize(
    "name",
    ["a.tar.part", "b.tar.TMP", "a.tar~", "#a.tar#", "a.tar.1", "a.tar.6eF5b5da", "f0.incomplete"],
)
def test_a_leftover_is_a_shard_only_when_chosen(name, folder, place):
    numbered_tar(folder / "a.tar", [0])
    numbered_tar(folder / name, [0])
    top = place(folder)
    for source in (top, f"{top}/*", [f"{top}/a.tar", f"{top}/{name}"]):
        with pytest.warns(TdfsWarning, match=f"leftovers.*{re.escape(name)}"):
            assert len(Index(source)) == 1
        assert names(source) == ["a.tar"]
    assert names(f"{top}/{name}") == [name]
    assert names(f"{top}/{{a.tar,{name}}}") == ["a.tar", name]


def test_numbered_and_lettered_whole_archives_are_shards(folder, place):
    expected = ["a.tar", "a.tar.001", "b.tar.1", "c.tar.20240101", "d.tar.gz.aa"]
    for name in expected:
        numbered_tar(folder / name, [0])
    assert names(place(folder)) == expected


@pytest.mark.parametrize("as_zip", [True, False])
def test_torch_checkpoints_are_not_shards(as_zip, folder, place):
    for name in ("s-0.tar", "s-1.tar", "s-2.tar"):
        numbered_tar(folder / name, [0])
    for name in ("model_best.pth.tar", "last.tar", "epoch-1.tar", "epoch-2.tar", "state"):
        torch.save({"w": torch.ones(3)}, folder / name, _use_new_zipfile_serialization=as_zip)
    assert names(place(folder)) == ["s-0.tar", "s-1.tar", "s-2.tar"]


def test_python_warns_once_and_only_of_what_looks_like_a_shard(samples, folder):
    (folder / "README.md").write_text("# Data")
    with warnings.catch_warnings(action="error"):
        build_index(folder)
    shutil.copy(folder / "s-0.tar", folder / "s-0.tar.bak")
    numbered_tar(folder / "s-3.tar", [30])
    with pytest.warns(TdfsWarning, match=r"leftovers.*s-0\.tar\.bak"):
        assert len(Index(folder)) == 31
    with warnings.catch_warnings(action="error"):
        Index(folder)
    report = tdfs("index", folder).err
    assert "s-0.tar.bak" in report
    assert "not shards: 1 (README.md)" in report


def test_a_hub_cache_means_its_main_snapshot(folder, place):
    cache = folder / "hub" / "datasets--org--name"
    for commit, name in (("a" * 40, "old.tar"), ("b" * 40, "new.tar")):
        numbered_tar(cache / "blobs" / commit, [0])
        (cache / "snapshots" / commit).mkdir(parents=True)
        (cache / "snapshots" / commit / name).symlink_to(f"../../blobs/{commit}")
    with pytest.raises(TdfsError, match="no refs/main, and several snapshots"):
        names(cache)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("b" * 40)
    top = place(folder)
    assert names(f"{top}/hub/{cache.name}") == ["new.tar"]
    assert names(top) == [f"hub/{cache.name}/snapshots/{'b' * 40}/new.tar"]
    assert names(f"{cache}/*") == names(sorted(cache.iterdir())) == ["new.tar"]
    assert names(cache / "snapshots" / ("a" * 40)) == ["old.tar"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/{0..1}.tar::b.tar", ["a/{0..1}.tar", "b.tar"]),
        (
            "s3://b/0.tar::http://[::1]:80/1.tar::./c",
            ["s3://b/0.tar", "http://[::1]:80/1.tar", "./c"],
        ),
        ("pipe:cat a::b::pipe:cat c", ["pipe:cat a::b", "pipe:cat c"]),
        ("zip://a.tar::s3://b/c.zip", ["zip://a.tar::s3://b/c.zip"]),
        ("s3://b/x::y.tar", ["s3://b/x::y.tar"]),
        ("run::1/*.tar::b.tar", ["run::1/*.tar", "b.tar"]),
        ("file:/a%20b::file:///c::file://localhost/d", ["/a b", "/c", "/d"]),
    ],
)
def test_two_colons_divide_a_source(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run::1").mkdir()
    assert Indexer(source).items == expected


@pytest.mark.parametrize("name", ["train.json", "index.json"])
def test_a_wids_description_is_a_source(name, samples, folder):
    def shards(*urls):
        return {"wids_version": 1, "shardlist": [{"url": url, "nsamples": 10} for url in urls]}

    (folder / "lists").mkdir()
    (folder / "lists/more.json").write_text(json.dumps(shards("../s-0.tar")))
    description = shards("s-2.tar") | {"datasets": [{"source_url": "lists/more.json"}]}
    (folder / name).write_text(json.dumps(description))
    with FileServer(folder) as server:
        for source in (folder / name, f"{server.url}/{name}"):
            assert Index(source).read(slice(None)) == samples[20:] + samples[:10]
    (folder / name).write_text(json.dumps(shards("pipe:cat s-0.tar")))
    with pytest.raises(TdfsError, match="a description may not"):
        Index(folder / name)


@pytest.mark.parametrize("name", ["a.tar", "a.mds.br", "shard-0", "index.json", "tdfs.sqlite"])
def test_an_lfs_pointer_is_named_whatever_it_is_called(name, folder):
    (folder / name).write_bytes(POINTER)
    for source in (folder, folder / name):
        with pytest.raises(TdfsError, match="Git LFS pointer"):
            Index(source)


def test_an_lfs_pointer_for_a_manifest_beside_its_shards(folder):
    case, _ = copy_case("multi_shard", folder)
    (case / "index.json").write_bytes(POINTER)
    with pytest.raises(TdfsError, match=r"index\.json: a Git LFS pointer"):
        Index(folder)


@pytest.mark.parametrize(
    ("kind", "magic"), [("7z", b"7z\xbc\xaf\x27\x1c"), ("rar", b"Rar!\x1a\x07\0")]
)
def test_a_format_that_is_not_read_is_named(kind, magic, folder):
    (folder / "data").write_bytes(magic + bytes(100))
    for source in (folder, folder / "data"):
        with pytest.raises(TdfsError, match=f" {kind}.* does not read") as caught:
            Index(source)
        assert "pack --files" not in str(caught.value)

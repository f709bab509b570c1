"""`--exclude`, `--order`, `--recursive` and split archives."""

import gzip
import os
import shutil
import tarfile
import zipfile

import pytest

from indexer import Indexer, open_snapshot
from indexer.building import scan
from tdfs import Index, ShardError, SourceError, StaleShardError, TdfsWarning, build_index
from tdfs.mounting.tree import Tree
from tests.support.servers import FileServer
from tests.support.shards import numbered_tar, overwrite, write_tar, write_zip
from tests.support.tools import run, tdfs


def names(index):
    return [row["name"] for row in index.sql("SELECT name FROM shards WHERE samples")]


def problems(index):
    found = Indexer(index.path).verify(open_snapshot(index.path), deep=True)
    return [(problem.shard, problem.kind) for problem in found]


def everything(index):
    return index.read(slice(None))


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that are scanned in this process."""
    seen, original = [], scan.open_and_scan

    def record(origin, *rest):
        seen.append(os.path.basename(origin.name))
        return original(origin, *rest)

    monkeypatch.setattr(scan, "open_and_scan", record)
    return seen


@pytest.mark.parametrize(
    ("globs", "kept"),
    [
        (["val"], ["a.tar", "train/a.tar", "train/b.tar"]),
        (["a.*"], ["train/b.tar", "val/b.tar"]),
        (["train/*.tar", "shards/a.tar"], ["val/b.tar"]),
        (["{val,train}/b.tar", "shards"], ["a.tar", "train/a.tar"]),
    ],
)
def test_exclude_stays_with_the_index(folder, globs, kept):
    for name in ["a.tar", "train/a.tar", "train/b.tar", "val/b.tar"]:
        numbered_tar(folder / name, range(2))
    below = folder / "**" / "*.tar"
    matched = build_index(below, exclude=[glob for glob in globs if glob != "shards"])
    assert len(names(matched)) == len(kept)
    if "shards" in globs:
        globs = globs[:1]
    assert names(build_index(folder, exclude=globs)) == names(Index(folder)) == kept
    assert not list(Indexer(folder).verify(open_snapshot(folder), deep=False))
    assert len(build_index(folder, exclude=[])) == 8


def test_arrival_keeps_every_number(folder):
    expected = numbered_tar(folder / "m.tar", range(3))
    (folder / "b.tar").write_bytes(b"half an upload")
    with pytest.warns(TdfsWarning, match="skipped"):
        build_index(folder, order="arrival", on_error="skip")
    expected += numbered_tar(folder / "b.tar", range(3, 6))
    assert everything(Index(folder)) == expected
    expected += numbered_tar(folder / "a.tar", range(6, 9))
    assert everything(Index(folder)) == expected
    assert names(build_index(folder, order="name")) == ["a.tar", "b.tar", "m.tar"]


def tar_of_tars(folder, name="outer.tar"):
    """Gives each sample's bytes."""
    work, samples, members = folder.parent / "work", [], {"README.txt": b"read me"}
    for number in range(3):
        samples += numbered_tar(work / "inner", range(20 * number, 20 * number + 20), 4000)
        members[f"train/n{number}.tar"] = (work / "inner").read_bytes()
    members["z.zip"] = write_zip(work / "z", {"a.txt": b"a"}, zipfile.ZIP_DEFLATED).read_bytes()
    if name.endswith(".zip"):
        write_zip(folder / name, members)
    else:
        write_tar(folder / name, members, "w:gz" if name.endswith(".gz") else "w")
    return [{"txt": b"read me"}, *samples, {"txt": b"a"}]


@pytest.mark.parametrize("name", ["outer.tar", "outer.tar.gz", "outer.zip"])
@pytest.mark.slow
def test_inner_archives_are_shards(folder, tmp_path, scanned, name):
    expected = tar_of_tars(folder, name)
    with pytest.warns(TdfsWarning, match="--recursive"):
        Index(folder)
    scanned.clear()
    index = build_index(folder, recursive=True, hash=True)
    assert everything(index) == expected
    assert names(index)[1:] == [*(f"{name}/train/n{n}.tar" for n in range(3)), f"{name}/z.zip"]
    assert Tree(index).find(f"{name}/train/n1.tar/000020.cls").read(0, 2) == b"20"
    assert "z.zip" not in dict(Tree(index, "merged").top.children())
    assert open_snapshot(index).summary().bytes == (folder / name).stat().st_size
    assert not problems(index)

    expected += numbered_tar(folder / "plain.tar", range(2))
    index = Index(folder).attach(columns={"n": "cls"})
    assert everything(index) == everything(Index(folder)) == expected
    assert scanned == [name, "n0.tar", "n1.tar", "n2.tar", "z.zip", "plain.tar"]
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert everything(Index(index.path, root=copy)) == everything(Index(copy)) == expected
    assert len(scanned) == 6
    with FileServer(folder) as server:
        assert everything(Index(index.path, root=server.url)) == expected
        assert everything(build_index(f"{server.url}/{name}", recursive=True)) == expected[:-2]


def test_a_change_inside_an_inner_shard_is_noticed(folder):
    expected = tar_of_tars(folder)
    index = build_index(folder, recursive=True)
    assert everything(index) == expected
    (folder / "outer.tar").chmod(0o600)
    assert everything(index) == expected
    at = (folder / "outer.tar").read_bytes().index(b"000025.bin")
    overwrite(folder / "outer.tar", at, b"X", keep_time=True)
    for reader in (index, Index(index.path)):
        with pytest.raises(StaleShardError):
            reader.read([26])
    with pytest.raises(ShardError, match=r"outer\.tar/train/n1\.tar"):
        Index(folder)


@pytest.mark.slow
def test_inner_shards_are_skipped_excluded_and_merged(folder, tmp_path):
    inner = write_tar(tmp_path / "inner", {"a.txt": b"a"}).read_bytes()
    middle = write_tar(tmp_path / "middle", {"deep.tar": inner}).read_bytes()
    write_tar(folder / "a.tar", {"bad.tar": b"junk" * 300, "m.tar": middle})
    write_tar(folder / "b.tar", {"i.tar": inner})
    with pytest.warns(TdfsWarning, match=r"a\.tar/bad\.tar"):
        build_index(folder, recursive=True, on_error="skip")
    with pytest.raises(ShardError, match=r"a\.tar/bad\.tar"):
        build_index(folder, on_error="fail")
    for part in (0, 1):
        options = "--recursive", "--exclude", "bad.tar", "--part", f"{part}/2"
        tdfs("index", folder, *options, "-o", tmp_path / f"{part}.db")
    done = tdfs("merge", tmp_path / "0.db", tmp_path / "1.db", "-o", tmp_path / "all.db")
    assert "2 samples in 2 shards" in done.err
    index = Index(tmp_path / "all.db")
    assert names(index) == ["a.tar/m.tar/deep.tar", "b.tar/i.tar"]
    assert everything(index) == [{"txt": b"a"}] * 2


def cut_up(folder, name, mark=".", *flags, size=7001):
    """By GNU split. Gives each sample's bytes."""
    whole = folder.parent / name
    samples = numbered_tar(whole, range(30), 2000)
    if name.endswith(".zip"):
        with tarfile.open(whole) as tar:
            members = {member.name: tar.extractfile(member).read() for member in tar}
        write_zip(whole, members)
    elif name.endswith(".gz"):
        numbered_tar(whole.with_name("plain"), range(30), 2000)
        whole.write_bytes(gzip.compress(whole.with_name("plain").read_bytes()))
    run("split", "-b", size, *flags, whole, folder / (name + mark))
    return samples


SPLITS = [("x.tar",), ("x.tar.gz", ".part-"), ("x.zip", ".", "--numeric-suffixes=1", "-a3")]


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.slow
def test_the_parts_of_an_archive_are_one_shard(folder, tmp_path, scanned, how):
    expected = cut_up(folder, *how)
    parts = sorted(folder.iterdir())
    index = Index(folder)
    assert (names(index), everything(Index(folder)), scanned) == ([how[0]], expected, [how[0]])
    assert not problems(index)
    assert everything(Index(parts[0])) == everything(Index(parts)) == expected
    assert everything(Index(index.path, root=shutil.copytree(folder, tmp_path / "c"))) == expected
    with FileServer(folder) as server:
        assert everything(Index([f"{server.url}/{part.name}" for part in parts])) == expected
    overwrite(parts[2], 100, b"changed")
    with pytest.raises(StaleShardError):
        everything(Index(index.path))
    assert problems(index) == [(how[0], "changed")]


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.parametrize("lost", [0, 2, -1])
def test_a_missing_part_is_named(folder, how, lost):
    cut_up(folder, *how, size=18 * 1024)
    parts = sorted(folder.iterdir())
    parts[lost].unlink()
    with pytest.raises(SourceError, match=parts[lost].name):
        Index(folder)


@pytest.mark.parametrize(("flags", "size"), [((), 200), (("-d",), 1024)])
def test_counts_that_grow_longer(folder, flags, size):
    expected = cut_up(folder, "x.tar", ".", *flags, size=size)
    assert {len(path.suffix) for path in folder.iterdir()} == {3, 5}
    assert everything(Index(folder)) == expected


def test_parts_that_are_whole_archives_stay_apart(folder):
    for number in range(2):
        numbered_tar(folder / f"x.tar.0{number}", range(2))
    assert names(Index(folder)) == ["x.tar.00", "x.tar.01"]


def test_parts_beside_their_whole_are_passed_over(folder):
    expected = cut_up(folder, "x.tar")
    shutil.copy(folder.parent / "x.tar", folder)
    assert everything(Index(folder)) == expected


def cut_up_as(folder, name, prefix, *flags, size=7001):
    samples = cut_up(folder, name, ".", *flags, size=size)
    for part in list(folder.iterdir()):
        part.rename(folder / (prefix + part.suffix[1:]))
    return samples


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz", "x.zip"])
@pytest.mark.parametrize("flags", [(), ("-d",)])
@pytest.mark.parametrize(
    ("prefix", "shard"), [("x", "x"), ("p_part_", "p_part"), ("p.tar.gz", "p.tar.gz")]
)
@pytest.mark.slow
def test_parts_with_any_prefix_are_one_shard(folder, scanned, name, flags, prefix, shard):
    expected = cut_up_as(folder, name, prefix, *flags)
    parts = sorted(folder.iterdir())
    index = Index(folder)
    assert (names(index), everything(Index(folder)), scanned) == ([shard], expected, [shard])
    assert not problems(index)
    assert everything(Index(parts[0])) == everything(Index(parts)) == expected
    parts[3].unlink()
    with pytest.raises(SourceError, match=f"{parts[3].name} seems to be missing"):
        build_index(folder, output=folder.parent / "new.sqlite")


def test_parts_with_any_prefix_on_a_server(folder):
    expected = cut_up_as(folder, "x.tar.gz", "x")
    with FileServer(folder) as server:
        urls = [f"{server.url}/{part.name}" for part in sorted(folder.iterdir())]
        assert everything(Index(urls)) == expected


@pytest.mark.parametrize(
    ("name", "prefix", "size"),
    [("x.tar", "x", 120001), ("x.tar.gz", "x", 58001), ("x.zip", "x", 58001), ("x.tar", "", 7001)],
)
@pytest.mark.slow
def test_parts_that_are_not_surely_parts_are_told_how_to_be_named(folder, name, prefix, size):
    expected = cut_up_as(folder, name, prefix, size=size)
    parts = sorted(folder.iterdir())
    said = tdfs("index", folder, status=1).err
    assert "If it is the first part of a split archive" in said
    assert "data.tar.gz.aa" in said
    assert "Replace" not in said
    for part in parts:
        part.rename(folder / f"data.tar.gz.{part.name[-2:]}")
    assert everything(Index(folder)) == expected


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_separate_shards_with_counted_names_stay_apart(folder, mode):
    for name in ("xaa", "xab", "y00"):
        write_tar(folder / name, {"a.txt": b"a"}, mode)
    (folder / "y01").write_text("404 not found")
    assert names(Index(folder)) == ["xaa", "xab", "y00"]
    os.truncate(folder / "xaa", 600 if mode == "w" else (folder / "xaa").stat().st_size - 9)
    assert "look like parts" not in tdfs("index", folder, status=1).err


def test_tars_with_no_end_mark_and_counted_names_stay_apart(folder):
    for name in ("xaa", "xab"):
        os.truncate(write_tar(folder / name, {"a.txt": b"a"}), 1024)
    assert names(build_index(folder)) == ["xaa", "xab"]

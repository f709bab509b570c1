"""Tars hold what GNU tar extracts from them."""

import os
import random
import sqlite3
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdfs import Index, TdfsError, build_index
from tests.support.compare import in_tree, node_at, on_disk
from tests.support.shards import DIRECTORY, hardlink, numbered_tar, overwrite, symlink, write_tar
from tests.support.tools import run


def extracted(tar, to):
    to.mkdir()
    run("tar", "--ignore-zeros", "-xf", tar, cwd=to)
    return on_disk(to)


@pytest.mark.parametrize("dialect", ["v7", "ustar", "gnu", "oldgnu", "pax"])
def test_each_dialect_of_gnu_tar(dialect, tmp_path, folder):
    deep = folder / ("d" * 20 if dialect == "v7" else "/".join(["d" * 60] * 2))
    deep.mkdir(parents=True)
    (deep / "a.txt").write_bytes(b"deep")
    (folder / "empty").mkdir()
    (folder / "é☃.bin").write_bytes(random.Random(0).randbytes(70_000))
    (folder / os.fsdecode(b"caf\xe9.txt")).write_bytes(b"latin-1")
    (folder / "zero.txt").touch()
    (folder / "link.txt").symlink_to("zero.txt")
    (folder / "same.bin").hardlink_to(folder / "é☃.bin")
    if dialect in ("gnu", "oldgnu", "pax"):
        (deep / ("n" * 200 + ".txt")).write_bytes(b"long")
        (folder / "far.txt").symlink_to(deep.relative_to(folder) / "a.txt")
    run("tar", f"--format={dialect}", "-cf", tmp_path / "a.tar", ".", cwd=folder)
    assert in_tree(tmp_path / "a.tar", "a.tar") == on_disk(folder)


@pytest.mark.parametrize(
    "flags",
    ["--format=gnu", *(f"--format=pax --sparse-version={v}" for v in ("0.0", "0.1", "1.0"))],
)
def test_sparse_files(flags, tmp_path, folder):
    with open(folder / "holes.bin", "wb") as file:
        for run_number in range(40):
            file.seek(20_000 * run_number + 9000)
            file.write(b"run %d" % run_number)
        file.truncate(1_000_000)
    (folder / "holes.txt").write_bytes(b"after")
    tar = tmp_path / "a.tar"
    run("tar", "-S", *flags.split(), "-cf", tar, "holes.bin", "holes.txt", cwd=folder)
    assert tar.stat().st_size < 500_000
    expected = (folder / "holes.bin").read_bytes()
    assert Index(tar).read([0]) == [{"bin": expected, "txt": b"after"}]
    assert node_at(tar, "a.tar/holes.bin").read(28_990, 40_020) == expected[28_990:69_010]


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gib(dialect, tmp_path):
    big = tarfile.TarInfo("big.bin")
    big.size = (8 << 30) + 512
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(big.tobuf(dialect))
        file.seek(big.size - 4, os.SEEK_CUR)
        file.write(b"tail" + write_tar(tmp_path / "rest", {"next.txt": b"next"}).read_bytes())
    assert b"8589935104" in run("tar", "-tvf", tmp_path / "a.tar").stdout
    index = Index(tmp_path / "a.tar")
    assert node_at(index, "a.tar/big.bin").read(big.size - 6, 6) == b"\0\0tail"
    assert index.read([1]) == [{"txt": b"next"}]
    with pytest.raises(TdfsError, match=r"'bin': it is over the limit"):
        index.read([0])


def test_a_tar_inside_a_tar_is_one_member(tmp_path):
    numbered_tar(tmp_path / "inner", range(20))
    members = {"a.tar": (tmp_path / "inner").read_bytes(), "b.txt": b"b"}
    assert in_tree(write_tar(tmp_path / "outer.tar", members), "outer.tar") == members


def test_tars_joined_with_cat_are_all_read(tmp_path):
    expected = numbered_tar(tmp_path / "a", range(3)) + numbered_tar(tmp_path / "b", range(3, 5))
    (tmp_path / "ab.tar").write_bytes(run("cat", tmp_path / "a", tmp_path / "b").stdout)
    assert Index(tmp_path / "ab.tar").read(slice(None)) == expected


@pytest.mark.parametrize("ending", [b"", bytes(512), bytes(1024) + b"a signature"])
def test_unusual_endings(ending, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    tar.write_bytes(tar.read_bytes()[:1024] + ending)
    assert build_index(tar).read(slice(None)) == [{"txt": b"a"}]


def test_modes_and_times_are_the_archives(tmp_path):
    members = {"a.sh": {"mode": 0o4751, "mtime": 1234.75}, "b.txt": {"mode": 0o600, "mtime": 99}}
    tar = write_tar(tmp_path / "a.tar", members)
    first, second = (node_at(tar, f"a.tar/{name}") for name in members)
    assert (first.mode, first.mtime, second.mode, second.mtime) == (0o100751, 1234, 0o100600, 99)


@pytest.mark.parametrize("dialect", ["gnu", "pax"])
def test_long_names_keep_their_times(dialect, folder, tmp_path):
    times = {"n" * length + "é.txt": 1_700_000_000 + length for length in (1, 93, 94, 95, 240)}
    for name, mtime in times.items():
        (folder / name).touch()
        os.utime(folder / name, (1, mtime + mtime % 2 / 4))
    run("tar", f"--format={dialect}", "-cf", tmp_path / "a.tar", *times, cwd=folder)
    found = node_at(tmp_path / "a.tar", "a.tar").children()
    assert {name: node.mtime for name, node in found} == times


def test_names_cannot_lead_out_of_the_shard(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"/abs/a.txt": b"1", "../b.txt": b"2", "x//./c.txt": b"3"})
    files = {path: data for path, data in in_tree(tar, "a.tar").items() if data != "directory"}
    assert files == {"abs/a.txt": b"1", "%2E%2E/b.txt": b"2", "x/c.txt": b"3"}


def test_a_directory_with_content_beats_a_file(tmp_path):
    members = [("a", b"file"), ("a/b.txt", b"1"), ("c/d.txt", b"2"), ("c", b"file")]
    members += [("e", DIRECTORY), ("e", b"3")]
    assert in_tree(write_tar(tmp_path / "a.tar", members), "a.tar") == {
        "a": "directory", "a/b.txt": b"1", "c": "directory", "c/d.txt": b"2", "e": b"3",
    }  # fmt: skip


def test_a_hard_link_keeps_the_bytes_of_its_time(tmp_path):
    members = [("a.txt", b"old"), ("b.txt", hardlink("a.txt")), ("a.txt", b"new")]
    members += [("s.txt", symlink("a.txt")), ("t.txt", hardlink("s.txt"))]
    tar = write_tar(tmp_path / "a.tar", members)
    assert in_tree(tar, "a.tar") == extracted(tar, tmp_path / "out")


NAMES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "./", "d/", "d.x/e/", "é/", "long" * 40 + "/"]),
    st.text("ab .%'\n☃", min_size=1, max_size=4).map("f{}".format),
    st.sampled_from(["", ".txt", ".TXT", ".seg.png"]),
)


@pytest.mark.slow
@given(
    st.lists(st.tuples(NAMES, st.sampled_from([0, 1, 511, 512, 513, 30_000])), max_size=30),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_generated_tars_match_gnu_tar(new_folder, members, dialect):
    folder, generator = new_folder(), random.Random(0)
    members = [(name, generator.randbytes(size)) for name, size in members]
    tar = write_tar(folder / "a.tar", members, format=dialect)
    assert in_tree(tar, "a.tar") == extracted(tar, folder / "out")


def header(name, size, dialect):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(dialect)


DIALECTS = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
LENGTHS = st.sampled_from([0, 512, 1024, 5632, 20_480, 100_000])
DECOYS = st.one_of(
    st.builds(header, st.sampled_from(["decoy.txt", "long" * 40]), LENGTHS, DIALECTS),
    st.builds(lambda length: header("long" * 40, 0, tarfile.PAX_FORMAT)[:length], LENGTHS),
    st.just(b"mustard " * 64),
    st.just(b" mustard" * 64),
    st.just(b"mustard"),
    LENGTHS.map(bytes),
)


@given(
    st.lists(st.tuples(NAMES, st.lists(DECOYS, max_size=4).map(b"".join)), max_size=20), DIALECTS
)
@pytest.mark.slow
def test_members_that_look_like_headers_stay_members(new_folder, members, dialect):
    folder = new_folder()
    tar = write_tar(folder / "a.tar", members, format=dialect)
    assert in_tree(tar, "a.tar") == extracted(tar, folder / "out")


@pytest.mark.slow
def test_any_sqlite_client_can_find_the_bytes(folder):
    numbered_tar(folder / "sub" / "a.tar", range(2500))
    with tarfile.open(folder / "sub" / "a.tar") as archive:
        expected = [("sub/a.tar", m.name, m.offset_data, m.size) for m in archive]
    connection = sqlite3.connect(build_index(folder).path)
    assert connection.execute("SELECT * FROM members ORDER BY offset").fetchall() == expected
    assert connection.execute("PRAGMA application_id").fetchone() == (0x74646673,)
    assert connection.execute("PRAGMA user_version").fetchone() == (3,)
    connection.close()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tar: os.truncate(tar, 1024 + 700), r"offset 1024: truncated.*b\.txt"),
        (lambda tar: os.truncate(tar, 1024 + 100), "offset 1024: truncated"),
        (lambda tar: overwrite(tar, 1024, b"X"), "offset 1024: .*checksum"),
        (lambda tar: overwrite(tar, 1024, bytes(512)), "offset 1024: zeros where"),
        (lambda tar: overwrite(tar, 1024, bytes(1024)), "offset 1024: zeros where"),
        (lambda tar: overwrite(tar, 0, bytes(1024)), "offset 0: zeros where"),
        (lambda tar: os.truncate(tar, 0), "empty"),
        (lambda tar: tar.write_bytes(b"<html>Not Found</html>"), "not a tar.*<html>"),
    ],
)
def test_damage_is_reported_with_name_offset_and_cause(damage, message, tmp_path):
    tar = write_tar(tmp_path / "bad.tar", {"a.txt": b"a", "b.txt": b"b" * 2000, "c.txt": b"c"})
    damage(tar)
    with pytest.raises(TdfsError, match=r"bad\.tar: .*" + message):
        build_index(tar)


def test_a_name_past_the_limit_is_refused(tmp_path):
    with pytest.raises(TdfsError, match="longer than the limit"):
        build_index(write_tar(tmp_path / "a.tar", {"d/" * 9000 + "a.txt": b""}))

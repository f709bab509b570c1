"""Mounts of some samples."""

import os

import pytest

from tdfs import build_index, mount
from tests.support.compare import in_tree, on_disk
from tests.support.shards import (
    DIRECTORY,
    copy_case,
    hardlink,
    numbered_tar,
    rollout,
    symlink,
    write_tar,
    write_zip,
)

pytestmark = pytest.mark.slow


def files_in(folder):
    """Fails on a folder that is empty."""
    found = on_disk(folder)
    files = {path: content for path, content in found.items() if content != "directory"}
    assert all(any(file.startswith(f"{path}/") for file in files) for path in found - files.keys())
    return files


@pytest.fixture
def files(mountpoint):
    def mounted_files(source, where, view="raw"):
        with mount(source, mountpoint, view=view, where=where):
            return files_in(mountpoint)

    return mounted_files


@pytest.mark.parametrize(("name", "write"), [("a.tar", write_tar), ("a.zip", write_zip)])
def test_only_their_files_and_the_folders_above_them(name, write, folder, mountpoint):
    members = {"x/y/1.cls": b"1", "x/y/1.txt": b"a", "x/y/2.cls": b"2", "x/z/3.cls": b"3"}
    write(folder / name, members | {"README": b"no sample", "x/y/.hidden": b""})
    write_tar(folder / "other" / "b.tar", {"4.cls": b"4", "empty": DIRECTORY})
    with mount(folder, mountpoint, where="key = 'x/y/1'"):
        for path in ["other", f"{name}/README", f"{name}/x/z", f"{name}/x/y/2.cls"]:
            assert not (mountpoint / path).exists()
        assert files_in(mountpoint) == {f"{name}/x/y/1.cls": b"1", f"{name}/x/y/1.txt": b"a"}
        assert os.statvfs(mountpoint).f_blocks == -(-(folder / name).stat().st_size // 512)


def test_in_merged_the_last_chosen_sample_wins(folder, files):
    for number in "123":
        write_tar(folder / f"{number}.tar", {"d/a.txt": number.encode(), f"{number}/b.txt": b""})
    assert files(folder, "shard < '3' AND key = 'd/a'", "merged") == {"d/a.txt": b"2"}


def test_samples_keep_their_numbers(folder, files):
    expected = numbered_tar(folder / "a.tar", range(1003))[1001]
    assert files(folder, "row = 1001", "samples") == {
        f"1000/1001/{n}": b for n, b in expected.items()
    }


def test_a_link_works_though_its_target_is_left_out(folder, files):
    write_tar(
        folder / "a.tar", {"a.txt": b"1", "b.txt": symlink("a.txt"), "b.cls": hardlink("a.txt")}
    )
    assert files(folder, "key = 'b'") == {"a.tar/b.txt": b"1", "a.tar/b.cls": b"1"}


def test_samples_that_a_pattern_gathers(folder, files):
    members = {f"{kind}/{n}.txt": f"{kind}{n}".encode() for kind in ("in", "out") for n in (1, 2)}
    write_tar(
        folder / "a.tar",
        members | {"in/3.txt": symlink("1.txt"), "out/3.txt": hardlink("out/1.txt"), "in.txt": b""},
    )
    index = build_index(folder, key=r"(?P<field>in|out)/(?P<key>.+)\.")
    assert files(index, "key = '1'", "merged") == {"in/1.txt": b"in1", "out/1.txt": b"out1"}
    assert files(index, "key = '3'", "merged") == {"in/3.txt": b"in1", "out/3.txt": b"out1"}


def test_nested_archives(folder, tmp_path, files):
    inner = {n: write_tar(tmp_path / n, {f"{n}.txt": n.encode()}).read_bytes() for n in "ab"}
    write_tar(folder / "o.tar", {"p/a.tar": inner["a"], "q/b.tar": inner["b"], "c.txt": b"c"})
    index = build_index(folder, recursive=True)
    assert files(index, "key = 'a'") == {"o.tar/p/a.tar/a.txt": b"a"}
    assert files(index, "key IN ('a', 'c')", "merged") == {"a.txt": b"a", "c.txt": b"c"}


def test_a_tensordict_shard_is_whole_if_any_row_is_chosen(folder, files):
    rollout(3).save(folder / "a.tdz")
    rollout(3, 3).save(folder / "b.tdz")
    whole = {p: b for p, b in in_tree(folder).items() if p.startswith("b") and b != "directory"}
    assert files(folder, "number = 4", "shards") == whole
    assert {path[:4] for path in files(folder, "number = 4", "samples")} == {"0/4/"}


@pytest.mark.parametrize("view", ["shards", "merged"])
def test_rows_of_an_mds_shard(view, folder, files):
    copy_case("zstd", folder)
    everything = in_tree(folder, view=view).items()
    expected = {p: b for p, b in everything if b != "directory" and p.split("/")[-2] == "1"}
    assert expected
    assert files(folder, "row = 1", view) == expected

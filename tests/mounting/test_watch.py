"""Real mounts that follow their source."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tdfs import build_index, mount
from tests.support.compare import in_tree, on_disk
from tests.support.mounts import mount_log
from tests.support.shards import copy_case, numbered_tar, rollout, symlink, write_tar
from tests.support.tools import tdfs, wait_until

OFTEN = 0.02


def arrive(path, members):
    write_tar(path.with_name(".part"), members).replace(path)


def wait_for_log(text):
    wait_until(lambda: text in mount_log())
    time.sleep(10 * OFTEN)
    return mount_log()


@pytest.mark.slow
def test_it_shows_what_a_plain_mount_would_and_then_new_shards(samples, folder, mountpoint):
    rollout(3).save(folder / "t.tdz")
    copy_case("zstd", folder)
    with mount(folder, mountpoint, watch=OFTEN):
        inode, usage = (mountpoint / "s-0.tar/000001.cls").stat().st_ino, os.statvfs(mountpoint)
        assert not (mountpoint / "a.tar").exists()
        arrive(folder / "a.tar", {"d/é\udce9.bin": os.urandom(700_000), "l": symlink("d")})
        wait_until((mountpoint / "a.tar").exists)
        assert on_disk(mountpoint) == in_tree(folder)
        assert (mountpoint / "s-0.tar/000001.cls").stat().st_ino == inode
        grown = (os.statvfs(mountpoint).f_blocks - usage.f_blocks) * usage.f_frsize
        assert grown == (folder / "a.tar").stat().st_size
        with pytest.raises(OSError, match="Read-only"):
            (mountpoint / "new").touch()
    assert mount_log() == ""


@pytest.mark.parametrize("new_size", [10, 1 << 20, 2 << 20])
@pytest.mark.parametrize(
    ("view", "path", "shard"), [("samples", "0/0/bin", "a.tar"), ("merged", "x.bin", "z.tar")]
)
@pytest.mark.slow
def test_a_path_that_comes_to_mean_other_bytes(view, path, shard, new_size, folder, mountpoint):
    old, new, path = os.urandom(1 << 20), os.urandom(new_size), mountpoint / path
    arrive(folder / "m.tar", {"x.bin": old})
    with mount(folder, mountpoint, view=view, watch=OFTEN), path.open("rb", buffering=0) as before:
        assert before.read(10) == old[:10]
        arrive(folder / shard, {"x.bin": new})
        wait_until(lambda: path.read_bytes() != old)
        with path.open("rb") as after:
            for file, expected in [(after, new), (before, old), (after, new)]:
                assert os.fstat(file.fileno()).st_size == len(expected)
                assert os.pread(file.fileno(), 3 << 20, 0) == expected
                with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                    assert mapped[:] == expected


def test_an_open_file_outlives_its_path(folder, mountpoint):
    arrive(folder / "a.tar", {"x.bin": b"old"})
    with mount(folder, mountpoint, view="merged", watch=OFTEN), open(mountpoint / "x.bin") as file:
        arrive(folder / "b.tar", {"x.bin/y.txt": b"new"})
        wait_until((mountpoint / "x.bin").is_dir)
        assert file.read() == "old"


@pytest.mark.slow
def test_a_listing_is_of_one_build(folder, mountpoint):
    names = [f"{number:04}.txt" for number in range(0, 6000, 2)]
    arrive(folder / "a.tar", dict.fromkeys(names, b""))
    with mount(folder, mountpoint, view="merged", watch=OFTEN), os.scandir(mountpoint) as entries:
        first = next(entries)
        arrive(folder / "b.tar", {"0001.txt": b"", "5999.txt": b"", "5998.txt": b"new"})
        wait_until((mountpoint / "5999.txt").exists)
        assert [entry.name for entry in (first, *entries)] == names
        assert (mountpoint / "5998.txt").read_bytes() == b"new"
        assert len(os.listdir(mountpoint)) == len(names) + 2


@pytest.mark.slow
def test_readers_see_whole_files_while_every_path_changes(folder, mountpoint):
    def shard(number):
        return {f"{n}.bin": bytes([number]) * (20_000 + number) for n in range(20)}

    def read_until_last(name):
        last = 0
        while last < 8:
            data = (mountpoint / name).read_bytes()
            assert data == shard(data[0])[name]
            assert data[0] >= last
            last = data[0]

    arrive(folder / "0.tar", shard(0))
    with ThreadPoolExecutor(4) as pool, mount(folder, mountpoint, view="merged", watch=OFTEN):
        readers = [pool.submit(read_until_last, f"{n // 2}.bin") for n in range(4)]
        for number in range(1, 9):
            arrive(folder / f"{number}.tar", shard(number))
            time.sleep(0.1)
        for reader in readers:
            reader.result(30)


@pytest.mark.parametrize("cut", [0, 700, 5000])
@pytest.mark.slow
def test_a_half_copied_shard_waits_and_is_warned_of_once(cut, samples, folder, mountpoint):
    whole = write_tar(folder.parent / "whole", {"x.bin": bytes(9000)}).read_bytes()
    with mount(folder, mountpoint, watch=OFTEN):
        (folder / ".part").write_bytes(whole[:cut])
        (folder / ".part").replace(folder / "new.tar")
        assert wait_for_log("new.tar").count("\n") == 1
        assert len(os.listdir(mountpoint)) == 3
        (folder / "new.tar").write_bytes(whole)
        wait_until((mountpoint / "new.tar/x.bin").exists)


@pytest.mark.slow
def test_a_source_that_is_briefly_gone(samples, folder, mountpoint):
    with mount(folder, mountpoint, watch=OFTEN):
        away = folder.rename(folder.with_name("away"))
        wait_for_log("stays as it is")
        lines = mount_log()
        assert wait_for_log("stays as it is") == lines
        assert len(os.listdir(mountpoint)) == 3
        arrive(away / "new.tar", {"x.txt": b"1"})
        away.rename(folder)
        wait_until((mountpoint / "new.tar").exists)
        assert (mountpoint / "s-0.tar/000003.cls").read_bytes() == b"3"


def test_a_build_is_kept_only_for_its_open_files(samples, folder, mountpoint):
    def grow(*names):
        for name in names:
            arrive(folder / name, {"x.txt": b"1"})
            wait_until((mountpoint / name / "x.txt").exists)
        return len(list(folder.glob(".tdfs/*.build-*")))

    with mount(folder, mountpoint, watch=OFTEN, where="size > 0"):
        with open(mountpoint / "s-0.tar/000003.cls") as file:
            assert grow("a.tar", "b.tar", "c.tar", "d.tar") == 3
            assert file.read() == "3"
        assert grow("e.tar", "f.tar") == 2  # the index always keeps the build before its own


@pytest.mark.slow
@pytest.mark.parametrize("source", ["shards", "shards/*.tar", "index.sqlite"])
def test_the_command_with_a_relative_source(source, samples, folder, mountpoint, tmp_path):
    build_index(folder, output=tmp_path / "index.sqlite")
    tdfs("mount", "--watch", OFTEN, source, "mnt", "--where", "row = 1", cwd=tmp_path)
    numbered_tar(folder / "a.tar", [70, 71])
    build_index(folder, output=tmp_path / "index.sqlite")
    wait_until((mountpoint / "a.tar").exists)
    assert sorted(os.listdir(mountpoint / "a.tar")) == ["000071.bin", "000071.cls"]
    tdfs("unmount", mountpoint)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "5s"])
@pytest.mark.slow
def test_a_bad_interval(seconds, folder, mountpoint):
    with pytest.raises(ValueError, match="number of seconds"):
        mount(folder, mountpoint, watch=seconds)
    refusal = tdfs("mount", "--watch", seconds, folder, mountpoint, status=2).err
    assert "--watch" in refusal
    assert "number of seconds" in refusal

"""A build lasts as long as a reader holds it, and an unfinished shard waits its turn."""

import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from torch.utils.data import DataLoader

from tdfs import (
    Index,
    IndexedShardDataset,
    StaleIndexError,
    StaleShardError,
    TdfsError,
    TdfsWarning,
    build_index,
)
from tests.support.shards import numbered_tar, rollout
from tests.support.tools import tdfs


def grow(folder, times):
    for _ in range(times):
        number = 100 + len(list(folder.glob("new-*")))
        numbered_tar(folder / f"new-{number}.tar", [number])
        build_index(folder)


def kept_builds(folder):
    """Besides the latest."""
    builds = (folder / ".tdfs").glob("*build-*")
    return [build for build in builds if not build.samefile(folder / "tdfs.sqlite")]


def test_a_held_build_outlasts_any_number_of_refreshes(samples, folder):
    held = build_index(folder)
    pickled = pickle.dumps(held)
    grow(folder, 5)
    assert pickle.loads(pickled).read(range(30)) == samples
    assert len(kept_builds(folder)) == 2  # the held one, and the one before the latest


def test_a_build_that_nobody_holds_is_cleared_away(samples, folder):
    pickled = pickle.dumps(build_index(folder))
    gc.collect()
    grow(folder, 1)
    assert pickle.loads(pickled).read([0]) == samples[:1]
    grow(folder, 1)
    with pytest.raises(StaleIndexError, match=r"tdfs\.sqlite"):
        pickle.loads(pickled).read([0])
    assert len(kept_builds(folder)) == 1


def test_a_copy_holds_its_build_before_it_reads(samples, folder):
    copied = copy.deepcopy(build_index(folder))
    gc.collect()
    grow(folder, 3)
    assert copied.read([0]) == samples[:1]


def test_a_killed_reader_holds_nothing(samples, folder):
    code = "import sys, tdfs; index = tdfs.Index(sys.argv[1]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as reader:
        reader.stdout.readline()
        grow(folder, 3)
        assert len(kept_builds(folder)) == 2
        reader.kill()
    grow(folder, 1)
    assert len(kept_builds(folder)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "persistent"),
    [("fork", False), ("fork", True), ("spawn", False), ("forkserver", True)],
)
def test_no_command_ends_a_job(samples, folder, start, persistent):
    loader = DataLoader(
        IndexedShardDataset(folder),
        batch_size=10,
        num_workers=1,
        multiprocessing_context=start,
        persistent_workers=persistent,
    )
    for epoch in range(2):
        for shard in range(3):
            numbered_tar(folder / f"a-{epoch}-{shard}.tar", [100 + 3 * epoch + shard])
            tdfs("ls", folder)
        assert [n for batch in loader for n in batch["cls"].tolist()] == list(range(30))


@pytest.fixture(params=["empty", "in a member", "between members", "zeros after", "tdz"])
def half_copied(request, samples, folder, tmp_path):
    """Gives a function that finishes the copy, which adds ten samples."""
    build_index(folder)
    whole = tmp_path / ("z.tdz" if request.param == "tdz" else "z.tar")
    rollout(10).save(whole) if request.param == "tdz" else numbered_tar(whole, range(30, 40))
    data = whole.read_bytes()
    length = {"empty": 0, "in a member": 4096 + 550, "tdz": len(data) // 2}.get(request.param, 4096)
    padding = len(data) if request.param == "zeros after" else 0
    (folder / whole.name).write_bytes(data[:length].ljust(padding, b"\0"))
    return lambda: (folder / whole.name).write_bytes(data)


def test_a_shard_that_is_being_copied_is_taken_in_later(half_copied, samples, folder):
    numbered_tar(folder / "y.tar", [99])
    with pytest.warns(TdfsWarning, match=r"z\.(tar|tdz).*may still be being written"):
        index = Index(folder)
    assert len(index) == 31
    assert index.read(range(30)) == samples
    half_copied()
    assert len(Index(folder)) == 41


def test_a_nested_key_that_is_copied_first_is_no_shard(samples, folder):
    build_index(folder)
    rollout(10).memmap(folder / "z")
    (folder / "z" / "meta.json").rename(folder / "meta")
    with pytest.warns(TdfsWarning, match="no meta.json yet"):
        assert len(Index(folder)) == 30
    (folder / "meta").rename(folder / "z" / "meta.json")
    assert len(Index(folder)) == 40


def test_a_bad_shard_is_an_error_once_it_has_stood_still(samples, folder, wait):
    build_index(folder)
    (folder / "z.tar").write_bytes((folder / "s-0.tar").read_bytes()[:550])
    with pytest.raises(TdfsError, match=r"z\.tar"):
        build_index(folder)  # which is asked to index it, and so does not wait
    wait(600)
    with pytest.raises(TdfsError, match=r"z\.tar"):
        Index(folder)


def test_a_shard_that_is_being_written_over_keeps_its_numbers(samples, folder):
    build_index(folder)
    os.truncate(folder / "s-1.tar", 550)
    with pytest.warns(TdfsWarning, match=r"s-1\.tar"):
        index = Index(folder)
    assert index.read([0, 29]) == [samples[0], samples[29]]
    with pytest.raises(StaleShardError, match=r"s-1\.tar"):
        index.read([15])


@pytest.mark.parametrize("late", ["aa", "ac"])
def test_parts_that_arrive_out_of_order_wait(late, samples, folder, tmp_path):
    build_index(folder)
    numbered_tar(tmp_path / "z.tar", range(30, 40))
    data = (tmp_path / "z.tar").read_bytes()
    size = len(data) // 4 + 1
    parts = {f"a{letter}": data[n * size : (n + 1) * size] for n, letter in enumerate("abcd")}
    for ending in parts.keys() - {late}:
        (folder / f"z.tar.{ending}").write_bytes(parts[ending])
    with pytest.warns(TdfsWarning, match=rf"still be being written.*z\.tar\.{late} is missing"):
        assert len(Index(folder)) == 30
    (folder / f"z.tar.{late}").write_bytes(parts[late])
    assert len(Index(folder)) == 40


def test_a_tar_with_no_end_is_taken_in_with_a_warning(samples, folder, wait):
    build_index(folder)
    numbered_tar(folder / "z.tar", range(30, 40))
    os.truncate(folder / "z.tar", 4096)
    wait(30)
    with pytest.warns(TdfsWarning, match=r"z\.tar: taken in, though it does not end"):
        assert len(Index(folder)) > 30


def test_a_first_open_refuses_half_a_tar(samples, folder):
    os.truncate(folder / "s-1.tar", 4096)
    with pytest.raises(TdfsError, match=r"s-1\.tar: it may still be being written"):
        Index(folder)


def test_a_nested_key_with_nothing_beside_it_is_no_shard(folder):
    rollout(10).memmap(folder / "0")
    shutil.copytree(folder / "0" / "obs", folder / "1" / "obs")
    with pytest.raises(TdfsError, match="nested key"):
        Index(folder)
    build_index(folder / "0", output=folder / "tdfs.sqlite")
    with pytest.warns(TdfsWarning, match="nested key"):
        assert len(Index(folder)) == 10
    shutil.copytree(folder / "0", folder / "1", dirs_exist_ok=True)
    assert len(Index(folder)) == 20


@pytest.mark.parametrize("leaves_a_folder", [False, True])
def test_a_disk_that_is_not_mounted_is_an_error(leaves_a_folder, samples, folder, tmp_path):
    (tmp_path / "mount point").mkdir()
    numbered_tar(tmp_path / "disk" / "part" / "a.tar", [30])
    (folder / "more").symlink_to(tmp_path / "disk")
    assert len(Index(folder)) == 31
    (folder / "more").unlink()
    (folder / "more").symlink_to(tmp_path / ("mount point" if leaves_a_folder else "nothing"))
    for refresh in (Index, build_index):
        with pytest.raises(TdfsError, match=r"more: it leads to nothing.*a\.tar"):
            refresh(folder)
    (folder / "more").unlink()
    assert len(Index(folder)) == 30


def test_shards_that_are_deleted_may_leave_their_folder_empty(samples, folder):
    numbered_tar(folder / "old" / "a.tar", [30])
    build_index(folder)
    (folder / "old" / "a.tar").unlink()
    assert len(Index(folder)) == 30

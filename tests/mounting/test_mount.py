"""Real mounts: first the plain one, and then what every kind must do."""

import ctypes.util
import errno
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tensordict

from tdfs import Index, MountError, QueryError, TdfsError, TdfsWarning, build_index, mount
from tests.support.compare import in_tree, on_disk, plain
from tests.support.mounts import AS_NOBODY, mount_log, mounts_below, read_or_eio, skip_without_erofs
from tests.support.shards import (
    CHANGES,
    DIRECTORY,
    copy_case,
    numbered_tar,
    rollout,
    symlink,
    write_tar,
)
from tests.support.tools import run, tdfs, unavailable


@pytest.mark.slow
def test_ordinary_tools_see_an_unpacked_copy(folder, mountpoint, tmp_path):
    members = {f"many/{n:05}.txt": b"%d" % n for n in range(1200)}
    members |= {"big.bin": random.Random(0).randbytes(700_000), "é ☃/\udce9.txt": b"odd"}
    write_tar(folder / "a.tar", members | {"empty": DIRECTORY, "link": symlink("é ☃/\udce9.txt")})
    rollout(50).save(folder / "b.tdz")
    unpacked = tmp_path / "unpacked"
    (unpacked / "a.tar").mkdir(parents=True)
    run("tar", "-xf", folder / "a.tar", "-C", unpacked / "a.tar")
    run("unzip", "-q", folder / "b.tdz", "-d", unpacked / "b.tdz")

    def listing(top):
        found = run("find", "a.tar", "-type", "f", "-printf", r"%p %s %m %T@\n", cwd=top)
        return sorted(found.stdout.splitlines())

    tdfs("mount", folder, mountpoint, "--view", "raw")
    assert listing(mountpoint) == listing(unpacked)
    run("diff", "-r", mountpoint, unpacked)
    run("cp", "-r", mountpoint, tmp_path / "copy")
    assert on_disk(tmp_path / "copy") == on_disk(unpacked)
    with pytest.raises(OSError, match="Read-only"):
        (mountpoint / "a.tar" / "big.bin").write_bytes(b"")
    tdfs("unmount", mountpoint)
    assert not mounts_below(mountpoint)


def test_numpy_and_tensordict_load_from_it(folder, mountpoint):
    saved = rollout(3000)
    saved.save(folder / "x.tdz")
    with mount(folder, mountpoint):
        mapped = np.load(mountpoint / "x.tdz/obs/state.npy", mmap_mode="r")
        assert np.array_equal(mapped, saved["obs", "state"])
        assert plain(tensordict.load(mountpoint / "x.tdz", subpath="obs")) == plain(saved["obs"])
        assert (mountpoint / "x.tdz/obs/state.txt").read_text().startswith("float32 [3000, 5]\n[[")
    assert not mounts_below(mountpoint)  # although `mapped` is still in use


@pytest.mark.slow
@pytest.mark.parametrize("view", ["shards", "raw", "merged", "samples"])
def test_each_view_is_the_tree_that_ls_shows(view, samples, folder, mountpoint):
    rollout(3).save(folder / "t.tdz", compression="deflate")
    copy_case("zstd", folder)
    with mount(folder, mountpoint, view=view):
        found = on_disk(mountpoint)
    assert found == in_tree(folder, view=view)
    assert sorted(tdfs("ls", folder, "-R", "--view", view).out.splitlines()) == sorted(found)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_shard_is_eio_and_the_rest_lives(change, samples, folder, mountpoint):
    with mount(folder, mountpoint):
        file = mountpoint / "s-1.tar" / "000010.bin"
        assert file.read_bytes() == samples[10]["bin"]
        CHANGES[change](folder / "s-1.tar")
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            file.open("rb")
        os.utime(folder / "s-0.tar", (1, 1))
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"
        os.utime(folder / "s-0.tar", (2, 2))
        assert (mountpoint / "s-0.tar" / "000004.cls").read_bytes() == b"4"
    assert "s-1.tar" in mount_log()


def test_a_mount_shows_one_build(samples, folder, mountpoint):
    with mount(folder, mountpoint):
        for name in ("a.tar", "b.tar", "c.tar"):
            numbered_tar(folder / name, [99])
            build_index(folder)
        assert sorted(os.listdir(mountpoint)) == ["s-0.tar", "s-1.tar", "s-2.tar"]
        assert (mountpoint / "s-2.tar" / "000025.cls").read_bytes() == b"25"


@pytest.mark.usefixtures("mountpoint")
def test_bad_mount_points_are_refused(samples, folder, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").touch()
    for point, cause in [
        (folder / "mnt", "inside the source"),
        (tmp_path, "above the source"),
        (tmp_path / "full", "not empty"),
        (tmp_path / "full" / "file", "Not a directory"),
    ]:
        with pytest.raises(TdfsError, match=cause):
            mount(folder, point)
    assert not (folder / "mnt").exists()


def test_missing_libfuse_gets_a_remedy(samples, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE_LIBRARY_PATH", "/nonexistent")
    message = tdfs("mount", folder, tmp_path / "mnt", status=1).err
    assert "is not installed" in message
    assert "fuse3" in message
    assert "`tdfs ls`" in message


def test_start_up_code_that_prints_holds_up_no_mount(samples, folder, mountpoint, monkeypatch):
    (folder.parent / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.syspath_prepend(folder.parent)
    with mount(folder, mountpoint):
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"


def test_the_daemon_keeps_none_of_the_callers_pipes(samples, folder, mountpoint):
    script = '"$0" -m tdfs mount "$1" "$2" 3>&1 | cat && cat "$2/s-0.tar/000003.cls"'
    assert run("sh", "-c", script, sys.executable, folder, mountpoint, timeout=30).stdout == b"3"


def test_df_shows_the_size_of_the_shards(samples, folder, mountpoint):
    with mount(folder, mountpoint):
        shown = run("df", "-B1", "--output=size,used,avail", mountpoint).stdout.split()[3:]
    size = sum(shard.stat().st_size for shard in folder.glob("*.tar"))
    assert list(map(int, shown)) == [size, size, 0]


@pytest.mark.slow
def test_where_on_an_attached_column(samples, folder, mountpoint, tmp_path):
    rows = "".join(f"{number:06},{number % 17}\n" for number in range(30))
    (tmp_path / "scores.csv").write_text("key,score\n" + rows)
    Index(folder).attach(tmp_path / "scores.csv")
    tdfs("mount", folder, mountpoint, "--where", "score > 15")
    expected = {f"s-1.tar/000016.{field}": data for field, data in samples[16].items()}
    assert on_disk(mountpoint) == {"s-1.tar": "directory", **expected}


def test_bad_sql_is_named_before_mounting(samples, folder, mountpoint):
    with pytest.raises(QueryError, match="no such column: score"):
        mount(folder, mountpoint, where="score > 1")
    assert not mountpoint.exists()


@pytest.mark.slow
@pytest.mark.parametrize("watch", [None, 3600])
def test_libfuse_2(watch, samples, folder, mountpoint, monkeypatch):
    """A plain mount then runs in fusepy."""
    if not ctypes.util.find_library("fuse"):
        unavailable("libfuse 2 is not installed")
    monkeypatch.setenv("TDFS_LIBFUSE", "2")
    members = {"é/\udce9.bin": os.urandom(700_000), "link": symlink("é/\udce9.bin")}
    write_tar(folder / "a.tar", members | {"old.txt": {"mode": 0o640, "mtime": 9}})
    with mount(folder, mountpoint / "é", watch=watch) as mounted:
        assert on_disk(mounted) == in_tree(folder)
        status, usage = (mounted.path / "a.tar/old.txt").stat(), os.statvfs(mounted)
        assert (status.st_mode, status.st_mtime) == (0o100640, 9)
        assert usage.f_blocks * usage.f_frsize == sum(
            s.stat().st_size for s in folder.glob("*.tar")
        )
        assert read_or_eio(mounted.path / "a.tar/none") == "ENOENT"
        (folder / "s-1.tar").unlink()
        assert read_or_eio(mounted.path / "s-1.tar/000010.bin") == "EIO"
    assert not mounts_below(mountpoint)


@pytest.fixture(params=["plain", "watch", "kernel"])
def kind(request, mountpoint, tmp_path_factory):
    """The keyword that asks for it, if any does."""
    if request.param == "kernel":
        skip_without_erofs(tmp_path_factory.mktemp("probe") / "file")
    return {} if request.param == "plain" else {request.param: True}


def flags(kind):
    return [f"--{name}" for name in kind]


@contextmanager
def in_foreground(kind, folder, mountpoint):
    command = [sys.executable, "-m", "tdfs", "mount", "-f", *flags(kind), folder, mountpoint]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            assert any(b"Mounted at" in line for line in daemon.stderr)
            yield daemon
        finally:
            daemon.kill()


@pytest.mark.slow
def test_threads_and_memory_maps_read_the_right_bytes(kind, folder, mountpoint):
    expected = [sample["bin"] for sample in numbered_tar(folder / "a.tar", range(200), 20_000)]

    def read(number):
        with open(mountpoint / "a.tar" / f"{number:06}.bin", "rb") as file:
            if number % 2:
                return file.read()
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]

    with mount(folder, mountpoint, **kind), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(read, range(200))) == expected
    assert mount_log() == ""


@pytest.mark.slow
def test_a_restored_shard_is_read_again(kind, samples, folder, mountpoint):
    shard, file = folder / "s-1.tar", mountpoint / "s-1.tar" / "000010.bin"
    with mount(folder, mountpoint, **kind):
        stored = shard.read_bytes()
        shard.unlink()
        assert read_or_eio(file) == "EIO"
        shard.write_bytes(stored)
        assert read_or_eio(file) == samples[10]["bin"]


@pytest.mark.slow
def test_no_match_is_an_empty_mount_and_a_warning(kind, samples, folder, mountpoint):
    with pytest.warns(TdfsWarning, match="no sample matches"):
        mounted = mount(folder, mountpoint, where="row < 0", **kind)
    with mounted:
        assert os.listdir(mounted) == []


@pytest.mark.slow
@pytest.mark.parametrize("allow_other", [False, True])
def test_another_user_reads_as_far_as_modes_allow(allow_other, kind, folder):
    if os.geteuid():
        pytest.skip("only root can become another user")
    numbered_tar(folder / "a.tar", [7])
    write_tar(folder / "b.tar", {"private.txt": {"mode": 0o600}})
    with tempfile.TemporaryDirectory() as top:
        Path(top).chmod(0o755)
        with mount(folder, Path(top, "mnt"), allow_other=allow_other, **kind) as mounted:
            listed = run("ls", mounted.path, **AS_NOBODY)
            opened = run("cat", mounted.path / "a.tar/000007.cls", **AS_NOBODY)
            private = run("cat", mounted.path / "b.tar/private.txt", **AS_NOBODY)
    expected = (b"a.tar\nb.tar\n", b"7") if allow_other else (b"", b"")
    assert (listed.stdout, opened.stdout) == expected
    assert b"Permission denied" in private.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_signals_unmount_cleanly(ending, kind, samples, folder, mountpoint):
    with in_foreground(kind, folder, mountpoint) as daemon:
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"
        daemon.send_signal(ending)
        assert (daemon.wait(20), daemon.stderr.read()) == (0, b"")
    assert not mounts_below(mountpoint)


@pytest.mark.slow
@pytest.mark.parametrize("cleared_by", ["unmount", "mount"])
def test_a_dead_mount_is_cleared(cleared_by, kind, samples, folder, mountpoint):
    with in_foreground(kind, folder, mountpoint):
        pass
    assert read_or_eio(mountpoint / "s-0.tar" / "000003.cls") in ("EIO", "ENOTCONN")
    if cleared_by == "mount":
        tdfs("mount", *flags(kind), folder, mountpoint)
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"
    tdfs("unmount", mountpoint)
    assert not mounts_below(mountpoint)


@pytest.mark.slow
def test_a_busy_mount_says_so(kind, samples, folder, mountpoint):
    with mount(folder, mountpoint, **kind), open(mountpoint / "s-0.tar" / "000001.cls") as file:
        refusal = tdfs("unmount", mountpoint, status=1).err
        assert ("busy" in refusal, "pass --lazy" in refusal) == (True, True)
        assert "already mounted" in tdfs("mount", folder, mountpoint, status=1).err
        tdfs("unmount", mountpoint, "--lazy")
        assert file.read() == "1"
    assert "not a tdfs mount" in tdfs("unmount", mountpoint, status=1).err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the samples are archives")
def test_an_awkward_mount_point_which_scans_then_skip(kind, folder, mountpoint, tmp_path):
    inner = write_tar(tmp_path / "inner", {"a.txt": b"1"}).read_bytes()
    (tmp_path / "inner").unlink()
    write_tar(folder / "a.tar", {"inner.tar": inner})
    with mount(folder, mountpoint / "a b,é\\#", **kind) as mounted:
        assert os.listdir(mounted) == ["a.tar"]
        assert len(Index(tmp_path)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("os.rmdir({mountpoint!r})", "No such file or directory"),
        ("threading.Thread.start = lambda _: 1 / 0", "division by zero"),
        ("os._exit(1)", "cannot mount"),
    ],
    ids=["before mounting", "once mounted", "without a word"],
)
def test_a_daemon_that_fails_to_start_is_an_error(
    sabotage, cause, kind, samples, folder, mountpoint, monkeypatch
):
    code = "import os, threading\n" + sabotage.format(mountpoint=str(mountpoint))
    (folder.parent / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(folder.parent)
    with pytest.raises(MountError, match=cause):
        mount(folder, mountpoint, **kind)
    assert not mounts_below(mountpoint)

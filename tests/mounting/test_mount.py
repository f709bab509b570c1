"""Real mounts."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensordict

from indexer.storage.mounts import mount_points
from tdfs import Index, TdfsError, build_index, mount
from tdfs.mounting import mount as mounting
from tdfs.mounting.fuse import bindings
from tdfs.mounting.fuse.bindings import DEVICE
from tests.support.compare import in_tree, on_disk, plain
from tests.support.shards import (
    CHANGES,
    DIRECTORY,
    copy_case,
    numbered_tar,
    rollout,
    symlink,
    write_tar,
)
from tests.support.tools import run, tdfs, wait_until

on_each_libfuse = pytest.mark.usefixtures("each_libfuse")


def is_mounted(point):
    return str(point) in mount_points()


@pytest.mark.slow
@on_each_libfuse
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
    assert not is_mounted(mountpoint)


@on_each_libfuse
def test_numpy_and_tensordict_load_from_it(folder, mountpoint):
    saved = rollout(3000)
    saved.save(folder / "x.tdz")
    with mount(folder, mountpoint):
        mapped = np.load(mountpoint / "x.tdz/obs/state.npy", mmap_mode="r")
        assert np.array_equal(mapped, saved["obs", "state"])
        assert plain(tensordict.load(mountpoint / "x.tdz", subpath="obs")) == plain(saved["obs"])
        assert (mountpoint / "x.tdz/obs/state.txt").read_text().startswith("float32 [3000, 5]\n[[")
    assert not is_mounted(mountpoint)  # although `mapped` is still in use


@pytest.mark.slow
@pytest.mark.parametrize("view", ["shards", "raw", "merged", "samples"])
def test_each_view_is_the_tree_that_ls_shows(view, samples, folder, mountpoint):
    rollout(3).save(folder / "t.tdz", compression="deflate")
    copy_case("zstd", folder)
    with mount(folder, mountpoint, view=view):
        found = on_disk(mountpoint)
    assert found == in_tree(folder, view=view)
    assert sorted(tdfs("ls", folder, "-R", "--view", view).out.splitlines()) == sorted(found)


@on_each_libfuse
@pytest.mark.slow
def test_sixteen_threads_read_the_right_bytes(folder, mountpoint):
    expected = numbered_tar(folder / "a.tar", range(400), size=20_000)

    def read(number):
        return (mountpoint / "a.tar" / f"{number:06}.bin").read_bytes()

    with mount(folder, mountpoint), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(read, range(400))) == [sample["bin"] for sample in expected]
    assert mounting.log_path(mountpoint).read_text() == ""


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
    assert "s-1.tar" in mounting.log_path(mountpoint).read_text()


def test_a_mount_shows_one_build(samples, folder, mountpoint):
    with mount(folder, mountpoint):
        for name in ("a.tar", "b.tar", "c.tar"):
            numbered_tar(folder / name, [99])
            build_index(folder)
        assert sorted(os.listdir(mountpoint)) == ["s-0.tar", "s-1.tar", "s-2.tar"]
        assert (mountpoint / "s-2.tar" / "000025.cls").read_bytes() == b"25"


def start_in_foreground(folder, mountpoint):
    command = [sys.executable, "-m", "tdfs", "mount", "-f", folder, mountpoint]
    daemon = subprocess.Popen(command, stderr=subprocess.PIPE)
    wait_until(lambda: (mountpoint / "s-0.tar").exists() or daemon.poll() is not None)
    return daemon


@on_each_libfuse
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_signals_unmount_cleanly(ending, samples, folder, mountpoint):
    daemon = start_in_foreground(folder, mountpoint)
    daemon.send_signal(ending)
    assert b"Traceback" not in daemon.communicate(timeout=20)[1]
    assert (daemon.returncode, is_mounted(mountpoint)) == (0, False)


@pytest.mark.parametrize("cleared_by", ["unmount", "mount"])
@pytest.mark.slow
def test_a_dead_mount_is_cleared(cleared_by, samples, folder, mountpoint):
    daemon = start_in_foreground(folder, mountpoint)
    daemon.kill()
    daemon.communicate()
    assert is_mounted(mountpoint)
    if cleared_by == "mount":
        tdfs("mount", folder, mountpoint)
        assert len(os.listdir(mountpoint)) == 3
    tdfs("unmount", mountpoint)
    assert not is_mounted(mountpoint)


@pytest.mark.slow
def test_a_busy_mount_says_so(samples, folder, mountpoint):
    with mount(folder, mountpoint), open(mountpoint / "s-0.tar" / "000001.cls") as file:
        assert "busy" in tdfs("unmount", mountpoint, status=1).err
        assert "pass --lazy" in tdfs("unmount", mountpoint, status=1).err
        assert "already mounted" in tdfs("mount", folder, mountpoint, status=1).err
        tdfs("unmount", mountpoint, "--lazy")
        assert file.read() == "1"
    assert "not a tdfs mount" in tdfs("unmount", mountpoint, status=1).err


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


@on_each_libfuse
def test_an_awkward_mount_point_which_scans_then_skip(folder, mountpoint, tmp_path):
    inner = write_tar(tmp_path / "inner", {"a.txt": b"1"}).read_bytes()
    (tmp_path / "inner").unlink()
    write_tar(folder / "a.tar", {"inner.tar": inner})
    with mount(folder, mountpoint / "a b,é\\#") as mounted:
        assert os.listdir(mounted) == ["a.tar"]
        assert len(Index(tmp_path)) == 1


def test_a_daemon_that_fails_gives_the_real_reason(samples, folder, mountpoint, monkeypatch):
    monkeypatch.setattr(mounting, "make_mountpoint", lambda *_: None)
    with pytest.raises(TdfsError, match="No such file or directory"):
        mount(folder, mountpoint)


@on_each_libfuse
@pytest.mark.parametrize("each_libfuse", ["3"], indirect=True)
def test_a_binding_that_fails_to_start_ends_the_mount(samples, folder, mountpoint, monkeypatch):
    """As a later mfusepy might. Before 3.2 it hides such an error, but has no cause for one."""
    code = "from tdfs.mounting.fuse.operations import Operations\nOperations.init_with_config = lambda: 0"
    (folder.parent / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(folder.parent)
    with pytest.raises(TdfsError, match="takes 0 positional arguments"):
        mount(folder, mountpoint)
    wait_until(lambda: not is_mounted(mountpoint))


def test_missing_libfuse_gets_a_remedy(samples, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE_LIBRARY_PATH", "/nonexistent")
    message = tdfs("mount", folder, tmp_path / "mnt", status=1).err
    assert "is not installed" in message
    assert "fuse3" in message
    assert "`tdfs ls`" in message


def test_a_missing_device_gets_a_remedy(samples, folder, mountpoint, monkeypatch):
    monkeypatch.setattr(bindings, "DEVICE", "/dev/no-fuse")
    with pytest.raises(TdfsError, match="--device /dev/no-fuse --cap-add SYS_ADMIN"):
        mount(folder, mountpoint)


def test_start_up_code_that_prints_holds_up_no_mount(samples, folder, mountpoint, monkeypatch):
    (folder.parent / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.syspath_prepend(folder.parent)
    with mount(folder, mountpoint):
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"


def test_the_daemon_keeps_none_of_the_callers_pipes(samples, folder, mountpoint):
    script = '"$0" -m tdfs mount "$1" "$2" 3>&1 | cat && cat "$2/s-0.tar/000003.cls"'
    assert run("sh", "-c", script, sys.executable, folder, mountpoint, timeout=30).stdout == b"3"


AS_NOBODY = """
    import os, sys, threading
    from tdfs import Index
    from tdfs.mounting import mount as mounting; from tdfs.mounting.fuse import bindings, daemon

    os.environ["FUSE_LIBRARY_PATH"] = bindings.find_library().path  # or it may take libfuse 2
    import mfusepy

    folder, point = sys.argv[1:]
    index = Index(folder)
    index.close()
    os.setgid(65534), os.setuid(65534)  # after the imports, which root's home may hold
    library, ready = bindings.find_library(), threading.Event()
    job = daemon.Job(index, "raw", point, library)
    threading.Thread(target=daemon.serve, args=(job, ready.set)).start()
    if ready.wait(20):
        os.system(f"cat {point}/a.tar/000007.cls")
        mounting.unmount(point)
"""


def test_an_ordinary_user_mounts_or_gets_the_remedy(mountpoint):
    if os.geteuid():
        pytest.skip("every other test of the mount runs as an ordinary user")
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        numbered_tar(top / "shards" / "a.tar", [7])
        (top / "mnt").mkdir()
        shutil.chown(top / "mnt", 65534)
        top.chmod(0o755)
        script = AS_NOBODY.replace("\n    ", "\n")
        done = run(sys.executable, "-c", script, top / "shards", top / "mnt", check=False)
    if os.stat(DEVICE).st_mode & 0o006 == 0o006:
        assert done.stdout == b"7", done.stderr.decode()
    else:
        assert b"sudo chmod 666 /dev/fuse" in done.stderr

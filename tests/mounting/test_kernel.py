"""The kernel mount: real mounts, beside the plain mount."""

import errno
import mmap
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from indexer.storage.cache import Cache
from indexer.storage.mounts import kernel_mounts, mount_points
from tdfs import Index, MountError, build_index, mount
from tdfs.mounting import mount as mounting
from tdfs.mounting.kernel import linux
from tests.support.compare import on_disk
from tests.support.servers import FileServer
from tests.support.shards import (
    CHANGES,
    DIRECTORY,
    copy_case,
    hardlink,
    numbered_tar,
    numbered_tars,
    overwrite,
    rollout,
    symlink,
    write_tar,
    write_zip,
)
from tests.support.tools import run, tdfs, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("erofs")]

VIEWS = ["shards", "raw", "merged", "samples"]
AS_NOBODY = {"user": 65534, "group": 65534, "extra_groups": [], "check": False}
LARGEST_READ_WHOLE = 8 << 20


@pytest.fixture
def erofs(mountpoint):
    try:
        linux.check_support()
    except MountError as error:
        pytest.skip(str(error))


def described(folder, prefix=""):
    """All that programs can see of each file, but for the size of a folder."""
    found = {}
    for entry in os.scandir(folder):
        status = os.lstat(entry)
        facts = [status.st_mode, status.st_uid, status.st_gid, status.st_nlink, status.st_rdev]
        facts += [status.st_mtime_ns, status.st_ctime_ns, status.st_atime_ns, entry.is_symlink()]
        facts.append(attributes(entry))
        if entry.is_dir(follow_symlinks=False):
            found |= described(entry, f"{prefix}{entry.name}/")
        else:
            facts += [status.st_size, status.st_blocks, content(entry, status)]
        found[prefix + entry.name] = facts
    return found


def attributes(path):
    with suppress(OSError):
        return os.listxattr(path, follow_symlinks=False)
    return []


def content(path, status):
    if not stat.S_ISREG(status.st_mode):
        return os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
    with open(path, "rb") as file:
        head = file.read(LARGEST_READ_WHOLE)
        file.seek(max(len(head), status.st_size - 100_000))  # of a huge sparse file, both ends
        return head + file.read()


def assert_both_mounts_agree(source, mountpoint, **options):
    with mount(source, mountpoint, **options):
        expected = described(mountpoint)
    with mount(source, mountpoint, kernel=True, **options):
        assert str(mountpoint) in kernel_mounts()
        assert described(mountpoint) == expected
    assert expected
    assert mounting.log_path(mountpoint).read_text() == ""


def read_or_eio(path):
    try:
        return path.read_bytes()
    except OSError as error:
        return errno.errorcode[error.errno]


def daemon_of(mountpoint):
    return int(kernel_mounts()[str(mountpoint)].split("/")[2])


def has_ended(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "(zombie)" in Path(f"/proc/{process}/status").read_text()
    return True


def mounts_below(below):
    lines = Path("/proc/self/mounts").read_text().splitlines()
    return [line for line in lines if str(below) in line]


@pytest.fixture
def every_format(folder):
    sizes = [0, 1, 511, 512, 513, 4095, 4096, 4097, 70_000, 256 << 10, 1_500_001]
    files = {f"sizes/{size}.bin": random.Random(size).randbytes(size) for size in sizes}
    odd = {
        "é ☃/\udce9.txt": b"odd",
        **{f"{name}.txt": b"before the dots" for name in ("!", "-", "n" * 251)},
        "empty": DIRECTORY | {"mode": 0o700, "mtime": 5},
        "link.txt": symlink("é ☃/\udce9.txt"),
        "far.txt": symlink("x/" * 2000),
        "hard.txt": hardlink("!.txt"),
        "old.txt": {"mode": 0o4751, "mtime": -86_400, "uid": 7},
        "new.txt": {"mtime": 1 << 33},
        "fifo": {"type": tarfile.FIFOTYPE},
        "null": {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3},
        "/".join("d" * 60) + "/deep.txt": b"deep",
    }
    write_tar(folder / "a.tar", files | odd)
    write_tar(folder / "sub" / "b.tar.gz", files, "w:gz")
    write_zip(folder / "c.zip", files, zipfile.ZIP_DEFLATED)
    inner = write_tar(folder.parent / "inner", {"in.txt": b"side"}).read_bytes()
    write_tar(folder / "outer.tar", {"inner.tar": inner})
    numbered_tar(folder / "many.tar", range(300))
    rollout(4).save(folder / "t.tdz")
    rollout(3).save(folder / "u.tdz", compression="deflate")
    rollout(2).memmap(folder / "v")
    copy_case("zstd", folder)
    return build_index(folder, recursive=True)


@pytest.mark.parametrize("where", [None, "number % 7 < 2"])
@pytest.mark.parametrize("view", VIEWS)
def test_it_shows_what_the_plain_mount_shows(view, where, every_format, mountpoint):
    assert_both_mounts_agree(every_format, mountpoint, view=view, where=where)


@pytest.mark.parametrize("view", VIEWS)
def test_the_whole_corpus(view, corpus, folder, mountpoint):
    shutil.copytree(corpus, folder / "corpus")
    assert_both_mounts_agree(build_index(folder), mountpoint, view=view)


def test_it_shows_the_same_on_the_oldest_kernel(every_format, mountpoint, tmp_path, monkeypatch):
    """There the image is laid out differently."""
    name = ("Linux", "host", "6.12.2", "", os.uname().machine)
    pretence = f"import os; os.uname = lambda: os.uname_result({name})"
    (tmp_path / "sitecustomize.py").write_text(pretence)
    monkeypatch.syspath_prepend(tmp_path)
    assert_both_mounts_agree(every_format, mountpoint, view="merged")


def test_no_match_is_an_empty_mount(samples, folder, mountpoint):
    tdfs("mount", folder, mountpoint, "--kernel", "--where", "row < 0")
    assert os.listdir(mountpoint) == []


def test_threads_and_memory_maps_read_the_right_bytes(folder, mountpoint):
    expected = [sample["bin"] for sample in numbered_tar(folder / "a.tar", range(200), 20_000)]

    def read(number):
        with open(mountpoint / "a.tar" / f"{number:06}.bin", "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]

    with mount(folder, mountpoint, kernel=True), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(read, range(200))) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_shard_is_eio_and_its_neighbours_live(change, samples, folder, mountpoint):
    with mount(folder, mountpoint, view="merged", kernel=True):
        CHANGES[change](folder / "s-1.tar")
        os.utime(folder / "s-2.tar", (1, 1))
        found = [read_or_eio(mountpoint / f"{number:06}.bin") for number in range(30)]
    assert found == ["EIO" if n // 10 == 1 else sample["bin"] for n, sample in enumerate(samples)]
    assert "s-1.tar" in mounting.log_path(mountpoint).read_text()


@pytest.mark.parametrize(("size", "count"), [(3000, 150), (200_000, 10), (3_000_000, 2)])
def test_a_shard_that_changes_in_mid_read_gives_no_other_bytes(size, count, folder, mountpoint):
    """The kernel has read ahead by then, into the middle of some file."""
    expected = [sample["bin"] for sample in numbered_tar(folder / "a.tar", range(count), size)]
    paths = [mountpoint / "a.tar" / f"{number:06}.bin" for number in range(count)]
    with mount(folder, mountpoint, kernel=True):
        with open(paths[0], "rb", buffering=0) as file:
            assert file.read(10) == expected[0][:10]
        overwrite(folder / "a.tar", 0, b"!" * (folder / "a.tar").stat().st_size)
        found = list(map(read_or_eio, paths))
    assert all(data in ("EIO", right) for data, right in zip(found, expected, strict=True))
    assert found[-1] == "EIO"


def test_a_restored_shard_is_read_again(samples, folder, mountpoint):
    shard, file = folder / "s-1.tar", mountpoint / "s-1.tar" / "000010.bin"
    with mount(folder, mountpoint, kernel=True):
        stored = shard.read_bytes()
        shard.unlink()
        assert read_or_eio(file) == "EIO"
        shard.write_bytes(stored)
        assert read_or_eio(file) == samples[10]["bin"]


def test_one_file_downloads_no_more_than_in_the_plain_mount(folder, mountpoint, monkeypatch):
    expected, downloaded = numbered_tars(folder, 3, 30, size=3000), {}
    monkeypatch.setenv("TDFS_CACHE_SIZE", "0")
    with FileServer(folder) as server:
        index = Index(server.url + "/s-{0..2}.tar")
        for kernel in False, True:
            with mount(index, mountpoint, view="merged", kernel=kernel):
                server.take_gets()
                assert (mountpoint / "000029.bin").read_bytes() == expected[29]["bin"]
            downloaded[kernel] = server.take_gets()
    assert {request.path for request in downloaded[True]} == {"/s-0.tar"}
    assert sum(r.size for r in downloaded[True]) <= sum(r.size for r in downloaded[False])


def test_one_file_decompresses_no_other_shard(folder, mountpoint):
    for name in "abc":
        write_tar(folder / f"{name}.tar.xz", {f"{name}.txt": name.encode()}, "w:xz")
    with mount(folder, mountpoint, kernel=True):
        Cache().clear()
        assert (mountpoint / "a.tar.xz" / "a.txt").read_bytes() == b"a"
    assert len(Cache().entries()) == 1


def test_clearing_the_cache_leaves_a_mount_whole(samples, folder, mountpoint):
    with mount(folder, mountpoint, view="merged", kernel=True):
        Cache().clear()
        assert on_disk(mountpoint)["000017.bin"] == samples[17]["bin"]
        assert Cache().entries() == []


def test_it_is_read_only_nosuid_and_nodev(samples, folder, mountpoint):
    with mount(folder, mountpoint, kernel=True):
        flags = os.statvfs(mountpoint).f_flag
    assert all(flags & flag for flag in (os.ST_RDONLY, os.ST_NOSUID, os.ST_NODEV))


@pytest.mark.parametrize("allow_other", [False, True])
def test_another_user_reads_as_far_as_modes_allow(allow_other, folder):
    numbered_tar(folder / "a.tar", [7])
    write_tar(folder / "b.tar", {"private.txt": {"mode": 0o600}})
    with tempfile.TemporaryDirectory() as top:
        Path(top).chmod(0o755)
        with mount(folder, Path(top, "mnt"), kernel=True, allow_other=allow_other) as mounted:
            listed = run("ls", mounted.path, **AS_NOBODY)
            opened = run("cat", mounted.path / "a.tar/000007.cls", **AS_NOBODY)
            private = run("cat", mounted.path / "b.tar/private.txt", **AS_NOBODY)
    expected = (b"a.tar\nb.tar\n", b"7") if allow_other else (b"", b"")
    assert (listed.stdout, opened.stdout) == expected
    assert b"Permission denied" in private.stderr


@pytest.mark.parametrize("command", [(sys.executable, "-m", "tdfs", "unmount"), ("umount",)])
def test_unmounting_clears_both_layers(command, samples, folder, mountpoint):
    tdfs("mount", "--kernel", folder, mountpoint)
    daemon = daemon_of(mountpoint)
    run(*command, mountpoint)
    assert mounts_below(mountpoint) == []
    wait_until(lambda: has_ended(daemon))


@pytest.mark.parametrize("cleared_by", ["unmount", "mount", "with"])
def test_a_dead_mount_is_cleared(cleared_by, samples, folder, mountpoint):
    with mount(folder, mountpoint, kernel=True):
        os.kill(daemon := daemon_of(mountpoint), signal.SIGKILL)
        wait_until(lambda: has_ended(daemon))
        assert read_or_eio(mountpoint / "s-0.tar" / "000003.cls") in ("EIO", "ENOTCONN")
        if cleared_by == "mount":
            tdfs("mount", "--kernel", folder, mountpoint)
            assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"
        if cleared_by != "with":
            tdfs("unmount", mountpoint)
            assert mounts_below(mountpoint) == []
    assert mounts_below(mountpoint) == []


def test_a_busy_mount_says_so(samples, folder, mountpoint):
    with mount(folder, mountpoint, kernel=True), open(mountpoint / "s-0.tar/000001.cls") as file:
        daemon = daemon_of(mountpoint)
        assert "pass --lazy" in tdfs("unmount", mountpoint, status=1).err
        assert "already mounted" in tdfs("mount", folder, mountpoint, status=1).err
        tdfs("unmount", mountpoint, "--lazy")
        assert file.read() == "1"
    wait_until(lambda: has_ended(daemon))


@contextmanager
def in_foreground(folder, mountpoint):
    command = [sys.executable, "-m", "tdfs", "mount", "--kernel", "-f", folder, mountpoint]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            assert any(b"Mounted at" in line for line in daemon.stderr)
            yield daemon
        finally:
            daemon.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_signals_unmount_cleanly(ending, samples, folder, mountpoint):
    with in_foreground(folder, mountpoint) as daemon:
        assert (mountpoint / "s-0.tar" / "000003.cls").read_bytes() == b"3"
        daemon.send_signal(ending)
        assert (daemon.wait(20), daemon.stderr.read()) == (0, b"")
    assert mounts_below(mountpoint) == []


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_mounting_leaves_nothing(ending, samples, folder, mountpoint, monkeypatch):
    hook = f"os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), {ending.value}))"
    (folder.parent / "sitecustomize.py").write_text(f"import os; {hook}")
    monkeypatch.syspath_prepend(folder.parent)
    with pytest.raises(MountError):
        mount(folder, mountpoint, kernel=True)
    assert mounts_below(mountpoint) == []


def test_a_daemon_that_ends_leaves_its_successors_mount(samples, folder, mountpoint):
    with in_foreground(folder, mountpoint) as daemon, open(mountpoint / "s-0.tar/000001.cls"):
        mounting.unmount(mountpoint, lazy=True)
        with mount(folder, mountpoint, kernel=True):
            daemon.terminate()
            daemon.wait(20)
            assert len(os.listdir(mountpoint)) == 3


def test_a_half_made_mount_leaves_nothing(samples, folder, mountpoint, monkeypatch):
    monkeypatch.setattr(mounting, "make_mountpoint", lambda *_: None)
    with pytest.raises(MountError, match="No such file or directory"):
        mount(folder, mountpoint, kernel=True)
    assert mounts_below(mountpoint.parent) == []


@pytest.mark.filterwarnings("ignore:.*the samples are archives")
def test_a_search_for_shards_skips_it(folder, mountpoint, tmp_path):
    inner = write_tar(tmp_path / "inner", {"a.txt": b"1"}).read_bytes()
    (tmp_path / "inner").unlink()
    write_tar(folder / "a.tar", {"inner.tar": inner})
    with mount(folder, mountpoint / "a b,é\\#", kernel=True) as mounted:
        assert str(mounted.path) in mount_points()
        assert len(Index(tmp_path)) == 1


def test_a_long_name_is_refused_before_anything_is_mounted(folder, mountpoint):
    write_tar(folder / "a.tar", {"n" * 256: b""})
    refusal = tdfs("mount", "--kernel", folder, mountpoint, status=1).err
    assert f"a.tar/{'n' * 256}: the name has 256 bytes" in refusal
    assert mounts_below(mountpoint) == []


def test_a_kernel_without_erofs_is_refused(samples, folder, mountpoint, monkeypatch):
    monkeypatch.setattr(linux, "FILESYSTEM", b"no-erofs")
    with pytest.raises(MountError, match="needs EROFS, which this kernel does not have"):
        mount(folder, mountpoint, kernel=True)
    assert not mountpoint.exists()

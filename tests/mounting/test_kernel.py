"""What is particular to the kernel mount."""

import os
import random
import re
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tdfs import Index, MountError, build_index, mount
from tests.support.compare import on_disk
from tests.support.mounts import mount_log, mounts_below, read_or_eio, skip_without_erofs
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

pytestmark = pytest.mark.slow

VIEWS = ["shards", "raw", "merged", "samples"]
LARGEST_READ_WHOLE = 8 << 20


@pytest.fixture(autouse=True)
def erofs(mountpoint, tmp_path_factory):
    skip_without_erofs(tmp_path_factory.mktemp("probe") / "file")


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
        assert mounts_below(mountpoint)[mountpoint].endswith(".erofs")
        assert described(mountpoint) == expected
    assert expected
    assert mount_log() == ""


def cached():
    return int(re.search(r"in (\d+) file", tdfs("cache").out)[1])


def daemon_of(mountpoint):
    return int(mounts_below(mountpoint)[mountpoint].split("/")[2])


def has_ended(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "(zombie)" in Path(f"/proc/{process}/status").read_text()
    return True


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


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_shard_is_eio_and_its_neighbours_live(change, samples, folder, mountpoint):
    with mount(folder, mountpoint, view="merged", kernel=True):
        CHANGES[change](folder / "s-1.tar")
        os.utime(folder / "s-2.tar", (1, 1))
        found = [read_or_eio(mountpoint / f"{number:06}.bin") for number in range(30)]
    assert found == ["EIO" if n // 10 == 1 else sample["bin"] for n, sample in enumerate(samples)]
    assert "s-1.tar" in mount_log()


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
        tdfs("cache", "clear")
        assert (mountpoint / "a.tar.xz" / "a.txt").read_bytes() == b"a"
    assert cached() == 1


def test_clearing_the_cache_leaves_a_mount_whole(samples, folder, mountpoint):
    with mount(folder, mountpoint, view="merged", kernel=True):
        tdfs("cache", "clear")
        assert on_disk(mountpoint)["000017.bin"] == samples[17]["bin"]
        assert cached() == 0


def test_it_is_read_only_nosuid_and_nodev(samples, folder, mountpoint):
    with mount(folder, mountpoint, kernel=True):
        flags = os.statvfs(mountpoint).f_flag
    assert all(flags & flag for flag in (os.ST_RDONLY, os.ST_NOSUID, os.ST_NODEV))


@pytest.mark.parametrize("command", [(sys.executable, "-m", "tdfs", "unmount"), ("umount",)])
def test_unmounting_clears_both_layers(command, samples, folder, mountpoint):
    tdfs("mount", "--kernel", folder, mountpoint)
    daemon = daemon_of(mountpoint)
    run(*command, mountpoint)
    assert not mounts_below(mountpoint)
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


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_mounting_leaves_nothing(ending, samples, folder, mountpoint, monkeypatch):
    hook = f"os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), {ending.value}))"
    (folder.parent / "sitecustomize.py").write_text(f"import os; {hook}")
    monkeypatch.syspath_prepend(folder.parent)
    with pytest.raises(MountError):
        mount(folder, mountpoint, kernel=True)
    assert not mounts_below(mountpoint)


def test_a_daemon_that_ends_leaves_its_successors_mount(samples, folder, mountpoint):
    with in_foreground(folder, mountpoint) as daemon, open(mountpoint / "s-0.tar/000001.cls"):
        tdfs("unmount", "--lazy", mountpoint)
        with mount(folder, mountpoint, kernel=True):
            daemon.terminate()
            daemon.wait(20)
            assert len(os.listdir(mountpoint)) == 3


def test_a_long_name_is_refused_before_anything_is_mounted(folder, mountpoint):
    write_tar(folder / "a.tar", {"n" * 256: b""})
    refusal = tdfs("mount", "--kernel", folder, mountpoint, status=1).err
    assert f"a.tar/{'n' * 256}: the name has 256 bytes" in refusal
    assert not mounts_below(mountpoint)

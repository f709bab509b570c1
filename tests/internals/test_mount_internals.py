"""What a mount does that no user can see directly."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from indexer.database.catalog import Catalog
from tdfs import Index, MountError, build_index, mount
from tdfs.mounting import files, libfuse
from tdfs.mounting.daemon import Job, Watcher
from tdfs.mounting.nodes import FixedDirectory
from tdfs.mounting.tree import Tree
from tests.support.shards import numbered_tar, write_tar
from tests.support.tools import run


@pytest.mark.parametrize("view", ["shards", "merged"])
def test_names_that_share_a_key_parse_their_record_once(view, folder, monkeypatch):
    members = {f"cat.{n}.jpg": b"%d" % n for n in range(500)}
    write_tar(folder / "a.tar", members)
    with pytest.warns(UserWarning, match="--split last"):
        tree = Tree(build_index(folder), view)
    queries, original = [], Catalog.records_with_key
    monkeypatch.setattr(Catalog, "records_with_key", lambda *a: queries.append(a) or original(*a))
    found = {name: tree.find(f"a.tar/{name}" if view == "shards" else name) for name in members}
    assert {name: file.read(0, file.size) for name, file in found.items()} == members
    assert len(queries) == 1


def test_only_recent_paths_are_kept(samples, folder, monkeypatch):
    monkeypatch.setattr(files, "_MOST_REMEMBERED", 8)
    paths, sizes = files.Files(Tree(Index(folder)).top), {}
    for name, _ in paths.listing(b"/s-0.tar"):
        assert len(paths) <= 8
        if name.endswith(b".bin"):
            sizes[name] = paths[b"/s-0.tar/" + name].size
    assert sizes == {b"%06d.bin" % number: 100 for number in range(10)}


def test_a_path_deeper_than_pythons_stack():
    """An index of format 1 may have one."""
    top, bottom = FixedDirectory(0), FixedDirectory(1)
    top.add(["d"] * 1500, bottom)
    assert files.Files(top)[b"/d" * 1500] is bottom


def test_a_shard_that_grows_is_one_problem(samples, folder, caplog):
    whole = write_tar(folder.parent / "whole", {"x.bin": bytes(9000)}).read_bytes()
    trees = []
    watcher = Watcher(Job(Index(folder), "raw", folder), trees.append)
    for size in (1000, 2000, 3000, len(whole)):
        (folder / "new.tar").write_bytes(whole[:size])
        assert watcher.check() == (size == len(whole))
    assert len(caplog.records) == 1
    assert [tree[b"/new.tar/x.bin"].size for tree in trees] == [9000]


def test_a_missing_device_gets_a_remedy(samples, folder, mountpoint, monkeypatch):
    monkeypatch.setattr(libfuse, "DEVICE", "/dev/no-fuse")
    with pytest.raises(MountError, match="--device /dev/no-fuse --cap-add SYS_ADMIN"):
        mount(folder, mountpoint)


AS_NOBODY = """
import os, sys
from tdfs import Index
from tdfs.mounting import daemon, mount

folder, point = sys.argv[1:]
index = Index(folder)
daemon.Tree(index).find("a.tar/000007.cls").read(0, 1)
index.close()
os.setgid(65534), os.setuid(65534)  # after the imports, which root's home may hold

def look():
    os.system(f"cat {point}/a.tar/000007.cls")
    mount.unmount(point)

daemon.serve(daemon.Job(index, "raw", point), look)
"""


@pytest.mark.slow
def test_an_ordinary_user_mounts_or_gets_the_remedy(mountpoint):
    if os.geteuid():
        pytest.skip("every other test of the mount runs as an ordinary user")
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        numbered_tar(top / "shards" / "a.tar", [7])
        (top / "mnt").mkdir()
        shutil.chown(top / "mnt", 65534)
        top.chmod(0o755)
        done = run(sys.executable, "-c", AS_NOBODY, top / "shards", top / "mnt", check=False)
    if os.stat(libfuse.DEVICE).st_mode & 0o006 == 0o006:
        assert done.stdout == b"7", done.stderr.decode()
    else:
        assert b"sudo chmod 666 /dev/fuse" in done.stderr

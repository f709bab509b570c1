"""The EROFS image and the refusals, which need neither root nor a mount."""

import errno
import os
import random
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from indexer import Cache, open_snapshot
from indexer.database import spill
from tdfs import Index, MountError, build_index, mount
from tdfs.mounting.kernel import linux, metadata
from tdfs.mounting.kernel.image import image_files
from tdfs.mounting.nodes import FILE_MODE, Directory, Node
from tdfs.mounting.protocol import MOST_PAGES
from tdfs.mounting.tree import Tree
from tests.support.shards import numbered_tar, overwrite, symlink, write_tar


def image(tree, is_private=False):
    files = image_files(tree, is_private=is_private)
    return files[b"/tdfs.erofs"], files[b"/packed"]


def devices(tree, is_private=False):
    return [device.read(0, device.size) for device in image(tree, is_private)]


@pytest.fixture
def walks(monkeypatch):
    """Has an item for each time that metadata was written."""
    seen, write = [], metadata.write_metadata

    def counting(*arguments):
        seen.append(arguments)
        yield from write(*arguments)

    monkeypatch.setattr(metadata, "write_metadata", counting)
    return seen


def pretend_kernel(monkeypatch, release):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release))


def test_a_second_image_is_not_written_again(samples, folder, walks):
    assert devices(Tree(Index(folder))) == devices(Tree(Index(folder)))
    assert len(walks) == 1


def test_whatever_changes_the_image_has_its_own(samples, folder, walks, monkeypatch):
    index = Index(folder)
    columns = open_snapshot(index).columns
    images = [devices(Tree(index)), devices(Tree(index), True), devices(Tree(index, "merged"))]
    images += [devices(Tree(index, chosen=columns.where(f"row = {n}"))) for n in (1, 2)]
    numbered_tar(folder / "new.tar", [99], size=10_000)
    images.append(devices(newer := Tree(build_index(folder))))
    monkeypatch.setattr(os, "getgid", lambda: 4321)
    for release in "6.12.2", "7.1.0":
        pretend_kernel(monkeypatch, release)
        images.append(devices(newer))
    assert len(set(map(tuple, images))) == len(walks) == 8


@pytest.mark.parametrize("when", ["before", "while mounted"])
@pytest.mark.parametrize("place", [0, 0.3, 0.9, 0.9999, "cut"])
def test_damaged_metadata_is_written_again(place, when, folder, walks):
    numbered_tar(folder / "a.tar", range(200))
    tree = Tree(Index(folder))
    expected, mounted = devices(tree), image(tree)
    (entry,) = Cache().entries()
    if place == "cut":
        os.truncate(entry.path, entry.size // 2)
    else:
        overwrite(Path(entry.path), int(entry.size * place), b"damage")
    made = image(tree) if when == "before" else mounted
    assert [device.read(0, device.size) for device in made] == expected
    assert len(walks) == 2 or (place, when) == (0.9999, "while mounted")  # which is read no more


def test_it_needs_no_cache(samples, folder, monkeypatch):
    expected = devices(tree := Tree(Index(folder)))
    Cache().clear()
    monkeypatch.setenv("TDFS_CACHE_SIZE", "0")
    assert devices(tree) == expected
    assert Cache().entries() == []


def test_any_range_is_a_part_of_the_whole(folder):
    generator = random.Random(0)
    sizes = [generator.choice([0, 5, 512, 3000, 9000]) for _ in range(700)] + [300_000]
    write_tar(folder / "a.tar", {f"{n}.bin": generator.randbytes(s) for n, s in enumerate(sizes)})
    made = image(Tree(Index(folder)))
    for device in made:
        whole = device.read(0, device.size) + bytes(20_000)
        for _ in range(200):
            offset, size = generator.randrange(device.size), generator.randrange(1, 20_000)
            assert device.read(offset, size) == whole[offset : offset + size]


@pytest.mark.parametrize("release", ["6.12.2", "6.19.4", "7.0.0-rc1"])
def test_no_cached_file_crosses_a_page_where_short_reads_become_zeros(release, folder, monkeypatch):
    pretend_kernel(monkeypatch, release)
    page = metadata.PAGE
    sizes = [page // 2 + 1, page // 2, page, 1, page + 1]
    files = {f"{n}.bin": random.Random(n).randbytes(size) for n, size in enumerate(sizes)}
    write_tar(folder / "a.tar", files)
    main, packed = devices(Tree(Index(folder)))
    for data in files.values():
        if len(data) > page:
            assert (data in main, data in packed) == (True, False)
        else:
            assert packed.index(data) % page + len(data) <= page


class Crowd(Directory):
    def __init__(self, count):
        super().__init__(0)
        self.count = count

    def child(self, name):
        raise AssertionError

    def children(self):
        return ((f"{n * 7919 % self.count:040}", Node(FILE_MODE, 0, n)) for n in range(self.count))


@pytest.mark.slow
def test_a_large_folder_is_sorted_in_bounded_memory(samples, folder, monkeypatch):
    tree, plan = Tree(Index(folder)), metadata.Plan((0, 0), False, 0)
    tree.top = Crowd(3000)
    in_memory = b"".join(metadata.write_metadata(tree, plan))
    monkeypatch.setattr(spill, "_MOST_IN_MEMORY", 500)
    monkeypatch.setattr(spill, "_ENTRIES_PER_QUERY", 500)
    monkeypatch.setattr(metadata, "_CHUNK", 1 << 14)
    assert b"".join(metadata.write_metadata(tree, plan)) == in_memory
    tree.top = Crowd(20_000)
    tracemalloc.start()
    written = sum(map(len, metadata.write_metadata(tree, plan)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < written / 4


def test_a_link_past_the_limit_is_refused(folder):
    write_tar(folder / "a.tar", {"link": symlink("x" * 4096)})
    with pytest.raises(MountError, match=r"a\.tar/link: the link's target has 4,096 bytes"):
        devices(Tree(Index(folder)))
    assert Cache().entries() == []


def test_files_past_the_size_limit_are_refused(folder):
    sparse = {"GNU.sparse.map": "0,0", "GNU.sparse.numblocks": "1", "GNU.sparse.size": str(1 << 40)}
    write_tar(folder / "a.tar", {f"{n}.bin": {"pax_headers": sparse} for n in range(2)})
    with pytest.raises(MountError, match=r"a\.tar/\d\.bin takes the image past .* 2 TiB"):
        image(Tree(Index(folder)))


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        ("5.15.0-91-generic", "needs Linux 6.12.2 or later, and this kernel is 5.15.0-91"),
        ("6.9.12", "needs Linux 6.12.2 or later"),
        ("unheard of", "needs Linux 6.12.2 or later"),
        ("6.12", "CVE-2024-56750"),
        ("6.12.1-arch1-1", "CVE-2024-56750"),
        ("6.12.0-55.el10.x86_64", "CVE-2024-56750"),
        ("6.12.2", "needs EROFS, which this kernel does not have"),
        ("6.12.38+deb13-amd64", "needs EROFS, which this kernel does not have"),
    ],
)
def test_an_unfit_kernel_is_refused(release, cause, tmp_path, monkeypatch):
    def no_such_filesystem(*_):
        raise OSError(errno.ENODEV, "")

    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(linux, "_call", no_such_filesystem)
    pretend_kernel(monkeypatch, release)
    with pytest.raises(MountError, match=cause):
        mount(tmp_path / "not looked at", tmp_path / "mnt", kernel=True)


def test_an_ordinary_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(MountError, match="--kernel needs root"):
        mount(tmp_path / "not looked at", tmp_path / "mnt", kernel=True)


def test_watching_is_refused(tmp_path):
    with pytest.raises(MountError, match="--kernel cannot be combined with --watch"):
        mount(tmp_path / "not looked at", tmp_path / "mnt", kernel=True, watch=True)


def test_a_read_that_fuse_has_split_fails_where_half_of_it_could_become_zeros(folder, monkeypatch):
    write_tar(folder / "a.tar", {"a.bin": b"a" * 3_000_000})
    size = MOST_PAGES * metadata.PAGE
    pretend_kernel(monkeypatch, "6.12.2")
    with pytest.raises(MountError, match="in one read"):
        image(Tree(Index(folder)))[0].read(0, size)
    pretend_kernel(monkeypatch, "7.1.0")
    assert len(image(Tree(Index(folder)))[0].read(0, size)) == size

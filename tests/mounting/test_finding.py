"""Finding a node of a `Tree` by its path."""

import errno
import io
import tarfile

import pytest

from tdfs import build_index
from tdfs.mounting.tree import Tree
from tdfs.mounting.tree.nodes import PathError


@pytest.fixture
def index(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        file, link = tarfile.TarInfo("k.txt"), tarfile.TarInfo("link")
        file.size, link.type, link.linkname = 5, tarfile.SYMTYPE, "k.txt"
        archive.addfile(file, io.BytesIO(b"hello"))
        archive.addfile(link)
    return build_index(tmp_path)


@pytest.mark.parametrize(
    ("view", "path"),
    [("shards", "a.tar/link"), ("raw", "a.tar/k.txt"), ("merged", "k.txt"), ("samples", "0/0/txt")],
)
def test_each_view_has_its_path_to_a_file(view, path, index):
    assert Tree(index, view).find(path).read(0, 5) == b"hello"


def test_the_last_link_can_be_left_alone(index):
    assert Tree(index).find("a.tar/link", follow_last=False).text == "k.txt"


def test_a_path_of_another_view_leads_nowhere(index):
    with pytest.raises(PathError) as raised:
        Tree(index).find("k.txt")
    assert raised.value.errno == errno.ENOENT

"""The fsspec filesystem, found by its entry point."""

import errno
import io
import pickle
import tarfile

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.tests import abstract

from tdfs import SourceError, StaleShardError
from tests.support.servers import FileServer
from tests.support.shards import CHANGES, hardlink, rollout, symlink, write_tar
from tests.support.tools import python

TEXT = bytes(range(256)) * 3000


class TestFsspecsOwn(abstract.AbstractFixtures, abstract.AbstractGetTests):
    """fsspec's other suites write. Each scenario is made on disk, and then put in a tar."""

    @pytest.fixture
    def fs(self, request, local_fs, local_join, tmp_path):
        (scenario,) = (name for name in request.fixturenames if name in self.SCENARIOS)
        made = getattr(self, scenario.removeprefix("fs"))(local_fs, local_join, tmp_path / "files")
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(made, "source")
        return fsspec.filesystem("tdfs", source=tmp_path / "a.tar")

    SCENARIOS = (
        "fs_bulk_operations_scenario_0",
        "fs_glob_edge_cases_files",
        "fs_dir_and_file_with_same_name_prefix",
        "fs_10_files_with_hashed_names",
    )

    @pytest.fixture
    def fs_bulk_operations_scenario_0(self):
        return "a.tar/source"

    @pytest.fixture
    def fs_glob_edge_cases_files(self):
        return "a.tar/source"

    @pytest.fixture
    def fs_dir_and_file_with_same_name_prefix(self):
        return "a.tar/source"

    @pytest.fixture
    def fs_10_files_with_hashed_names(self):
        return "a.tar/source"

    def test_get_directory_recursive(self, local_fs, local_join, local_target, tmp_path):
        """This one makes its files through the filesystem, so here they are there already."""
        fs = fsspec.filesystem("tdfs", source=write_tar(tmp_path / "a.tar", {"src/file": b""}))
        fs.mkdir = fs.touch = fs.info
        arguments = fs, local_join, "a.tar", local_fs, local_join, local_target
        super().test_get_directory_recursive(*arguments)


@pytest.fixture
def fs(folder):
    members = {
        "d/x.bin": TEXT,
        "d/empty": b"",
        "d/to-file": symlink("x.bin"),
        "d/to-top": symlink(".."),
        "d/outside": symlink("/etc/passwd"),
        "d/circle": symlink("circle"),
        "d/pipe": {"type": tarfile.FIFOTYPE},
        "hard": hardlink("d/x.bin"),
    }
    write_tar(folder / "a.tar", members)
    return fsspec.filesystem("tdfs", source=folder)


def test_ranges_are_slices(fs):
    for start, end in [
        (None, None),
        (5, 9),
        (-7, None),
        (3, -3),
        (9, 5),
        (10, 10**9),
        (10**9, None),
    ]:
        assert fs.cat_file("tdfs:///a.tar/d/x.bin", start, end) == TEXT[start:end]
    with fs.open("a.tar/hard") as file:
        assert (file.size, file.readline()) == (len(TEXT), TEXT[:11])
        file.seek(-300_000, 2)
        assert pickle.loads(pickle.dumps(file)).read() == file.read() == TEXT[-300_000:]
    with fs.open("a.tar/d/empty") as file:
        assert file.read() == b""


def test_listing_and_links(fs):
    assert fs.ls("", detail=False) == fs.ls("/", detail=False) == ["a.tar"]
    kinds = {entry["name"].removeprefix("a.tar/d/"): entry["type"] for entry in fs.ls("a.tar/d/")}
    assert kinds == {
        "x.bin": "file", "empty": "file", "to-file": "file", "pipe": "other",
        "to-top": "link", "outside": "link", "circle": "link",
    }  # fmt: skip
    assert len(fs.find("")) == 8
    assert fs.glob("**/*.bin") == ["a.tar/d/x.bin"]
    link = fs.info("a.tar/d/to-file")
    assert (link["size"], link["islink"], link["destination"]) == (len(TEXT), True, "x.bin")
    assert fs.isdir("a.tar/d/to-top")
    assert fs.cat("a.tar/d/to-top/d/to-file") == TEXT
    assert (fs.exists("a.tar/d/outside"), fs.lexists("a.tar/d/outside")) == (False, True)
    assert fs.modified("a.tar/hard").timestamp() == 1_700_000_000


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("a.tar/no", FileNotFoundError),
        ("a.tar/d/outside", FileNotFoundError),
        ("../a.tar", FileNotFoundError),
        ("a.tar/d", IsADirectoryError),
        ("a.tar/hard/x", NotADirectoryError),
        ("a.tar/d/pipe", PermissionError),
        ("a.tar/d/circle", OSError),
    ],
)
def test_errors_are_pythons_own(fs, path, kind):
    for read in (fs.open, fs.cat_file):
        with pytest.raises(kind) as caught:
            read(path)
        assert (type(caught.value), caught.value.filename) == (kind, path)


@pytest.mark.parametrize(
    "call",
    [
        ("open", "a.tar/new", "w"),
        ("open", "a.tar/hard", "r+b"),
        ("pipe", "a.tar/new", b""),
        ("touch", "a.tar/new"),
        ("mkdir", "new"),
        ("rm", "a.tar/hard"),
        ("mv", "a.tar/hard", "new"),
        ("put", __file__, "new"),
    ],
    ids=lambda call: call[0],
)
def test_it_is_read_only(fs, call):
    with pytest.raises(OSError, match="Read-only") as caught:
        getattr(fs, call[0])(*call[1:])
    assert caught.value.errno == errno.EROFS


def test_a_new_filesystem_is_current_and_a_pickle_keeps_its_build(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    write_tar(folder / "a.tar", {"x": b"1"})
    old = fsspec.filesystem("tdfs", source="shards")
    write_tar(folder / "b.tar", {"x": b"2"})
    new = fsspec.filesystem("tdfs", source="shards")
    monkeypatch.chdir("/")
    copy = pickle.loads(pickle.dumps(old))
    assert (copy.find(""), new.find("")) == (["a.tar/x"], ["a.tar/x", "b.tar/x"])
    assert len({old, copy, new}) == 2
    assert old.ukey("a.tar/x") == copy.ukey("a.tar/x") != new.ukey("a.tar/x")


@pytest.mark.parametrize("change", ["overwritten", "replaced", "deleted"])
def test_a_changed_shard_is_a_named_error(samples, folder, change):
    fs = fsspec.filesystem("tdfs", source=folder)
    assert fs.cat("s-0.tar/000000.bin") == samples[0]["bin"]
    CHANGES[change](folder / "s-0.tar")
    with pytest.raises(StaleShardError, match=r"s-0\.tar"):
        fs.cat("s-0.tar/000000.bin")


def test_views_and_added_files(folder):
    (data := rollout(4)).save(folder / "t.tdz")
    with fsspec.open("tdfs://0/2/obs/state.npy", source=folder, view="samples") as file:
        assert (np.load(file) == data["obs", "state"][2].numpy()).all()
    with pytest.raises(ValueError, match="view must be"):
        fsspec.filesystem("tdfs", source=folder, view="flat")


@pytest.mark.slow
def test_pandas_opens_members(folder):
    frame = pd.DataFrame({"n": range(1000), "text": "é"})
    frame.to_parquet(parquet := io.BytesIO())
    write_tar(
        folder / "a.tar.gz",
        {"x.csv": frame.to_csv(index=False).encode(), "t/x.parquet": parquet.getvalue()},
        "w:gz",
    )
    options = {"source": str(folder)}
    assert pd.read_csv("tdfs://a.tar.gz/x.csv", storage_options=options).equals(frame)
    for path in ("t/x.parquet", "t"):
        assert pd.read_parquet(f"tdfs://a.tar.gz/{path}", storage_options=options).equals(frame)


@pytest.mark.slow
def test_it_needs_no_import_no_torch_and_no_fuse(samples, folder):
    code = """
        import sys, fsspec
        print(fsspec.filesystem("tdfs", source=sys.argv[1]).cat("s-1.tar/000012.cls"))
        print({"torch", "fuse"} & set(sys.modules))
    """
    assert python(code, folder).split() == ["b'12'", "set()"]


def test_json_without_passwords_has_no_option_of_the_store(folder):
    shard = write_tar(folder / "a.tar", {"0.txt": b"a"})
    fs = fsspec.filesystem("tdfs", source=str(shard), storage_options={"token": "s3cret"})
    assert "s3cret" in fs.to_json()
    assert "s3cret" not in (text := fs.to_json(include_password=False))
    assert fsspec.AbstractFileSystem.from_json(text).cat("a.tar/0.txt") == b"a"


@pytest.mark.slow
def test_json_without_passwords_has_no_login_or_signature(folder):
    write_tar(folder / "a.tar", {"0.txt": b"a"})
    with FileServer(folder) as server:
        url = f"{server.url}/a.tar"
        fs = fsspec.filesystem("tdfs", source=[url.replace("//", "//me:s3cret@") + "?sig=s3cret"])
    assert fs.to_dict(include_password=False)["source"] == [url]


def test_a_url_without_a_source_says_what_to_pass():
    with pytest.raises(SourceError, match="Pass source="):
        fsspec.open("tdfs://a.tar/0.txt")

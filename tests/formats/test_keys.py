"""`--key` and `--key-field`."""

import shutil
import tarfile
import zipfile

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from indexer import Indexer, open_snapshot
from tdfs import (
    Index,
    IndexedShardDataset,
    QueryError,
    ShardError,
    StaleShardError,
    TdfsWarning,
    build_index,
)
from tdfs.mounting.tree import Tree
from tests.support.shards import copy_case, overwrite, write_tar, write_zip

PAIRS = r"(?P<field>images|masks)/(?P<key>.+)\."
MEMBERS = {
    **{
        f"set/{kind}/{n}.x.PNG": f"{kind} {n}".encode()
        for kind in ("images", "masks")
        for n in (7, 8)
    },
    "set/images/.hidden.png": b"dot",
    "set/README.md": b"read me",
}


def problems(index):
    return list(Indexer(index.path).verify(open_snapshot(index), deep=True))


def keys(index):
    return [index.locate(number).key for number in range(len(index))]


def column(index, name):
    return IndexedShardDataset(index, decode=False).column(name).tolist()


@pytest.mark.parametrize("write", [write_tar, lambda *a: write_zip(*a, zipfile.ZIP_DEFLATED)])
def test_a_pattern_pairs_folders_and_leaves_the_mount_alone(folder, write):
    write(folder / "a", MEMBERS)
    index = build_index(folder, key=PAIRS)
    assert keys(index) == keys(Index(folder)) == ["7.x", "8.x"]
    assert index.read([1]) == [{"images.png": b"images 8", "masks.png": b"masks 8"}]
    assert IndexedShardDataset(index, decode=False).get("7.x")["masks.png"] == b"masks 7"
    for path, data in MEMBERS.items():
        assert Tree(index).find(f"a/{path}").read(0, len(data)) == data
    assert [name for name, _ in Tree(index).find("a").children()] == ["set"]
    assert Tree(index).snapshot.members.paths(index.locate(0)) == [
        "a/set/images/7.x.PNG",
        "a/set/masks/7.x.PNG",
    ]
    assert not problems(index)


def test_a_copy_has_the_headers_of_matched_members_checked(folder, tmp_path):
    write_tar(folder / "a.tar", {f"images/{n}.bin": bytes(9000) for n in range(40)})
    index = build_index(folder, key=PAIRS)
    copy = shutil.copytree(folder, tmp_path / "copy")
    with tarfile.open(copy / "a.tar") as archive:
        overwrite(copy / "a.tar", archive.getmember("images/5.bin").offset, b"X")
    moved = Index(index.path, root=copy)
    assert moved.read([4]) == [{"images.bin": bytes(9000)}]
    with pytest.raises(StaleShardError):
        moved.read([5])


def test_groups_are_columns_beside_the_others(folder, tmp_path):
    write_tar(folder / "a.tar", {"007/019/a.cls": b"1", "12/020/b.cls": b"2"})
    pattern = r"(?P<speaker>\d+)/(?P<chapter>[^/]+)/(?P<key>\w+)"
    index = build_index(folder, key=pattern).attach(columns={"c": "cls"})
    (tmp_path / "t.csv").write_text("file,score\n12/020/b.cls,5\n007/019/a.cls,4\n")
    index.attach(tmp_path / "t.csv", on="file")
    write_tar(folder / "b.tar", {"3/001/c.cls": b"3"})
    index = Index(folder)
    assert column(index, "speaker") == [7, 12, 3]
    assert column(index, "chapter") == ["019", "020", "001"]
    assert (column(index, "c"), column(index, "score")[:2]) == ([1, 2, 3], [4, 5])
    assert keys(build_index(folder, key="")) == ["007/019/a", "12/020/b", "3/001/c"]


def test_a_repeated_key_is_never_paired_by_guess(folder):
    names = [f"{kind}/{part}/1.txt" for kind in ("images", "masks") for part in ("train", "val")]
    write_tar(folder / "a.tar", {name: name.encode() for name in names})
    with pytest.raises(ShardError, match=r"images/train/1\.txt and images/val/1\.txt"):
        build_index(folder, key=r"(?P<field>\w+)/\w+/(?P<key>\d+)")
    index = build_index(folder, key=r"(?P<field>\w+)/(?P<part>\w+)/(?P<key>\d+)")
    assert index.read([1]) == [{"images.txt": b"images/val/1.txt", "masks.txt": b"masks/val/1.txt"}]


@pytest.mark.parametrize(
    ("pattern", "path", "field"),
    [
        (r"(?P<key>\d+)", "7.seg.PNG", "seg.png"),
        (r"(?P<key>\d+)_(?P<field>left|right)", "7_left.png", "left.png"),
        (r"(?P<key>\d+)/", "7/depth", "depth"),
    ],
)
def test_field_names(folder, pattern, path, field):
    write_tar(folder / "a.tar", {path: b"x"})
    assert build_index(folder, key=pattern).read([0]) == [{field: b"x"}]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(?P<key>", "not a regular"),
        (r"(\d+)", "no group named key"),
        ("(?P<key>.)(?P<row>.)", "taken"),
    ],
)
def test_a_bad_pattern_is_named_before_the_source_is_looked_at(tmp_path, pattern, cause):
    with pytest.raises(QueryError, match=cause):
        build_index(tmp_path / "absent", key=pattern)


@pytest.mark.parametrize("field", ["id", "name"])
@pytest.mark.parametrize("has_text", [False, True])
def test_a_key_field_of_tensordicts(folder, tmp_path, field, has_text):
    names = ["a/b", "./c", "../d", "e.f"]
    data = TensorDict(id=torch.tensor([40, 30, 20, 10]), x=torch.rand(4, 2), batch_size=[4])
    if has_text or field == "name":
        data["name"] = NonTensorStack(*names)
    data.memmap(folder / "rows")
    expected = names if field == "name" else ["40", "30", "20", "10"]
    index = build_index(folder, key_field=field)
    ds = IndexedShardDataset(index)
    assert list(ds[[0, 1, 2, 3]]["__key__"]) == column(index, "key") == expected
    for number, key in enumerate(expected):
        assert torch.equal(ds.get(key)["x"], data["x"][number])
    assert len(ds.where("key = ?", expected[2])) == 1
    (tmp_path / "t.csv").write_text(
        "key,n\n" + "".join(f"{k},{n}\n" for n, k in enumerate(expected[2:]))
    )
    with pytest.warns(TdfsWarning, match="no partner"):
        assert column(index.attach(tmp_path / "t.csv"), "n")[2:] == [0, 1]
    assert not problems(index)
    copy = IndexedShardDataset(index.path, root=shutil.copytree(folder, tmp_path / "copy"))
    assert torch.equal(copy[3]["x"], data["x"][3])


def test_a_key_field_must_be_able_to_name_a_row(folder):
    TensorDict(id=torch.arange(3), x=torch.rand(3), batch_size=[3]).memmap(folder / "rows")
    with pytest.raises(QueryError, match="not text or an integer"):
        build_index(folder, key_field="x")
    with pytest.raises(QueryError, match="The fields are id, x"):
        build_index(folder, key_field="name")


def test_a_key_field_of_mds(tmp_path):
    shards, _ = copy_case("multi_shard", tmp_path)
    stored = [str(int.from_bytes(s["id"], "little")) for s in Index(shards).read(slice(None))]
    index = build_index(shards, key_field="id")
    assert column(index, "key") == stored
    assert IndexedShardDataset(index, fields=["id"]).get(stored[-1])["__key__"] == stored[-1]
    assert not problems(index)

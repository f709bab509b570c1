"""The views, without a mount."""

import io
import re

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tdfs import build_index
from tests.support import tdz_cases
from tests.support.compare import in_tree, node_at, tree_of
from tests.support.shards import numbered_tar, rollout, symlink, write_tar
from tests.support.tools import run


def test_the_shards_view_keeps_the_sources_folders(folder):
    write_tar(folder / "train" / "a.tar", {"x.txt": b"1"})
    (folder / "README").write_text("passed over")
    expected = {"train": "directory", "train/a.tar": "directory", "train/a.tar/x.txt": b"1"}
    assert in_tree(folder) == expected


def test_merged_lets_the_last_shard_win_and_directories_beat_files(folder):
    many = {f"many/{n}.txt": b"%d" % n for n in range(700)}
    write_tar(folder / "1.tar", {"a.txt": b"1", "a.cls": b"1", "d/x.txt": b"1", "e": b"1", **many})
    write_tar(folder / "2.tar", {"a.txt": b"2", "d": b"2", "e/y.txt": b"2", "many/5.txt": b"2"})
    files = {"a.txt": b"2", "a.cls": b"1", "d/x.txt": b"1", "e/y.txt": b"2", "many/5.txt": b"2"}
    assert in_tree(folder, view="merged") == many | files | dict.fromkeys(
        ["d", "e", "many"], "directory"
    )


def test_the_samples_view(folder):
    expected = numbered_tar(folder / "a.tar", range(1233))
    saved = rollout(3)
    saved.save(folder / "b.tdz")
    tree = tree_of(folder, "samples")
    assert tree.ls("", detail=False) == ["0", "1000"]
    assert not any(map(tree.exists, ["2000", "01000", "5"]))
    assert tree.ls("1000", detail=False) == [f"1000/{n}" for n in range(1000, 1236)]
    assert in_tree(folder, "1000/1002", "samples") == expected[1002]
    row = in_tree(folder, "1000/1234", "samples")
    assert np.array_equal(np.load(io.BytesIO(row["obs/state.npy"])), saved["obs", "state"][1])
    assert row["step.txt"].split() == [b"int64", b"[]", b"1"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_npy_files_of_every_dtype_at_any_offset(tmp_path):
    saved = tdz_cases.all_dtypes()
    saved.save(tmp_path / "a.tdz")
    index = build_index(tmp_path / "a.tdz")
    for name, tensor in saved.items():
        if name == "complex32" or name.startswith(("float8", "bfloat")):
            tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        file = node_at(index, f"a.tdz/{name}.npy")
        pieces = [file.read(at, min(7, file.size - at)) for at in range(0, file.size, 7)]
        np.testing.assert_array_equal(
            np.load(io.BytesIO(b"".join(pieces))), tensor.numpy(), strict=True
        )


def test_an_archives_own_file_wins_over_an_added_one(tmp_path, folder):
    TensorDict(x=torch.ones(2), batch_size=[2]).memmap(folder)
    (folder / "x.txt").write_text("mine")
    run("zip", "-qr", tmp_path / "a.tdz", ".", cwd=folder)
    tree = in_tree(tmp_path / "a.tdz", "a.tdz")
    assert (sorted(tree), tree["x.txt"]) == (["meta.json", "x.memmap", "x.npy", "x.txt"], b"mine")


def test_listing_reads_no_shard(tmp_path):
    rollout(500).save(tmp_path / "a.tdz")
    index = build_index(tmp_path / "a.tdz")
    sizes = {name: len(data) for name, data in in_tree(index, "a.tdz/obs").items()}
    (tmp_path / "a.tdz").unlink()
    assert {name: node.size for name, node in node_at(index.path, "a.tdz/obs").children()} == sizes


def test_links_are_followed_only_within_their_shard(folder):
    links = {"in": symlink("d/../d"), "out": symlink("../b.tar/x"), "abs": symlink("/d/x")}
    write_tar(folder / "a.tar", {"d/x": b"1", "loop": symlink("loop"), **links})
    write_tar(folder / "b.tar", {"x": b"2"})
    assert node_at(folder, "a.tar/in/x").read(0, 1) == b"1"
    for name, cause in [
        ("out", "out of its shard"),
        ("abs", "out of its shard"),
        ("loop", "levels"),
    ]:
        with pytest.raises(OSError, match=cause):
            node_at(folder, f"a.tar/{name}")


def text_of(array, folder):
    TensorDict(x=torch.from_numpy(array), batch_size=[len(array)]).save(folder / "a.tdz")
    return tree_of(folder).read_text("a.tdz/x.txt")


def test_a_tensors_text_is_abridged_like_numpys(folder):
    array = np.arange(1000, 4000).reshape(100, 30)
    lines = [line.rstrip() for line in text_of(array, folder).splitlines()]
    assert lines == ["int64 [100, 30]", *str(array).splitlines()]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_short_text_has_every_value_exactly(dtype, folder):
    array = np.random.default_rng(0).normal(size=(2, 3, 20)).astype(dtype)
    numbers = re.findall(r"[^\s\[\]]+", text_of(array, folder).split("\n", 1)[1])
    assert np.array_equal(np.array(numbers, dtype), array.ravel())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shape", [(2,), (2, 0), (1, 40), (3, 7, 9), (2,) * 8])
def test_a_text_is_as_long_as_its_listing_says_whatever_the_values(shape, folder):
    noise, tensors = np.random.default_rng(0), {}
    for name, like in tdz_cases.all_dtypes().items():
        raw = torch.from_numpy(noise.integers(0, 256, 16 * 256, np.uint8))
        tensors[name] = raw.view(like.dtype)[: np.prod(shape)].reshape(shape)
    TensorDict(tensors, shape[:1]).save(folder / "a.tdz")
    tree = tree_of(folder)
    texts = [entry for entry in tree.ls("a.tdz") if entry["name"].endswith(".txt")]
    assert [len(tree.cat(entry["name"])) for entry in texts] == [entry["size"] for entry in texts]
    assert len(texts) == len(tensors) or 0 in shape

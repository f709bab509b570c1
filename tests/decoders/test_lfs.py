"""A Git LFS pointer is named wherever it stands for data."""

import wave

import pytest
import torch
from tensordict import TensorDict

from tdfs import DecodeError, IndexedShardDataset, ShardError, build_index
from tests.support.shards import write_tar
from tests.support.tools import run

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 80\n"


@pytest.mark.parametrize(
    "field", ["jpg", "cls", "json", "npy", "npz", "mp", "cbor", "ten", "pth", "pkl", "txt.gz"]
)
def test_a_member(field, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"k.{field}": POINTER})
    with pytest.raises(DecodeError, match=rf"sample 'k', field '{field}'.*Git LFS pointer"):
        IndexedShardDataset(tar)[0]
    assert IndexedShardDataset(tar, decode=False)[0][field] == POINTER


def test_a_member_that_the_users_function_fails_on(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"k.wav": POINTER})
    with pytest.raises(DecodeError, match="Git LFS pointer"):
        IndexedShardDataset(tar, decode={"wav": wave.open})[0]


def test_a_column(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"k.json": POINTER})
    with pytest.warns(Warning, match="width is NULL.*Git LFS pointer"):
        build_index(tar, columns={"width": "json.width"})


@pytest.mark.parametrize(
    "name", ["short.memmap", "same.memmap", "node/long.memmap", "meta.json", "node/meta.json"]
)
def test_a_file_of_a_tensordict(name, folder, tmp_path):
    sizes = {"short": 80, "same": len(POINTER), ("node", "long"): 4000}
    saved = TensorDict({key: torch.zeros(1, size).byte() for key, size in sizes.items()}, [1])
    saved.memmap(folder / "saved")
    (folder / "saved" / name).unlink()
    (folder / "saved" / name).write_bytes(POINTER)
    run("zip", "-qr", tmp_path / "a.tdz", ".", cwd=folder / "saved")
    for source in (folder, tmp_path / "a.tdz"):
        with pytest.raises(ShardError, match=f"{name} is a Git LFS pointer"):
            build_index(source)

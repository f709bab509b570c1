"""Decoders by name, other than "audio"."""

import gzip
import io
import pickle
import struct
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from tdfs import DecodeError, IndexedShardDataset, TdfsError
from tests.support.shards import one_mds_value, write_tar

NUMBERS = np.arange(12, dtype=np.uint8).reshape(3, 4)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def mask():
    image = Image.frombytes("P", (4, 3), NUMBERS.tobytes())
    image.putpalette(bytes(range(200, 236)))
    return image


@pytest.fixture
def decoded(tmp_path):
    def decode(field, raw, name):
        tar = write_tar(tmp_path / "a.tar", {f"k.{field}": raw})
        dataset = IndexedShardDataset(tar, decode={field: name})
        return pickle.loads(pickle.dumps(dataset))[0][field]

    return decode


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (mask(), NUMBERS[None]),
        (Image.fromarray(NUMBERS), NUMBERS[None]),
        (Image.fromarray(NUMBERS > 5), (NUMBERS[None] > 5).astype(np.uint8)),
        (Image.fromarray(NUMBERS * np.uint16(999)), NUMBERS[None] * np.uint16(999)),
        (Image.fromarray(np.dstack([NUMBERS] * 4)), np.stack([NUMBERS] * 4)),
    ],
    ids=["palette", "grey", "one bit", "16 bits", "alpha"],
)
def test_stored_gives_an_images_own_numbers(image, expected, decoded):
    found = decoded("mask.png", png(image), "stored").numpy()
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_a_name_is_for_its_field_alone(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"k.{n}": png(mask()) for n in ("png", "m.png", "bin")})
    sample = IndexedShardDataset(tar, decode={"m.png": "stored", "bin": "pil"})[0]
    assert (sample["png"].shape, sample["m.png"].shape) == ((3, 3, 4), (1, 3, 4))
    assert sample["bin"].mode == "P"


def test_the_images_of_mds(tmp_path):
    raw = struct.pack("<III", 4, 3, 1) + b"P" + NUMBERS.tobytes()
    folder = one_mds_value(tmp_path, "pil", raw)
    stored, pil = (IndexedShardDataset(folder, decode={"x": n})[0]["x"] for n in ("stored", "pil"))
    assert stored.tolist() == [NUMBERS.tolist()]
    assert pil.size == (4, 3)


def test_json_lines(decoded):
    raw = '\ufeff{"a": "x\u2028y"}\r\n\n[2]\n'.encode()
    assert decoded("jsonl.gz", gzip.compress(raw), "jsonl") == [{"a": "x\u2028y"}, [2]]
    with pytest.raises(DecodeError, match="line 4"):
        decoded("jsonl", raw + b'{"cut', "jsonl")


def test_safetensors(decoded):
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.int16, torch.bool, torch.float64
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(7), "empty": torch.zeros(0, 2)}
    raw = safetensors.torch.save(tensors)
    found = decoded("safetensors", raw, "safetensors")
    assert {k: (v.dtype, v.shape, v.tolist()) for k, v in found.items()} == {
        k: (v.dtype, v.shape, v.tolist()) for k, v in tensors.items()
    }
    with pytest.raises(DecodeError, match="sample 'k'"):
        decoded("safetensors", raw[:-1], "safetensors")


def test_what_cannot_work_is_refused_at_once(monkeypatch):
    with pytest.raises(ValueError, match=r"'audio'.*not 'sound'"):
        IndexedShardDataset("nowhere", decode={"wav": "sound"})
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(TdfsError, match=r"tdfs\[safetensors\]"):
        IndexedShardDataset("nowhere", decode={"x": "safetensors"})

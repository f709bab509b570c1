"""MDS shards give what mosaicml-streaming's reader gave."""

import io
import shutil
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

from tdfs import DecodeError, Index, IndexedShardDataset, TdfsError, build_index
from tests.support.compare import in_tree
from tests.support.shards import copy_case
from tests.support.tools import FIXTURES, run

DATA = FIXTURES / "mds"
CASES = sorted(path.name for path in DATA.iterdir())


def assert_is(value, expected):
    kind = expected["type"]
    if kind == "image":
        assert (value.mode, list(value.size)) == (expected["mode"], expected["size"])
        assert value.tobytes().hex() == expected["hex"]
    elif kind == "images":
        for image, item in zip(value, expected["value"], strict=True):
            assert_is(image, item)
    elif isinstance(value, torch.Tensor):
        dtype = expected.get("dtype") or {"int": "int64", "float": "float64"}[kind]
        assert (value.dtype, list(value.shape)) == (
            getattr(torch, dtype),
            expected.get("shape", []),
        )
        assert value.tolist() == expected["value"]
    elif kind == "bytes":
        assert value.hex() == expected["hex"]
    else:
        assert kind not in ("ndarray", "numpy_scalar")
        assert value == (Decimal(expected["value"]) if kind == "Decimal" else expected["value"])


@pytest.mark.parametrize("name", CASES)
def test_every_encoding_and_compression(name, tmp_path):
    folder, expected = copy_case(name, tmp_path)
    dataset = IndexedShardDataset(folder, decode="pil", allow_pickle=True)
    batch = dataset[:]
    assert len(dataset) == len(expected)
    for row, columns in enumerate(expected):
        for sample in (dataset[row], batch[row]):
            assert set(sample.keys()) == set(columns)
            for column, value in columns.items():
                assert_is(sample[column], value)


def test_images_are_rgb_tensors_by_default(tmp_path):
    folder, expected = copy_case("all_encodings", tmp_path)
    sample = IndexedShardDataset(folder, allow_pickle=True)[-1]
    pairs = [(sample[name], expected[-1][name]) for name in ("png", "pil", "jpeg")]
    for tensor, image in [*pairs, (sample["list_pil"][1], expected[-1]["list_pil"]["value"][1])]:
        rgb = Image.frombytes(image["mode"], image["size"], bytes.fromhex(image["hex"])).convert(
            "RGB"
        )
        assert np.array_equal(tensor.permute(1, 2, 0), rgb)


def test_nested_undoes_flatten_keys(tmp_path):
    folder, expected = copy_case("to_mds", tmp_path)
    sample = IndexedShardDataset(folder, nested=True, fields=["obs"]).get("shard.00000.mds/1")
    assert list(sample.keys(True, True)) == [("obs", "img")]
    assert sample["obs", "img"].tolist() == expected[1]["obs.img"]["value"]


def test_rows_and_columns_are_folders_and_files(tmp_path):
    folder, expected = copy_case("to_mds", tmp_path)
    tree = in_tree(folder, "shard.00000.mds")
    assert tree["1/text.txt"].decode() == expected[1]["text"]["value"]
    assert float(tree["1/f32.txt"]) == expected[1]["f32"]["value"]
    assert np.load(io.BytesIO(tree["1/x.npy"])).tolist() == expected[1]["x"]["value"]
    assert in_tree(folder, view="merged") == tree


def test_a_shard_inflated_beside_its_compressed_form_counts_once(tmp_path):
    folder, expected = copy_case("zstd", tmp_path)
    run("zstd", "-d", "shard.00000.mds.zstd", "-o", "shard.00000.mds", cwd=folder)
    assert len(Index(folder)) == len(expected)


def test_the_manifest_decides_which_shards_count(tmp_path):
    folder, expected = copy_case("multi_shard", tmp_path)
    shutil.copy(folder / "shard.00000.mds", folder / "shard.00009.mds")
    assert len(Index(folder)) == len(Index(folder / "index.json")) == len(expected)
    (folder / "shard.00001.mds").unlink()
    with pytest.raises(TdfsError, match=r"shard\.00001\.mds: the shard is listed, but missing"):
        build_index(folder)


def test_a_merged_index_with_paths_cut_short(tmp_path):
    folder, expected = copy_case("merged", tmp_path)
    (folder / "deeper").mkdir()
    (folder / "part1").rename(folder / "deeper" / "part1")
    assert len(Index(folder)) == len(expected)


def test_a_shard_describes_itself(tmp_path):
    folder, expected = copy_case("to_mds", tmp_path)
    (folder / "shard.00000.mds").rename(tmp_path / "no-extension")
    assert IndexedShardDataset(tmp_path / "no-extension")[1]["text"] == expected[1]["text"]["value"]


def test_other_streaming_formats_are_refused(tmp_path):
    folder, _ = copy_case("to_mds", tmp_path)
    manifest = folder / "index.json"
    manifest.write_text(manifest.read_text().replace('"format": "mds"', '"format": "csv"'))
    with pytest.raises(TdfsError, match=r"index\.json.*'csv'"):
        build_index(folder)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("br", "brotli", "brotli"), ("snappy", "cramjam", "snappy")]
)
def test_a_missing_codec_names_its_extra(name, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TdfsError, match=f"`{extra}` extra.*pip install 'tdfs"):
        build_index(copy_case(name, tmp_path)[0])


def test_bytes_that_are_not_what_the_column_declares(tmp_path):
    folder, _ = copy_case("to_mds", tmp_path)
    stored = Index(folder).read([0])[0]["x"]
    shard = folder / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace(stored, b"?" * len(stored)))
    with pytest.raises(DecodeError, match=r"shard\.00000\.mds: row 0, field 'x'"):
        IndexedShardDataset(folder)[0]
    assert IndexedShardDataset(folder, decode=False)[0]["x"] == b"?" * len(stored)
    assert "0/x.bin" in in_tree(folder, "shard.00000.mds")

"""What is shown of each kind of value, and how little of a heavy one is read."""

import gzip
import io
import json
import os
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from tensordict import TensorDict

from indexer import open_snapshot
from tdfs import build_index
from tdfs.rendering.episodes import preview_episode
from tdfs.rendering.markup import _figure
from tdfs.rendering.panels import CARD, PAGE
from tdfs.rendering.samples import preview_sample, stored_values
from tdfs.viewer.downloads import file_of
from tests.support.gallery import npy, pixels_of, sparse_tar, wav
from tests.support.photos import photo, ruler, saved
from tests.support.shards import copy_case, write_tar, write_zip
from tests.support.tfrecords import example, write_records
from tests.support.tools import bytes_read


def panels(source, detail=PAGE, number=0):
    return {
        panel.name: panel for panel in preview_sample(open_snapshot(source), number, detail).panels
    }


@pytest.fixture
def shown(new_folder):
    def show(field, raw, detail=PAGE):
        (panel,) = panels(write_tar(new_folder() / "a.tar", {f"0.{field}": raw}), detail).values()
        return panel

    return show


@pytest.mark.parametrize(
    ("field", "raw", "kind", "text"),
    [
        ("txt", "naïve\r\n".encode(), "text", "naïve\n"),
        ("txt.gz", gzip.compress(b"packed"), "text", "packed"),
        ("cls", b"7", "number", "7"),
        ("json", b'{"a":[1]}', "json", json.dumps({"a": [1]}, indent=2)),
        ("svg", b"<svg/>", "text", "<svg/>"),
        ("bin", b"\0\xff", "bytes", "00 ff"),
        ("npy", npy(np.array([1.5, 2], ">f4")), "tensor", "[1.5 2.0]"),
        ("npy", npy(np.asfortranarray([[1, 2], [3, 4]])), "tensor", "[[1 2]\n [3 4]]"),
        ("npy", npy(np.zeros((0, 3))), "tensor", "[]"),
        ("txt", b"", "text", ""),
    ],
)
def test_values_as_text(shown, field, raw, kind, text):
    panel = shown(field, raw)
    assert (panel.kind, panel.text, panel.error) == (kind, text, "")


@pytest.mark.parametrize("kind", ["png", "tiff", "ppm", "bmp"])
def test_an_image_keeps_its_pixels_and_only_some_are_left_to_the_browser(shown, kind):
    panel = shown(kind, saved(ruler(), kind))
    assert (pixels_of(panel.thumbnails[0].data) == ruler()).all()
    assert panel.media_type == ("" if kind in ("tiff", "ppm") else f"image/{kind}")


def test_a_depth_map_is_stretched_and_not_left_black(shown):
    panel = shown("png", saved(np.arange(100, 356, dtype=np.uint16).reshape(16, 16), "png"))
    assert pixels_of(panel.thumbnails[0].data)[..., 0].ravel().tolist() == list(range(256))
    assert not panel.media_type
    assert "uint16" in panel.note


def test_transparency_and_orientation_are_kept(shown):
    clear = shown("png", saved(Image.new("RGBA", (9, 9), (1, 2, 3, 0)), "png"))
    assert pixels_of(clear.thumbnails[0].data)[0, 0, 3] == 0
    exif = Image.Exif()
    exif[274] = 6
    (turned,) = shown("jpg", saved(photo(800, 400), exif=exif), CARD).thumbnails
    assert (turned.width, turned.height) == (200, 400)


@pytest.mark.parametrize(
    ("shape", "images", "curves"),
    [
        ((4,), 0, 0),
        ((50,), 0, 1),
        ((50, 3), 0, 3),
        ((2, 500), 0, 2),
        ((80, 100), 1, 0),
        ((3, 20, 30), 1, 0),
        ((20, 30, 3), 1, 0),
        ((1, 1, 20, 30), 1, 0),
        ((40, 3, 16, 16), PAGE.frames, 0),
        ((2, 2, 2, 2, 2), 0, 0),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "bool", "int64"])
def test_a_tensor_is_drawn_by_its_shape(shown, shape, images, curves, dtype):
    panel = shown("npy", npy(np.random.default_rng(0).integers(0, 9, shape).astype(dtype)))
    assert (panel.label, panel.error) == (f"{dtype} {list(shape)}", "")
    assert (len(panel.thumbnails), len(panel.plot.paths if panel.plot else [])) == (
        images,
        curves,
    )


def test_a_plot_loses_no_spike_and_has_gaps_for_nans(shown):
    values = np.zeros(100_000)
    values[[123, 77_777]], values[40_000:50_000] = (9, -4), np.nan
    panel = shown("npy", npy(values))
    assert (panel.plot.low, panel.plot.high, panel.plot.paths[0].count("M")) == (-4, 9, 2)
    assert "10,000 NaNs" in panel.note


def test_audio_has_its_length_and_waveform(shown):
    panel = shown("wav", wav(2))
    assert (panel.kind, panel.media_type) == ("audio", "audio/wav")
    assert "2.0 s, 8,000 Hz" in panel.label
    assert panel.plot.high == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("field", "raw"),
    [
        ("jpg", saved(photo(200, 200))[:900]),
        ("png", b"no image"),
        ("json", b"{"),
        ("npy", npy(np.arange(9))[:-8]),
        ("txt", b"\xff"),
        ("txt.gz", b"no gzip"),
        ("wav", b"no sound"),
    ],
)
def test_a_bad_field_has_its_error_and_the_others_are_shown(folder, field, raw):
    found = panels(write_tar(folder / "a.tar", {f"0.{field}": raw, "0.cls": b"1"}))
    assert found[field].error
    assert found["cls"].text == "1"


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(folder, tmp_path):
    trap, saved_by_torch = MakesFolder(tmp_path / "ran"), io.BytesIO()
    torch.save(trap, saved_by_torch)
    members = {"0.pkl": pickle.dumps(trap), "0.pth": saved_by_torch.getvalue()}
    members["0.npy"] = npy(np.array([trap]), allow_pickle=True)
    found = panels(write_tar(folder / "a.tar", members))
    assert ["pickle" in panel.note for panel in found.values()] == [True] * 3
    assert not (tmp_path / "ran").exists()


def _npy_header(shape):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "head", "kind"),
    [
        ("mp4", b"\0\0\0\x18ftypisom", "video"),
        ("wav", wav(1), "audio"),
        ("txt", b"word " * 100_000, "text"),
        ("json", b'["' + b"x" * 500_000, "text"),
        ("jpg", saved(photo(8, 8)), "image"),
        ("npy", _npy_header((1 << 29,)), "tensor"),
        ("npy", _npy_header((1 << 15, 1 << 14)), "tensor"),
        ("npy", _npy_header((1 << 14, 1 << 13, 4)), "tensor"),
        ("npy", _npy_header((1 << 15, 1, 128, 128)), "tensor"),
    ],
)
def test_little_is_read_of_two_gigabytes(folder, field, head, kind):
    snapshot = open_snapshot(sparse_tar(folder / "a.tar", f"0.{field}", head, (2 << 30) + 128))
    before = bytes_read()
    (panel,) = preview_sample(snapshot, 0, PAGE).panels
    assert bytes_read() - before < 40 << 20
    assert (panel.kind, panel.error) == (kind, "")
    assert len(panel.text) <= PAGE.characters + 1


@pytest.mark.slow
def test_a_small_file_that_would_decode_to_a_great_deal_is_not_decoded(shown):
    zipped = io.BytesIO()
    np.savez_compressed(zipped, a=np.zeros(65 << 20, np.uint8))
    assert shown("npz", zipped.getvalue()).kind == "bytes"
    assert "too large" in shown("txt.gz", gzip.compress(bytes(1 << 20)) * 100).note
    huge = shown("png", saved(Image.new("1", (9000, 9000)), "png"))
    assert (huge.thumbnails, huge.media_type) == ([], "")
    assert re.match(r"9000 . 9000", huge.label)


def test_a_zip_with_a_group_of_arrays(folder):
    file = io.BytesIO()
    np.savez(file, a=np.arange(2), b=ruler())
    found = panels(write_zip(folder / "a.zip", {"0.npz": file.getvalue()}))
    assert found["npz/a"].text == "[0 1]"
    assert (pixels_of(found["npz/b"].thumbnails[0].data) == ruler()).all()


@pytest.mark.slow
def test_a_tdz_row_and_its_download(folder):
    values = torch.tensor([[1, 2], [3, 4.5]], dtype=torch.bfloat16)
    TensorDict({"obs": {"x": values}, "word": "same"}, [2]).save(folder / "a.tdz")
    found = panels(folder, number=1)
    assert (found["obs/x"].label, found["obs/x"].text) == ("bfloat16 [2]", "[3.0 4.5]")
    assert found["word"].text == "same"
    ending, file = file_of(stored_values(open_snapshot(folder), 1)[found["obs/x"].part])
    assert (ending, np.load(io.BytesIO(file.read(0, file.size))).tolist()) == (".npy", [3, 4.5])


def test_a_parquet_row(folder):
    row = {"image": saved(ruler(), "png"), "sound": wav(1), "text": "hi", "n": 3, "tags": ["a"]}
    pq.write_table(pa.Table.from_pylist([row]), folder / "a.parquet")
    kinds = {name: panel.kind for name, panel in panels(folder).items()}
    assert kinds == {
        "image": "image",
        "sound": "audio",
        "text": "text",
        "n": "number",
        "tags": "json",
    }


def test_a_tfrecord(folder):
    png = saved(ruler(), "png")
    record = example({"image": [png], "frames": [png, png], "text": [b"hi"], "ids": [1, 300]})
    write_records(folder / "a.tfrecord", [record, example({"words": [b"a", b"b"]})])
    assert json.loads(panels(folder, number=1)["words"].text) == ["a", "b"]
    found = panels(folder)
    drawn = {name for name, panel in found.items() if panel.thumbnails}
    assert drawn == {"image", "frames/0", "frames/1"}
    assert (found["text"].text, found["ids"].gist) == ("hi", "1, 300")


def test_every_mds_encoding(tmp_path):
    snapshot = open_snapshot(copy_case("all_encodings", tmp_path)[0])
    found, fields = preview_sample(snapshot, 1, PAGE).panels, stored_values(snapshot, 1)
    assert [panel.error for panel in found if panel.error] == []
    assert {panel.part for panel in found} == set(range(len(fields)))
    images = [panel for panel in found if re.search("pil|jpeg|png", fields[panel.part].field.dtype)]
    assert len(images) >= 8
    assert all(panel.thumbnails for panel in images)


def test_every_field_of_public_data(public_data, tmp_path):
    patterns = ["torchdata/*.tfrecord", "lerobot/*/*.arrow", "croissant/*.parquet", "wenet/*.tar"]
    for at, shard in enumerate(path for glob in patterns for path in public_data.glob(glob)):
        found = panels(build_index(shard, output=tmp_path / f"{at}.sqlite"))
        assert found
        assert [panel.error for panel in found.values() if panel.error] == []


@pytest.mark.parametrize("dtype", ["bool", "float32", "uint8"])
def test_an_empty_mask_is_dark_and_a_set_pixel_bright(shown, dtype):
    mask = np.zeros((1, 16, 16), dtype)
    assert not pixels_of(shown("npy", npy(mask)).thumbnails[0].data).any()
    mask[0, 3, 4] = 1
    assert pixels_of(shown("npy", npy(mask)).thumbnails[0].data)[3, 4].min() == 255


def test_frames_are_drawn_on_one_scale(shown):
    panel = shown("npy", npy(np.arange(3.0).reshape(3, 1, 1, 1) * np.ones((1, 9, 9))))
    assert [pixels_of(frame.data).max() for frame in panel.thumbnails] == [0, 128, 255]
    assert "from 0 to 2" in panel.note


def test_a_fourth_channel_hides_nothing(shown):
    stack = np.array([200, 150, 100, 0], "u1")[:, None, None] * np.ones((9, 9), "u1")
    frames = shown("npy", npy(stack)).thumbnails
    assert [pixels_of(frame.data).max() for frame in frames] == [200, 150, 100, 0]
    last = shown("npy", npy(stack.transpose(1, 2, 0)))
    assert pixels_of(last.thumbnails[0].data)[0, 0].tolist() == [200, 150, 100]
    assert "fourth channel" in last.note


def test_what_is_left_out_is_said(folder, shown):
    np.savez(file := io.BytesIO(), **{f"a{n}": np.zeros(1) for n in range(20)})
    found = panels(write_tar(folder / "a.tar", {"0.npz": file.getvalue()}), CARD)
    assert "first 16 parts" in found["npz"].note
    page = Image.new("L", (9, 9))
    assert "pages" in shown("tiff", saved(page, "tiff", save_all=True, append_images=[page])).note


def test_a_label_has_its_class(folder):
    features = {"info": {"features": {"y": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}
    pq.write_table(
        pa.table({"y": [1, -1]}, metadata={"huggingface": json.dumps(features)}),
        folder / "a.parquet",
    )
    assert [panels(folder, number=n)["y"].text for n in range(2)] == ["1 (dog)", "-1"]


def episode_panels(source):
    snapshot = open_snapshot(source)
    preview = preview_episode(snapshot, 0, range(len(snapshot)), PAGE)
    return {panel.name: panel for panel in preview.panels}


def test_a_long_episode_keeps_its_spike_and_counts_its_nans(folder):
    reward = torch.zeros(5000)
    reward[2:4] = torch.tensor([100, torch.nan])
    TensorDict({"reward": reward}, [5000]).save(folder / "a.tdz")
    panel = episode_panels(folder)["reward"]
    assert (panel.plot.high, panel.note) == (100, "It has 1 NaN.")


def test_a_bad_step_is_named_and_hides_no_other(folder):
    members = {
        f"{n:02}.{k}": v
        for n in range(12)
        for k, v in {"png": saved(ruler(), "png"), "npy": npy(np.float32(n))}.items()
    }
    found = episode_panels(write_tar(folder / "a.tar", members | {"00.png": b"x", "05.npy": b"x"}))
    assert [frame.step for frame in found["png"].thumbnails] == list(range(1, 12))
    assert (found["npy"].plot.high, found["npy"].plot.paths[0].count("M")) == (11, 2)
    assert [found[name].error[:10] for name in ("png", "npy")] == ["At step 0:", "At step 5:"]


def test_the_ends_of_an_axis_differ():
    assert [_figure(*ends) for ends in [(1.7e9 + 9.5, 1.7e9 + 0.5), (1 / 3, 1.0)]] == [
        "1.70000001e+09",
        "0.3333",
    ]

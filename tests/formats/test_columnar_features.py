"""The features of Hugging Face's `datasets` give what `datasets` gives, wherever they are."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tdfs import DecodeError, ImageDecoder, IndexedShardDataset, QueryError, build_index
from tests.formats.test_columnar_datasets import IMAGES, PIXELS, tone, write_with_features
from tests.support.tools import tdfs

IMAGE, AUDIO = {"_type": "Image"}, {"_type": "Audio"}
FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def file(content, path=None):
    return {"bytes": content, "path": path}


def turned(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS[0]).save(sink := io.BytesIO(), kind, exif=exif)
    return sink.getvalue()


def plain(value):
    """Without nulls in dicts, and with images and tensors as lists."""
    if isinstance(value, Image.Image):
        return np.array(value).transpose(2, 0, 1).tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.slow
@pytest.mark.parametrize("method", ["to_parquet", "save_to_disk"])
def test_each_feature_is_as_in_datasets(method, folder):
    import datasets as d

    one, other, text = file(IMAGES[0]), file(turned(6, "png")), d.Value("string")
    columns = {
        "image": (d.Image(), [other, None]),
        "grid": (d.List(d.List(d.Image())), [[[one], [], [other, one]], []]),
        "large": (d.LargeList(d.Image()), [[one], None]),
        "pair": (d.List(d.Image(), length=2), [[one, other], [one, one]]),
        "turns": (
            d.List({"text": text, "in": {"images": d.List(d.Image()), "args": d.Json()}}),
            [[{"text": "a", "in": {"images": [one], "args": {"k": [1]}}}], []],
        ),
        "views": (d.Sequence({"image": d.Image()}), [{"image": [one]}, {"image": []}]),
        "json": (d.Json(), [{"a": [1, "b"]}, [2**60 + 1]]),
        "jsons": (d.List(d.Json()), [[{"a": 1}, [2]], []]),
        "unparsed": (d.Json(decode=False), [{"a": 1}, None]),
        "label": (d.ClassLabel(names=["a", "b"]), [1, -1]),
        "boxes": (d.Array2D((None, 4), "float32"), [[[1, 2, 3, 4]], [[5, 6, 7, 8]] * 2]),
        "cube": (d.Array3D((1, 2, 2), "bool"), [[[[True, False]] * 2], [[[False] * 2] * 2]]),
    }
    features = d.Features({name: feature for name, (feature, _) in columns.items()})
    dataset = d.Dataset.from_dict({name: rows for name, (_, rows) in columns.items()}, features)
    getattr(dataset, method)(folder / "a.parquet" if method == "to_parquet" else folder)
    for decode in (True, "pil"):
        found = IndexedShardDataset(folder, as_dict=True, decode=decode)
        assert plain(list(found)) == plain(list(dataset))


def test_an_empty_array_has_the_shape_of_its_feature(folder):
    boxes = pa.array([[]], pa.list_(pa.list_(pa.float32())))
    feature = {"_type": "Array2D", "shape": [None, 4], "dtype": "float32"}
    write_with_features(folder / "a.parquet", {"boxes": boxes}, {"boxes": feature})
    assert IndexedShardDataset(folder)[0]["boxes"].shape == (0, 4)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_an_image_is_upright(kind, folder):
    from PIL import ImageOps

    photos = [turned(orientation, kind) for orientation in range(1, 9)]
    write_with_features(folder / "a.parquet", {"x": list(map(file, photos))}, {"x": IMAGE})
    expected = [ImageOps.exif_transpose(Image.open(io.BytesIO(photo))) for photo in photos]
    index = build_index(folder, columns={"width": "x.width"})
    for decode in (True, "pil", {"x": "stored"}, {"x": ImageDecoder()}):
        found = [sample["x"] for sample in IndexedShardDataset(index, decode=decode, as_dict=True)]
        assert plain(found) == plain(expected)
    assert IndexedShardDataset(index).column("width").tolist() == [x.width for x in expected]


@pytest.fixture
def dialogue(folder):
    turn = {"text": "look", "image": file(IMAGES[1]), "voice": file(tone(0))}
    kind = pa.list_(pa.struct([("text", pa.string()), ("image", FILE), ("voice", FILE)]))
    turns = pa.array([None, [{"text": "so"}, turn, None], [turn]], kind)
    features = {"turns": [{"text": {"_type": "Value"}, "image": IMAGE, "voice": AUDIO}]}
    write_with_features(folder / "a.parquet", {"n": [0, 1, 2], "turns": turns}, features)
    return folder


@pytest.mark.parametrize("name", ["turns/image", ("turns", "image"), "image", "jpg"])
def test_decoders_reach_into_a_list_of_structs(name, dialogue):
    decode = {name: ImageDecoder(8), "wav": "audio"}
    batch = IndexedShardDataset(dialogue, decode=decode, as_dict=True)[[2, 0, 1, 2]]
    (last,), absent, (first, second, third), (again,) = batch["turns"]
    assert (absent, third, first) == (None, None, {"text": "so", "image": None, "voice": None})
    for turn in (last, second, again):
        assert (turn["image"].shape, len(turn["voice"]), turn["voice_rate"]) == (
            (3, 8, 8),
            80,
            8000,
        )


def test_files_in_a_list_of_structs_can_stay_bytes(dialogue):
    assert IndexedShardDataset(dialogue, decode=False)[2]["turns"][0]["image"] == IMAGES[1]
    dataset = IndexedShardDataset(dialogue, decode={"turns": lambda turns: turns[0]["image"]})
    assert dataset[2]["turns"] == IMAGES[1]


def test_an_older_sequence_of_a_dict(folder):
    views = [{"image": [file(IMAGES[0], "a")], "kind": [1]}]
    parts = {"image": IMAGE, "kind": {"_type": "ClassLabel", "names": ["a", "b"]}}
    feature = {"_type": "Sequence", "feature": parts}
    write_with_features(folder / "a.parquet", {"views": views}, {"views": feature})
    dataset = IndexedShardDataset(folder, as_dict=True)
    assert np.array_equal(dataset[0]["views"]["image"][0].permute(1, 2, 0), PIXELS[0])
    assert dataset.classes == ["a", "b"]


@pytest.mark.parametrize("has_features", [True, False])
def test_a_decoder_reads_a_file_and_refuses_a_path(has_features, folder):
    rows = [file(IMAGES[0], "a.png"), file(None, "far/b.png")]
    columns = {"one": pa.array(rows, FILE), "some": pa.array([[r] for r in rows], pa.list_(FILE))}
    features = {"one": IMAGE, "some": [IMAGE]} if has_features else {}
    write_with_features(folder / "a.parquet", columns, features)
    for name in columns:
        dataset = IndexedShardDataset(folder, fields=[name], decode={name: ImageDecoder(4)})
        image = dataset[0][name]
        assert (image if name == "one" else image[0]).shape == (3, 4, 4)
        with pytest.raises(DecodeError, match=r"a\.parquet.*only the path 'far/b\.png'"):
            dataset[1]


def test_a_sound_that_is_only_a_path(folder):
    sounds = pa.array([file(None, "far/7.wav")], FILE)
    write_with_features(folder / "a.parquet", {"x": sounds}, {"x": AUDIO})
    for name in ("x", "audio", "wav"):
        with pytest.raises(DecodeError, match=r"far/7\.wav"):
            IndexedShardDataset(folder, decode={name: "audio"})[0]


def test_json_is_a_file_and_gives_columns(folder):
    rows = [json.dumps({"a": n}) for n in range(2)]
    write_with_features(folder / "a.parquet", {"meta": rows}, {"meta": {"_type": "Json"}})
    index = build_index(folder, columns={"a": "meta.a"})
    assert IndexedShardDataset(index).where("a = 1")[0]["meta"] == {"a": 1}
    assert tdfs("cat", folder, "a.parquet/1/meta.json").out == rows[1]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_class_number_has_one_meaning(is_nested, folder, tmp_path):
    def write(name, *names):
        feature = {"_type": "ClassLabel", "names": names}
        labels, feature = ([[{"kind": 0}]], [{"kind": feature}]) if is_nested else ([0], feature)
        write_with_features(folder / name, {"x": [1], "y": labels}, {"y": feature})

    write("a.parquet", "ash")
    write("b.parquet", "ash", "elm")
    assert IndexedShardDataset(folder).classes == ["ash", "elm"]
    write("c.parquet", "ash", "oak")
    with pytest.raises(QueryError, match=r"1 is 'elm' in b\.parquet and 'oak' in c\.parquet"):
        IndexedShardDataset(folder)
    assert "disagree" in tdfs("pack", folder, tmp_path / "out.tar", status=1).err
    assert len(IndexedShardDataset(folder, fields=["x"])[:]) == 3


def test_a_batch_has_none_for_a_null(folder):
    table = pa.table({"n": [1, None], "title": [None, "b"], "in": [{"s": "x"}, None]})
    pq.write_table(table, folder / "a.parquet")
    batch = IndexedShardDataset(folder)[:]
    assert [list(batch[key]) for key in ("n", "title", ("in", "s"))] == [
        [1, None],
        [None, "b"],
        ["x", None],
    ]
